// Paged attention on tensor cores. heads.cu has the layout of the pages.
//
// Positions are grouped into chunks of 64, counted from the sequence's start. A query's result for one chunk does not
// depend on the other chunks, and the chunks' results are merged in order. Either one block computes and merges them,
// or they are split across blocks (split-KV) and `join_chunks` merges them. Both paths perform the same operations, so
// a row's summation order depends only on its position.
//
// A block handles one tile of queries, with 16 queries for each warp. A tile's queries come from one sequence and from
// the query heads of one KV head, so they all read the same keys.

constexpr u32 CHUNK = 64, WARP_QUERIES = 16;
// A block computes this many of a head's output dimensions. For a larger head, each slice recomputes the scores.
constexpr u32 SLICE = 128;
// The exponent of a chunk that is fully masked for a query.
constexpr float NO_EXPONENT = -1e30f;

// A tile of queries, and the range of chunks that it attends to. A task with no chunks is padding.
struct Task {
    // The sequence's first row in this pass, and the index in `tables` of its page table.
    u32 first_row, table_at;
    u32 first_query, queries, first_chunk, end_chunk;
};

struct AttentionArguments {
    LayerHeads layer;
    const Task *tasks;
    const u32 *tables;
    const float *sinks;
    // For each row, chunk and head, `partials` holds the weighted sum of values, the exponent and the total weight.
    float *partials, *output;
    // The factor that turns a query-key dot product into a base-2 exponent.
    float score_scale;

    __device__ float *partial(const RowPlace &row, u32 chunk, u32 head) const {
        const u64 index = row.first_partial + chunk - row.first_seen / CHUNK;
        return partials + (index * layer.query_heads + head) * (layer.head_dim + 4);
    }
};

// The state of an online softmax. The weights so far add up to `total * 2^exponent`. Exponents are integers, so that
// rescaling causes no rounding error.
struct Softmax {
    float exponent = NO_EXPONENT, total = 0.0f;

    struct Fold {
        float kept, added;
        __device__ float operator()(float so_far, float of_chunk) const { return fmaf(of_chunk, added, so_far * kept); }
    };

    // Merges a chunk's total weight into the state, and returns the factors with which to merge the chunk's values.
    __device__ Fold add(float chunk_exponent, float chunk_total) {
        const float higher = fmaxf(exponent, chunk_exponent);
        const Fold fold = {power_of_two(exponent - higher), power_of_two(chunk_exponent - higher)};
        exponent = higher, total = fold(total, chunk_total);
        return fold;
    }

    // Adds the head's attention sink, if any, and returns the factor that normalizes the merged values.
    __device__ float finish(const float *sinks, u32 head) {
        if (!sinks) return 1.0f / total;
        const float sink = sinks[head] * LOG2_E, whole = fmaxf(ceilf(sink), NO_EXPONENT);
        const Fold fold = add(whole, power_of_two(sink - whole));
        return fold.kept / total;
    }
};

