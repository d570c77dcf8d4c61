// Matrix products whose left factor has many zeros, as a ReLU's outputs and their gradients have. Only the terms that
// are not zero are added, so the time falls with their share, which is half at first and less as a network trains.
#ifdef HAS_TILES
constexpr int BLOCK = 64, BAND = 8 * LANES, MOST_ROWS = 256;  // a panel is BLOCK by BAND, and stays in the cache

// A bit for each of `count` numbers that is not zero.
static inline unsigned long long nonzero(const float* numbers, int count) {
    typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
    unsigned long long bits = 0;
    int k = 0;
    for (; k + 8 <= count; k += 8)
        bits |= (unsigned long long)__builtin_ia32_movmskps256((Eight)(*(const Eight*)(numbers + k) != 0)) << k;
    for (; k < count; k++) bits |= (unsigned long long)(numbers[k] != 0) << k;
    return bits;
}

// c = start + a panel, where `bits` tell the terms of each of a's rows.
NOINLINE void band(
    int rows, Matrix a, const unsigned long long* bits, const float* panel, Matrix start, float* c, long stride
) {
    for (int i = 0; i < rows; i++, a.first += a.down, start.first += start.down, c += stride) {
        Vector sums[BAND / LANES];
        UNROLLED for (int v = 0; v < BAND / LANES; v++) sums[v] = ((const Vector*)start.first)[v];
        for (unsigned long long left = bits[i]; left; left &= left - 1) {
            unsigned long k = __builtin_ctzll(left);
            const Vector* terms = (const Vector*)(panel + k * BAND);
            UNROLLED for (int v = 0; v < BAND / LANES; v++) sums[v] += a.first[k] * terms[v];
        }
        UNROLLED for (int v = 0; v < BAND / LANES; v++) ((Vector*)c)[v] = sums[v];
    }
}

NOINLINE void bands(int M, int N, int K, Matrix a, Matrix b, const float* bias, float* c) {
    alignas(64) static const float zeros[BAND] = {};
    alignas(64) float panel[BLOCK * BAND], copied[MOST_ROWS * BLOCK];
    unsigned long long bits[MOST_ROWS];
    for (int i = 0; i < M; i += MOST_ROWS)
        for (int k = 0; k < K; k += BLOCK) {
            int rows = M - i < MOST_ROWS ? M - i : MOST_ROWS, depth = K - k < BLOCK ? K - k : BLOCK;
            Matrix block = a.from(i, k);
            if (a.across != 1) {
                pack(block, rows, depth, copied, BLOCK);
                block = {copied, BLOCK, 1};
            }
            for (int row = 0; row < rows; row++) bits[row] = nonzero(block.from(row, 0).first, depth);
            for (int j = 0; j < N; j += BAND) {
                float* corner = c + (long)i * N + j;
                pack(b.from(k, j), depth, BAND, panel, BAND);
                band(rows, block, bits, panel, k ? Matrix{corner, N, 1} : Matrix{bias ? bias + j : zeros, 0, 1}, corner, N);
            }
        }
}

// As `tiled`.
template <int M, int N>
static void sparse(int K, Matrix a, Matrix b, const float* bias, float* c) {
    if constexpr (N % BAND == 0) bands(M, N, K, a, b, bias, c);
    else tiled<M, N>(K, a, b, bias, c);
}
#endif
