// CPU: built-ins on eight or sixteen floats, as the instructions that they stand for where the compiler names those.
// PoCL would call each, and a call spills every vector register.

#if defined(__AVX2__) && defined(__FMA__) && defined(__has_builtin)
#if __has_builtin(__builtin_ia32_vfmaddps256) && __has_builtin(__builtin_ia32_roundps256)
#define INSTRUCTIONS
#endif
#endif

#ifdef INSTRUCTIONS
#define FMA8 __builtin_ia32_vfmaddps256
// The modes are down and to nearest even, with no exception for an inexact result.
#define FLOOR8(x) __builtin_ia32_roundps256(x, 9)
#define RINT8(x) __builtin_ia32_roundps256(x, 8)
INLINE float16 FMA16(float16 a, float16 b, float16 c) {
    return (float16)(FMA8(a.lo, b.lo, c.lo), FMA8(a.hi, b.hi, c.hi));
}
INLINE float16 FLOOR16(float16 x) { return (float16)(FLOOR8(x.lo), FLOOR8(x.hi)); }
INLINE float16 RINT16(float16 x) { return (float16)(RINT8(x.lo), RINT8(x.hi)); }
#else
#define FMA8 fma
#define FMA16 fma
#define FLOOR8 floor
#define FLOOR16 floor
#define RINT8 rint
#define RINT16 rint
#endif
