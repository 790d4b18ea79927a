// Emulates the matrix instructions, with fragments and shared memory laid out as in the PTX manual. The hardware rounds
// its sums differently.

#include <algorithm>
#include <deque>

namespace shim {

using Quad = float __attribute__((vector_size(16)));
using Line = std::array<Quad, 4>;

// These variables plant faults, which the start-up check must catch. The first mixes up the inputs of every product.
// The others affect the widest warpgroup MMA only: it loses each row's second part, or it sums in reverse order.
static const int FAULT = getenv("SHIM_WRONG_FRAGMENTS") ? 2 : 0;
static const bool LOSES_PART = getenv("SHIM_LOST_PART"), REVERSES_SUMS = getenv("SHIM_REVERSED_SUMS");
constexpr unsigned WIDEST_SUMS = 128;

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

// One warp's share of a warpgroup MMA. It reads shared memory only when the warp waits for it.
struct Gemm {
    float *sums_of_lanes[32];
    unsigned count;
    unsigned long long left, right;
    // The warp's rows of the left matrix, which come from registers if the descriptor `left` is zero.
    Line rows[16];

    void finish() {
        for (unsigned row = 0; left && row < 16; row++) rows[row] = described_line(left, threadIdx.x % 128 / 32 * 16 + row);
        for (unsigned column = 0; column < 2 * count; column++) {
            if (LOSES_PART && count == WIDEST_SUMS && column % 2) continue;
            const Line line = described_line(right, column);
            for (unsigned row = 0; row < 16; row++) {
                sums_of_lanes[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2] += dot(rows[row], line);
            }
        }
    }
};

// The MMAs that a warp has begun. Each lane fills in its own part of them, and counts the groups that it has opened.
struct WarpGemms {
    std::deque<std::vector<Gemm>> groups;
    unsigned opened[32], begun[32];

    Gemm &next() {
        const unsigned lane = threadIdx.x % 32;
        std::vector<Gemm> &group = groups[opened[lane] - 1];
        if (begun[lane] == group.size()) group.emplace_back();
        return group[begun[lane]++];
    }
};

static WarpGemms gemms_of_warps[MAX_THREADS / 32];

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
static void close_gemm_group() {}

static void open_gemm_group() {
    shim::WarpGemms &gemms = shim::gemms_of_warps[threadIdx.x / 32];
    gemms.begun[threadIdx.x % 32] = 0;
    if (gemms.opened[threadIdx.x % 32]++ == gemms.groups.size()) gemms.groups.emplace_back().reserve(4);
}

template <int COUNT> static shim::Gemm *begin_gemm(float (&sums)[COUNT], unsigned long long left, unsigned long long right) {
    if (shim::is_counting) return shim::count_gemm(128, 64, 2 * COUNT), nullptr;
    shim::Gemm &gemm = shim::gemms_of_warps[threadIdx.x / 32].next();
    gemm.sums_of_lanes[threadIdx.x % 32] = sums, gemm.count = COUNT, gemm.left = left, gemm.right = right;
    return &gemm;
}

template <int COUNT> static void begin_gemm(float (&sums)[COUNT], const uint4 &left, unsigned long long right) {
    shim::Gemm *gemm = begin_gemm(sums, 0, right);
    const unsigned lane = threadIdx.x % 32;
    for (unsigned pair = 0; gemm && pair < 4; pair++) {
        float *row = (float *)&gemm->rows[lane / 4 + pair % 2 * 8];
        const unsigned input = pair / 2 * 8 + lane % 4 * 2, bits = (&left.x)[pair];
        row[input] = widen_f16(bits), row[input + 1] = widen_f16(bits >> 16);
    }
}

template <int PENDING, int COUNT> static void await_gemm_groups(float (&)[COUNT]) {
    shim::WarpGemms &gemms = shim::gemms_of_warps[threadIdx.x / 32];
    shim::meet(shim::of_warps[threadIdx.x / 32], 32, [&] {
        for (; gemms.groups.size() > PENDING; gemms.groups.pop_front()) {
            std::vector<shim::Gemm> &group = gemms.groups.front();
            if (shim::REVERSES_SUMS && COUNT == shim::WIDEST_SUMS) std::reverse(group.begin(), group.end());
            for (shim::Gemm &gemm : group) gemm.finish();
            for (unsigned &opened : gemms.opened) opened--;
        }
    });
}
