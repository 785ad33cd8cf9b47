/* Stopping a long call. Its caller asks now and then whether to go on; workers read the answer. */
#include "kernel.h"

enum { GRACE_NS = 15000000, PAUSE_NS = 2000000 };

static _Thread_local struct {
    Watch *watch;
    bool is_worker;
} here;

static void ask_again_later(Watch *watch)
{
    atomic_store_explicit(&watch->due, roughly_now_ns() + watch->interval_ns, memory_order_relaxed);
}

void start_watch(Watch *watch)
{
    ask_again_later(watch);
    watch->outer = here.watch;
    here.watch = watch;
}

void end_watch(const Watch *watch) { here.watch = watch->outer; }

bool finish_watching(void)
{
    const bool goes_on = !interrupted();
    here.watch = NULL;
    return goes_on;
}

Watch *current_watch(void) { return here.watch; }

void follow_watch(Watch *watch)
{
    here.watch = watch;
    here.is_worker = true;
}

bool interrupted(void)
{
    Watch *watch = here.watch;
    if (!watch)
        return false;
    if (here.is_worker) {
        /* With more threads than cores, the caller may need this one's core to ask in time. */
        while (!watch->stopped && roughly_now_ns() > watch->due + GRACE_NS)
            nap(PAUSE_NS);
    } else if (!watch->stopped && roughly_now_ns() >= watch->due) {
        watch->stopped = watch->should_stop(watch->context);
        ask_again_later(watch);
    }
    return watch->stopped;
}

void clear(float *x, size_t count)
{
    EACH_SPAN(first, last, count)
        memset(x + first, 0, (last - first) * sizeof(float));
}
