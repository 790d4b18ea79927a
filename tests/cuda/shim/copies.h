// Emulates asynchronous copies to shared memory, and the mbarriers that track them. A copy completes as late as the
// hardware allows: its destination holds NaN from the copy's start until a thread has waited for it.

#include <map>
#include <vector>

namespace shim {

static char *in_shared(const char *first, unsigned bytes, unsigned alignment) {
    require(first >= shared && first + bytes <= shared + shared_bytes, "an access beyond the block's shared memory");
    require((size_t)first % alignment == 0, "a misaligned access to shared memory");
    return (char *)first;
}

struct Copy {
    char *to;
    // The source, or null to fill the destination with zeros.
    const void *from;
    unsigned bytes;

    Copy(char *to, const void *from, unsigned bytes) : to(to), from(from), bytes(bytes) {
        require((size_t)from % min(bytes, 16) == 0 && (bytes == 8 || bytes % 16 == 0), "a misaligned copy");
        if (from) counts.bytes += bytes;
        if (!is_counting) memset(in_shared(to, bytes, min(bytes, 16)), 0xff, bytes);
    }
};

static void finish(std::vector<Copy> &copies) {
    if (is_counting) copies.clear();
    for (const Copy &copy : copies) copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
    copies.clear();
}

struct Barrier {
    Meeting meeting;
    unsigned arrivals;
    // The pending copies, indexed by the parity of their phase.
    std::vector<Copy> copies[2];

    std::vector<Copy> &current() { return copies[meeting.round % 2]; }
};

static std::vector<Copy> of_threads[MAX_THREADS];
static std::map<const void *, Barrier> barriers;

}  // namespace shim

static char *shared_memory() { return shim::shared; }

template <int BYTES> static void copy_piece(char *to, const void *from, bool is_wanted) {
    shim::of_threads[threadIdx.x].emplace_back(to, is_wanted ? from : nullptr, BYTES);
}

static void await_copies() { shim::finish(shim::of_threads[threadIdx.x]); }

static void make_barrier(void *place, unsigned arrivals) { shim::barriers[shim::in_shared((char *)place, 8, 8)] = {{}, arrivals}; }

static void arrive(void *place) {
    shim::Barrier &barrier = shim::barriers.at(place);
    if (++barrier.meeting.arrived == barrier.arrivals) barrier.meeting.arrived = 0, barrier.meeting.round++;
}

static void arrive_after_copies(void *place) {
    std::vector<shim::Copy> &own = shim::of_threads[threadIdx.x], &counted = shim::barriers.at(place).current();
    counted.insert(counted.end(), own.begin(), own.end()), own.clear();
    arrive(place);
}

static void await_phase(void *place, unsigned parity) {
    shim::Barrier &barrier = shim::barriers.at(place);
    while (barrier.meeting.round % 2 == parity) shim::await_round(barrier.meeting);
    shim::finish(barrier.copies[parity]);
}

static void copy_bulk(char *to, const void *from, unsigned bytes, void *place) {
    shim::barriers.at(place).current().emplace_back(to, from, bytes);
    arrive(place);
}

static void prefetch_bulk(const char *from, unsigned bytes) { (void)*(const volatile char *)(from + bytes - 1); }
