/* One pool of workers for the process, and the floating-point mode that they work in.
 *
 * The caller always works too, and takes over whatever the workers have not started. So a job
 * finishes even if no worker ever wakes, and a caller that finds the pool busy just works alone.
 */
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include "kernel.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
enum { IEEE_MODE = 0x1f80 };
static uint64_t float_mode(void) { return _mm_getcsr(); }
void restore_float_mode(uint64_t mode) { _mm_setcsr(mode & 0xffff); }
static void relax(void) { _mm_pause(); }
#elif defined(__aarch64__)
enum { IEEE_MODE = 0 };
static uint64_t float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void restore_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void relax(void) { __asm__ volatile("yield"); }
#else
enum { IEEE_MODE = FE_TONEAREST };
static uint64_t float_mode(void) { return (uint64_t)fegetround(); }
void restore_float_mode(uint64_t mode) { fesetround((int)mode); }
static void relax(void) {}
#endif

uint64_t enter_float_mode(void)
{
    uint64_t before = float_mode();
    restore_float_mode(IEEE_MODE);
    return before;
}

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
enum { SPINS = 200, WORKER_PATIENCE_NS = 200000, CALLER_PATIENCE_NS = 3000000 };

typedef struct {
    _Alignas(64) atomic_size_t next; /* its share of the tasks is next..end-1 */
    size_t end;
    _Alignas(64) atomic_bool asleep;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
} Worker;

static struct {
    _Alignas(64) _Atomic uint64_t gate;
    Task task;
    void *context;
    uint64_t float_mode;
    Watch *watch;
    _Alignas(64) atomic_bool busy;
    int started; /* worker 0 is the caller, so threads exist for 1..started */
    Worker workers[MAX_THREADS];
} team;

static int64_t now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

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
        relax();
        return true;
    }
    sched_yield();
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
    Worker *worker = &team.workers[me];
    pthread_mutex_lock(&worker->mutex);
    worker->asleep = true;
    if (!invites(team.gate, me, done))
        pthread_cond_wait(&worker->wake, &worker->mutex);
    worker->asleep = false;
    pthread_mutex_unlock(&worker->mutex);
}

static void *work(void *argument)
{
    int me = (int)(intptr_t)argument;
    uint64_t done = UINT64_MAX;
    for (Wait wait = {0};;) {
        uint64_t gate = team.gate;
        if (!invites(gate, me, done)) {
            if (!keep_waiting(&wait, WORKER_PATIENCE_NS)) {
                sleep_until_invited(me, done);
                wait = (Wait){0};
            }
        } else if (atomic_compare_exchange_weak(&team.gate, &gate, gate + 1)) {
            restore_float_mode(team.float_mode);
            follow_watch(team.watch);
            run_tasks(me, ADMITS(gate));
            team.gate -= 1;
            done = JOB(gate);
            wait = (Wait){0};
        }
    }
    return NULL;
}

/* A forked child inherits the bookkeeping but none of the threads. */
static void forget_workers(void)
{
    team.started = 0;
    team.gate = 0;
    team.busy = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_workers);
}

static void start_workers(int wanted)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 20); /* some systems' default is too small */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* signals belong to the host's threads */
    while (team.started < wanted) {
        intptr_t index = team.started + 1;
        Worker *worker = &team.workers[index];
        worker->asleep = false;
        pthread_mutex_init(&worker->mutex, NULL);
        pthread_cond_init(&worker->wake, NULL);
        pthread_t thread;
        if (pthread_create(&thread, &attributes, work, (void *)index))
            break;
        pthread_detach(thread);
        team.started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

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
    if (team.started < threads - 1)
        start_workers(threads - 1);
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
    for (int i = 1; i < threads && i <= team.started; i++) {
        Worker *worker = &team.workers[i];
        if (worker->asleep) {
            pthread_mutex_lock(&worker->mutex);
            pthread_mutex_unlock(&worker->mutex);
            pthread_cond_signal(&worker->wake);
        }
    }
    run_tasks(0, threads);
    team.gate &= ~admission; /* not a subtraction: a fork may have cleared the gate */
    for (Wait wait = {0}; INSIDE(team.gate);)
        if (!keep_waiting(&wait, CALLER_PATIENCE_NS)) {
            interrupted(); /* the workers rely on the caller to ask */
            nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
        }
    team.busy = false;
}
