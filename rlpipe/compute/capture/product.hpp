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
#define EACH_LANE(f, bit) EIGHT_LANES(f, bit, 0), EIGHT_LANES(f, bit, 8)
#else
constexpr int LANES = 8, WIDEST = 2;
#define EACH_LANE(f, bit) EIGHT_LANES(f, bit, 0)
#endif
#define EIGHT_LANES(f, bit, n) f(n, bit), f(n + 1, bit), f(n + 2, bit), f(n + 3, bit), f(n + 4, bit), f(n + 5, bit), \
    f(n + 6, bit), f(n + 7, bit)
#define PARTNER(lane, bit) ((lane) ^ (bit))
#define UPPER(lane, bit) ((lane) & (bit) ? LANES + PARTNER(lane, bit) : (lane))
#define LOWER(lane, bit) ((lane) & (bit) ? LANES + (lane) : PARTNER(lane, bit))
#define NOINLINE __attribute__((noinline)) static
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
constexpr int DEPTH = 256;  // of a panel, which then stays in the cache

struct Matrix {
    const float* first;
    long down, across;
    Matrix from(long row, long column) const { return {first + row * down + column * across, down, across}; }
};

// Exchange one bit of each number's row with that bit of its column, and then each higher one.
template <int BIT>
__attribute__((always_inline)) static inline void exchange(Vector* rows) {
    UNROLLED for (int i = 0; i < LANES; i++)
        if (!(i & BIT)) {
            Vector upper = rows[i], lower = rows[i + BIT];
            rows[i] = __builtin_shufflevector(upper, lower, EACH_LANE(UPPER, BIT));
            rows[i + BIT] = __builtin_shufflevector(upper, lower, EACH_LANE(LOWER, BIT));
        }
    if constexpr (2 * BIT < LANES) exchange<2 * BIT>(rows);
}

__attribute__((always_inline)) static inline void transpose(const float* from, long from_stride, float* to, long to_stride) {
    Vector rows[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = *(const Vector*)(from + i * from_stride);
    exchange<1>(rows);
    UNROLLED for (int i = 0; i < LANES; i++) *(Vector*)(to + i * to_stride) = rows[i];
}

// Copy `depth` rows and `columns` columns of b into rows of `width`, padded with zeros.
NOINLINE void pack(Matrix b, int depth, int columns, float* panel, int width) {
    int whole = columns / LANES * LANES, done = 0;
    if (b.across == 1)
        for (; done < depth; done++)
            for (int j = 0; j < whole; j += LANES)
                *(Vector*)(panel + done * width + j) = *(const Vector*)b.from(done, j).first;
    else if (b.down == 1)
        for (; done + LANES <= depth; done += LANES)
            for (int j = 0; j < whole; j += LANES)
                transpose(b.from(done, j).first, b.across, panel + done * width + j, width);
    for (int k = whole < columns ? 0 : done; k < depth; k++) {
        if (whole < columns) *(Vector*)(panel + k * width + whole) = Vector{};
        for (int j = k < done ? whole : 0; j < columns; j++) panel[k * width + j] = *b.from(k, j).first;
    }
}

// c = start + a panel
template <int ROWS, int COLUMNS>
NOINLINE void tile(Matrix a, const float* panel, int depth, Matrix start, float* c, long stride) {
    constexpr int VECTORS = (COLUMNS + LANES - 1) / LANES;
    Vector sums[ROWS][VECTORS] = {};
#pragma GCC unroll 4
    for (int k = 0; k < depth; k++, a.first += a.across, panel += VECTORS * LANES)
        UNROLLED for (int i = 0; i < ROWS; i++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] += a.first[i * a.down] * ((const Vector*)panel)[v];
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            float* place = c + i * stride + v * LANES;
            const float* term = start.from(i, 0).first + v * LANES;
            Vector sum = sums[i][v];
            if ((v + 1) * LANES <= COLUMNS) *(Vector*)place = *(const Vector*)term + sum;
            else for (int j = 0; j < COLUMNS % LANES; j++) place[j] = term[j] + sum[j];
        }
}

// All of b as panels, one for each strip. The strip from column j starts at j * depth.
NOINLINE void pack_whole(Matrix b, int depth, int columns, float* panels) {
    for (int j = 0; j < columns; j += WIDEST * LANES) {
        int left = columns - j < WIDEST * LANES ? columns - j : WIDEST * LANES;
        pack(b.from(0, j), depth, left, panels + j * depth, (left + LANES - 1) / LANES * LANES);
    }
}

// c = start + a panel, in tiles that fill the registers.
template <int M, int COLUMNS>
static inline void tiles(Matrix a, const float* panel, int depth, Matrix start, float* c, long stride) {
    constexpr int TALL = COLUMNS <= LANES ? 8 : M == 8 ? 4 : 6, WHOLE = M / TALL * TALL;
    if constexpr (WHOLE > 0)
        for (int i = 0; i < WHOLE; i += TALL)
            tile<TALL, COLUMNS>(a.from(i, 0), panel, depth, start.from(i, 0), c + i * stride, stride);
    if constexpr (WHOLE < M)
        tile<M - WHOLE, COLUMNS>(a.from(WHOLE, 0), panel, depth, start.from(WHOLE, 0), c + WHOLE * stride, stride);
}

alignas(64) static const float ZEROS[WIDEST * LANES] = {};

// `COLUMNS` columns of the product, from column j.
template <int M, int COLUMNS>
NOINLINE void strip(int K, Matrix a, Matrix b, int j, const float* bias, float* c, long stride) {
    constexpr int WIDTH = (COLUMNS + LANES - 1) / LANES * LANES;
    alignas(64) float panel[DEPTH * WIDTH];
    for (int k = 0; k < K; k += DEPTH) {
        int depth = K - k < DEPTH ? K - k : DEPTH;
        pack(b.from(k, j), depth, COLUMNS, panel, WIDTH);
        Matrix start = k ? Matrix{c + j, stride, 1} : Matrix{bias ? bias + j : ZEROS, 0, 1};
        tiles<M, COLUMNS>(a.from(0, k), panel, depth, start, c + j, stride);
    }
}

template <int M, int COLUMNS>
static void strip(int K, Matrix a, const float* panels, int j, const float* bias, float* c, long stride) {
    tiles<M, COLUMNS>(a, panels + j * K, K, {bias ? bias + j : ZEROS, 0, 1}, c + j, stride);
}

// c = a b + bias, where c is [M, N] and contiguous, and bias is a row or null. b is a Matrix, or from `pack_whole`.
template <int M, int N, class Factor>
static void tiled(int K, Matrix a, Factor b, const float* bias, float* c) {
    constexpr int WIDTH = WIDEST * LANES, WHOLE = N / WIDTH * WIDTH;
    if constexpr (WHOLE > 0)
        for (int j = 0; j < WHOLE; j += WIDTH) strip<M, WIDTH>(K, a, b, j, bias, c, N);
    if constexpr (WHOLE < N) strip<M, N - WHOLE>(K, a, b, WHOLE, bias, c, N);
}
#endif