template <int PLANES> struct Attention {
    const AttentionArguments &a;
    const LayerHeads &layer = a.layer;
    const u32 lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    // A short tile needs only one warp. We rotate the warp index by block, so that all tensor cores get work.
    const u32 warp = (threadIdx.x / WARP + blockIdx.x) % warps;
    const u32 slices = (layer.head_dim + SLICE - 1) / SLICE, group = layer.query_heads / layer.kv_heads;
    const u32 kv_head = blockIdx.x / slices % layer.kv_heads, first_dim = blockIdx.x % slices * SLICE;
    const Task task = a.tasks[blockIdx.x / slices / layer.kv_heads];
    // In shared memory, the head dimension is padded to a multiple of 16 for the MMA instruction. Each line has 16 more
    // bytes to avoid bank conflicts.
    const u32 dims = (layer.head_dim + 15) / 16 * 16, slice_dims = min(SLICE, dims - first_dim);
    const u32 line = 2 * dims + 16, value_line = 2 * min(SLICE, dims) + 16;
    char *const keys = shared_memory(), *const values = keys + PLANES * CHUNK * line;
    char *const queries = values + PLANES * CHUNK * value_line + warp * PARTS * WARP_QUERIES * line;

    __device__ u32 row_of(u32 query) const { return task.first_row + (task.first_query + query) / group; }
    __device__ u32 head_of(u32 query) const { return kv_head * group + (task.first_query + query) % group; }

    // The range of positions that the tile attends to. Pages outside it may hold garbage, or may have been freed.
    const u32 first_seen = layer.rows[row_of(0)].first_seen, last_seen = layer.rows[row_of(task.queries - 1)].last_seen;

    template <int BYTES> __device__ __forceinline__ void load_pages(char *to, u32 stride, u32 chunk, u32 plane, u32 from, u32 count) const {
        for (u32 page = warp; page < CHUNK / PAGE_TOKENS; page += warps) {
            const u32 first = chunk * CHUNK + page * PAGE_TOKENS;
            const u32 id = a.tables[task.table_at + min(max(first, first_seen), last_seen) / PAGE_TOKENS];
            const u16 *stored = layer.keys(id, kv_head) + plane * layer.plane_size() + from;
#pragma unroll 1
            for (u32 dim = lane % 16 * (BYTES / 2); dim < count; dim += 16 * (BYTES / 2)) {
#pragma unroll
                for (u32 turn = 0; turn < PAGE_TOKENS / 2; turn++) {
                    const u32 place = 2 * turn + lane / 16;
                    const bool is_seen = first + place - first_seen <= last_seen - first_seen && from + dim < layer.head_dim;
                    copy_piece<BYTES>(to + (page * PAGE_TOKENS + place) * stride + 2 * dim, stored + place * layer.head_dim + dim, is_seen);
                }
            }
        }
    }

    // Starts an asynchronous copy of `count` dimensions of a chunk's keys or values, beginning at dimension `from`.
    __device__ __forceinline__ void load(char *to, u32 stride, u32 chunk, u32 first_plane, u32 from, u32 count) const {
#pragma unroll 1
        for (u32 plane = 0; plane < PLANES; plane++, to += CHUNK * stride) {
            if (layer.head_dim % 8 == 0) load_pages<16>(to, stride, chunk, first_plane + plane, from, count);
            else load_pages<8>(to, stride, chunk, first_plane + plane, from, count);
        }
    }

    // Loads the warp's queries into shared memory. Two lanes load each query.
    __device__ __forceinline__ void load_queries() const {
        const u32 query = min(warp * WARP_QUERIES + lane / 2, task.queries - 1);
        const float *from = layer.qkv + (u64)row_of(query) * layer.width + head_of(query) * layer.head_dim;
#pragma unroll 8
        for (u32 dim = lane % 2 * 4; dim < dims; dim += 8) {
            const float4 quad = dim < layer.head_dim ? *(const float4 *)(from + dim) : float4{};
            const uint2 rounded = {narrow_pair(quad.x, quad.y), narrow_pair(quad.z, quad.w)};
            char *to = queries + lane / 2 * line + 2 * dim;
            *(uint2 *)to = rounded;
            if (PARTS == 2) *(uint2 *)(to + WARP_QUERIES * line) = uint2{rest_of_pair(rounded.x, quad.x, quad.y), rest_of_pair(rounded.y, quad.z, quad.w)};
        }
    }

    // Accumulates the products for 16 columns. The product of the two rounding residuals is tiny, and is left out.
    DEVICE void multiply(float *sums, const uint4 (&left)[PARTS], const uint4 (&right)[PLANES]) {
#pragma unroll
        for (u32 term = 0; term < PARTS + PLANES - 1; term++) {
            const uint4 &of_left = left[term < PARTS ? term : 0], &of_right = right[term < PARTS ? 0 : PLANES - 1];
            multiply_tiles(sums, of_left, uint2{of_right.x, of_right.y});
            multiply_tiles(sums + 4, of_left, uint2{of_right.z, of_right.w});
        }
    }

    __device__ __forceinline__ void score(float (&scores)[CHUNK / 2]) const {
        const char *own = queries + lane % 16 * line + lane / 16 * 16;
        const char *key = keys + (lane / 16 * 8 + lane % 8) * line + lane / 8 % 2 * 16;
#pragma unroll 2
        for (u32 byte = 0; byte < 2 * dims; byte += 32) {
            uint4 left[PARTS], right[PLANES];
#pragma unroll
            for (u32 part = 0; part < PARTS; part++) left[part] = load_matrices<false>(own + part * WARP_QUERIES * line + byte);
#pragma unroll
            for (u32 first = 0; first < CHUNK; first += 16) {
#pragma unroll
                for (u32 plane = 0; plane < PLANES; plane++) right[plane] = load_matrices<false>(key + (plane * CHUNK + first) * line + byte);
                multiply(scores + first / 2, left, right);
            }
        }
    }

    // A lane holds two queries, 8 apart. For each query, it holds two adjacent elements out of every 8 positions or
    // dimensions.
    struct Query {
        RowPlace row;
        u32 head;
        bool exists;
        Softmax softmax;
    };

    // Masks one query's scores and turns them into softmax weights. Returns their exponent and total.
    __device__ __forceinline__ Softmax weigh(float *scores, u32 chunk, const RowPlace &row) const {
        const u32 first = row.first_seen, last = row.last_seen, start = chunk * CHUNK;
        if (start < first || start + CHUNK > last) {
#pragma unroll
            for (u32 index = 0; index < CHUNK / 4; index++) {
                const u32 other = start + index / 2 * 8 + lane % 4 * 2 + index % 2;
                if (other - first > last - first) scores[index / 2 * 4 + index % 2] = -INFINITE;
            }
        }
        float peak = -INFINITE, total = 0.0f;
#pragma unroll
        for (u32 index = 0; index < CHUNK / 4; index++) peak = fmaxf(peak, scores[index / 2 * 4 + index % 2]);
        const float exponent = fmaxf(ceilf(across_lanes(peak, Most(), 4) * a.score_scale), NO_EXPONENT);
#pragma unroll
        for (u32 index = 0; index < CHUNK / 4; index++) {
            float &score = scores[index / 2 * 4 + index % 2];
            total += score = power_of_two(fmaf(score, a.score_scale, -exponent));
        }
        return Softmax{exponent, across_lanes(total, Sum(), 4)};
    }

    __device__ __forceinline__ void mix(const float (&weights)[CHUNK / 2], const Softmax::Fold (&folds)[2], float (&mixed)[SLICE / 2]) const {
        uint4 left[CHUNK / 16][PARTS], right[PLANES];
#pragma unroll
        for (u32 run = 0; run < CHUNK / 16; run++) {
            const float *w = weights + 8 * run;
            const uint4 rounded = {narrow_pair(w[0], w[1]), narrow_pair(w[2], w[3]), narrow_pair(w[4], w[5]), narrow_pair(w[6], w[7])};
            left[run][PARTS - 1] = uint4{rest_of_pair(rounded.x, w[0], w[1]), rest_of_pair(rounded.y, w[2], w[3]),
                                         rest_of_pair(rounded.z, w[4], w[5]), rest_of_pair(rounded.w, w[6], w[7])};
            left[run][0] = rounded;
        }
        const char *value = values + lane % 16 * value_line + lane / 16 * 16;
#pragma unroll
        for (u32 dim = 0; dim < SLICE; dim += 16) {
            // We test for the end only once per half slice, which keeps several MMAs in flight.
            if (dim / 64 * 64 >= slice_dims) break;
            float sums[8] = {};
#pragma unroll
            for (u32 run = 0; run < CHUNK / 16; run++) {
#pragma unroll
                for (u32 plane = 0; plane < PLANES; plane++) {
                    right[plane] = load_matrices<true>(value + (plane * CHUNK + 16 * run) * value_line + 2 * min(dim, slice_dims - 16));
                }
                multiply(sums, left[run], right);
            }
#pragma unroll
            for (u32 index = 0; index < 8; index++) mixed[dim / 2 + index] = folds[index / 2 % 2](mixed[dim / 2 + index], sums[index]);
        }
    }

    __device__ __forceinline__ void write(float *head, const float *mixed, float factor) const {
#pragma unroll
        for (u32 dim = 0; dim < SLICE; dim += 8) {
            const u32 own = first_dim + dim + lane % 4 * 2;
            if (own < layer.head_dim) *(float2 *)(head + own) = float2{mixed[dim / 2] * factor, mixed[dim / 2 + 1] * factor};
        }
    }

    __device__ __forceinline__ void run() const {
        admit_next_kernel();
        Query own[2];
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const u32 query = warp * WARP_QUERIES + 8 * half + lane / 4, stand_in = min(query, task.queries - 1);
            own[half] = Query{layer.rows[row_of(stand_in)], head_of(stand_in), query == stand_in};
        }
        await_earlier_kernels();
        if (task.first_chunk == task.end_chunk) return;
        const bool has_queries = warp * WARP_QUERIES < task.queries, is_split = own[0].row.first_partial != NONE;
        load(keys, line, task.first_chunk, 0, 0, dims);
        if (has_queries) load_queries();
        float mixed[SLICE / 2] = {};
        // The values load while the scores are computed, and the next chunk's keys load while the values are summed.
        for (u32 chunk = task.first_chunk; chunk < task.end_chunk; chunk++) {
            await_copies(), __syncthreads();
            load(values, value_line, chunk, PLANES, first_dim, slice_dims);
            float scores[CHUNK / 2] = {};
            Softmax::Fold folds[2];
            if (has_queries) {
                score(scores);
#pragma unroll
                for (u32 half = 0; half < 2; half++) {
                    const Softmax of_chunk = weigh(scores + 2 * half, chunk, own[half].row);
                    folds[half] = own[half].softmax.add(of_chunk.exponent, of_chunk.total);
                    if (is_split) own[half].softmax = of_chunk, folds[half] = Softmax::Fold{0.0f, 1.0f};
                }
            }
            await_copies(), __syncthreads();
            if (chunk + 1 < task.end_chunk) load(keys, line, chunk + 1, 0, 0, dims);
            if (has_queries) mix(scores, folds, mixed);
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                const Query &query = own[half];
                const bool sees_chunk = chunk >= query.row.first_seen / CHUNK && chunk <= query.row.last_seen / CHUNK;
                if (!is_split || !query.exists || !sees_chunk) continue;
                float *partial = a.partial(query.row, chunk, query.head);
                write(partial, mixed + 2 * half, 1.0f);
                if (first_dim == 0 && lane % 4 == 0) *(float2 *)(partial + layer.head_dim) = float2{query.softmax.exponent, query.softmax.total};
            }
        }
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            Query &query = own[half];
            if (is_split || !query.exists) continue;
            const u64 row = row_of(warp * WARP_QUERIES + 8 * half + lane / 4);
            write(a.output + (row * layer.query_heads + query.head) * layer.head_dim, mixed + 2 * half, query.softmax.finish(a.sinks, query.head));
        }
    }
};

