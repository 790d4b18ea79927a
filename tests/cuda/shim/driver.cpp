// A stand-in for the CUDA driver. It makes those checks of a discrete GPU and a sanitizer that are cheap. A copy's
// source and destination must each be the right kind of memory, an access just past a buffer faults, a launch must fit
// its kernel's limits, and a stream that is being captured must be left alone.
//
// SHIM_CAPABILITY (90), SHIM_MULTIPROCESSORS (2) and SHIM_MEMORY_MIB (8192) describe the GPU. An allocation of more
// than SHIM_LARGEST_ALLOCATION bytes fails as out of memory. A real cubin for that GPU can be loaded and its kernels
// can be looked up, but they can't run. SHIM_DRIVER_VERSION (13000) is the newest CUDA that the driver supports.
//
// To make races likely, each graph capture lasts SHIM_CAPTURE_MILLISECONDS, and freeing memory on any other thread
// lasts a quarter of that.
//
// Two faults test the start-up check. The kernel named by SHIM_SKIPPED_KERNEL does nothing. With SHIM_WRONG_OVERLAP,
// the last kernel of a long graph does nothing if it was launched to overlap.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "kernel.h"

enum Result { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_FOUND = 500, NOT_IN_CAPTURE = 900, SPOILED_CAPTURE };

struct Launch {
    const ShimKernel *kernel;
    unsigned grid[3], threads, shared_bytes;
    std::vector<char> arguments;
};

using Graph = std::vector<std::function<void()>>;

struct Stream {
    // The graph that is being captured, if any.
    Graph *capture;
    bool is_spoiled, last_overlaps;
};

struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    Stream *stream;
    void *attributes;
    unsigned attribute_count;
};

// A module is either a shared library compiled for the host, or the bytes of a real cubin up to its section headers.
struct Module {
    void *library;
    std::string cubin;
};

static std::mutex lock;
static std::map<size_t, size_t> allocations;
static std::map<const ShimKernel *, unsigned> allowed_shared_bytes;
static const ShimKernel real_kernel = {};
static thread_local bool has_context;
static thread_local bool is_capturing;
static std::atomic<pid_t> capturing_thread;
static const ShimKernel *skipped_kernel;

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

static void run(const Launch &launch) {
    if (launch.kernel != skipped_kernel) launch.kernel->run(launch.arguments.data(), launch.grid, launch.threads, launch.shared_bytes);
}

// Most calls need a context on the calling thread, and may not come from a thread that is capturing a graph.
#define ENTER                                 \
    std::lock_guard<std::mutex> guard(lock); \
    if (!has_context) return INVALID_CONTEXT; \
    if (is_capturing) return NOT_IN_CAPTURE

// Waiting for a stream that is being captured is an error on any thread, and it spoils the capture. The real driver
// would add a copy to the graph instead, which the back end never intends, so we treat copies in the same way.
#define ENTER_STREAM(stream) \
    ENTER;                   \
    if (stream->capture) return stream->is_spoiled = true, NOT_IN_CAPTURE

