// Runs one CUDA kernel on the CPU. Each thread of a block is a fiber, which yields at a barrier.
#include <math.h>
#include <ucontext.h>
#include <utility>

static struct { unsigned x; } blockIdx, threadIdx;
static ucontext_t scheduler, fibers[1024];
static char stacks[1024][16384];
static bool finished[1024];
static const long* arguments;

#define __global__
#define __shared__ static
static void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }

KERNEL_TEXT

template <class... Types, size_t... I>
static void call(void (*kernel)(Types...), std::index_sequence<I...>) {
    kernel(*(Types*)&arguments[I]...);
}
template <class... Types> static void call(void (*kernel)(Types...)) {
    call(kernel, std::index_sequence_for<Types...>());
}
template <class... Types> static int size(void (*)(Types...)) { return (sizeof(Types) + ...); }

static void thread() {
    call(run);
    finished[threadIdx.x] = true;
}

extern "C" int bytes() { return size(run); }

extern "C" void launch(unsigned blocks, unsigned threads, const long* packed) {
    arguments = packed;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (unsigned t = 0; t < threads; t++) {
            finished[t] = false;
            getcontext(&fibers[t]);
            fibers[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
            fibers[t].uc_link = &scheduler;
            makecontext(&fibers[t], thread, 0);
        }
        for (bool waiting = true; waiting;) {
            waiting = false;
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
                if (!finished[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
                waiting |= !finished[threadIdx.x];
            }
        }
    }
}
