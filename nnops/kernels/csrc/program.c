/* Running a planned program. */
#include "program.h"

size_t run_state_bytes(const Run *run)
{
    return run->register_count * sizeof(int64_t) + run->buffer_count * sizeof(Buffer) +
           (run->buffer_count + 1) * sizeof(Span);
}

void set_run_state(Run *run, void *memory, const int64_t *registers)
{
    run->registers = memcpy(memory, registers, run->register_count * sizeof(int64_t));
    run->buffers = memset(run->registers + run->register_count, 0, run->buffer_count * sizeof(Buffer));
    run->arena.gaps = (Span *)(run->buffers + run->buffer_count);
}

void free_buffers(Run *run)
{
    for (size_t i = 0; i < run->buffer_count; i++)
        if (run->buffers[i].owned)
            free_aligned(run->buffers[i].owned);
}

static bool fail(Run *run, int64_t error, int64_t a, int64_t b)
{
    run->arguments.failure = (Failure){error, {a, b}};
    return false;
}

static bool compute_size(Run *run, int opcode, int64_t *result, int64_t a, int64_t b)
{
    switch (opcode) {
    case CONTROL_add: return !__builtin_add_overflow(a, b, result) || fail(run, NO_MEMORY, a, b);
    case CONTROL_multiply:
        return !__builtin_mul_overflow(a, b, result) || fail(run, NO_MEMORY, a, b);
    case CONTROL_floor_divide:
        if (!b)
            return fail(run, DIVISION_BY_ZERO, a, b);
        *result = floor_quotient(a, b);
        return true;
    case CONTROL_maximum: *result = MAX(a, b); return true;
    case CONTROL_minimum: *result = MIN(a, b); return true;
    case CONTROL_reshaped: *result = a == -1 ? b : a; return true;
    default:
        *result = a == 1 ? b : a;
        return ((a == b || a == 1 || b == 1) && *result >= 0) || fail(run, BAD_SIZES, a, b);
    }
}

static bool allocate(Run *run, const int32_t *operand, bool is_dry)
{
    int64_t *r = run->registers, bytes = r[operand[2]];
    Buffer *buffer = run->buffers + r[operand[1]];
    bool lasts = r[operand[3]];
    if (bytes < 0 || bytes >> 48)
        return fail(run, NO_MEMORY, bytes, 0);
    buffer->span = lasts ? (Span){0} : reserve(&run->arena, bytes);
    char *memory = NULL;
    if (is_dry)
        return true;
    if (!lasts && buffer->span.offset + buffer->span.size <= run->arena.capacity)
        memory = run->arena.memory + buffer->span.offset;
    else if (!(memory = buffer->owned = allocate_aligned(bytes)))
        return fail(run, NO_MEMORY, bytes, 0);
    r[operand[0]] = (intptr_t)memory;
    return true;
}

static void release(Run *run, Buffer *buffer)
{
    give_back(&run->arena, buffer->span);
    if (buffer->owned)
        free_aligned(buffer->owned);
    buffer->owned = NULL;
}

/* The rounds of a loop that run side by side. */
typedef struct {
    Run *run;
    const int32_t *operand;
    size_t start;
    atomic_bool has_failed;
    Failure failure;
} Rounds;

/* A round has registers and scratch memory of its own, and ends before the loop's `next`. */
static void run_round(void *context, size_t index, int worker)
{
    enum { NEXT_WORDS = 5 };
    Rounds *rounds = context;
    const Run *outer = rounds->run;
    Run run = {outer->code, outer->registers[rounds->operand[2]] - NEXT_WORDS,
               .arguments = {.threads = 1, .failure.error = NO_MEMORY}, .start = rounds->start,
               .register_count = outer->register_count, .buffer_count = outer->buffer_count};
    void *state = malloc(run_state_bytes(&run));
    if (state) {
        set_run_state(&run, state, outer->registers);
        run.registers[rounds->operand[0]] = index;
        const size_t peak = measure(&run);
        run.arena.memory = allocate_aligned(peak);
        run.arena.capacity = run.arena.memory ? peak : 0;
        execute(&run);
        free_buffers(&run);
        free_aligned(run.arena.memory);
        free(state);
    }
    if (run.arguments.failure.error != NO_FAILURE && !atomic_exchange(&rounds->has_failed, true))
        rounds->failure = run.arguments.failure;
}

static void run_rounds(Run *run, const int32_t *operand, size_t start)
{
    Rounds rounds = {run, operand, start};
    const size_t count = run->registers[operand[1]];
    parallel((int)count, count, run_round, &rounds);
    if (interrupted())
        fail(run, STOPPED, 0, 0);
    else if (rounds.has_failed)
        run->arguments.failure = rounds.failure;
}

/* A dry run computes sizes and reserves memory. It takes each loop once, and stops at a size that
 * depends on data. */
INLINE void interpret(Run *run, const bool is_dry)
{
    int64_t *r = run->registers;
    Arguments *arguments = &run->arguments;
    arguments->registers = r;
    arguments->failure.error = NO_FAILURE;
    for (size_t at = run->start; at < run->length && arguments->failure.error == NO_FAILURE;) {
        const int32_t opcode = run->code[at], count = run->code[at + 1], *x = run->code + at + 2;
        at += 2 + count;
        switch (opcode) {
        case CONTROL_add ... CONTROL_reshaped:
            compute_size(run, opcode, r + x[0], r[x[1]], r[x[2]]);
            break;
        case CONTROL_load:
            if (is_dry)
                return;
            r[x[0]] = r[x[2]] == 4 ? *(int32_t *)(intptr_t)r[x[1]] : *(int64_t *)(intptr_t)r[x[1]];
            break;
        case CONTROL_require_equal:
        case CONTROL_require_at_least:
            if (opcode == CONTROL_require_equal ? r[x[1]] != r[x[2]] : r[x[1]] < r[x[2]])
                fail(run, r[x[0]], r[x[1]], r[x[2]]);
            break;
        case CONTROL_allocate: allocate(run, x, is_dry); break;
        case CONTROL_release: release(run, run->buffers + r[x[0]]); break;
        case CONTROL_loop:
            r[x[0]] = 0;
            at = r[x[1]] > 0 ? at : (size_t)r[x[2]];
            break;
        case CONTROL_share:
            r[x[0]] = 0;
            r[x[1]] = MAX(1, MIN(r[x[3]], MIN(arguments->threads, MAX_THREADS)));
            if (r[x[1]] > 1 && !is_dry) {
                run_rounds(run, x, at);
                at = r[x[2]];
            }
            break;
        case CONTROL_next: at = !is_dry && ++r[x[0]] < r[x[1]] ? (size_t)r[x[2]] : at; break;
        case CONTROL_commit:
            if (!is_dry && !finish_watching())
                fail(run, STOPPED, 0, 0);
            break;
        default:
            if (is_dry)
                break;
            arguments->operand = x;
            if (opcode != CONTROL_host)
                ENTRIES[opcode - CONTROLS].run(arguments);
            /* After an interrupt a kernel's results are garbage, which no later one may read. */
            if ((opcode == CONTROL_host && !run->host(run, count)) || interrupted())
                fail(run, STOPPED, 0, 0);
        }
    }
}

size_t measure(Run *run)
{
    interpret(run, true);
    size_t peak = run->arena.peak;
    run->arena.top = run->arena.peak = run->arena.gap_count = 0;
    return run->arguments.failure.error == NO_FAILURE ? peak : 0;
}

void execute(Run *run) { interpret(run, false); }
