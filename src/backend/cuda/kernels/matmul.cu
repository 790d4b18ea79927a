// Multiplies rows by 16-bit weights, on tensor cores.
//
// Weights are the left operand, in tiles of 16 outputs by 16 inputs, stored as each lane's four registers in turn. A
// row takes two columns of the right operand: its values rounded to 16 bits, and what the rounding lost. So activations
// keep about 16 bits of mantissa, and one row costs no more than it would anyway.
//
// Warp w of a block sums the w-th eighth of the inputs in order, and the eighths are added in order. That is the same
// in every variant, and a column's sums don't depend on the other columns, so the row count can't change a bit.

constexpr int TILE = 16, TILE_ROWS = 4, SLICES = 8;
enum Epilogue : u32 { STORE, ACCUMULATE, GATE };

struct MatmulArguments {
    const float *input;
    const uint4 *weights;
    float *output;
    u32 rows, inputs, outputs, tiles, ending;
};

// Returns a lane's four neighbouring inputs rounded to 16 bits or, with `is_rest`, what that rounding lost.
template <bool BF16> DEVICE uint2 right_operand(float4 values, bool is_rest) {
    const float all[4] = {values.x, values.y, values.z, values.w};
    u32 pairs[2];
#pragma unroll
    for (int pair = 0; pair < 2; pair++) {
        const float first = all[2 * pair], second = all[2 * pair + 1];
        const u32 rounded = narrow_pair<BF16>(BF16 ? first : within_f16(first), BF16 ? second : within_f16(second));
        const u32 rest = narrow_pair<BF16>(first - widen<BF16>(rounded), second - widen<BF16>(rounded >> 16));
        pairs[pair] = is_rest ? rest : rounded;
    }
    return uint2{pairs[0], pairs[1]};
}

// A block makes TILES tiles of outputs for GROUPS groups of rows, and keeps AHEAD steps of weights in flight.
template <bool BF16, int TILES, int GROUPS, int AHEAD> DEVICE void matmul(const MatmulArguments &a) {
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u32 first_row = blockIdx.x * GROUPS * TILE_ROWS, first_tile = blockIdx.y * TILES;
    const u32 steps = (a.inputs + TILE - 1) / TILE, slice = (steps + SLICES - 1) / SLICES;
    const u32 end = min(steps, (warp + 1) * slice);

    float sums[TILES][GROUPS][4] = {};
    for (u32 first = warp * slice; first < end; first += AHEAD) {
        uint4 left[AHEAD][TILES];
        float4 values[AHEAD][GROUPS];
#pragma unroll
        for (int ahead = 0; ahead < AHEAD; ahead++) {
            const u32 step = min(first + ahead, end - 1), input = step * TILE + lane % 4 * 4;
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                left[ahead][tile] = a.weights[((u64)min(first_tile + tile, a.tiles - 1) * steps + step) * WARP + lane];
            }
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const u32 row = first_row + group * TILE_ROWS + lane / 8;
                const bool exists = row < a.rows && input < a.inputs;
                values[ahead][group] = exists ? *(const float4 *)(a.input + (u64)row * a.inputs + input) : float4{};
            }
        }
#pragma unroll
        for (int ahead = 0; ahead < AHEAD; ahead++) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                if (first + ahead >= end || first_row + group * TILE_ROWS >= a.rows) continue;
                const uint2 right = right_operand<BF16>(values[ahead][group], lane / 4 % 2 == 1);
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) multiply_tiles<BF16>(sums[tile][group], left[ahead][tile], right);
            }
        }
    }

    // A lane has both columns of one row, for an output in each half of the tile.
    __shared__ float slices[2][SLICES][GROUPS * WARP];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            slices[0][warp][group * WARP + lane] = sums[tile][group][0] + sums[tile][group][1];
            slices[1][warp][group * WARP + lane] = sums[tile][group][2] + sums[tile][group][3];
        }
        __syncthreads();
        const u32 row = first_row + warp * TILE_ROWS + lane % 4;
        if (warp < GROUPS && row < a.rows) {
            float halves[2] = {};
#pragma unroll
            for (int part = 0; part < 2 * SLICES; part++) halves[part % 2] += slices[part % 2][part / 2][threadIdx.x];
            float *out = a.output + (u64)row * a.outputs;
            if (a.ending == GATE) {
                // The halves are the gate and the up projection of the same output.
                const u32 output = (first_tile + tile) * (TILE / 2) + lane / 4;
                if (output < a.outputs) out[output] = halves[0] / (1.0f + exponential(-halves[0])) * halves[1];
            } else {
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const u32 output = (first_tile + tile) * TILE + half * (TILE / 2) + lane / 4;
                    if (output < a.outputs) out[output] = a.ending == ACCUMULATE ? out[output] + halves[half] : halves[half];
                }
            }
        }
        __syncthreads();
    }
}

#define MATMULS(tiles, groups, ahead)                                                                              \
    KERNEL(matmul_bf16_##tiles##x##groups, MatmulArguments, SLICES * WARP) { matmul<true, tiles, groups, ahead>(a); } \
    KERNEL(matmul_f16_##tiles##x##groups, MatmulArguments, SLICES * WARP) { matmul<false, tiles, groups, ahead>(a); }
MATMULS(1, 1, 8)
MATMULS(2, 4, 4)
MATMULS(2, 8, 2)
MATMULS(4, 8, 1)

struct EmbedArguments {
    const u16 *weights;
    const u32 *tokens;
    float *output;
    u32 width, is_bf16;
};

KERNEL(embed, EmbedArguments, 512) {
    const u32 token = a.tokens[blockIdx.x], steps = (a.width + TILE - 1) / TILE;
    FOR_EACH_IN_BLOCK(input, a.width) {
        const u64 lane = ((u64)(token / TILE) * steps + input / TILE) * WARP + token % 8 * 4 + input % TILE / 4;
        const u16 bits = a.weights[lane * 8 + input % 4 / 2 * 4 + token % TILE / 8 * 2 + input % 2];
        a.output[(u64)blockIdx.x * a.width + input] = a.is_bf16 ? widen<true>(bits) : widen<false>(bits);
    }
}
