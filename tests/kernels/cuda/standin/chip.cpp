// An emulated GPU, as a process that takes commands on its standard input. See chip.py.
//
// Device memory is the AddressSanitizer's heap, and a thread is a fiber. The schedule is as unkind as
// CUDA permits: a warp runs as far as it can before the next one starts, and every other launch takes
// blocks, warps and lanes in reverse. New memory, global or shared, is full of NaN.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "chip.h"

dim3 gridDim, blockDim, blockIdx, threadIdx;

enum { WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 128 << 10 };
enum State { RUNNING, AT_WARP, AT_BLOCK, DONE };

struct Thread {
    void *context[5];
    bool has_stack;
    State state;
    const void *site;
    dim3 index;
    unsigned meetings;
};

static Thread threads[MAX_THREADS], *warp, *current;
static unsigned lanes_passed = WARP;
static Offer offers[MAX_THREADS / WARP][2][WARP];  // two sets: a lane may be one meeting ahead
static void *scheduler[5];
static const KernelEntry *kernel;
static char arguments[4096];
static bool backwards;

[[noreturn]] static void fail(const char *problem) {
    fprintf(stderr, "%s, in block (%u, %u, %u)\n", problem, blockIdx.x, blockIdx.y, blockIdx.z);
    _Exit(1);
}

// Unlike swapcontext, these built-ins make no system call. They must be in different functions.
[[gnu::noipa]] static void jump(void **to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] static void transfer(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

static unsigned in_order(unsigned turn, unsigned count) { return backwards ? count - 1 - turn : turn; }

// To the warp's next lane that is not done, or after its last to the scheduler.
static void pass_on(void **from) {
    while (lanes_passed < WARP) {
        current = warp + in_order(lanes_passed++, WARP);
        if (current->state == DONE) continue;
        threadIdx = current->index;
        return transfer(from, current->context);
    }
    if (from != scheduler) transfer(from, scheduler);
}

static void pause(State state, const void *site) {
    current->state = state;
    current->site = site;
    pass_on(current->context);
}

unsigned lane_number() { return (current - threads) % WARP; }
void meet_block(const void *site) { pause(AT_BLOCK, site); }

const Offer *meet_warp(const void *site, Offer offer) {
    Offer *all = offers[(current - threads) / WARP][current->meetings++ % 2];
    all[lane_number()] = offer;
    pause(AT_WARP, site);
    return all;
}

static void thread_main() {
    for (;;) {
        pause(DONE, nullptr);
        kernel->run(arguments);
    }
}

[[gnu::noipa]] static void give_stack(Thread *thread) {
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, thread_main, 0);
    thread->has_stack = true;
    current = thread;
    if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

static dim3 index_in(dim3 size, unsigned n) { return {n % size.x, n / size.x % size.y, n / size.x / size.y}; }

// Until each of its lanes is done or waits for the block.
static void run_warp(Thread *lanes) {
    for (;;) {
        warp = lanes, lanes_passed = 0;
        pass_on(scheduler);
        int meeting = 0;
        for (int lane = 0; lane < WARP; lane++) meeting += lanes[lane].state == AT_WARP;
        if (!meeting) return;
        for (int lane = 0; lane < WARP; lane++)
            if (meeting < WARP || lanes[lane].site != lanes[0].site) fail("a warp diverged at a shuffle or an mma");
    }
}

static void run_block(unsigned size) {
    // Not by memset, which would be stopped at the sanitizer's gaps between the arrays.
    for (volatile uint64_t *word = kernel->shared_begin; word < kernel->shared_end; word++) *word = ~0ull;
    for (unsigned n = 0; n < size; n++) {
        if (!threads[n].has_stack) give_stack(threads + n);
        threads[n].state = RUNNING;
        threads[n].meetings = 0;
        threads[n].index = index_in(blockDim, n);
    }
    do {
        for (unsigned turn = 0; turn < size / WARP; turn++) run_warp(threads + WARP * in_order(turn, size / WARP));
        for (unsigned n = 0; n < size; n++)
            if (threads[n].site != threads[0].site) fail("a block diverged at a barrier");
    } while (threads[0].state != DONE);
}

static void receive(void *place, size_t bytes) {
    if (fread(place, 1, bytes, stdin) != bytes) _Exit(0);
}

static void launch(const KernelEntry *entry, size_t argument_bytes) {
    kernel = entry;
    if (argument_bytes != entry->argument_bytes) fail("the arguments are not the size of the parameters");
    receive(&gridDim, sizeof gridDim);
    receive(&blockDim, sizeof blockDim);
    receive(arguments, argument_bytes);
    backwards = !backwards;
    const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
    for (unsigned turn = 0; turn < blocks; turn++) {
        blockIdx = index_in(gridDim, in_order(turn, blocks));
        run_block(blockDim.x * blockDim.y * blockDim.z);
    }
}

static void *allocate(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, 256, bytes) ? nullptr : memset(memory, ~0, bytes);
}

static void *load(size_t path_bytes) {
    char path[4096] = {};
    receive(path, path_bytes);
    void *library = dlopen(path, RTLD_NOW);
    if (!library) fail(dlerror());
    return dlsym(library, "entry");
}

int main() {
    enum Verb : uint64_t { ALLOCATE, FREE, WRITE, READ, LOAD, LAUNCH };
    for (;;) {
        struct {
            Verb verb;
            void *address;
            uint64_t bytes;
        } command;
        receive(&command, sizeof command);
        void *answer = nullptr;
        switch (command.verb) {
        case ALLOCATE: answer = allocate(command.bytes); break;
        case FREE: free(command.address); break;
        case WRITE: receive(command.address, command.bytes); break;
        case READ: fwrite(command.address, 1, command.bytes, stdout); break;
        case LOAD: answer = load(command.bytes); break;
        case LAUNCH: launch(static_cast<KernelEntry *>(command.address), command.bytes); break;
        }
        fwrite(&answer, sizeof answer, 1, stdout);
        fflush(stdout);
    }
}
