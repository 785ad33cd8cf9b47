/* A merge sort of each row's positions, by key and then by position. */
#pragma once
#include "kernel.cuh"

INLINE uint64_t sort_key(float x) { return float_sort_key(x); }
INLINE uint64_t sort_key(int64_t x) { return integer_sort_key(x); }

/* Makes sorted runs of `span` positions, a power of two. Each thread counts those before its own: among
 * all of them if there is nothing to merge, or else by bisecting the other half of the run. */
template <class T> struct Sort : Kernel {
    int64_t *to;         /* [rows, kept] */
    const int64_t *from; /* [rows, terms] in sorted halves, or null */
    const T *x;
    int64_t descending, rows, terms, kept, span;

    INLINE void run() const
    {
        EACH_ITEM(at, rows * terms) {
            int64_t row = at;
            const int64_t i = peel(row, terms), first = i & -span, last = min(first + span, terms);
            const auto key = [&](int64_t position) { return sort_key(x[row * terms + position]) ^ -descending; };
            const int64_t own = from ? from[at] : i;
            const uint64_t own_key = key(own);
            const auto is_before = [&](int64_t other) {
                return key(other) < own_key || (key(other) == own_key && other < own);
            };
            int64_t place = first;
            if (from) {
                const int64_t middle = min(first + span / 2, last), other_half = i < middle ? middle : first;
                int64_t low = other_half, high = i < middle ? last : middle;
                while (low < high) {
                    const int64_t probe = (low + high) / 2;
                    if (is_before(from[row * terms + probe]))
                        low = probe + 1;
                    else
                        high = probe;
                }
                place += (i - (i < middle ? first : middle)) + (low - other_half);
            } else {
                for (int64_t other = first; other < last; other++)
                    place += is_before(other);
            }
            if (place < kept)
                to[row * kept + place] = own;
        }
    }
};
