// What the compiled kernels export to the driver's stand-in, under each kernel's name.

#include <cstddef>

struct ShimKernel {
    size_t argument_bytes;
    unsigned most_threads;
    void (*run)(const void *arguments, const unsigned *grid, unsigned threads, unsigned shared_bytes);
};

// If SHIM_COUNTS is set, device memory is mapped between this address and twice this address.
constexpr size_t COUNTED_MEMORY = 1ull << 44;
