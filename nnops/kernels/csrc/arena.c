/* One block of scratch memory for the process, which each run shares out among its buffers.
 *
 * Fresh pages cost more than most kernels that fill them, so the block is kept between runs.
 */
#include "program.h"

enum { LARGEST_KEPT = 512 << 20 };

static struct {
    atomic_bool taken;
    char *memory;
    size_t capacity;
} kept;

/* A run on another thread of the parent may have been in the middle of replacing the block. */
static void forget_if_taken(void)
{
    if (kept.taken) {
        kept.memory = NULL;
        kept.capacity = 0;
        kept.taken = false;
    }
}

__attribute__((constructor)) static void watch_forks(void) { call_after_fork(forget_if_taken); }

static void replace_block(size_t bytes)
{
    free_aligned(kept.memory);
    kept.memory = bytes ? allocate_aligned(bytes) : NULL;
    kept.capacity = kept.memory ? bytes : 0;
}

void open_arena(Arena *arena, size_t bytes)
{
#if defined(__SANITIZE_ADDRESS__)
    return; /* so that the sanitizer sees where each buffer ends */
#endif
    if (!bytes || atomic_exchange(&kept.taken, true))
        return;
    if (bytes > kept.capacity) /* with room to grow, which costs nothing until it is touched */
        replace_block(bytes < LARGEST_KEPT ? MIN(2 * bytes, LARGEST_KEPT) : bytes);
    arena->memory = kept.memory;
    arena->capacity = kept.capacity;
    if (!kept.memory)
        kept.taken = false;
}

void close_arena(Arena *arena)
{
    if (!arena->memory || arena->memory != kept.memory)
        return;
    if (kept.capacity > LARGEST_KEPT)
        replace_block(0);
    kept.taken = false;
}

static void remove_gap(Arena *arena, Span *gap)
{
    memmove(gap, gap + 1, (arena->gaps + --arena->gap_count - gap) * sizeof(Span));
}

Span reserve(Arena *arena, size_t bytes)
{
    /* An odd number of lines, so that equal buffers do not compete for cache sets. */
    const size_t size = (ceil_div(bytes, CACHE_LINE) | 1) * CACHE_LINE;
    Span *best = NULL;
    for (Span *gap = arena->gaps; gap < arena->gaps + arena->gap_count; gap++)
        if (gap->size >= size && (!best || gap->size < best->size))
            best = gap;
    if (!best) {
        arena->top += size;
        arena->peak = MAX(arena->peak, arena->top);
        return (Span){arena->top - size, size};
    }
    Span span = {best->offset, size};
    best->offset += size;
    if (!(best->size -= size))
        remove_gap(arena, best);
    return span;
}

void give_back(Arena *arena, Span span)
{
    Span *gap = arena->gaps, *end = gap + arena->gap_count;
    while (gap < end && gap->offset < span.offset)
        gap++;
    if (gap < end && gap->offset == span.offset + span.size) {
        span.size += gap->size;
        remove_gap(arena, gap);
    }
    if (gap > arena->gaps && gap[-1].offset + gap[-1].size == span.offset) {
        span = (Span){gap[-1].offset, gap[-1].size + span.size};
        remove_gap(arena, --gap);
    }
    if (span.offset + span.size == arena->top) {
        arena->top = span.offset;
        return;
    }
    memmove(gap + 1, gap, (arena->gaps + arena->gap_count++ - gap) * sizeof(Span));
    *gap = span;
}
