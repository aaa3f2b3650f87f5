/* What forward-backward does to vectors beyond arithmetic. Without GNU C none of it runs. */
#include "vectors.h"

#ifdef __GNUC__
#define GMEXP_BITS(v) ((__typeof__((v) < (v)))(v))
#define GMEXP_LIKE(v, bits) ((__typeof__((v) + (v)))(bits))
#define GMEXP_IF_LESS(out, a, b, x, y) \
    out = GMEXP_LIKE(a, (((a) < (b)) & GMEXP_BITS(x)) | (~((a) < (b)) & GMEXP_BITS(y)))
#define GMEXP_EXPONENT(out, v) \
    out = GMEXP_LIKE(v, GMEXP_BITS(v) >> 52 | 0x4330000000000000LL) - (0x1p52 + 1023)
#define GMEXP_INVERSE_POWER(out, v) \
    out = GMEXP_LIKE(v, 0x7FE0000000000000LL - (GMEXP_BITS(v) & 0x7FF0000000000000LL))
#else
#define GMEXP_IF_LESS(...)
#define GMEXP_EXPONENT(...)
#define GMEXP_INVERSE_POWER(...)
#endif

/* One instruction set for each width. Clones of every width would take minutes to compile. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(GMEXP_NO_DISPATCH)
#define GMEXP_QUAD_VOID __attribute__((target("avx2,fma"))) void
#define GMEXP_OCTET_VOID __attribute__((target("avx512f,fma"))) void
#define GMEXP_LANES() \
    (GMEXP_HAS_OCTETS() ? 8 : GMEXP_HAS_QUADS() && __builtin_cpu_supports("fma") ? 4 : 2)
#else
#define GMEXP_QUAD_VOID void
#define GMEXP_OCTET_VOID void
#define GMEXP_LANES() 2
#endif