extern "C" {

Result cuInit(unsigned) { return OK; }
Result cuDriverGetVersion(int *version) { return *version = setting("SHIM_DRIVER_VERSION", 13000), OK; }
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

Result cuStreamCreate(Stream **stream, unsigned) {
    ENTER;
    return *stream = new Stream{}, OK;
}

Result cuStreamSynchronize(Stream *stream) {
    ENTER_STREAM(stream);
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
    mprotect(start + mapped, page, PROT_NONE);
    return allocations[*address = (size_t)start + mapped - round_up(bytes, 16)] = bytes, OK;
}

Result cuMemFree_v2(size_t address) {
    if (gettid() != capturing_thread && capturing_thread) usleep(1000 * setting("SHIM_CAPTURE_MILLISECONDS", 0) / 4);
    ENTER;
    const auto found = allocations.find(address);
    if (found == allocations.end()) return INVALID_VALUE;
    // The addresses stay reserved, so that a later use faults.
    const size_t page = getpagesize();
    mmap((void *)(address / page * page), round_up(found->second, page), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return allocations.erase(found), OK;
}

Result cuMemsetD32Async(size_t to, unsigned value, size_t words, Stream *stream) {
    ENTER_STREAM(stream);
    if (!is_on_device(to, 4 * words)) return INVALID_VALUE;
    return std::fill_n((unsigned *)to, words, value), OK;
}

Result cuMemcpyHtoDAsync_v2(size_t to, size_t from, size_t bytes, Stream *stream) {
    ENTER_STREAM(stream);
    return copy(to, true, from, false, bytes);
}

Result cuMemcpyDtoHAsync_v2(size_t to, size_t from, size_t bytes, Stream *stream) {
    ENTER_STREAM(stream);
    return copy(to, false, from, true, bytes);
}

Result cuMemcpyDtoDAsync_v2(size_t to, size_t from, size_t bytes, Stream *stream) {
    ENTER_STREAM(stream);
    return copy(to, true, from, true, bytes);
}

Result cuModuleLoadData(Module **module, const char *image) {
    ENTER;
    if (strncmp(image, "\177ELF", 4) != 0) return (*module = new Module{dlopen(image, RTLD_NOW), ""})->library ? OK : INVALID_IMAGE;
    // The offset of the section headers is at 0x28. The flags at 0x30 begin with the architecture up to ABI version 7,
    // and have it in their second byte from version 8 on.
    *module = new Module{nullptr, {image, *(const size_t *)(image + 0x28)}};
    const size_t architecture = image[image[8] < 8 ? 0x30 : 0x31];
    return architecture == setting("SHIM_CAPABILITY", 90) ? OK : INVALID_IMAGE;
}

Result cuModuleGetFunction(const void **kernel, const Module *module, const char *name) {
    ENTER;
    if (module->library) {
        *kernel = dlsym(module->library, ("shim_" + std::string(name)).c_str());
        if (getenv("SHIM_SKIPPED_KERNEL") && strcmp(getenv("SHIM_SKIPPED_KERNEL"), name) == 0) skipped_kernel = (const ShimKernel *)*kernel;
        return *kernel ? OK : NOT_FOUND;
    }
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
    Stream *stream = config->stream;
    if (!stream->capture) return run(launch), OK;
    stream->last_overlaps = config->attribute_count > 0;
    return stream->capture->push_back([=] { run(launch); }), stream->is_spoiled ? SPOILED_CAPTURE : OK;
}

// An event records the host's time, since every launch has finished when its call returns.
using Event = std::chrono::steady_clock::time_point;
Result cuEventCreate(Event **event, unsigned) { return *event = new Event, OK; }
Result cuEventSynchronize(Event *) { return OK; }
Result cuEventDestroy_v2(Event *event) { return delete event, OK; }
Result cuEventElapsedTime_v2(float *time, Event *from, Event *to) { return *time = std::chrono::duration<float, std::milli>(*to - *from).count(), OK; }

// During a capture, only an external event becomes a node of the graph. Outside of one, that flag is an error.
Result cuEventRecordWithFlags(Event *event, Stream *stream, unsigned is_external) {
    std::lock_guard<std::mutex> guard(lock);
    if (bool(is_external) != bool(stream->capture)) return INVALID_VALUE;
    const auto record = [=] { *event = std::chrono::steady_clock::now(); };
    return stream->capture ? stream->capture->push_back(record) : record(), OK;
}

Result cuStreamBeginCapture_v2(Stream *stream, int) {
    ENTER_STREAM(stream);
    return *stream = Stream{new Graph}, is_capturing = true, capturing_thread = gettid(), OK;
}

Result cuStreamEndCapture(Stream *stream, Graph **graph) {
    usleep(1000 * setting("SHIM_CAPTURE_MILLISECONDS", 0));
    std::lock_guard<std::mutex> guard(lock);
    if (!is_capturing || !stream->capture) return INVALID_VALUE;
    *graph = stream->capture, stream->capture = nullptr, is_capturing = false;
    if (stream->last_overlaps && (*graph)->size() > 16 && getenv("SHIM_WRONG_OVERLAP")) (*graph)->pop_back();
    return stream->is_spoiled ? SPOILED_CAPTURE : OK;
}

Result cuGraphInstantiateWithFlags(Graph **runnable, Graph *graph, unsigned long long) { return *runnable = new Graph(*graph), OK; }
Result cuGraphDestroy(Graph *graph) { return delete graph, OK; }
Result cuGraphExecDestroy(Graph *runnable) { return delete runnable, OK; }

Result cuGraphLaunch(Graph *runnable, Stream *stream) {
    ENTER_STREAM(stream);
    for (const auto &node : *runnable) node();
    return OK;
}
}
