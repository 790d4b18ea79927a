// Adds LoRA updates to rows, in f32. Each row has its own thread blocks, so its sums do not depend on other rows.
//
// An adapter's memory begins with the offset of each linear layer's `LowRankUpdate`, or 0 if the layer has none. All
// offsets are in words from the adapter's start.

// Matrices are stored in blocks of this many outputs, as [block][input][output].
constexpr u32 RANK_BLOCK = 16;

struct UpdatePart {
    u32 first_rank, rank, first_output, outputs, up;
};

// The header of one layer's update. Its `UpdatePart`s follow it in memory.
struct LowRankUpdate {
    u32 padded_rank, down, parts;
};

struct LowRankArguments {
    // Each row's adapter, or null.
    const u32 *const *adapters;
    const float *input;
    // `narrow` holds the output of the down projection, with room for `rank` values in each row.
    float *narrow, *output;
    u32 product, inputs, rank, width, accumulates;

    __device__ const u32 *adapter() const { return adapters[blockIdx.x]; }
    __device__ const LowRankUpdate *update() const {
        return adapter() && adapter()[product] ? (const LowRankUpdate *)(adapter() + adapter()[product]) : nullptr;
    }
};

// A thread block computes 16 outputs of one row's down projection. Each group of 16 threads sums its own share of the
// inputs.
KERNEL(project_down, LowRankArguments, 1024) {
    __shared__ float sums[1024];
    grid_dependency_sync();
    const LowRankUpdate *update = a.update();
    if (!update || blockIdx.y * RANK_BLOCK >= update->padded_rank) return;
    const float *weights = (const float *)a.adapter() + update->down + (u64)blockIdx.y * a.inputs * RANK_BLOCK;
    const float *row = a.input + (u64)blockIdx.x * a.inputs;
    float sum = 0.0f;
#pragma unroll 8
    FOR_EACH_IN_BLOCK(index, a.inputs * RANK_BLOCK) sum = fmaf(weights[index], row[index / RANK_BLOCK], sum);
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= RANK_BLOCK) return;
    for (u32 other = threadIdx.x + RANK_BLOCK; other < blockDim.x; other += RANK_BLOCK) sum += sums[other];
    a.narrow[(u64)blockIdx.x * a.rank + blockIdx.y * RANK_BLOCK + threadIdx.x] = sum;
}

// Each thread computes one output of the up projection.
KERNEL(project_up, LowRankArguments, 256) {
    grid_dependency_sync();
    const LowRankUpdate *update = a.update();
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= a.width) return;
    // We start from -0, because adding it leaves the bits of an output without an update unchanged.
    float sum = -0.0f;
    for (u32 index = 0; update && index < update->parts; index++) {
        const UpdatePart part = ((const UpdatePart *)(update + 1))[index];
        const u32 output = column - part.first_output;
        if (output >= part.outputs) continue;
        const float *weights = (const float *)a.adapter() + part.up + output / RANK_BLOCK * part.rank * RANK_BLOCK + output % RANK_BLOCK;
        const float *narrow = a.narrow + (u64)blockIdx.x * a.rank + part.first_rank;
#pragma unroll 8
        for (u32 input = 0; input < part.rank; input++) sum = fmaf(weights[input * RANK_BLOCK], narrow[input], sum);
    }
    float &out = a.output[(u64)blockIdx.x * a.width + column];
    out = a.accumulates ? out + sum : sum;
}
