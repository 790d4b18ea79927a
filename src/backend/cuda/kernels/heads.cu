// Prepares a layer's queries, keys and values for attention, and stores the keys and values in their pages.
//
// In a page, each head stores its keys and then its values, as f16 in the order [plane][position][dimension]. A 16-bit
// cache has one plane. A 32-bit cache has a second plane with the rounding residuals of the first, so that tensor cores
// can read it without conversion.

// A row's cache slot, and the inclusive range of positions that it attends to. A padding row has the slot NONE.
struct RowPlace {
    u32 slot, first_seen, last_seen;
    // If the row's chunks are split across blocks, this is the index of its first partial result. Otherwise it is NONE.
    u32 first_partial;
};

struct LayerHeads {
    float *qkv;
    // Points to the layer's first head in page zero.
    u16 *pages;
    const RowPlace *rows;
    // The two strides are in f16 values. `width` is the number of floats in a row of `qkv`.
    u32 page_stride, head_stride, width;
    u32 query_heads, kv_heads, head_dim;

    __device__ u32 plane_size() const { return PAGE_TOKENS * head_dim; }
    __device__ u16 *keys(u32 page, u32 head) const { return pages + (u64)page * page_stride + head * head_stride; }
};

struct RotationArguments {
    // Each row's position. The top bit is set if the row uses `long_frequencies`.
    const u32 *positions;
    const float *frequencies;
    const float *long_frequencies;
    // The output: a cosine and a sine for each row and each rotated pair of dimensions.
    float2 *rotations;
    u32 pairs;
    float magnitude;
};

KERNEL(find_rotations, RotationArguments, 64) {
    constexpr u32 LONG_ROPE = 1u << 31;
    grid_dependency_sync();
    const u32 marked = a.positions[blockIdx.x];
    const float *frequencies = marked & LONG_ROPE ? a.long_frequencies : a.frequencies;
    FOR_EACH_IN_BLOCK(pair, a.pairs) {
        float sine, cosine;
        sincosf((float)(marked & ~LONG_ROPE) * frequencies[pair], &sine, &cosine);
        a.rotations[(u64)blockIdx.x * a.pairs + pair] = float2{cosine * a.magnitude, sine * a.magnitude};
    }
}

struct StoreArguments {
    LayerHeads layer;
    // The norms are null if the layer has none. If the layer has no RoPE, `pairs` is zero.
    const float2 *rotations;
    const float *query_norm, *key_norm;
    u32 pairs, stored_heads, planes;
    float epsilon;
};

// One warp applies the RMS norm and RoPE to one head, and calls `put` with each dimension and its value.
template <typename Put> DEVICE void prepare_head(const StoreArguments &a, const float *values, const float *norm, Put put) {
    const u32 lane = threadIdx.x % WARP, size = a.layer.head_dim;
    float scale = 1.0f;
    if (norm) {
        double squares = 0;
        for (u32 index = lane; index < size; index += WARP) squares += (double)(values[index] * values[index]);
        scale = inverse_root_mean(across_lanes(squares, Sum()), size, a.epsilon);
        // Lanes are about to overwrite values that other lanes read above.
        __syncwarp();
    }
    const auto normalized = [&](u32 index) { return norm ? values[index] * scale * norm[index] : values[index]; };
    for (u32 low = lane; low < a.pairs; low += WARP) {
        const float2 turn = a.rotations[(u64)blockIdx.x * a.pairs + low];
        const float first = normalized(low), second = normalized(low + a.pairs);
        put(low, first * turn.x - second * turn.y), put(low + a.pairs, second * turn.x + first * turn.y);
    }
    for (u32 index = 2 * a.pairs + lane; index < size; index += WARP) put(index, normalized(index));
}

// Each warp handles either one query head, or the keys and values of one KV head.
KERNEL(store_heads, StoreArguments, 128) {
    constexpr float LARGEST_F16 = 65504.0f;
    const LayerHeads &layer = a.layer;
    const u32 head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP, slot = layer.rows[blockIdx.x].slot;
    grid_dependency_sync();
    if (slot == NONE || head >= layer.query_heads + a.stored_heads) return;
    float *own = layer.qkv + (u64)blockIdx.x * layer.width + head * layer.head_dim;
    if (head < layer.query_heads) return prepare_head(a, own, a.query_norm, [&](u32 index, float value) { own[index] = value; });

    u16 *keys = layer.keys(slot / PAGE_TOKENS, head - layer.query_heads) + slot % PAGE_TOKENS * layer.head_dim;
    // A key or a value outside the range of f16 makes the key NaN, which fails the request.
    const auto store = [&](u16 *to, float value) {
        const u32 rounded = narrow_pair(value, 0.0f);
        to[0] = (u16)rounded;
        if (a.planes == 2) to[layer.plane_size()] = (u16)rest_of_pair(rounded, value, 0.0f);
    };
    // Earlier rows in a tile multiply this value by a weight of zero, so a NaN value would spread to them. We store
    // zero instead and make the key NaN, because those rows mask the key's score.
    u32 faults = 0;
    for (u32 index = threadIdx.x % WARP; index < layer.head_dim; index += WARP) {
        const float value = own[layer.kv_heads * layer.head_dim + index];
        const bool is_sound = fabsf(value) <= LARGEST_F16;
        store(keys + a.planes * layer.plane_size() + index, is_sound ? value : 0.0f);
        faults += !is_sound;
    }
    faults = across_lanes(faults, Sum());
    prepare_head(a, own, a.key_norm, [&](u32 index, float value) {
        const bool is_sound = !faults && fabsf(value) <= LARGEST_F16;
        store(keys + index, is_sound ? value : INFINITE - INFINITE);
    });
}
