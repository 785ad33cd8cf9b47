/* Rules on 64-bit integers, for a CPU and for a GPU. Frozen. */

/* Rounds down, and wraps around where the quotient does not fit. */
INLINE int64_t floor_quotient(int64_t a, int64_t b)
{
    return b == -1 ? (int64_t)-(uint64_t)a : a / b - (a % b && (a < 0) != (b < 0));
}

/* Unsigned numbers that order as `x` does. NaN is above all else, and the two zeros are equal. */
INLINE uint64_t integer_sort_key(int64_t x) { return (uint64_t)x ^ (uint64_t)1 << 63; }

INLINE uint64_t float_sort_key(float x)
{
    const float value = x + 0.0f;
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    return value != value ? 0xffffffffu : word >> 31 ? ~word : word | 0x80000000u;
}

enum { PHILOX_WORDS = 4, PHILOX_ROUNDS = 10 };

/* Fills y from `at`, a multiple of four, with the uniform numbers of one counter, but not from
 * `end` on. This is Philox4x64-10 (Salmon, Moraes, Dror and Shaw, 2011). */
INLINE void philox_uniform(const uint64_t *key, float *y, uint64_t at, uint64_t end)
{
    uint64_t a = at / PHILOX_WORDS + 1, b = 0, c = 0, d = 0, low = key[0], high = key[1];
    _Pragma("GCC unroll 10") for (int round = 0; round < PHILOX_ROUNDS; round++) {
        const __uint128_t first = (__uint128_t)a * 0xD2E7470EE14C6C93;
        const __uint128_t second = (__uint128_t)c * 0xCA5A826395121157;
        a = (uint64_t)(second >> 64) ^ b ^ low;
        c = (uint64_t)(first >> 64) ^ d ^ high;
        b = (uint64_t)second;
        d = (uint64_t)first;
        low += 0x9E3779B97F4A7C15;
        high += 0xBB67AE8584CAA73B;
    }
    const uint64_t words[PHILOX_WORDS] = {a, b, c, d};
    for (int i = 0; i < PHILOX_WORDS; i++)
        if (at + i < end)
            y[at + i] = (float)(int32_t)(words[i] >> 40) * 0x1p-24f;
}
