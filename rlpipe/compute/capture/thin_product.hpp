// Matrix products with a side of a few numbers, as a network's first and last layers have. Tiles would be mostly
// padding. Each function is as `tiled`, for the shapes and layouts that products.py gives it.
#ifdef HAS_TILES
constexpr int SPAN = 64, FEW = 4;

// Few columns, where a's rows and b's columns are contiguous: a dot product for each number.
template <int M, int N>
NOINLINE void dots(int K, Matrix a, Matrix b, const float* bias, float* c) {
    for (int i = 0; i < M; i++, a.first += a.down) {
        Vector sums[N][2] = {};
        for (int k = 0; k < K; k += 2 * LANES)
            UNROLLED for (int j = 0; j < N; j++)
                UNROLLED for (int v = 0; v < 2; v++)
                    sums[j][v] += ((const Vector*)(a.first + k))[v] * ((const Vector*)(b.first + j * b.across + k))[v];
        UNROLLED for (int j = 0; j < N; j++) {
            Vector sum = sums[j][0] + sums[j][1];
            if constexpr (LANES > 8) sum += __builtin_shufflevector(sum, sum, EACH_LANE(PARTNER, 8 % LANES));
            sum += __builtin_shufflevector(sum, sum, EACH_LANE(PARTNER, 4));
            sum += __builtin_shufflevector(sum, sum, EACH_LANE(PARTNER, 2));
            c[i * N + j] = sum[0] + sum[1] + (bias ? bias[j] : 0);
        }
    }
}

// `SPAN` columns of the product, as sums of b's contiguous rows.
NOINLINE void span(int M, int K, Matrix a, Matrix b, const float* bias, float* c, long stride) {
    for (int i = 0; i < M; i++, a.first += a.down, c += stride) {
        Vector sums[SPAN / LANES] = {};
        if (bias) UNROLLED for (int v = 0; v < SPAN / LANES; v++) sums[v] = ((const Vector*)bias)[v];
        for (int k = 0; k < K; k++)
            UNROLLED for (int v = 0; v < SPAN / LANES; v++)
                sums[v] += a.first[k * a.across] * ((const Vector*)(b.first + k * b.down))[v];
        UNROLLED for (int v = 0; v < SPAN / LANES; v++) ((Vector*)c)[v] = sums[v];
    }
}

// Few terms in each sum, or few rows and a b whose rows are contiguous.
template <int M, int N>
static void spans(int K, Matrix a, Matrix b, const float* bias, float* c) {
    alignas(64) float panel[FEW * SPAN];
    for (int j = 0; j < N; j += SPAN) {
        if (b.across != 1) pack(b.from(0, j), K, SPAN, panel, SPAN);
        span(M, K, a, b.across != 1 ? Matrix{panel, SPAN, 1} : b.from(0, j), bias ? bias + j : bias, c + j, N);
    }
}

// Few columns, no bias, and an a whose columns are contiguous: `spans` of the transposed product.
template <int M, int N>
static void transposed_spans(int K, Matrix a, Matrix b, const float*, float* c) {
    alignas(64) float part[N * SPAN];
    for (int i = 0; i < M; i += SPAN) {
        span(N, K, {b.first, b.across, b.down}, {a.first + i, a.across, 1}, nullptr, part, SPAN);
        for (int row = 0; row < SPAN; row++)
            for (int j = 0; j < N; j++) c[(i + row) * N + j] = part[j * SPAN + row];
    }
}
#endif
