// Counts what each launch reads from global memory, and its matrix instructions.
//
// If SHIM_COUNTS is set, the compiler instruments every load. While the file that it names exists, each launch appends
// a line to it. Such a launch skips its copies and MMAs, because a large model would take hours, so its results are
// garbage.

#include <unistd.h>

namespace shim {

struct Counts {
    unsigned long long bytes, instructions, multiply_adds;
};

static Counts counts;
static bool is_counting;

static void count_gemm(unsigned threads, unsigned rows, unsigned columns) {
    if (threadIdx.x % threads == 0) counts.instructions++, counts.multiply_adds += rows * columns * 16;
}

static void begin_counting() { counts = {}, is_counting = getenv("SHIM_COUNTS") && access(getenv("SHIM_COUNTS"), F_OK) == 0; }

static void write_counts(const char *kernel) {
    if (!is_counting) return;
    FILE *file = fopen(getenv("SHIM_COUNTS"), "a");
    fprintf(file, "%s %llu %llu %llu\n", kernel, counts.bytes, counts.instructions, counts.multiply_adds);
    fclose(file);
}

}  // namespace shim

#ifdef __SANITIZE_ADDRESS__
#define HOOK extern "C" __attribute__((no_sanitize_address)) void
HOOK __asan_loadN_noabort(size_t address, size_t bytes) {
    if (address - COUNTED_MEMORY < COUNTED_MEMORY) shim::counts.bytes += bytes;
}
#define LOAD_HOOK(bytes) \
    HOOK __asan_load##bytes##_noabort(size_t address) { __asan_loadN_noabort(address, bytes); }
LOAD_HOOK(1) LOAD_HOOK(2) LOAD_HOOK(4) LOAD_HOOK(8) LOAD_HOOK(16)
HOOK __asan_handle_no_return() {}
HOOK __asan_before_dynamic_init(const char *) {}
HOOK __asan_after_dynamic_init() {}
#endif
