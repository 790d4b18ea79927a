// Adds adapters' updates to rows, in f32. Each row has its own blocks, so its sums depend on no other row.
//
// An adapter begins with the place of each product's `Update`, which is 0 if it has none. Places count words from there.

// Matrices lie in blocks of this many outputs, as [block][input][output].
constexpr u32 RANK_BLOCK = 16;

struct UpdatePart {
    u32 first_rank, rank, first_output, outputs, up;
};

// Its parts follow it.
struct LowRankUpdate {
    u32 padded_rank, down, parts;
};

struct LowRankArguments {
    // Each row's adapter, or null.
    const u32 *const *adapters;
    const float *input;
    // The rows of `narrow` have room for `rank` values.
    float *narrow, *output;
    u32 product, inputs, rank, width, accumulates;

    __device__ const u32 *adapter() const { return adapters[blockIdx.x]; }
    __device__ const LowRankUpdate *update() const {
        return adapter() && adapter()[product] ? (const LowRankUpdate *)(adapter() + adapter()[product]) : nullptr;
    }
};

// A block makes one block of a row's narrow values. Each 16 threads take their own share of the inputs.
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

// A thread makes one output.
KERNEL(project_up, LowRankArguments, 256) {
    grid_dependency_sync();
    const LowRankUpdate *update = a.update();
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= a.width) return;
    // Adding minus zero changes no bit.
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
