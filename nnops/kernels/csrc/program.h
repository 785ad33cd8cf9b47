/* A planned program: a list of instructions over a file of 64-bit registers.
 *
 * An instruction is its opcode, a count, and that many register numbers. Registers hold sizes and
 * addresses alike, so one program serves any shapes. The planner is trusted: it emits a check for
 * all that a kernel assumes of its sizes.
 */
#ifndef NNOPS_PROGRAM_H
#define NNOPS_PROGRAM_H

#include "kernel.h"

/* Each one's first operand is the register that it sets, unless it sets none. */
#define EACH_CONTROL(X)                                                                       \
    X(add) X(multiply) X(floor_divide) X(maximum) X(minimum)                                  \
    X(broadcast)        /* the size that two axes broadcast to */                             \
    X(reshaped)         /* the first size, or the second if that is -1 */                     \
    X(load)             /* (target, address, bytes) */                                        \
    X(require_equal)    /* (error, a, b) */                                                   \
    X(require_at_least) /* (error, a, b) */                                                   \
    X(allocate)         /* (target, slot, bytes, whether it outlives the run) */              \
    X(release)          /* (slot) */                                                          \
    X(loop)             /* (counter, count, where its end is) */                              \
    X(share)            /* as `loop`, and the most threads: sets the count, a round for each */ \
    X(next)             /* (counter, count, where its body starts) */                         \
    X(commit)           /* what follows writes to variables, and cannot fail or be stopped */ \
    X(host)             /* (callback, two counts, sizes, then each array's address and length) */

#define AS_CONTROL(name) CONTROL_##name,
enum { EACH_CONTROL(AS_CONTROL) CONTROLS };

/* Why a run ended early. An error of 0 or more is one of the planner's, and takes the values. */
enum { NO_FAILURE = -1, NO_MEMORY = -2, STOPPED = -3, BAD_SIZES = -4, DIVISION_BY_ZERO = -5 };

typedef struct {
    int64_t error, values[3];
} Failure;

/* What a kernel's entry gets. It takes its arguments in order with `NEXT`. */
typedef struct {
    const int32_t *operand;
    const int64_t *registers;
    int threads;
    Failure failure;
} Arguments;

#define NEXT(arguments) ((arguments)->registers[*(arguments)->operand++])
#define NEXT_ADDRESS(arguments) ((void *)(intptr_t)NEXT(arguments))

typedef struct {
    const char *name;
    void (*run)(Arguments *);
} Entry;

/* ---- entries.c: opcode CONTROLS + i is entry i. The list ends with a null name. ---- */

extern const Entry ENTRIES[];

/* ---- arena.c: scratch memory that is kept between runs, so that its pages stay mapped ---- */

typedef struct {
    size_t offset, size;
} Span;

typedef struct {
    char *memory; /* NULL while another run has the process's arena */
    size_t capacity, top, peak;
    Span *gaps; /* below `top`, in order. There is room for one more than there are buffers. */
    size_t gap_count;
} Arena;

void open_arena(Arena *, size_t bytes);
void close_arena(Arena *);
/* A span may lie beyond the capacity, and then stands for memory that the caller must allocate. */
Span reserve(Arena *, size_t bytes);
void give_back(Arena *, Span);

/* ---- program.c ---- */

typedef struct {
    Span span;
    void *owned; /* memory from outside the arena, to be released with free_aligned() */
} Buffer;

typedef struct Run {
    const int32_t *code;
    size_t length;
    int64_t *registers;
    Buffer *buffers;
    Arena arena;
    Arguments arguments;
    /* Runs the host's own code for the instruction in `arguments`. False if that fails. */
    bool (*host)(struct Run *, int count);
    void *context;
    size_t start, register_count, buffer_count; /* the first is a place in `code` */
} Run;

/* A run keeps its registers, buffers and gaps in `run_state_bytes` of memory, which the caller owns. */
size_t run_state_bytes(const Run *);
void set_run_state(Run *, void *memory, const int64_t *registers);

/* Returns the scratch memory that a run will need, as far as sizes alone can tell. */
size_t measure(Run *);
/* Leaves any failure in `arguments`. Either way, the caller frees what the buffers still own. */
void execute(Run *);
void free_buffers(Run *);

#endif
