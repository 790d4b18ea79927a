// The hardware instructions that the kernels need. The tests' host shim has its own version of them.
//
// HOPPER is 1 if the target has bulk copies (TMA), warpgroup MMA (wgmma) and programmatic dependent launch.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __CUDACC_RTC__

#define DEVICE static __device__ __forceinline__
// Every kernel takes one struct, whose fields the launch code writes in order.
#define KERNEL(name, Arguments, ...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const Arguments a)

// Returns the block's dynamic shared memory.
DEVICE char *shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

DEVICE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Lets the next kernel launch early and run up to its own `await_earlier_kernels`.
DEVICE void admit_next_kernel() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for earlier kernels to finish. Before this call, a kernel may write only to shared memory, and may read only
// data that no kernel in the pass writes.
DEVICE void await_earlier_kernels() {
#if HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Rounds two floats to f16, and packs the first into the low half.
DEVICE u32 narrow_pair(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE float widen_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u32 subtract_pairs(u32 from, u32 pair) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(from) : "r"(pair));
    return from;
}

DEVICE u32 multiply_pairs(u32 pair, u32 factors) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
    return pair;
}

DEVICE void prefetch(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Computes 2^exponent to within 2 ULP. The result is the same on all GPUs of one compute capability.
DEVICE float power_of_two(float exponent) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
    return value;
}

// Loads four 8 x 8 matrices of f16 from shared memory. Each lane supplies the address of one of their 32 rows.
template <bool TRANSPOSED> DEVICE uint4 load_matrices(const char *row) {
    uint4 loaded;
#define LOAD(form)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(loaded.x), "=r"(loaded.y), "=r"(loaded.z), "=r"(loaded.w)       \
                 : "r"(shared_address(row))                                             \
                 : "memory")
    if (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
    return loaded;
}

// The warp multiplies a 16 x 16 matrix by a 16 x 8 matrix, and each lane accumulates into its four `sums`. The fragment
// layout is that of PTX's m16n8k16.
DEVICE void multiply_tiles(float *sums, const uint4 &left, const uint2 &right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}

// Starts an asynchronous copy of 8 or 16 bytes to shared memory. If `is_wanted` is false, it reads nothing and writes
// zeros.
template <int BYTES> DEVICE void copy_piece(char *to, const void *from, bool is_wanted) {
    const u32 address = shared_address(to), read = is_wanted ? BYTES : 0;
    if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(read) : "memory");
    else asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(address), "l"(from), "r"(read) : "memory");
}

// Waits for all of this thread's earlier `copy_piece` calls to complete.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Initializes an mbarrier in shared memory, which completes a phase after every `arrivals` arrivals.
DEVICE void make_barrier(u64 *barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
#if HOPPER
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

DEVICE void arrive(u64 *barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives at the barrier once all of this thread's earlier `copy_piece` calls have completed.
DEVICE void arrive_after_copies(u64 *barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Waits while the barrier is in a phase of this parity.
DEVICE void await_phase(u64 *barrier, u32 parity) {
#if HOPPER
#define TEST "try_wait"
#else
#define TEST "test_wait"
#endif
    asm volatile("{ .reg .pred over; again: mbarrier." TEST ".parity.shared.b64 over, [%0], %1; @!over bra again; }"
                 ::"r"(shared_address(barrier)), "r"(parity) : "memory");
#undef TEST
}

#if HOPPER

// Starts a TMA copy to shared memory from a single thread. It counts as one arrival once the bytes have been written.
DEVICE void copy_bulk(char *to, const void *from, u32 bytes, u64 *barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

DEVICE void prefetch_bulk(const void *from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Returns the wgmma descriptor of an operand with swizzled 128-byte lines, in groups of 8 that are 1,024 bytes apart.
DEVICE u64 describe_lines(const char *first) { return shared_address(first) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

#define NAMES_4 "%0,%1,%2,%3"
#define NAMES_8 NAMES_4 ",%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64                                                                  \
    NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
             ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_128                                                                             \
    NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"             \
             ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"             \
             ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
             ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_8(at) SUMS_4(at), SUMS_4(at + 4)
#define SUMS_16(at) SUMS_8(at), SUMS_8(at + 8)
#define SUMS_32(at) SUMS_16(at), SUMS_16(at + 16)
#define SUMS_64(at) SUMS_32(at), SUMS_32(at + 32)
#define SUMS_128(at) SUMS_64(at), SUMS_64(at + 64)

// Four warps start to multiply a 64 x 16 matrix by a 16 x `columns` matrix, and accumulate into their sums. Each warp's
// sums have the layout of `multiply_tiles`, repeated for every 8 columns. The left matrix is either in shared memory,
// or in registers with the fragment layout of `multiply_tiles`.
#define WARPGROUP_PRODUCT(columns, count, first, second, third, fourth)                                              \
    DEVICE void begin_gemm(float (&sums)[count], u64 left, u64 right) {                                           \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" NAMES_##count "}, "            \
                     "%" #first ", %" #count ", 1, 1, 1, 0, 0;"                                                      \
                     : SUMS_##count(0) : "l"(right), "l"(left) : "memory");                                          \
    }                                                                                                                \
    DEVICE void begin_gemm(float (&sums)[count], const uint4 &left, u64 right) {                                  \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" NAMES_##count "}, "            \
                     "{%" #first ", %" #second ", %" #third ", %" #fourth "}, %" #count ", 1, 1, 1, 0;"              \
                     : SUMS_##count(0) : "l"(right), "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w) : "memory"); \
    }
WARPGROUP_PRODUCT(8, 4, 5, 6, 7, 8)
WARPGROUP_PRODUCT(16, 8, 9, 10, 11, 12)
WARPGROUP_PRODUCT(32, 16, 17, 18, 19, 20)
WARPGROUP_PRODUCT(64, 32, 33, 34, 35, 36)
WARPGROUP_PRODUCT(128, 64, 65, 66, 67, 68)
WARPGROUP_PRODUCT(256, 128, 129, 130, 131, 132)

// Keeps the compiler from moving the computation of a fragment past this point.
DEVICE void settle(uint4 &fragment) {
    asm volatile("" : "+r"(fragment.x), "+r"(fragment.y), "+r"(fragment.z), "+r"(fragment.w)::"memory");
}

DEVICE void open_gemm_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_gemm_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all wgmma groups except the latest PENDING ones.
template <int PENDING, int COUNT> DEVICE void await_gemm_groups(float (&sums)[COUNT]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    if constexpr (PENDING == 0) {
        // This keeps the compiler from reading the sums before the wait.
#pragma unroll
        for (int index = 0; index < COUNT; index++) asm volatile("" : "+f"(sums[index])::"memory");
    }
}

#endif
#endif
