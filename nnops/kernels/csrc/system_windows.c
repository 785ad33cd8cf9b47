/* system.h on Windows, which has no fork, and which gives Ctrl-C a thread of its own. */
#include "system.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

void *allocate_aligned(size_t bytes) { return _aligned_malloc(bytes ? bytes : 1, CACHE_LINE); }
void free_aligned(void *memory) { _aligned_free(memory); }

int64_t now_ns(void)
{
    LARGE_INTEGER ticks, each_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&each_second);
    return (int64_t)(1e9 * ticks.QuadPart / each_second.QuadPart);
}

int64_t roughly_now_ns(void) { return (int64_t)GetTickCount64() * 1000000; }

void yield_core(void) { SwitchToThread(); }

/* Rounded down, since even Sleep(1) may take 16 ms. Sleep(0) only yields. */
void nap(int32_t nanoseconds) { Sleep(nanoseconds / 1000000); }

static struct Thread {
    HANDLE wake;
    void (*work)(int);
} threads[MAX_THREADS];

static DWORD WINAPI run_thread(void *argument)
{
    struct Thread *thread = argument;
    thread->work((int)(thread - threads));
    return 0;
}

bool start_worker(int worker, void (*work)(int))
{
    struct Thread *thread = threads + worker;
    if (!thread->wake && !(thread->wake = CreateEventW(NULL, FALSE, FALSE, NULL)))
        return false;
    thread->work = work;
    HANDLE handle = CreateThread(NULL, WORKER_STACK_BYTES, run_thread, thread,
                                 STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (handle)
        CloseHandle(handle);
    return handle != NULL;
}

void park(int worker) { WaitForSingleObject(threads[worker].wake, INFINITE); }
void unpark(int worker) { SetEvent(threads[worker].wake); }

bool call_after_fork(void (*callback)(void)) { return true; }
#endif
