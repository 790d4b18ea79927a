// CUDA's built-ins, for the host.

#include <math.h>

#include <cstring>

#include "kernel.h"
#include "threads.h"

#include "counts.h"

#define __device__
#define __forceinline__ inline
#define __shared__ static
#define DEVICE static inline
#define KERNEL(name, Arguments, most_threads, ...)                                                                   \
    static void name##_body(const Arguments &a);                                                                     \
    extern "C" __attribute__((visibility("default"))) const ShimKernel shim_##name = {                               \
        sizeof(Arguments), most_threads, [](const void *given, const unsigned *grid, unsigned threads, unsigned bytes) { \
            shim::begin_counting();                                                                                  \
            shim::run_grid([](const void *a) { name##_body(*(const Arguments *)a); }, given, grid, threads, bytes);  \
            shim::write_counts(#name);                                                                               \
        }};                                                                                                          \
    static void name##_body(const Arguments &a)

struct alignas(8) float2 {
    float x, y;
};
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
static unsigned __popc(unsigned bits) { return __builtin_popcount(bits); }
static float __fdividef(float a, float b) { return a / b; }

template <typename T> static T atomicAdd(T *to, T amount) {
    const T before = *to;
    return *to = before + amount, before;
}

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned chosen = 0;
    for (int byte = 0; byte < 4; byte++) chosen |= (((unsigned long long)high << 32 | low) >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte;
    return chosen;
}

static void __syncthreads() { shim::meet(shim::of_block, blockDim.x, [] {}); }
static void __syncwarp() { shim::meet(shim::of_warps[threadIdx.x / 32], 32, [] {}); }

// Runs a warp-wide operation. Each lane supplies an `In`, and `exchange` computes every lane's `Out` from all 32.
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

static unsigned __ballot_sync(unsigned, bool vote) {
    return among_lanes<bool, unsigned>(vote, [](const bool *votes, unsigned *taken) {
        unsigned all = 0;
        for (int lane = 0; lane < 32; lane++) all |= (unsigned)votes[lane] << lane;
        for (int lane = 0; lane < 32; lane++) taken[lane] = all;
    });
}
