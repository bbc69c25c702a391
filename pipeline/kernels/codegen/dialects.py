"""One kernel text serves CUDA C++ and OpenCL C 1.2, behind the prelude of either.

Compilers may not contract a product and a sum into one rounding. The two may belong to different
nodes, and `x * x - x * x` would not be 0. Inner loops ask for it, by `multiply_add`.
"""

from collections.abc import Iterable

from stageline.pipeline.kernels.program import Kernel

CUDA = r"""
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)
#define INLINE static __device__ __forceinline__
#define GLOBAL
#define LOCAL __shared__
#define BARRIER __syncthreads()
#define GROUP ((int)blockIdx.x)
#define THREAD ((int)threadIdx.x)
#define VECTORIZE
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
typedef long long i64;
typedef unsigned long long u64;

// The few things that kernels use of OpenCL's own: float16 as a way to store, and two vector types.
#define half unsigned short
#ifdef __CUDA_ARCH__
INLINE float widen(half h) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }
INLINE half narrow(float f) { half h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h; }
#endif
#define vload_half(i, from) widen((from)[i])
#define vstore_half(x, i, to) ((to)[i] = narrow(x))
// Unlike OpenCL's, these two need an address that is aligned for all four.
INLINE float4 vload4(int i, const float* from) { return ((const float4*)from)[i]; }
INLINE float4 vload_half4(int i, const half* from) {
    const u64 bits = ((const u64*)from)[i];
    return {widen(bits), widen(bits >> 16), widen(bits >> 32), widen(bits >> 48)};
}
#define LANES _Pragma("unroll") for (int i = 0; i < 16; i++)
struct float16 { float lane[16]; };
INLINE float16 spread(float x) { float16 v; LANES v.lane[i] = x; return v; }
INLINE float16 vload16(int, const float* from) { float16 v; LANES v.lane[i] = from[i]; return v; }
INLINE void vstore16(float16 v, int, float* to) { LANES to[i] = v.lane[i]; }
INLINE float16 operator*(float16 a, float16 b) { LANES a.lane[i] *= b.lane[i]; return a; }
#define multiply_add fmaf
INLINE float16 multiply_add16(float16 a, float16 b, float16 c) {
    LANES c.lane[i] = fmaf(a.lane[i], b.lane[i], c.lane[i]);
    return c;
}
"""

_OPENCL = r"""
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1)))
#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define GROUP ((int)get_group_id(0))
#define spread(x) ((float16)(x))
typedef long i64;
typedef unsigned long u64;

// Not `fma`, which a device that lacks the instruction has to emulate.
#pragma OPENCL FP_CONTRACT ON
INLINE float multiply_add(float a, float b, float c) { return a * b + c; }
INLINE float16 multiply_add16(float16 a, float16 b, float16 c) { return a * b + c; }
"""

OPENCL = rf"""{_OPENCL}
#define LOCAL __local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define THREAD ((int)get_local_id(0))
#define VECTORIZE
#pragma OPENCL FP_CONTRACT OFF
"""

# No launch reads what it writes, which is what `assume_safety` promises. PoCL's own erf and tanh
# branch, and take thirty times as long as these, which are within 1e-6 of the true value.
OPENCL_SERIAL = rf"""{_OPENCL}
#define LOCAL
#define BARRIER
#define THREAD 0
#define VECTORIZE _Pragma("clang loop vectorize(assume_safety) interleave_count(2)")

INLINE float8 multiply_add8(float8 a, float8 b, float8 c) {{ return a * b + c; }}
INLINE float straight_erf(float x) {{
    const float s = x * x, t = 1.0f / (1.0f + 0.3275911f * fabs(x));
    const float series = 1 + s * (-1.0f / 3 + s * (0.1f + s * (-1.0f / 42 + s * (1.0f / 216))));
    const float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f
        + t * (-1.453152027f + t * 1.061405429f))));  // Abramowitz and Stegun, 7.1.26
    return s < 0.2f ? 1.128379167f * x * series : copysign(1.0f - tail * exp(-min(s, 40.0f)), x);
}}
INLINE float straight_tanh(float x) {{
    const float s = x * x;
    const float series = 1 + s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * 0.0211f)));
    return s < 0.1f ? x * series : copysign(1.0f - 2.0f / (exp(2 * fabs(x)) + 1.0f), x);
}}
#undef erf
#undef tanh
#define erf straight_erf
#define tanh straight_tanh
#pragma OPENCL FP_CONTRACT OFF
"""

_SHARED = """
#define UNROLL _Pragma("unroll")
// The i-th signed number of so many bits in a word.
#define CODE(word, i, bits) ((int)((word) << (32 - (bits) - (i) * (bits))) >> (32 - (bits)))
INLINE float round_to_half(float x) {
    unsigned short bits;
    vstore_half(x, 0, (half*)&bits);
    return vload_half(0, (half*)&bits);
}
"""


def module_text(prelude: str, kernels: Iterable[Kernel]) -> str:
    kernels = list(kernels)
    functions = dict.fromkeys(text for kernel in kernels for text in kernel.functions)
    return "\n".join([prelude, _SHARED, *functions, *(kernel.text for kernel in kernels)])
