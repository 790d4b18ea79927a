// The forward pass of a Gated DeltaNet layer: a short causal convolution, followed by the delta rule. The state is read
// from the cache and written back to it.
//
// Each sequence's inputs are first gathered into consecutive rows of `lines`: its convolution history, its accepted
// draft tokens from the log, and its new rows. Every row then goes through the same operations, wherever its inputs
// came from.

// A location in one of a state's pages. A layer has one for each head's matrix, each row of history and each log row.
struct PageOffset {
    u32 page, offset;
};

// Copies one input between row `line` of `lines` and the cache. The state's pages are listed at `tables[pages_at]`, and
// `page_offset` is an index into `page_offsets`. If `pages_at` is NONE, `page_offset` is instead a row of this pass, or
// NONE for zeros. A move whose `line` is NONE is padding.
struct Move {
    u32 line, pages_at, page_offset;
};

// One sequence's work in the delta rule, as `StateSlots` describes it. Fields whose names end in `_at` are indices into
// `tables`. A run with no rows is padding.
struct Run {
    u32 first_prepared, first_row, position, first_position, committed, end;
    // `source_at` is NONE at the sequence's start, where the state is zero.
    u32 source_at, pages_at, snapshots_at, snapshots;
};

struct Snapshot {
    u32 position, pages_at;
};

struct RecurrenceArguments {
    float *pages;
    const PageOffset *page_offsets;
    // The list in `work` depends on the kernel. It holds moves, each prepared row's first line, or runs.
    const u32 *tables, *work;
    const float *projected, *convolution, *decay_rates, *decay_biases;
    float *lines, *prepared, *output;
    // Rows of `lines` and `prepared` are `stride` apart.
    u32 page_words, projected_width, stride;
    u32 key_heads, value_heads, key_dim, value_dim, taps, has_tiled_heads;

    __device__ u32 key_width() const { return key_heads * key_dim; }
    __device__ u32 channels() const { return 2 * key_width() + value_heads * value_dim; }
    __device__ u32 input_width() const { return channels() + 2 * value_heads; }

    __device__ float *at(u32 pages_at, u32 page_offset) const {
        return pages + (u64)tables[pages_at + page_offsets[page_offset].page] * page_words + page_offsets[page_offset].offset;
    }
};

// Gathers each sequence's inputs into `lines`.
KERNEL(line_up_inputs, RecurrenceArguments, 128) {
    const Move move = ((const Move *)a.work)[blockIdx.x];
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    grid_dependency_sync();
    if (move.line == NONE || column >= a.input_width()) return;
    float &to = a.lines[(u64)move.line * a.stride + column];
    if (move.pages_at != NONE) to = a.at(move.pages_at, move.page_offset)[column];
    else to = move.page_offset == NONE ? 0.0f : a.projected[(u64)move.page_offset * a.projected_width + column];
}

// Copies the inputs that later passes need from `lines` into the cache.
KERNEL(keep_inputs, RecurrenceArguments, 128) {
    const Move move = ((const Move *)a.work)[blockIdx.x];
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    grid_dependency_sync();
    if (move.line != NONE && column < a.input_width()) a.at(move.pages_at, move.page_offset)[column] = a.lines[(u64)move.line * a.stride + column];
}

// Each warp convolves one head of a row's queries, keys or values. For a value head, it also computes the decay and the
// update strength (beta).
KERNEL(prepare_inputs, RecurrenceArguments, 128) {
    const u32 first_line = a.work[blockIdx.x], head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    grid_dependency_sync();
    if (first_line == NONE || head >= 2 * a.key_heads + a.value_heads) return;
    const bool is_value = head >= 2 * a.key_heads;
    const u32 value_head = head - 2 * a.key_heads, size = is_value ? a.value_dim : a.key_dim;
    const u32 first = is_value ? 2 * a.key_width() + value_head * a.value_dim : head * a.key_dim;
    const float *taps = a.lines + (u64)first_line * a.stride;
    float *out = a.prepared + (u64)blockIdx.x * a.stride, squares = 0.0f;
    for (u32 channel = first + lane; channel < first + size; channel += WARP) {
        float sum = 0.0f;
#pragma unroll 4
        for (u32 tap = 0; tap < a.taps; tap++) sum += taps[tap * a.stride + channel] * a.convolution[tap * a.channels() + channel];
        const float value = times_sigmoid(sum, sum);
        out[channel] = value, squares += value * value;
    }
    if (!is_value) {
        // Keys are L2-normalized. Queries are also scaled by 1 / sqrt(key_dim).
        const float length = sqrtf((across_lanes(squares, Sum()) + 1e-6f) * (head < a.key_heads ? a.key_dim : 1));
        for (u32 channel = first + lane; channel < first + size; channel += WARP) out[channel] /= length;
    } else if (lane == 0) {
        const u32 decay = a.channels() + value_head, strength = decay + a.value_heads;
        const float *own = taps + (a.taps - 1) * a.stride, input = own[decay] + a.decay_biases[value_head];
        out[decay] = expf(a.decay_rates[value_head] * (input > 20.0f ? input : log1pf(expf(input))));
        out[strength] = times_sigmoid(1.0f, own[strength]);
    }
}

