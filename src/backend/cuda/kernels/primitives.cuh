// The hardware instructions that the kernels need. The tests' host shim has its own version of them.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __CUDACC_RTC__

#define DEVICE static __device__ __forceinline__
// Every kernel takes one struct, whose fields the launch code writes in order.
#define KERNEL(name, Arguments, most_threads) \
    extern "C" __global__ void __launch_bounds__(most_threads) name(const Arguments a)

// Rounds two floats to 16 bits each, and packs the first into the low half.
template <bool BF16> DEVICE u32 narrow_pair(float first, float second) {
    u32 pair;
    if (BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE float widen_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// The warp adds a 16 x 16 matrix times a 16 x 8 one to `sums`, in the fragments of PTX's m16n8k16.
template <bool BF16> DEVICE void multiply_tiles(float (&sums)[4], const uint4 &left, const uint2 &right) {
#define MMA(type)                                                                                          \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                            \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
                 : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y))
    if (BF16) MMA("bf16");
    else MMA("f16");
#undef MMA
}

#endif
