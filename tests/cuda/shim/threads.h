// Runs a block's threads as fibers. Each runs until it must wait for others, so threads get as far out of step as the
// hardware ever allows. Some launches run them in ascending order and others in descending order. Both help to expose a
// missing barrier.

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "fibers.h"

struct Dimensions {
    unsigned x, y, z;
};
static Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr unsigned MAX_THREADS = 1024;

static void require(bool holds, const char *otherwise) {
    if (!holds) fprintf(stderr, "shim: %s\n", otherwise), abort();
}

// The dynamic shared memory. It is filled with NaN before each block runs.
alignas(1024) static char shared[228 << 10];
static unsigned shared_bytes;
static bool has_awaited_kernels;

struct Meeting {
    unsigned arrived, round;
};

struct Fiber {
    Context context;
    bool is_made, is_done;
    // The fiber is blocked while `meeting` is still in `round`.
    const Meeting *meeting;
    unsigned round;
};

static Fiber fibers[MAX_THREADS];
static Meeting of_block, of_warps[MAX_THREADS / 32];
static Context scheduler;
static void (*body)(const void *);
static const void *arguments;

static inline void pause() { switch_context(&fibers[threadIdx.x].context, &scheduler); }

static void await_round(const Meeting &meeting) {
    fibers[threadIdx.x].meeting = &meeting, fibers[threadIdx.x].round = meeting.round;
    pause();
}

// A barrier for `count` threads. The last to arrive calls `then` before any of them continues.
template <typename Then> static void meet(Meeting &meeting, unsigned count, Then then) {
    if (++meeting.arrived == count) {
        then();
        meeting.arrived = 0, meeting.round++;
        return;
    }
    await_round(meeting);
}

static void fiber_main() {
    for (;;) {
        body(arguments);
        fibers[threadIdx.x].is_done = true;
        pause();
    }
}

static inline void resume(Fiber &fiber) {
    if (!fiber.is_made) begin_context(fiber.context, fiber_main), fiber.is_made = true;
    switch_context(&scheduler, &fiber.context);
}

static void run_block(bool backwards) {
    memset(shared, 0xff, shared_bytes);
    for (unsigned thread = 0; thread < blockDim.x; thread++) fibers[thread].is_done = false, fibers[thread].meeting = nullptr;
    for (unsigned left = blockDim.x; left > 0;) {
        bool has_moved = false;
        for (unsigned turn = 0; turn < blockDim.x;) {
            // One warp goes as far as it can before the next begins.
            bool warp_has_moved = false;
            for (unsigned end = turn + 32; turn < end; turn++) {
                Fiber &fiber = fibers[threadIdx.x = backwards ? blockDim.x - 1 - turn : turn];
                if (fiber.is_done || (fiber.meeting && fiber.meeting->round == fiber.round)) continue;
                resume(fiber);
                left -= fiber.is_done, has_moved = warp_has_moved = true;
            }
            if (warp_has_moved) turn -= 32;
        }
        require(has_moved, "some threads wait for others that will never come");
    }
}

static void run_grid(void (*kernel)(const void *), const void *given, const unsigned *grid, unsigned threads, unsigned bytes) {
    static unsigned launches;
    // We hash the launch count instead of alternating, since a step may have an even number of launches. Each kernel
    // would then always run in the same order.
    const bool backwards = (launches++ * 2654435761u) >> 31;
    body = kernel, arguments = given, blockDim = {threads, 1, 1}, gridDim = {grid[0], grid[1], grid[2]};
    shared_bytes = bytes, has_awaited_kernels = false;
    for (unsigned z = 0; z < grid[2]; z++) {
        for (unsigned y = 0; y < grid[1]; y++) {
            for (unsigned x = 0; x < grid[0]; x++) blockIdx = {x, y, z}, run_block(backwards);
        }
    }
    require(has_awaited_kernels, "a kernel ended without waiting for those before it");
}

}  // namespace shim
