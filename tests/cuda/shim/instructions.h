// The instructions of primitives.cuh, for the host.

#include <array>

#include "builtins.h"
#include "copies.h"

static void admit_next_kernel() {}
static void await_earlier_kernels() { shim::has_awaited_kernels = true; }
static void prefetch(const void *address) { (void)*(const volatile char *)address; }
static float power_of_two(float exponent) { return exponent < -126.0f ? 0.0f : exp2f(exponent); }

static const std::array<float, 1 << 16> F16_VALUES = [] {
    std::array<float, 1 << 16> all;
    for (unsigned bits = 0; bits < all.size(); bits++) {
        const unsigned size = bits & 0x7fff;
        const float value = size >= 0x7c00 ? __uint_as_float(size << 13 | 0x7f800000) : __uint_as_float(size << 13) * 0x1p112f;
        all[bits] = bits >> 15 ? -value : value;
    }
    return all;
}();

static float widen_f16(unsigned short bits) { return F16_VALUES[bits]; }

// Converts to f16, rounding to nearest with ties to even.
static unsigned narrow(float value) {
    const unsigned bits = __float_as_uint(value), sign = bits >> 16 & 0x8000;
    if (value != value) return 0x7fff;
    if (fabsf(value) >= 65520.0f) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | (unsigned)rintf(fabsf(value) * 0x1p24f);
    const unsigned size = (bits & 0x7fffffff) - (112 << 23);
    return sign | (size + 0xfff + (size >> 13 & 1)) >> 13;
}

static unsigned narrow_pair(float first, float second) { return narrow(first) | narrow(second) << 16; }
static unsigned subtract_pairs(unsigned a, unsigned b) { return narrow_pair(widen_f16(a) - widen_f16(b), widen_f16(a >> 16) - widen_f16(b >> 16)); }
static unsigned multiply_pairs(unsigned a, unsigned b) { return narrow_pair(widen_f16(a) * widen_f16(b), widen_f16(a >> 16) * widen_f16(b >> 16)); }

#include "tensor_cores.h"
