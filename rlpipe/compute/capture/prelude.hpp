// What the code of a compiled tape may call. Standard headers would take longer to build than the tape.
#if __has_include(<features.h>)
#include <features.h>
#endif

#if defined(__x86_64__) && !defined(__clang__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
#define VECTORISED __attribute__((simd("notinbranch"), const))  // glibc's libmvec has these
#else
#define VECTORISED
#endif

#if defined(__AVX512F__) && !defined(__clang__)
#pragma GCC target("prefer-vector-width=512")
#endif

#define MATHS(name)                                          \
    extern "C" float name##f(float) noexcept VECTORISED;     \
    extern "C" double name(double) noexcept;                 \
    static inline float name##_(float x) { return name##f(x); } \
    static inline double name##_(double x) { return name(x); }
MATHS(exp) MATHS(expm1) MATHS(log) MATHS(log1p) MATHS(erf)
MATHS(sin) MATHS(cos) MATHS(tan) MATHS(asin) MATHS(acos) MATHS(atan)

#define BUILTIN(name, builtin)                                                                   \
    template <class... T> static inline float name##_(float x, T... y) { return __builtin_##builtin##f(x, y...); } \
    template <class... T> static inline double name##_(double x, T... y) { return __builtin_##builtin(x, y...); }
BUILTIN(sqrt, sqrt) BUILTIN(pow, pow) BUILTIN(atan2, atan2) BUILTIN(fmod, fmod)
BUILTIN(floor, floor) BUILTIN(ceil, ceil) BUILTIN(trunc, trunc) BUILTIN(round, nearbyint)

// Whole numbers. `% -1` could overflow, which ends the process.
#define WHOLE_NUMBERS(T)                                      \
    static inline T floor_(T x) { return x; }                 \
    static inline T ceil_(T x) { return x; }                  \
    static inline T trunc_(T x) { return x; }                 \
    static inline T round_(T x) { return x; }                 \
    static inline T fmod_(T x, T y) { return y == -1 ? 0 : x % y; }
WHOLE_NUMBERS(long long) WHOLE_NUMBERS(int) WHOLE_NUMBERS(short) WHOLE_NUMBERS(unsigned char)

// As Python's % and //
template <class T> static inline T remainder_(T x, T y) {
    T rest = fmod_(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

template <class T> static inline T floor_divide_(T x, T y) {
    if (y == 0) return x / y;
    if (y == -1) return floor_(T(-x));
    T rest = fmod_(x, y);
    return round_(T((x - rest) / y)) - (rest != 0 && (rest < 0) != (y < 0));
}

// A product that is rounded by itself. Within a later subtraction it would not be, and x * x - x * x could be below 0.
template <class T> static inline T mul_(T x, T y) { return x * y; }
#ifdef __FP_FAST_FMAF
static inline float mul_(float x, float y) { return __builtin_fmaf(x, y, -0.0f); }
static inline double mul_(double x, double y) { return __builtin_fma(x, y, -0.0); }
#endif

// Exact at both ends, so that a weight of 1 copies.
template <class T> static inline T lerp_(T start, T end, T weight) {
    return weight < T(0.5) ? start + weight * (end - start) : end - (1 - weight) * (end - start);
}

template <class T> static inline T sigmoid_(T x) { return 1 / (1 + exp_(-x)); }

template <class T> static inline T clamp_(T x, T low, T high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

// A minimax fit, within 4e-7 of the true value relative to it, and three times as fast as libmvec's.
static inline float tanh_(float x) {
    x = clamp_(x, -8.3f, 8.3f);
    float s = x * x;
    float above = ((-1.06274615e-13f * s + 6.05471021e-11f) * s - 2.17495231e-8f) * s + 1.15156163e-5f;
    above = ((above * s + 3.13781807e-3f) * s + 0.131141573f) * s + 1;
    float below = ((2.59583612e-4f * s + 0.024629483f) * s + 0.464474887f) * s + 1;
    return clamp_(x * above / below, -1.0f, 1.0f);
}
static inline double tanh_(double x) { return __builtin_tanh(x); }

template <class T> static inline T huber_(T error, T delta) {
    T size = error < 0 ? -error : error;
    return size < delta ? error * error / 2 : delta * (size - delta / 2);
}

extern "C" {
void (*sgemm)(char*, char*, int*, int*, int*, float*, float*, int*, float*, int*, float*, float*, int*);
void (*omp_parallel)(void (*)(void*), void*, unsigned, unsigned);
}

// While one of these lives, this thread takes numbers below 1e-38 for 0. Adam's averages for a dead ReLU decay to such
// numbers, and an Intel processor takes a hundred times as long over each.
struct NoSubnormals {
#ifdef __x86_64__
    unsigned before = __builtin_ia32_stmxcsr();
    NoSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~NoSubnormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

// Run the two halves of a routine. Whichever thread takes a half, its results are the same.
static void in_halves(int (*routine)(void**, long), void** tensors, bool shares) {
    struct Job { int (*routine)(void**, long); void** tensors; long next; } job = {routine, tensors, 0};
    auto work = [](void* given) {
        NoSubnormals scope;
        Job* job = (Job*)given;
        for (long half; (half = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < 2;) job->routine(job->tensors, half);
    };
    shares ? omp_parallel(work, &job, 2, 0) : work(&job);
}

// Values that differ between the repetitions of a tape: `size` bytes each, end to end from `first`.
struct Series { char *place, *first; unsigned long size; };

static void read(Series* series, int count, int turn) {
    for (Series* s = series; s < series + count; s++) __builtin_memmove(s->place, s->first + turn * s->size, s->size);
}

static void write(Series* series, int count, int turn) {
    for (Series* s = series; s < series + count; s++) __builtin_memcpy(s->first + turn * s->size, s->place, s->size);
}

static void gemm_(int m, int n, int k, float* a, char ta, int lda, float* b, char tb, int ldb, float beta, float* c) {
    float one = 1;
    sgemm(&ta, &tb, &m, &n, &k, &one, a, &lda, b, &ldb, &beta, c, &m);
}
