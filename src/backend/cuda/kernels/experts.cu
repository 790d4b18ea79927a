// Routes rows to experts, groups them by expert for the matmul, and sums each row's weighted results.
//
// Nothing is copied back to the host, so a pass with experts can also be captured in a CUDA graph. A row's column
// within its expert's groups varies from run to run, but the matmul gives the same sums in any column.

// One routed expert of one row. `place` is the row's index once rows are grouped by expert. For a padding row, `expert`
// is NONE.
struct Choice {
    u32 expert, place;
    float weight;
};

struct RouteArguments {
    const float *scores, *scales;
    // A padding row has the slot NONE.
    const u32 *slots;
    // The output. Each row's choices are in ascending order of expert id.
    Choice *choices;
    u32 experts, per_row, renormalizes;
};

// A warp routes one row. Shared memory has a score and a flag for each expert.
KERNEL(route_rows, RouteArguments, WARP) {
    grid_dependency_sync();
    Choice *choices = a.choices + blockIdx.x * a.per_row;
    if (a.slots[blockIdx.x] == NONE) {
        FOR_EACH_IN_BLOCK(index, a.per_row) choices[index].expert = NONE;
        return;
    }
    float *scores = (float *)shared_memory(), peak = -INFINITE;
    u32 *is_chosen = (u32 *)scores + a.experts;
    FOR_EACH_IN_BLOCK(id, a.experts) {
        const float score = a.scores[(u64)blockIdx.x * a.experts + id];
        // A NaN score makes the peak NaN, and so every weight. We store it as -inf, so that top-k still picks valid
        // experts.
        peak = Most()(peak, score), scores[id] = fmaxf(score, -INFINITE), is_chosen[id] = 0;
    }
    peak = across_lanes(peak, Most());
    // A lane touches only its own experts' entries.
    for (u32 round = 0; round < a.per_row; round++) {
        float best = -INFINITE;
        u32 best_id = NONE;
        FOR_EACH_IN_BLOCK(id, a.experts) {
            if (!is_chosen[id] && (best_id == NONE || scores[id] > best)) best = scores[id], best_id = id;
        }
        const u32 winner = across_lanes(best == across_lanes(best, Most()) ? best_id : NONE, Least());
        if (winner == best_id) is_chosen[winner] = 1;
    }
    double total = 0;
    FOR_EACH_IN_BLOCK(id, a.experts) total += is_chosen[id] || !a.renormalizes ? (double)exponential(scores[id] - peak) : 0.0;
    total = across_lanes(total, Sum());
    for (u32 first = 0, listed = 0; first < a.experts; first += WARP) {
        const u32 id = first + threadIdx.x, own = id < a.experts && is_chosen[id];
        const u32 lanes = __ballot_sync(ALL_LANES, own), index = listed + __popc(lanes & ((1u << threadIdx.x) - 1));
        if (own) choices[index] = Choice{id, 0, (float)((double)exponential(scores[id] - peak) / total) * (a.scales ? a.scales[id] : 1.0f)};
        listed += __popc(lanes);
    }
}

struct GroupArguments {
    Choice *choices;
    // The output: the number of groups, followed by each group's expert. An expert gets as many groups as its rows
    // need.
    u32 *routes;
    u32 count, experts, group_rows;
};

// Assigns every choice its place, in a single block. Shared memory holds each expert's count and first place.
KERNEL(group_choices, GroupArguments, 1024) {
    __shared__ u32 groups;
    grid_dependency_sync();
    u32 *counts = (u32 *)shared_memory(), *starts = counts + a.experts;
    FOR_EACH_IN_BLOCK(expert, a.experts) counts[expert] = 0;
    if (threadIdx.x == 0) groups = 0;
    __syncthreads();
    FOR_EACH_IN_BLOCK(index, a.count) {
        if (a.choices[index].expert != NONE) a.choices[index].place = atomicAdd(&counts[a.choices[index].expert], 1u);
    }
    __syncthreads();
    FOR_EACH_IN_BLOCK(expert, a.experts) {
        const u32 own = (counts[expert] + a.group_rows - 1) / a.group_rows, first = atomicAdd(&groups, own);
        starts[expert] = first * a.group_rows;
        for (u32 group = first; group < first + own; group++) a.routes[1 + group] = expert;
    }
    __syncthreads();
    FOR_EACH_IN_BLOCK(index, a.count) {
        if (a.choices[index].expert != NONE) a.choices[index].place += starts[a.choices[index].expert];
    }
    if (threadIdx.x == 0) a.routes[0] = groups;
}

struct ChoiceArguments {
    Operand operand;
    const float *rows;
    const Choice *choices;
    // If this is zero, `rows` is already grouped by expert. Otherwise each row is read by this many choices.
    u32 per_row;
};

// Converts each choice's row to f16, and writes it to its place in the matmul's operand.
KERNEL(narrow_choices, ChoiceArguments, 1024) {
    grid_dependency_sync();
    const Choice choice = a.choices[blockIdx.x];
    if (choice.expert == NONE) return;
    const float *row = a.rows + (u64)(a.per_row ? blockIdx.x / a.per_row : choice.place) * a.operand.inputs;
    write_operand(a.operand, choice.place, [&](u32 index) { return read_piece(row, index, a.operand.inputs); });
}

struct MixArguments {
    const float *results;
    const Choice *choices;
    // Each expert's bias, or null.
    const float *const *biases;
    float *output;
    u32 width, per_row;
};

// Sums the results of each row's experts, weighted by the routing weights.
KERNEL(mix_choices, MixArguments, 256) {
    grid_dependency_sync();
    const Choice *choices = a.choices + blockIdx.x * a.per_row;
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= a.width || choices[0].expert == NONE) return;
    float sum = 0.0f;
#pragma unroll 4
    for (u32 index = 0; index < a.per_row; index++) {
        const Choice choice = choices[index];
        const float *bias = a.biases[choice.expert];
        sum += choice.weight * (a.results[(u64)choice.place * a.width + column] + (bias ? bias[column] : 0.0f));
    }
    a.output[(u64)blockIdx.x * a.width + column] = sum;
}
