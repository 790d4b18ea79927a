// CUDA's built-ins and the instructions of primitives.cuh, for the host.

#include <math.h>

#include <cstring>

#include "kernel.h"
#include "threads.h"

#define __device__
#define __shared__ static
#define DEVICE static inline
#define KERNEL(name, Arguments, most_threads)                                                              \
    static void name##_body(const Arguments &a);                                                           \
    extern "C" __attribute__((visibility("default"))) const ShimKernel shim_##name = {                     \
        sizeof(Arguments), most_threads, [](const void *given, const unsigned *grid, unsigned threads) {   \
            shim::run_grid([](const void *a) { name##_body(*(const Arguments *)a); }, given, grid, threads); \
        }};                                                                                                \
    static void name##_body(const Arguments &a)

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

template <typename To, typename From> static To same_bits(From from) {
    To to = {};
    return memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From)), to;
}
static float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
static unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
static unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
template <typename T> static T atomicAdd(T *to, T amount) { return (*to += amount) - amount; }

static void __syncthreads() { shim::meet(shim::of_block, blockDim.x, [] {}); }
static void __syncwarp() { shim::meet(shim::of_warps[threadIdx.x / 32], 32, [] {}); }

// Each lane gives an `In`, and `exchange` turns the warp's into an `Out` for each.
template <typename In, typename Out, typename Exchange> static Out among_lanes(const In &given, Exchange exchange) {
    static In ins[shim::MAX_THREADS];
    static Out outs[shim::MAX_THREADS];
    const unsigned thread = threadIdx.x, first = thread / 32 * 32;
    ins[thread] = given;
    shim::meet(shim::of_warps[thread / 32], 32, [&] { exchange(ins + first, outs + first); });
    return outs[thread];
}

template <typename T> static T __shfl_sync(unsigned, T value, unsigned source) {
    struct Offer {
        T value;
        unsigned source;
    };
    return among_lanes<Offer, T>({value, source}, [](const Offer *offers, T *taken) {
        for (int lane = 0; lane < 32; lane++) taken[lane] = offers[offers[lane].source % 32].value;
    });
}

template <typename T> static T __shfl_xor_sync(unsigned lanes, T value, unsigned distance) {
    return __shfl_sync(lanes, value, threadIdx.x % 32 ^ distance);
}

static float widen_f16(unsigned short bits) {
    const unsigned size = bits & 0x7fff;
    const float value = size >= 0x7c00 ? __uint_as_float(size << 13 | 0x7f800000) : __uint_as_float(size << 13) * 0x1p112f;
    return bits >> 15 ? -value : value;
}

// To the nearest, ties to even.
template <bool BF16> static unsigned narrow(float value) {
    const unsigned bits = __float_as_uint(value), sign = bits >> 16 & 0x8000;
    if (value != value) return 0x7fff;
    if (BF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if (fabsf(value) >= 65520.0f) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | (unsigned)rintf(fabsf(value) * 0x1p24f);
    const unsigned size = (bits & 0x7fffffff) - (112 << 23);
    return sign | (size + 0xfff + (size >> 13 & 1)) >> 13;
}

template <bool BF16> static unsigned narrow_pair(float first, float second) {
    return narrow<BF16>(first) | narrow<BF16>(second) << 16;
}

// The fragments are as PTX gives them for mma.m16n8k16. The hardware rounds its sums otherwise.
template <bool BF16> static void multiply_tiles(float (&sums)[4], const uint4 &left, const uint2 &right) {
    struct Fragments {
        unsigned short left[8], right[4];
    };
    struct Products {
        float values[4];
    };
    Fragments own;
    memcpy(own.left, &left, sizeof left), memcpy(own.right, &right, sizeof right);
    const Products products = among_lanes<Fragments, Products>(own, [](const Fragments *lanes, Products *out) {
        const auto widen = [](unsigned short bits) { return BF16 ? __uint_as_float(bits << 16) : widen_f16(bits); };
        // To see the start-up check refuse a back end that computes something else.
        static const int fault = getenv("SHIM_WRONG_FRAGMENTS") ? 8 : 0;
        float a[16][16], b[8][16];
        for (int lane = 0; lane < 32; lane++) {
            const int group = lane / 4, column = lane % 4 * 2;
            for (int i = 0; i < 8; i++) a[group + i / 2 % 2 * 8][column + i % 2 + i / 4 * 8] = widen(lanes[lane].left[i]);
            for (int i = 0; i < 4; i++) b[group][(column + i % 2 + i / 2 * 8) ^ fault] = widen(lanes[lane].right[i]);
        }
        for (int index = 0; index < 128; index++) {
            const int lane = index / 4, i = index % 4;
            float sum = 0;
            for (int k = 0; k < 16; k++) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
            out[lane].values[i] = sum;
        }
    });
    for (int i = 0; i < 4; i++) sums[i] += products.values[i];
}
