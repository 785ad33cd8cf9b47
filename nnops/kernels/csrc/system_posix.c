/* system.h on Linux, macOS and other POSIX systems. */
#include "system.h"

#ifndef _WIN32
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#endif

/* Not posix_memalign: glibc's cannot reuse a freed block for another of the same size, so the
 * heap grows by several of a step's outputs. The byte before the block says where malloc's starts. */
void *allocate_aligned(size_t bytes)
{
    unsigned char *start = bytes <= SIZE_MAX - CACHE_LINE ? malloc(bytes + CACHE_LINE) : NULL;
    if (!start)
        return NULL;
    unsigned char *memory = start + CACHE_LINE - (uintptr_t)start % CACHE_LINE;
    memory[-1] = (unsigned char)(memory - start);
    ASAN_POISON_MEMORY_REGION(memory + bytes, start + CACHE_LINE - memory);
#ifdef MADV_HUGEPAGE
    const size_t huge_page = 2 << 20;
    if (bytes >= 2 * huge_page) /* as NumPy does: far fewer page faults and TLB misses */
        madvise(memory + -(uintptr_t)memory % huge_page, bytes - huge_page, MADV_HUGEPAGE);
#endif
    return memory;
}

void free_aligned(void *memory)
{
    if (memory)
        free((unsigned char *)memory - ((unsigned char *)memory)[-1]);
}

static int64_t read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

int64_t now_ns(void) { return read_clock(CLOCK_MONOTONIC); }

int64_t roughly_now_ns(void)
{
#if defined(CLOCK_MONOTONIC_COARSE)
    return read_clock(CLOCK_MONOTONIC_COARSE);
#elif defined(CLOCK_MONOTONIC_RAW_APPROX)
    return read_clock(CLOCK_MONOTONIC_RAW_APPROX);
#else
    return now_ns();
#endif
}

void yield_core(void) { sched_yield(); }
void nap(int32_t nanoseconds) { nanosleep(&(struct timespec){.tv_nsec = nanoseconds}, NULL); }

static struct Thread {
    _Alignas(CACHE_LINE) pthread_mutex_t mutex;
    pthread_cond_t wake;
    bool is_unparked;
    void (*work)(int);
} threads[MAX_THREADS];

static void *run_thread(void *argument)
{
    struct Thread *thread = argument;
    thread->work((int)(thread - threads));
    return NULL;
}

bool start_worker(int worker, void (*work)(int))
{
    threads[worker] = (struct Thread){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, false, work};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES); /* some systems' default is too small */
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* the new thread inherits the mask */
    pthread_t unused;
    const bool is_started = !pthread_create(&unused, &attributes, run_thread, threads + worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return is_started;
}

void park(int worker)
{
    struct Thread *thread = threads + worker;
    pthread_mutex_lock(&thread->mutex);
    while (!thread->is_unparked)
        pthread_cond_wait(&thread->wake, &thread->mutex);
    thread->is_unparked = false;
    pthread_mutex_unlock(&thread->mutex);
}

void unpark(int worker)
{
    struct Thread *thread = threads + worker;
    pthread_mutex_lock(&thread->mutex);
    thread->is_unparked = true;
    pthread_mutex_unlock(&thread->mutex);
    pthread_cond_signal(&thread->wake);
}

bool call_after_fork(void (*callback)(void)) { return !pthread_atfork(NULL, NULL, callback); }
#endif