KERNEL(attend_f16, AttentionArguments, 128) { Attention<1>{a}.run(); }
KERNEL(attend_f32, AttentionArguments, 128) { Attention<2>{a}.run(); }

// Merges the partial results of the rows whose chunks were split across blocks. A thread computes four outputs.
KERNEL(join_chunks, AttentionArguments, 128) {
    constexpr u32 BATCH = 16;
    const RowPlace row = a.layer.rows[blockIdx.x];
    const u32 output = 4 * (blockIdx.y * blockDim.x + threadIdx.x), size = a.layer.head_dim, head = output / size;
    grid_dependency_sync();
    if (row.first_partial == NONE || head >= a.layer.query_heads) return;
    Softmax softmax;
    float4 mixed = {};
    for (u32 first = row.first_seen / CHUNK, last = row.last_seen / CHUNK; first <= last; first += BATCH) {
        float2 weights[BATCH];
        float4 values[BATCH];
#pragma unroll
        for (u32 turn = 0; turn < BATCH; turn++) {
            const float *partial = a.partial(row, min(first + turn, last), head);
            weights[turn] = *(const float2 *)(partial + size), values[turn] = *(const float4 *)(partial + output % size);
        }
#pragma unroll
        for (u32 turn = 0; turn < BATCH; turn++) {
            if (first + turn > last) continue;
            const Softmax::Fold fold = softmax.add(weights[turn].x, weights[turn].y);
            const float4 &added = values[turn];
            mixed = float4{fold(mixed.x, added.x), fold(mixed.y, added.y), fold(mixed.z, added.z), fold(mixed.w, added.w)};
        }
    }
    const float factor = softmax.finish(a.sinks, head);
    *(float4 *)(a.output + (u64)blockIdx.x * a.layer.query_heads * size + output) =
        float4{mixed.x * factor, mixed.y * factor, mixed.z * factor, mixed.w * factor};
}
