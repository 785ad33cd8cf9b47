/* Sorting each row. Frozen: ties keep their order, in either direction. */
#include "kernel.h"

enum { SHORT_RUN = 8, SPARE = 64, SPAN = 4096 };

typedef struct {
    uint64_t key;
    int64_t position;
} Item;

typedef struct {
    const Sorting *s;
    Item *scratch; /* two lists for each thread */
    size_t capacity, rows_per_task;
} Job;

/* An unsigned number that ascends in the wanted order. */
INLINE uint64_t key_of(const Sorting *s, size_t at)
{
    const uint64_t key = s->on_integers ? integer_sort_key(((const int64_t *)s->x)[at])
                                        : float_sort_key(((const float *)s->x)[at]);
    return s->descending ? ~key : key;
}

static void insertion_sort(Item *items, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        const Item item = items[i];
        size_t j = i;
        for (; j && item.key < items[j - 1].key; j--)
            items[j] = items[j - 1];
        items[j] = item;
    }
}

static void merge(const Item *a, const Item *middle, const Item *end, Item *to)
{
    const Item *b = middle;
    while (a < middle && b < end) {
        const bool takes_b = b->key < a->key;
        *to++ = *(takes_b ? b : a);
        b += takes_b;
        a += !takes_b;
    }
    memcpy(to, a < middle ? a : b, (a < middle ? middle - a : end - b) * sizeof(Item));
}

/* Afterwards `*items` is the sorted list, and `*spare` the other one. */
static void merge_sort(Item **items, Item **spare, size_t count)
{
    size_t tally = 0;
    for (size_t i = 0; i < count && !interrupted_after(&tally, SHORT_RUN); i += SHORT_RUN)
        insertion_sort(*items + i, MIN(SHORT_RUN, count - i));
    for (size_t run = SHORT_RUN; run < count; run *= 2) {
        Item *from = *items, *to = *spare;
        for (size_t i = 0; i < count; i += 2 * run) {
            if (interrupted_after(&tally, 2 * run))
                return;
            merge(from + i, from + MIN(i + run, count), from + MIN(i + 2 * run, count), to + i);
        }
        *items = to;
        *spare = from;
    }
}

/* A full list is sorted and cut to those that are wanted. Only what beats the last of them can
 * then join, so finding a few among many takes about one pass. */
static void sort_row(const Job *job, size_t row, Item *items, Item *spare)
{
    const Sorting *s = job->s;
    size_t held = 0, tally = 0;
    bool is_cut = false;
    for (size_t i = 0; i < s->terms; i++) {
        if (interrupted_after(&tally, 1))
            return;
        if (held == job->capacity) {
            merge_sort(&items, &spare, held);
            held = s->count;
            is_cut = true;
        }
        const uint64_t key = key_of(s, row * s->terms + i);
        if (!is_cut || key < items[s->count - 1].key)
            items[held++] = (Item){key, i};
    }
    merge_sort(&items, &spare, held);
    for (size_t i = 0; i < s->count; i++)
        s->y[row * s->count + i] = items[i].position;
}

static void sort_task(void *context, size_t index, int worker)
{
    const Job *job = context;
    Item *items = job->scratch + 2 * job->capacity * worker;
    const size_t first = index * job->rows_per_task;
    for (size_t row = first; row < MIN(first + job->rows_per_task, job->s->rows); row++)
        sort_row(job, row, items, items + job->capacity);
}

bool argsort(const Sorting *s, int threads)
{
    if (!s->rows || !s->count)
        return true;
    Job job = {s, NULL, MIN(s->terms, 2 * s->count + SPARE), ceil_div(SPAN, s->terms)};
    const size_t tasks = ceil_div(s->rows, job.rows_per_task);
    threads = (int)MIN((size_t)useful_threads(threads, 128.0 * s->rows * s->terms), tasks);
    if (!(job.scratch = malloc(2 * job.capacity * threads * sizeof(Item))))
        return false;
    parallel(threads, tasks, sort_task, &job);
    free(job.scratch);
    return true;
}
