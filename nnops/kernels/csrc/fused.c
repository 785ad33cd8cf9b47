/* Cutting a fused chain's work into tiles, and sharing those out. vector/chains.h computes them. */
#include "fused.h"

enum { TILES_PER_TASK = 16, SPARE_SLOTS = 3, STACK_BYTES = 160 << 10 };

typedef struct {
    Tiles tiles;
    size_t count;
    char *scratch; /* NULL if a thread's share fits on its stack */
    size_t scratch_bytes;
    atomic_bool divided_by_zero;
} Job;

static void run_task(void *context, size_t index, int worker)
{
    Job *job = context;
    _Alignas(64) char stack[job->scratch ? 1 : job->scratch_bytes];
    size_t first = index * TILES_PER_TASK;
    if (!isa->run_tiles(&job->tiles, first, MIN(first + TILES_PER_TASK, job->count),
                        job->scratch ? job->scratch + worker * job->scratch_bytes : stack))
        job->divided_by_zero = true;
}

static bool has_row_outputs(const Chain *chain)
{
    for (size_t i = 0; i < chain->length; i++)
        if (chain->links[i].per_row && chain->links[i].output >= 0)
            return true;
    return false;
}

Outcome run_chain(Chain *chain, int threads)
{
    Layout *layout = &chain->layout;
    const size_t rows = simplify(layout, chain->keeps_rows), last = layout->rank - 1;
    const size_t columns = layout->sizes[last];
    if (!rows || (!columns && !has_row_outputs(chain)))
        return FUSED_DONE;
    Job job = {.tiles = {.chain = chain, .rows = rows, .columns = columns}};
    Tiles *tiles = &job.tiles;
    tiles->across = chain->keeps_rows ? 1 : ceil_div(columns, TILE);
    tiles->width = tiles->across == 1 ? columns : round_up(ceil_div(columns, tiles->across), 64);
    tiles->across = tiles->across == 1 ? 1 : ceil_div(columns, tiles->width);
    tiles->height = tiles->across == 1 ? MAX(1, TILE / MAX(columns, 1)) : 1;
    tiles->slot_bytes = sizeof(float) * padded_stride(2 * MAX(tiles->width, TILE));
    for (size_t i = 0; i < layout->operands; i++) {
        bool is_constant = tiles->across == 1 || !layout->strides[i][last];
        for (size_t axis = 0; axis < last; axis++)
            is_constant &= !layout->strides[i][axis];
        tiles->is_constant[i] = is_constant;
    }
    job.count = ceil_div(rows, tiles->height) * tiles->across;
    const size_t tasks = ceil_div(job.count, TILES_PER_TASK);
    threads = (int)MIN(tasks, (size_t)useful_threads(threads, (double)rows * columns * chain->cost));
    job.scratch_bytes = (chain->slots + SPARE_SLOTS) * tiles->slot_bytes;
    if (job.scratch_bytes > STACK_BYTES &&
        !(job.scratch = allocate_aligned(threads * job.scratch_bytes)))
        return FUSED_NO_MEMORY;
    parallel(threads, tasks, run_task, &job);
    free_aligned(job.scratch);
    return job.divided_by_zero ? FUSED_DIVIDED_BY_ZERO : FUSED_DONE;
}
