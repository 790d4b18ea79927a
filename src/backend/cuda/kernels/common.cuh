// Arithmetic and reductions that all kernels share. A multiply and an add are fused only where the code calls `fmaf`.

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu, NONE = 0xffffffffu, PAGE_TOKENS = 16;
constexpr float LOG2_E = 1.44269502f;
#define INFINITE __uint_as_float(0x7f800000u)

// Lets the next kernel launch early, then waits for earlier kernels to finish.
DEVICE void grid_dependency_sync() { admit_next_kernel(), await_earlier_kernels(); }

// Returns the residuals of rounding two floats to the f16 `pair`, also as f16. A rounded value and its residual
// together have 22 bits of precision.
DEVICE u32 rest_of_pair(u32 pair, float first, float second) {
    return narrow_pair(first - widen_f16((u16)pair), second - widen_f16((u16)(pair >> 16)));
}

// Clamps `value` to [-limit, limit]. NaN stays NaN.
DEVICE float within(float value, float limit) { return value > limit ? limit : value < -limit ? -limit : value; }

// Computes exp with exactly the operations of the CPU kernels.
DEVICE float exponential(float x) {
    if (x < -87.0f) return 0.0f;
    // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
    const float rounder = 12582912.0f + 127.0f, ln_2 = 0.693147182f, ln_2_low = -1.90465421e-9f;
    const float clamped = x > 88.0f ? 88.0f : x;
    const float rounded = fmaf(clamped, 1.44269502f, rounder), twos = rounded - rounder;
    const float rest = fmaf(twos, -ln_2_low, fmaf(twos, -ln_2, clamped));
    float series = fmaf(fmaf(1.0f / 5040.0f, rest, 1.0f / 720.0f), rest, 1.0f / 120.0f);
    series = fmaf(fmaf(fmaf(series, rest, 1.0f / 24.0f), rest, 1.0f / 6.0f), rest, 0.5f);
    return fmaf(fmaf(series, rest, 1.0f), rest, 1.0f) * __uint_as_float(__float_as_uint(rounded) << 23);
}

DEVICE float times_sigmoid(float value, float x) { return __fdividef(value, 1.0f + power_of_two(-LOG2_E * x)); }

DEVICE float inverse_root_mean(double squares, u32 count, float epsilon) {
    return (float)(1.0 / sqrt(squares / count + (double)epsilon));
}

struct Sum {
    template <typename T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct Least {
    template <typename T> __device__ T operator()(T a, T b) const { return b < a ? b : a; }
};
// Returns the larger of two values, or NaN if either is NaN.
struct Most {
    template <typename T> __device__ T operator()(T a, T b) const { return b > a || b != b ? b : a; }
};

// Reduces a value over each group of `lanes` lanes, a power of two. Every lane gets its group's result.
template <typename T, typename Join> DEVICE T across_lanes(T value, Join join, int lanes = WARP) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Reduces a value over the block, in an order that depends only on the block's size. Every thread gets the result.
template <typename T, typename Join> DEVICE T across_block(T value, Join join) {
    __shared__ T of_warps[WARP];
    value = across_lanes(value, join);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
    for (u32 warp = 1; warp < blockDim.x / WARP; warp++) value = join(value, of_warps[warp]);
    __syncthreads();
    return value;
}

#define FOR_EACH_IN_BLOCK(index, count) for (u32 index = threadIdx.x; index < (count); index += blockDim.x)
