// Emulates the matrix instructions, with fragments and shared memory laid out as in the PTX manual. The hardware rounds
// its sums differently.

#include <deque>

namespace shim {

using Quad = float __attribute__((vector_size(16)));
using Line = std::array<Quad, 4>;

// SHIM_WRONG_FRAGMENTS injects a fault, to test that the start-up check refuses a back end with wrong results.
static const int FAULT = getenv("SHIM_WRONG_FRAGMENTS") ? 2 : 0;

static inline float dot(const Line &left, const Line &right) {
    const Quad sums = left[0] * right[FAULT] + left[1] * right[1 ^ FAULT] + left[2] * right[2 ^ FAULT] + left[3] * right[3 ^ FAULT];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

static inline Quad widen_pairs(unsigned first, unsigned second) {
    return Quad{widen_f16(first), widen_f16(first >> 16), widen_f16(second), widen_f16(second >> 16)};
}

// Returns one row of a 16 x 16 matrix from a warp's fragments.
static inline Line left_row(const uint4 *lanes, int row) {
    const auto pair = [&](int k) { return (&lanes[row % 8 * 4 + k % 8 / 2].x)[row / 8 + k / 8 * 2]; };
    return {widen_pairs(pair(0), pair(2)), widen_pairs(pair(4), pair(6)), widen_pairs(pair(8), pair(10)), widen_pairs(pair(12), pair(14))};
}

// Returns 16 values from one line of an operand with the 128-byte swizzle, which XORs bits 7 to 9 of an address into
// bits 4 to 6.
static inline Line described_line(unsigned long long descriptor, unsigned number) {
    const unsigned start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    Line line;
    for (unsigned k = 0; k < 16; k += 8) {
        const unsigned address = start + number / 8 * stride + number % 8 * 128 + 2 * k;
        const unsigned *pairs = (unsigned *)in_shared(shared + (address ^ (address >> 3 & 0x70)), 16, 16);
        line[k / 4] = widen_pairs(pairs[0], pairs[1]), line[k / 4 + 1] = widen_pairs(pairs[2], pairs[3]);
    }
    return line;
}

// One thread's share of a warpgroup MMA. It reads shared memory only when the thread waits for it.
struct Gemm {
    float *sums;
    unsigned count;
    unsigned long long left, right;
    // The thread's rows of the left matrix, which come from registers if the descriptor `left` is zero.
    std::array<Line, 2> rows;

    void finish() {
        const unsigned lane = threadIdx.x % 32;
        for (unsigned half = 0; left && half < 2; half++) rows[half] = described_line(left, threadIdx.x % 128 / 32 * 16 + 8 * half + lane / 4);
        for (unsigned column = 0; column < count / 2; column++) {
            const Line line = described_line(right, column / 2 * 8 + lane % 4 * 2 + column % 2);
            for (unsigned half = 0; half < 2; half++) sums[column / 2 * 4 + 2 * half + column % 2] += dot(rows[half], line);
        }
    }
};

static std::deque<std::vector<Gemm>> gemm_groups[MAX_THREADS];

}  // namespace shim

template <bool TRANSPOSED> static uint4 load_matrices(const char *row) {
    if (shim::is_counting) return {};
    using Row = const unsigned short *;
    return among_lanes<Row, uint4>((Row)shim::in_shared(row, 16, 16), [](const Row *rows, uint4 *loaded) {
        for (int index = 0; index < 128; index++) {
            const int lane = index / 4, line = lane / 4, column = lane % 4 * 2;
            const Row *matrix = rows + index % 4 * 8;
            const auto at = [&](int column) -> unsigned { return TRANSPOSED ? matrix[column][line] : matrix[line][column]; };
            (&loaded[lane].x)[index % 4] = at(column) | at(column + 1) << 16;
        }
    });
}

static void multiply_tiles(float *sums, const uint4 &left, const uint2 &right) {
    if (shim::is_counting) return shim::count_gemm(32, 16, 8);
    using Fragments = std::pair<uint4, uint4>;
    // The right matrix's columns have the same fragment layout as the first 8 rows of a left matrix.
    const float4 products = among_lanes<Fragments, float4>({left, {right.x, 0, right.y, 0}}, [](const Fragments *lanes, float4 *out) {
        uint4 lefts[32], rights[32];
        for (int lane = 0; lane < 32; lane++) lefts[lane] = lanes[lane].first, rights[lane] = lanes[lane].second;
        shim::Line columns[8];
        for (int column = 0; column < 8; column++) columns[column] = shim::left_row(rights, column);
        for (int row = 0; row < 16; row++) {
            const shim::Line line = shim::left_row(lefts, row);
            for (int column = 0; column < 8; column++) (&out[row % 8 * 4 + column / 2].x)[row / 8 * 2 + column % 2] = shim::dot(line, columns[column]);
        }
    });
    for (int index = 0; index < 4; index++) sums[index] += (&products.x)[index];
}

static unsigned long long describe_lines(const char *first) { return (first - shim::shared) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

static void settle(uint4 &) {}
static void open_gemm_group() { shim::gemm_groups[threadIdx.x].emplace_back(); }
static void close_gemm_group() {}

template <int COUNT> static void begin_gemm(float (&sums)[COUNT], unsigned long long left, unsigned long long right) {
    if (shim::is_counting) return shim::count_gemm(128, 64, 2 * COUNT);
    shim::gemm_groups[threadIdx.x].back().push_back({sums, COUNT, left, right});
}

template <int COUNT> static void begin_gemm(float (&sums)[COUNT], const uint4 &left, unsigned long long right) {
    if (shim::is_counting) return shim::count_gemm(128, 64, 2 * COUNT);
    using Rows = std::array<shim::Line, 2>;
    const Rows rows = among_lanes<uint4, Rows>(left, [](const uint4 *lanes, Rows *out) {
        for (int lane = 0; lane < 32; lane++) out[lane] = lane % 4 ? out[lane - 1] : Rows{shim::left_row(lanes, lane / 4), shim::left_row(lanes, lane / 4 + 8)};
    });
    shim::gemm_groups[threadIdx.x].back().push_back({sums, COUNT, 0, right, rows});
}

template <int PENDING, int COUNT> static void await_gemm_groups(float (&)[COUNT]) {
    for (auto &groups = shim::gemm_groups[threadIdx.x]; groups.size() > PENDING; groups.pop_front()) {
        for (shim::Gemm &product : groups.front()) product.finish();
    }
}
