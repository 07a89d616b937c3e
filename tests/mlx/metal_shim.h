// Enough of Metal to run a kernel's body on the CPU. Each lane of a SIMD group is a coroutine, and they take turns:
// so a lane that reaches a SIMD function waits there until all the others have.
#include <stddef.h>
#include <stdint.h>
#include <ucontext.h>

typedef unsigned int uint;
struct uint3 { uint x, y, z; };
struct Thread { uint3 in_grid, in_threadgroup; uint lane; };

namespace shim {
constexpr uint LANES = 32, STACK_BYTES = 1 << 16;
static ucontext_t scheduler, contexts[LANES];
static char stacks[LANES][STACK_BYTES];
static Thread group[LANES];
static void (*body)(Thread);
static uint lanes, lane, finished;
static float offered[LANES], shared[LANES];

static const float* exchange(float value) {
    offered[lane] = value;
    swapcontext(&contexts[lane], &scheduler);
    return shared;
}

static void enter() {
    body(group[lane]);
    ++finished;
}

// False if only some of the lanes reached a SIMD function.
static bool run_group() {
    for (lane = 0; lane < lanes; ++lane) {
        getcontext(&contexts[lane]);
        contexts[lane].uc_stack.ss_sp = stacks[lane];
        contexts[lane].uc_stack.ss_size = STACK_BYTES;
        contexts[lane].uc_link = &scheduler;
        makecontext(&contexts[lane], enter, 0);
    }
    for (finished = 0; !finished;) {
        for (lane = 0; lane < lanes; ++lane) swapcontext(&scheduler, &contexts[lane]);
        for (uint i = 0; i < LANES; ++i) shared[i] = i < lanes ? offered[i] : 0;
    }
    return finished == lanes;
}

// As dispatchThreads does: threadgroups at the grid's edge are cut short, and each 32 threads of one are a SIMD group.
static bool dispatch(uint3 grid, uint3 size, bool uses_simd, void (*kernel)(Thread)) {
    body = kernel;
    for (uint z0 = 0; z0 < grid.z; z0 += size.z)
    for (uint y0 = 0; y0 < grid.y; y0 += size.y)
    for (uint x0 = 0; x0 < grid.x; x0 += size.x) {
        Thread threads[1024];
        uint count = 0;
        for (uint z = 0; z < size.z && z0 + z < grid.z; ++z)
        for (uint y = 0; y < size.y && y0 + y < grid.y; ++y)
        for (uint x = 0; x < size.x && x0 + x < grid.x; ++x, ++count)
            threads[count] = {{x0 + x, y0 + y, z0 + z}, {x, y, z}, count % LANES};
        for (uint first = 0; first < count; first += LANES) {
            for (lanes = 0; lanes < LANES && first + lanes < count; ++lanes) group[lanes] = threads[first + lanes];
            if (!uses_simd) for (uint i = 0; i < lanes; ++i) body(group[i]);
            else if (!run_group()) return false;
        }
    }
    return true;
}
}  // namespace shim

static float simd_sum(float value) {
    const float* values = shim::exchange(value);
    float sum = 0;
    for (uint i = 0; i < shim::LANES; ++i) sum += values[i];
    return sum;
}

static float simd_shuffle_xor(float value, uint mask) { return shim::exchange(value)[shim::lane ^ mask]; }
