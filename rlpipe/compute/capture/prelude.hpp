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
MATHS(exp) MATHS(expm1) MATHS(log) MATHS(log1p) MATHS(tanh)

static inline float sqrt_(float x) { return __builtin_sqrtf(x); }
static inline double sqrt_(double x) { return __builtin_sqrt(x); }
template <class T> static inline T sigmoid_(T x) { return 1 / (1 + exp_(-x)); }

template <class T> static inline T clamp_(T x, T low, T high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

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

static void gemm_(int m, int n, int k, float* a, char ta, int lda, float* b, char tb, int ldb, float beta, float* c) {
    float one = 1;
    sgemm(&ta, &tb, &m, &n, &k, &one, a, &lda, b, &ldb, &beta, c, &m);
}
