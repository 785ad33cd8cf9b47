/* One pool of workers for the process.
 *
 * The caller always works too, and takes over whatever the workers have not started. So a job
 * finishes even if no worker ever wakes, and a caller that finds the pool busy just works alone.
 */
#include "kernel.h"

int useful_threads(int threads, double work)
{
    double worthwhile = work / 400e3; /* about 10 microseconds each */
    return worthwhile < 1 ? 1 : (int)MIN(worthwhile, MIN(threads, MAX_THREADS));
}

/* The gate is one word: the job's number, how many threads it admits (none once it is closed),
 * and how many workers are inside. */
#define INSIDE(gate) ((gate) & 0xffff)
#define ADMITS(gate) ((int)((gate) >> 16 & 0xffff))
#define JOB(gate) ((gate) >> 32)

enum { TASKS_PER_LOOK = 8 };
enum { SPINS = 200, WORKER_PATIENCE_NS = 200000, CALLER_PATIENCE_NS = 3000000, NAP_NS = 50000 };

typedef struct {
    _Alignas(CACHE_LINE) atomic_size_t next; /* its share of the tasks is next..end-1 */
    size_t end;
    _Alignas(CACHE_LINE) atomic_bool asleep;
} Worker;

static struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t gate;
    Task task;
    void *context;
    uint64_t float_mode;
    Watch *watch;
    _Alignas(CACHE_LINE) atomic_bool busy;
    int started; /* worker 0 is the caller, so threads exist for 1..started */
    Worker workers[MAX_THREADS];
} team;

typedef struct {
    int spins;
    int64_t since;
} Wait;

/* Spins briefly, then gives way to other threads. False once it is time to sleep instead. */
static bool keep_waiting(Wait *wait, int64_t patience_ns)
{
    if (wait->spins < SPINS) {
        if (++wait->spins == SPINS)
            wait->since = now_ns();
        spin();
        return true;
    }
    yield_core();
    return now_ns() - wait->since < patience_ns;
}

/* Its own share first, which keeps the same data in the same core's cache from job to job. */
static void run_tasks(int me, int threads)
{
    for (int turn = 0; turn < threads; turn++) {
        Worker *owner = &team.workers[(me + turn) % threads];
        while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
            if (interrupted())
                return;
            size_t index = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed);
            if (index < owner->end)
                team.task(team.context, index, me);
        }
    }
}

static bool invites(uint64_t gate, int me, uint64_t done)
{
    return me < ADMITS(gate) && JOB(gate) != done;
}

static void sleep_until_invited(int me, uint64_t done)
{
    team.workers[me].asleep = true;
    if (!invites(team.gate, me, done))
        park(me);
    team.workers[me].asleep = false;
}

static void work(int me)
{
    /* glibc allocates a thread's locals at their first use, and aborts if it cannot. The first job
     * that this worker joins may be the one that has used up the memory. */
    follow_watch(NULL);
    uint64_t done = UINT64_MAX;
    for (Wait wait = {0};;) {
        uint64_t gate = team.gate;
        if (!invites(gate, me, done)) {
            if (!keep_waiting(&wait, WORKER_PATIENCE_NS)) {
                sleep_until_invited(me, done);
                wait = (Wait){0};
            }
        } else if (atomic_compare_exchange_weak(&team.gate, &gate, gate + 1)) {
            set_float_mode(team.float_mode);
            follow_watch(team.watch);
            run_tasks(me, ADMITS(gate));
            team.gate -= 1;
            done = JOB(gate);
            wait = (Wait){0};
        }
    }
}

/* A forked child inherits the bookkeeping but none of the threads. */
static void forget_workers(void)
{
    for (; team.started; team.started--)
        team.workers[team.started].asleep = false;
    team.gate = 0;
    team.busy = false;
}

__attribute__((constructor)) static void watch_forks(void) { call_after_fork(forget_workers); }

void parallel(int threads, size_t count, Task task, void *context)
{
    threads = (int)MIN((size_t)MIN(threads, MAX_THREADS), count);
    if (threads <= 1 || atomic_exchange(&team.busy, true)) {
        for (size_t index = 0; index < count; index++) {
            if (index % TASKS_PER_LOOK == 0 && interrupted())
                break;
            task(context, index, 0);
        }
        return;
    }
    while (team.started < threads - 1 && start_worker(team.started + 1, work))
        team.started++;
    team.task = task;
    team.context = context;
    team.float_mode = float_mode();
    team.watch = current_watch();
    for (int i = 0; i < threads; i++) {
        atomic_store_explicit(&team.workers[i].next, count * i / threads, memory_order_relaxed);
        team.workers[i].end = count * (i + 1) / threads;
    }
    uint64_t admission = (uint64_t)threads << 16;
    team.gate = (JOB(team.gate) + 1) << 32 | admission;
    for (int i = 1; i < threads && i <= team.started; i++)
        if (team.workers[i].asleep)
            unpark(i);
    run_tasks(0, threads);
    team.gate &= ~admission; /* not a subtraction: a fork may have cleared the gate */
    for (Wait wait = {0}; INSIDE(team.gate);)
        if (!keep_waiting(&wait, CALLER_PATIENCE_NS)) {
            interrupted(); /* the workers rely on the caller to ask */
            nap(NAP_NS);
        }
    team.busy = false;
}
