// A stand-in for the CUDA driver. It makes those checks of a discrete GPU and a sanitizer that are cheap. A copy's
// source and destination must each be the right kind of memory, fresh memory is all NaN, an access just past a buffer
// faults, and a launch must fit its kernel's limits.
//
// SHIM_CAPABILITY (90), SHIM_MULTIPROCESSORS (2) and SHIM_MEMORY_MIB (8192) describe the GPU. An allocation of more
// than SHIM_LARGEST_ALLOCATION bytes fails as out of memory. A real cubin for that GPU can be loaded and its kernels
// can be looked up, but they can't run.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "kernel.h"

enum Result { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_FOUND = 500, NOT_IN_CAPTURE = 900 };

struct Launch {
    const ShimKernel *kernel;
    unsigned grid[3], threads, shared_bytes;
    std::vector<char> arguments;
};

struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
};

// A module is either a shared library compiled for the host, or the bytes of a real cubin up to its section headers.
struct Module {
    void *library;
    std::string cubin;
};

using Graph = std::vector<Launch>;

static std::mutex lock;
static std::map<size_t, size_t> allocations;
static std::map<const ShimKernel *, unsigned> allowed_shared_bytes;
static const ShimKernel real_kernel = {};
static thread_local bool has_context;
static thread_local Graph *capture;

static size_t setting(const char *name, size_t otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }
static size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

static bool is_on_device(size_t address, size_t bytes) {
    auto next = allocations.upper_bound(address);
    return next != allocations.begin() && (--next, address + bytes <= next->first + next->second);
}

static Result copy(size_t to, bool to_device, size_t from, bool from_device, size_t bytes) {
    if (is_on_device(to, bytes) != to_device || is_on_device(from, bytes) != from_device) return INVALID_VALUE;
    return memcpy((void *)to, (const void *)from, bytes), OK;
}

static void run(const Launch &launch) { launch.kernel->run(launch.arguments.data(), launch.grid, launch.threads, launch.shared_bytes); }

// Most calls need a context on the calling thread, and may not come while a graph is being captured.
#define ENTER                                 \
    std::lock_guard<std::mutex> guard(lock); \
    if (!has_context) return INVALID_CONTEXT; \
    if (capture) return NOT_IN_CAPTURE

