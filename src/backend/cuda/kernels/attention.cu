// Paged attention.
//
// A page is [layer][head][keys, values]. Keys are [dimension / 4][position][4], so that lanes which score neighbouring
// positions read neighbouring memory; values are [position][dimension].
//
// Positions form chunks of 32 from the sequence's start, and chunk c belongs to split c % 16. A warp takes one split of
// one head of one row, and the splits are then joined in order. So the order of a row's sums follows from its position
// alone, and the grid from the row count alone, which lets a step be replayed as a graph.

constexpr int PAGE_TOKENS = 16, SPLITS = 16, MAX_HEAD_DIM = 256;

struct AttentionArguments {
    float *qkv;
    void *pages;
    // Each row has a position, a slot, and the index in `tables` at which its page table begins.
    const u32 *positions, *slots, *table_starts, *tables;
    // Each of these pointers is null if the layer has no such rotation or norm.
    const float *frequencies, *query_norm, *key_norm;
    // For each row, head and split, `partials` has the weighted values, the maximum score and the sum of the weights.
    float *partials, *output;
    u32 layer, layers, query_heads, kv_heads, head_dim, window;
    float epsilon;
};

DEVICE void put(float *to, float value) { *to = value; }
DEVICE void put(u16 *to, float value) { *to = (u16)narrow_pair<false>(within_f16(value), 0.0f); }
DEVICE float4 four(const float *from) { return *(const float4 *)from; }
DEVICE float4 four(const u16 *from) {
    const uint2 bits = *(const uint2 *)from;
    return float4{widen<false>(bits.x), widen<false>(bits.x >> 16), widen<false>(bits.y), widen<false>(bits.y >> 16)};
}

template <typename T> DEVICE T *keys_of(const AttentionArguments &a, u32 page, u32 head) {
    return (T *)a.pages + (((u64)page * a.layers + a.layer) * a.kv_heads + head) * (2 * PAGE_TOKENS * a.head_dim);
}

// A warp normalizes and rotates one head of a row's queries, keys or values, and stores keys and values in their slot.
template <typename T> DEVICE void store_heads(const AttentionArguments &a) {
    const u32 lane = threadIdx.x % WARP, row = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    const u32 heads = a.query_heads + 2 * a.kv_heads, half = a.head_dim / 2;
    if (head >= heads) return;
    const bool is_query = head < a.query_heads, is_value = head >= a.query_heads + a.kv_heads;
    float *values = a.qkv + ((u64)row * heads + head) * a.head_dim;
    const float *norm = is_value ? nullptr : is_query ? a.query_norm : a.key_norm;
    float scale = 1.0f;
    if (norm) {
        double squares = 0;
        for (u32 index = lane; index < a.head_dim; index += WARP) squares += (double)(values[index] * values[index]);
        scale = inverse_root_mean(across_lanes(squares, Sum()), a.head_dim, a.epsilon);
        // Lanes are about to overwrite what others have read.
        __syncwarp();
    }
    const u32 slot = a.slots[row], place = slot % PAGE_TOKENS;
    for (u32 low = lane; low < half; low += WARP) {
        float pair[2] = {values[low], values[low + half]};
        if (norm) pair[0] = pair[0] * scale * norm[low], pair[1] = pair[1] * scale * norm[low + half];
        if (a.frequencies && !is_value) {
            float sine, cosine;
            sincosf((float)a.positions[row] * a.frequencies[low], &sine, &cosine);
            const float first = pair[0] * cosine - pair[1] * sine;
            pair[1] = pair[1] * cosine + pair[0] * sine, pair[0] = first;
        }
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const u32 index = low + side * half;
            if (is_query) {
                values[index] = pair[side];
                continue;
            }
            T *keys = keys_of<T>(a, slot / PAGE_TOKENS, (head - a.query_heads) % a.kv_heads);
            const u32 as_key = (index / 4 * PAGE_TOKENS + place) * 4 + index % 4;
            put(keys + (is_value ? (PAGE_TOKENS + place) * a.head_dim + index : as_key), pair[side]);
        }
    }
}

// The range of positions that a row attends to. `first_chunk` returns a split's first chunk from the range's start on.
struct Span {
    u32 first, last;
    __device__ Span(const AttentionArguments &a, u32 row) : last(a.positions[row]) {
        first = last >= a.window ? last - a.window + 1 : 0;
    }
    __device__ u32 first_chunk(u32 split) const { return first / WARP + (split + SPLITS - first / WARP % SPLITS) % SPLITS; }
    __device__ bool reaches(u32 chunk) const { return chunk <= last / WARP; }
};

