// The thread pool, which walks a list of instructions in one call.
//
// There is no barrier. Threads claim tasks from a counter, and whichever finishes an instruction's
// last task opens the next instruction. A thread that the OS has set aside delays the others only
// if it holds a task, so the pool degrades gently when other processes share its cores.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernel.h"

enum { SPINS_BEFORE_YIELD = 256, IDLE_NS_BEFORE_PARKING = 1000000 };

typedef struct {
    // Each has its own cache line, so that threads which wait for a task do not slow those that finish one.
    _Alignas(128) atomic_int unclaimed;  // below 0 if several threads reached for the last
    _Alignas(128) atomic_int unfinished;

    // Written only between instructions, and read only by the holder of a task.
    _Alignas(128) int tasks;
    const instruction *current, *end;
    step step;
    int rows, wanted;

    _Alignas(128) atomic_bool running, closing;
    atomic_int parked;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int workers;
    pthread_t *threads;
} pool;

static void wait_a_moment(int *spins) {
    if (*spins >= SPINS_BEFORE_YIELD) {
        sched_yield();
        return;
    }
    ++*spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static long long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// Offer the next instruction that is worth sharing; run those before it here.
static void open_from(pool *pool, const instruction *next) {
    for (; next < pool->end; next++) {
        if (next->is_in_head && !pool->wanted) continue;
        pool->step.rows = next->is_in_head ? pool->wanted : pool->rows;
        pool->step.is_in_head = next->is_in_head;
        int tasks = next->kernel->count_tasks(next->args, &pool->step);
        if (tasks > 1 && pool->workers) {
            pool->current = next;
            pool->tasks = tasks;
            atomic_store_explicit(&pool->unfinished, tasks, memory_order_relaxed);
            atomic_store_explicit(&pool->unclaimed, tasks, memory_order_release);
            return;
        }
        for (int task = 0; task < tasks; task++) next->kernel->run_task(next->args, &pool->step, task);
    }
    atomic_store(&pool->running, false);
}

// A claim never has to be tried again, however many threads make one at once. It is for whichever instruction is open.
static bool try_task(pool *pool) {
    const int unclaimed = atomic_load(&pool->unclaimed) > 0 ? atomic_fetch_sub(&pool->unclaimed, 1) : 0;
    if (unclaimed <= 0) return false;

    const instruction *current = pool->current;
    current->kernel->run_task(current->args, &pool->step, pool->tasks - unclaimed);
    if (atomic_fetch_sub(&pool->unfinished, 1) == 1) open_from(pool, current + 1);
    return true;
}

static void work_while_running(pool *pool) {
    for (int spins = 0; atomic_load(&pool->running);) {
        if (try_task(pool))
            spins = 0;
        else
            wait_a_moment(&spins);
    }
}

static bool is_idle(pool *pool) { return !atomic_load(&pool->running) && !atomic_load(&pool->closing); }

// Stay awake across the short gap between two decode steps; sleep through anything longer.
static void wait_for_work(pool *pool) {
    long long deadline = now_ns() + IDLE_NS_BEFORE_PARKING;
    while (is_idle(pool) && now_ns() < deadline) sched_yield();
    if (!is_idle(pool)) return;
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->parked, 1);
    while (is_idle(pool)) pthread_cond_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->parked, 1);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_workers(pool *pool) {
    if (!atomic_load(&pool->parked)) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

static void *worker_main(void *argument) {
    pool *pool = argument;
    while (!atomic_load(&pool->closing)) {
        work_while_running(pool);
        wait_for_work(pool);
    }
    return NULL;
}

// `threads` counts the caller of gr_run. If the OS refuses some, the pool works with fewer.
EXPORT pool *gr_pool_open(int threads) {
    pool *pool = aligned_alloc(128, sizeof *pool);
    if (!pool) return NULL;
    memset(pool, 0, sizeof *pool);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->threads = calloc(threads, sizeof *pool->threads);
    while (pool->threads && pool->workers < threads - 1 &&
           !pthread_create(&pool->threads[pool->workers], NULL, worker_main, pool))
        pool->workers++;
    return pool;
}

EXPORT void gr_pool_close(pool *pool) {
    atomic_store(&pool->closing, true);
    wake_workers(pool);
    for (int i = 0; i < pool->workers; i++) pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool->threads);
    free(pool);
}

// One caller at a time.
EXPORT void gr_run(pool *pool, const instruction *program, int length, const char *records, int64_t record_bytes,
                   int rows, int segments, int wanted, bool in_streams) {
    pool->step = (step){records, record_bytes, rows, segments, pool->workers + 1, in_streams, false};
    pool->rows = rows;
    pool->wanted = wanted;
    pool->end = program + length;
    atomic_store(&pool->running, true);
    wake_workers(pool);
    open_from(pool, program);
    work_while_running(pool);
}