extern "C" {

Result cuInit(unsigned) { return OK; }
Result cuDeviceGet(int *device, int) { return *device = 0, OK; }
Result cuDeviceGetName(char *name, int size, int) { return snprintf(name, size, "host shim"), OK; }
Result cuDevicePrimaryCtxRetain(void **context, int) { return *context = &lock, OK; }
Result cuCtxSetCurrent(void *context) { return has_context = context == &lock, OK; }

Result cuDeviceGetAttribute(int *value, int attribute, int) {
    const int capability = setting("SHIM_CAPABILITY", 90);
    // With few multiprocessors, each matmul block computes several patches even for a tiny model.
    const int multiprocessors = setting("SHIM_MULTIPROCESSORS", 2);
    const std::map<int, int> attributes = {{16, multiprocessors}, {75, capability / 10}, {76, capability % 10}, {97, (capability == 90 ? 227 : 99) << 10}};
    return attributes.count(attribute) ? *value = attributes.at(attribute), OK : INVALID_VALUE;
}

Result cuStreamCreate(void **stream, unsigned) {
    ENTER;
    return *stream = &allocations, OK;
}

Result cuStreamSynchronize(void *) {
    ENTER;
    return OK;
}

Result cuMemGetInfo_v2(size_t *free, size_t *total) {
    ENTER;
    *free = *total = setting("SHIM_MEMORY_MIB", 8192) << 20;
    for (auto [address, bytes] : allocations) *free -= bytes;
    return OK;
}

Result cuMemAlloc_v2(size_t *address, size_t bytes) {
    ENTER;
    if (bytes == 0) return INVALID_VALUE;
    if (bytes > setting("SHIM_LARGEST_ALLOCATION", -1)) return OUT_OF_MEMORY;
    const size_t page = getpagesize(), mapped = round_up(bytes, page);
    static char *wanted = getenv("SHIM_COUNTS") ? (char *)COUNTED_MEMORY : nullptr;
    char *start = (char *)mmap(wanted, mapped + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || (wanted && start != wanted)) return OUT_OF_MEMORY;
    if (wanted) wanted += mapped + page;
    memset(start, 0xff, mapped), mprotect(start + mapped, page, PROT_NONE);
    return allocations[*address = (size_t)start + mapped - round_up(bytes, 16)] = bytes, OK;
}

Result cuMemFree_v2(size_t address) {
    ENTER;
    const auto found = allocations.find(address);
    if (found == allocations.end()) return INVALID_VALUE;
    // The addresses stay reserved, so that a later use faults.
    const size_t page = getpagesize();
    mmap((void *)(address / page * page), round_up(found->second, page), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return allocations.erase(found), OK;
}

Result cuMemcpyHtoDAsync_v2(size_t to, size_t from, size_t bytes, void *) {
    ENTER;
    return copy(to, true, from, false, bytes);
}

Result cuMemcpyDtoHAsync_v2(size_t to, size_t from, size_t bytes, void *) {
    ENTER;
    return copy(to, false, from, true, bytes);
}

Result cuMemcpyDtoDAsync_v2(size_t to, size_t from, size_t bytes, void *) {
    ENTER;
    return copy(to, true, from, true, bytes);
}

Result cuModuleLoadData(Module **module, const char *image) {
    ENTER;
    if (strncmp(image, "\177ELF", 4) != 0) return (*module = new Module{dlopen(image, RTLD_NOW), ""})->library ? OK : INVALID_IMAGE;
    // The offset of the section headers is at 0x28. In NVRTC 12, the flags at 0x30 begin with the architecture.
    *module = new Module{nullptr, {image, *(const size_t *)(image + 0x28)}};
    return (size_t)image[0x30] == setting("SHIM_CAPABILITY", 90) ? OK : INVALID_IMAGE;
}

Result cuModuleGetFunction(const void **kernel, const Module *module, const char *name) {
    ENTER;
    if (module->library) return (*kernel = dlsym(module->library, ("shim_" + std::string(name)).c_str())) ? OK : NOT_FOUND;
    return *kernel = &real_kernel, module->cubin.find(".text." + std::string(name) + '\0') == std::string::npos ? NOT_FOUND : OK;
}

Result cuFuncGetAttribute(int *value, int, const ShimKernel *) { return *value = 0, OK; }

Result cuFuncSetAttribute(const ShimKernel *kernel, int attribute, int value) {
    ENTER;
    if (attribute == 8) allowed_shared_bytes[kernel] = value;
    return OK;
}

Result cuLaunchKernelEx(const LaunchConfig *config, const ShimKernel *kernel, const char **arguments, void **) {
    std::lock_guard<std::mutex> guard(lock);
    if (!has_context) return INVALID_CONTEXT;
    if (kernel == &real_kernel) return INVALID_IMAGE;
    const auto [x, y, z] = config->grid;
    const unsigned threads = config->block[0], bytes = config->shared_bytes;
    const bool fits = threads && threads % 32 == 0 && threads <= kernel->most_threads && config->block[1] * config->block[2] == 1;
    if (!fits || !x || !y || !z || y > 65535 || z > 65535 || bytes > allowed_shared_bytes[kernel]) return INVALID_VALUE;
    // Only sm_90 and later can overlap launches.
    if (config->attribute_count && setting("SHIM_CAPABILITY", 90) < 90) return INVALID_VALUE;
    const Launch launch = {kernel, {x, y, z}, threads, bytes, {arguments[0], arguments[0] + kernel->argument_bytes}};
    return capture ? capture->push_back(launch) : run(launch), OK;
}

// An event records the host's time, since every launch has finished when its call returns.
using Event = std::chrono::steady_clock::time_point;
Result cuEventCreate(Event **event, unsigned) { return *event = new Event, OK; }
Result cuEventSynchronize(Event *) { return OK; }
Result cuEventDestroy_v2(Event *event) { return delete event, OK; }
Result cuEventElapsedTime_v2(float *time, Event *from, Event *to) { return *time = std::chrono::duration<float, std::milli>(*to - *from).count(), OK; }

Result cuEventRecord(Event *event, void *) {
    ENTER;
    return *event = std::chrono::steady_clock::now(), OK;
}

Result cuStreamBeginCapture_v2(void *, int) {
    ENTER;
    return capture = new Graph, OK;
}

Result cuStreamEndCapture(void *, Graph **graph) { return *graph = capture, capture = nullptr, *graph ? OK : INVALID_VALUE; }
Result cuGraphInstantiateWithFlags(Graph **runnable, Graph *graph, unsigned long long) { return *runnable = new Graph(*graph), OK; }
Result cuGraphDestroy(Graph *graph) { return delete graph, OK; }
Result cuGraphExecDestroy(Graph *runnable) { return delete runnable, OK; }

Result cuGraphLaunch(Graph *runnable, void *) {
    ENTER;
    for (const Launch &launch : *runnable) run(launch);
    return OK;
}
}
