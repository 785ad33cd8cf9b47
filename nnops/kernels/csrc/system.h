/* All that the kernel asks of the operating system and of the CPU. No other file names either,
 * apart from the vector code of each instruction set. */
#ifndef NNOPS_SYSTEM_H
#define NNOPS_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64, MAX_THREADS = 256, WORKER_STACK_BYTES = 1 << 20 };

/* ---- system_posix.c and system_windows.c ---- */

/* Uninitialised and aligned to a cache line, or NULL. On Windows, free() cannot release it. */
__attribute__((malloc)) void *allocate_aligned(size_t bytes);
void free_aligned(void *memory);

int64_t now_ns(void);
/* Cheaper, and perhaps only as fine as the scheduler's tick. Not to be compared with `now_ns`. */
int64_t roughly_now_ns(void);

/* Both give this core to other threads: if any is ready, or for less than a second. */
void yield_core(void);
void nap(int32_t nanoseconds);

/* Runs `work(worker)` for good, on a new thread that takes no signals. False if there is none to
 * be had. `worker` is below MAX_THREADS. */
bool start_worker(int worker, void (*work)(int));
/* A worker calls the first to sleep until the second is called, which may have happened already. */
void park(int worker);
void unpark(int worker);

/* Has the child of each fork call `callback`. False if out of memory. */
bool call_after_fork(void (*callback)(void));

/* ---- system_cpu.c ---- */

/* On x86-64: whether the CPU has these and FMA, and the system saves their registers. */
bool has_avx2(void);
bool has_avx512(void);

/* This thread's rounding, and its treatment of denormals. */
uint64_t float_mode(void);
void set_float_mode(uint64_t mode);
/* Selects round-to-nearest with denormals kept, and returns the mode before. */
uint64_t enter_float_mode(void);

/* One turn of a loop that waits for another core. */
void spin(void);

#endif
