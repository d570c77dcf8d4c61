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
}

static void gemm_(int m, int n, int k, float* a, char ta, int lda, float* b, char tb, int ldb, float beta, float* c) {
    float one = 1;
    sgemm(&ta, &tb, &m, &n, &k, &one, a, &lda, b, &ldb, &beta, c, &m);
}