// Eight lanes hold one column of a head's state matrix, which is stored as [column][key]. Each lane holds every eighth
// float4 of the column.
constexpr u32 COLUMN_LANES = 8, LANE_QUADS = 4;

struct Quads {
    float4 quads[LANE_QUADS];

    __device__ void read(const float *keys, u32 count) {
#pragma unroll
        for (u32 index = 0; index < LANE_QUADS; index++) quads[index] = at(index) < count ? *(const float4 *)(keys + at(index)) : float4{};
    }

    __device__ void write(float *keys, u32 count) const {
#pragma unroll
        for (u32 index = 0; index < LANE_QUADS; index++) {
            if (at(index) < count) *(float4 *)(keys + at(index)) = quads[index];
        }
    }

    __device__ float dot(const Quads &other) const {
        float4 sums = {};
#pragma unroll
        for (u32 index = 0; index < LANE_QUADS; index++) {
            const float4 &a = quads[index], &b = other.quads[index];
            sums = float4{fmaf(a.x, b.x, sums.x), fmaf(a.y, b.y, sums.y), fmaf(a.z, b.z, sums.z), fmaf(a.w, b.w, sums.w)};
        }
        return across_lanes((sums.x + sums.y) + (sums.z + sums.w), Sum(), COLUMN_LANES);
    }

    DEVICE u32 at(u32 index) { return 4 * (index * COLUMN_LANES + threadIdx.x % COLUMN_LANES); }
};

// The inputs that one column of the state needs from one row.
struct DeltaInput {
    Quads query, key;
    float value, decay, strength;
};

KERNEL(delta_rule, RecurrenceArguments, 128) {
    const Run run = ((const Run *)a.work)[blockIdx.x];
    grid_dependency_sync();
    if (run.end == 0) return;
    const u32 head = blockIdx.y, wanted = (blockIdx.z * blockDim.x + threadIdx.x) / COLUMN_LANES, column = min(wanted, a.value_dim - 1);
    const u32 key_head = a.has_tiled_heads ? head % a.key_heads : head / (a.value_heads / a.key_heads);
    // A lane beyond the last column touches no state. It runs only because the warp's shuffles need every lane.
    const u32 held_keys = wanted == column ? a.key_dim : 0;
    const auto input_at = [&](u32 position) {
        const float *row = a.prepared + (u64)(run.first_prepared + min(position, run.end - 1) - run.position) * a.stride;
        DeltaInput input;
        input.query.read(row + key_head * a.key_dim, a.key_dim), input.key.read(row + a.key_width() + key_head * a.key_dim, a.key_dim);
        input.value = row[2 * a.key_width() + head * a.value_dim + column];
        input.decay = row[a.channels() + head], input.strength = row[a.channels() + a.value_heads + head];
        return input;
    };
    const auto stored = [&](u32 pages_at) { return a.at(pages_at, head) + column * a.key_dim; };
    Quads state = {};
    if (run.source_at != NONE) state.read(stored(run.source_at), held_keys);
    const Snapshot *snapshot = (const Snapshot *)(a.tables + run.snapshots_at), *const snapshots_end = snapshot + run.snapshots;
    DeltaInput next = input_at(run.position);
    for (u32 position = run.position;; position++) {
        for (; snapshot != snapshots_end && snapshot->position == position; snapshot++) state.write(stored(snapshot->pages_at), held_keys);
        if (position == run.committed) state.write(stored(run.pages_at), held_keys);
        if (position == run.end) return;
        const DeltaInput input = next;
        next = input_at(position + 1);
        const float decay = input.decay, change = (input.value - decay * state.dot(input.key)) * input.strength;
#pragma unroll
        for (u32 index = 0; index < LANE_QUADS; index++) {
            const float4 &key = input.key.quads[index], old = state.quads[index];
            state.quads[index] = float4{fmaf(key.x, change, decay * old.x), fmaf(key.y, change, decay * old.y),
                                        fmaf(key.z, change, decay * old.z), fmaf(key.w, change, decay * old.w)};
        }
        const float output = state.dot(input.query);
        if (position < run.first_position || !held_keys || threadIdx.x % COLUMN_LANES) continue;
        a.output[((u64)(run.first_row + position - run.first_position) * a.value_heads + head) * a.value_dim + column] = output;
    }
}
