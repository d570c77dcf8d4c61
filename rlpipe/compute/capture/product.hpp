// Matrix products for one thread, with shapes known to the compiler: a register tile over packed panels (Goto and
// van de Geijn, 2008). The MKL in torch leaves half of an AMD processor's AVX-512 unused, and torch does not export
// oneDNN's product, whose cost for a call also exceeds a small layer's arithmetic.
#if defined(__has_builtin) && defined(__FMA__)
#if __has_builtin(__builtin_shufflevector)
#define HAS_TILES
#endif
#endif

#ifdef HAS_TILES
#ifdef __AVX512F__
constexpr int LANES = 16, WIDEST = 4;  // a tile's vectors in each row
#define ZIP(n) n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, n + 4, n + 20, n + 5, n + 21, n + 6, n + 22, n + 7, n + 23
#else
constexpr int LANES = 8, WIDEST = 2;
#define ZIP(n) n, n + 8, n + 1, n + 9, n + 2, n + 10, n + 3, n + 11
#endif
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
constexpr int DEPTH = 256;  // of a panel, which then stays in the cache

__attribute__((noinline)) static void transpose(const float* from, long from_stride, float* to, long to_stride) {
    Vector rows[LANES], zipped[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = *(const Vector*)(from + i * from_stride);
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], ZIP(0));
            zipped[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], ZIP(LANES / 2));
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) *(Vector*)(to + i * to_stride) = rows[i];
}

// Copy `depth` rows and `columns` columns of b into rows of `width`, padded with zeros.
__attribute__((noinline)) static void pack(const float* b, long down, long across, int depth, int columns, float* panel, int width) {
    int whole = columns / LANES * LANES, done = 0;
    if (across == 1)
        for (; done < depth; done++)
            for (int j = 0; j < whole; j += LANES) *(Vector*)(panel + done * width + j) = *(const Vector*)(b + done * down + j);
    else if (down == 1)
        for (; done + LANES <= depth; done += LANES)
            for (int j = 0; j < whole; j += LANES) transpose(b + j * across + done, across, panel + done * width + j, width);
    for (int k = 0; k < depth; k++) {
        if (whole < width) *(Vector*)(panel + k * width + whole) = Vector{};
        for (int j = k < done ? whole : 0; j < columns; j++) panel[k * width + j] = b[k * down + j * across];
    }
}

template <int ROWS, int COLUMNS>
__attribute__((noinline)) static void tile(const float* a, long down, long across, const float* panel, int depth, float* c, long stride, bool adds) {
    constexpr int VECTORS = (COLUMNS + LANES - 1) / LANES;
    Vector sums[ROWS][VECTORS] = {};
    for (int k = 0; k < depth; k++, a += across, panel += VECTORS * LANES)
        UNROLLED for (int i = 0; i < ROWS; i++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] += a[i * down] * ((const Vector*)panel)[v];
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            float* place = c + i * stride + v * LANES;
            Vector sum = sums[i][v];
            if ((v + 1) * LANES <= COLUMNS) *(Vector*)place = adds ? *(Vector*)place + sum : sum;
            else for (int j = 0; j < COLUMNS % LANES; j++) place[j] = adds ? place[j] + sum[j] : sum[j];
        }
}

// `COLUMNS` columns of the product, in tiles that fill the registers.
template <int M, int COLUMNS>
__attribute__((noinline)) static void strip(int K, const float* a, long a_down, long a_across, const float* b, long b_down, long b_across, float* c, long stride, bool adds) {
    constexpr int WIDTH = (COLUMNS + LANES - 1) / LANES * LANES, TALL = WIDTH > LANES ? 6 : 8;
    alignas(64) float panel[DEPTH * WIDTH];
    for (int k = 0; k < K; k += DEPTH, a += DEPTH * a_across, adds = true) {
        int depth = K - k < DEPTH ? K - k : DEPTH, i = 0;
        pack(b + k * b_down, b_down, b_across, depth, COLUMNS, panel, WIDTH);
        if constexpr (M >= TALL)
            for (; i + TALL <= M; i += TALL) tile<TALL, COLUMNS>(a + i * a_down, a_down, a_across, panel, depth, c + i * stride, stride, adds);
        if constexpr (M % TALL > 0) tile<M % TALL, COLUMNS>(a + i * a_down, a_down, a_across, panel, depth, c + i * stride, stride, adds);
    }
}

// c = a b, or c += a b, where c is [M, N] and contiguous.
template <int M, int N>
static void tiled(int K, const float* a, long a_down, long a_across, const float* b, long b_down, long b_across, float* c, bool adds) {
    constexpr int WIDTH = WIDEST * LANES, WHOLE = N / WIDTH * WIDTH;
    if constexpr (WHOLE > 0)
        for (int j = 0; j < WHOLE; j += WIDTH) strip<M, WIDTH>(K, a, a_down, a_across, b + j * b_across, b_down, b_across, c + j, N, adds);
    if constexpr (WHOLE < N) strip<M, N - WHOLE>(K, a, a_down, a_across, b + WHOLE * b_across, b_down, b_across, c + WHOLE, N, adds);
}
#endif
