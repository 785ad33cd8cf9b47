/* The choice of instruction set, made at run time. */
#include "kernel.h"

const Isa *isa = &isa_generic;

bool select_isa(const char *cap)
{
    bool avx512 = !strcmp(cap, "avx512"), avx2 = avx512 || !strcmp(cap, "avx2");
    if (!avx2 && strcmp(cap, "generic"))
        return false;
    const Isa *best = &isa_generic;
#if defined(__x86_64__)
    if (avx2 && has_avx2())
        best = avx512 && has_avx512() ? &isa_avx512 : &isa_avx2;
#endif
    isa = best;
    return true;
}
