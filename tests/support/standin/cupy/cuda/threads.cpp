// Runs CUDA kernels on the CPU. Each thread of a block is a fiber, which yields at a barrier.
#undef _FORTIFY_SOURCE  // which forbids jumps between stacks
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>
#include <utility>

// These two would come from <algorithm>, which takes longer to compile than most kernels.
template <class T> static T max(T a, T b) { return a < b ? b : a; }
template <class T> static T min(T a, T b) { return b < a ? b : a; }

struct alignas(16) float4 { float x, y, z, w; };

static struct { unsigned x; } blockIdx, threadIdx;
static jmp_buf scheduler, fibers[256];
static unsigned fiber_count;
static char stacks[256][16384];
static bool finished[256];
static const long* arguments;
static void (*kernel)();

// Unlike swapcontext, this makes no system call.
static void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
static void __syncthreads() { jump(fibers[threadIdx.x], scheduler); }

static float widen(unsigned short bits) { _Float16 h; memcpy(&h, &bits, 2); return h; }
static unsigned short narrow(_Float16 h) { unsigned short bits; memcpy(&bits, &h, 2); return bits; }

template <class... Types, size_t... I>
static void call(void (*function)(Types...), std::index_sequence<I...>) {
    function(*(Types*)&arguments[I]...);
}
template <class... Types> static void call(void (*function)(Types...)) {
    call(function, std::index_sequence_for<Types...>());
}
template <class... Types> constexpr int bytes(void (*)(Types...)) { return (sizeof(Types) + ...); }

static void thread() {
    kernel();
    finished[threadIdx.x] = true;
}

// A fiber runs its thread of every block, and waits at a barrier in between.
static void add_fiber() {
    static ucontext_t start;
    threadIdx.x = fiber_count++;
    getcontext(&start);
    start.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&start, +[] { for (;; thread()) __syncthreads(); }, 0);
    if (!_setjmp(scheduler)) setcontext(&start);
}

static void launch(unsigned blocks, unsigned threads, bool has_barriers) {
    while (has_barriers && fiber_count < threads) add_fiber();
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        memset(finished, 0, threads);
        for (bool waiting = true; waiting;) {
            waiting = false;
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
                if (!has_barriers) thread();
                else if (!finished[threadIdx.x]) jump(scheduler, fibers[threadIdx.x]);
                waiting |= !finished[threadIdx.x];
            }
        }
    }
}

#define EXPORT(name, threads, has_barriers)                               \
    extern "C" const int name##_needs[] = {threads, bytes(name)};         \
    extern "C" void name##_launch(unsigned blocks, const long* packed) {  \
        arguments = packed;                                               \
        kernel = [] { call(name); };                                      \
        launch(blocks, threads, has_barriers);                            \
    }
