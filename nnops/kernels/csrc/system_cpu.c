/* system.h on x86-64, on 64-bit Arm, and in plain C for any other CPU. */
#include "system.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

enum { IEEE_MODE = 0x1f80, YMM_STATE = 0x06, ZMM_STATE = 0xe6 };

/* Not __builtin_cpu_supports, which needs a run-time library that some toolchains lack. */
static bool has_extension(unsigned extension, unsigned state)
{
    const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics)
        return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & state) == state && __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & extension;
}

bool has_avx2(void) { return has_extension(bit_AVX2, YMM_STATE); }
bool has_avx512(void) { return has_extension(bit_AVX512F, ZMM_STATE); }

uint64_t float_mode(void) { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode & 0xffff); }
void spin(void) { _mm_pause(); }

#elif defined(__aarch64__)
enum { IEEE_MODE = 0 };

uint64_t float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
void spin(void) { __asm__ volatile("yield"); }

#else
#include <fenv.h>

enum { IEEE_MODE = FE_TONEAREST };

uint64_t float_mode(void) { return (uint64_t)fegetround(); }
void set_float_mode(uint64_t mode) { fesetround((int)mode); }
void spin(void) {}
#endif

uint64_t enter_float_mode(void)
{
    const uint64_t before = float_mode();
    set_float_mode(IEEE_MODE);
    return before;
}