DEVICE float *partial_of(const AttentionArguments &a, u32 row, u32 head, u32 split) {
    return a.partials + (((u64)row * a.query_heads + head) * SPLITS + split) * (a.head_dim + 4);
}

template <typename T> DEVICE void attend_split(const AttentionArguments &a) {
    const u32 lane = threadIdx.x % WARP, row = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    const Span span(a, row);
    if (head >= a.query_heads || !span.reaches(span.first_chunk(blockIdx.z))) return;
    const float *query = a.qkv + ((u64)row * (a.query_heads + 2 * a.kv_heads) + head) * a.head_dim;
    const u32 *table = a.tables + a.table_starts[row], kv_head = head / (a.query_heads / a.kv_heads);
    const float scale = 1.0f / sqrtf((float)a.head_dim);

    constexpr int QUADS = MAX_HEAD_DIM / 4 / WARP;
    float peak = -INFINITE, total = 0.0f;
    float4 mixed[QUADS] = {};
    for (u32 chunk = span.first_chunk(blockIdx.z); span.reaches(chunk); chunk += SPLITS) {
        // Each lane scores one position.
        const u32 position = chunk * WARP + lane;
        float score = -INFINITE;
        if (position >= span.first && position <= span.last) {
            const T *key = keys_of<T>(a, table[position / PAGE_TOKENS], kv_head) + position % PAGE_TOKENS * 4;
            score = 0.0f;
#pragma unroll 8
            for (u32 index = 0; index < a.head_dim; index += 4) {
                const float4 q = four(query + index), k = four(key + index * PAGE_TOKENS);
                score = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, score))));
            }
            score *= scale;
        }
        const float higher = Most()(peak, across_lanes(score, Most()));
        const float kept = exponential(peak - higher), weight = exponential(score - higher);
        peak = higher, total = fmaf(total, kept, across_lanes(weight, Sum()));

        // Each lane sums the weighted values of four dimensions.
        const u32 from = max(span.first, chunk * WARP), to = min(span.last, chunk * WARP + WARP - 1);
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            if (quad * WARP * 4 >= a.head_dim) continue;
            const u32 index = min((quad * WARP + lane) * 4, a.head_dim - 4);
            float4 sum = {mixed[quad].x * kept, mixed[quad].y * kept, mixed[quad].z * kept, mixed[quad].w * kept};
#pragma unroll 8
            for (u32 other = from; other <= to; other++) {
                const T *keys = keys_of<T>(a, table[other / PAGE_TOKENS], kv_head);
                const float4 v = four(keys + (PAGE_TOKENS + other % PAGE_TOKENS) * a.head_dim + index);
                const float share = __shfl_sync(ALL_LANES, weight, other % WARP);
                sum = {fmaf(share, v.x, sum.x), fmaf(share, v.y, sum.y), fmaf(share, v.z, sum.z), fmaf(share, v.w, sum.w)};
            }
            mixed[quad] = sum;
        }
    }
    float *partial = partial_of(a, row, head, blockIdx.z);
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
        const u32 index = (quad * WARP + lane) * 4;
        if (index < a.head_dim) *(float4 *)(partial + index) = mixed[quad];
    }
    if (lane == 0) partial[a.head_dim] = peak, partial[a.head_dim + 1] = total;
}

KERNEL(store_heads_f16, AttentionArguments, 128) { store_heads<u16>(a); }
KERNEL(store_heads_f32, AttentionArguments, 128) { store_heads<float>(a); }
KERNEL(attend_split_f16, AttentionArguments, 128) { attend_split<u16>(a); }
KERNEL(attend_split_f32, AttentionArguments, 128) { attend_split<float>(a); }

// Combines the splits' partial results, with one thread for each output.
KERNEL(join_splits, AttentionArguments, 128) {
    const u32 row = blockIdx.x, output = blockIdx.y * blockDim.x + threadIdx.x, head = output / a.head_dim;
    if (head >= a.query_heads) return;
    const Span span(a, row);
    float peak = -INFINITE, total = 0.0f, mixed = 0.0f;
#pragma unroll
    for (u32 split = 0; split < SPLITS; split++) {
        if (span.reaches(span.first_chunk(split))) peak = Most()(peak, partial_of(a, row, head, split)[a.head_dim]);
    }
#pragma unroll
    for (u32 split = 0; split < SPLITS; split++) {
        if (!span.reaches(span.first_chunk(split))) continue;
        const float *partial = partial_of(a, row, head, split), share = exponential(partial[a.head_dim] - peak);
        total = fmaf(share, partial[a.head_dim + 1], total), mixed = fmaf(share, partial[output % a.head_dim], mixed);
    }
    a.output[(u64)row * a.query_heads * a.head_dim + output] = mixed / total;
}
