// A block of threads scans one row of logits, cut to the vocabulary, for its maximum, its weights, and thresholds that
// need no sort.

// Maps a float to an integer key that sorts in the same order. -0 and 0 get the same key.
DEVICE u32 key_of(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}

DEVICE float value_of(u32 key) { return __uint_as_float(key ^ (key >> 31 ? 0x80000000u : 0xffffffffu)); }

#define LOWEST __uint_as_float(0xff7fffffu)

struct Item {
    u32 key;
    // An item whose amount is zero is left out.
    u64 amount;
};

// Returns the key at which the amounts, summed from the highest key down, reach `wanted` or run out. Amounts are
// integers, so the order in which threads add them can't matter. `wanted` is left with what the items of that key must
// still supply.
template <typename Read> DEVICE u32 crossing_key(u32 count, u64 &wanted, Read read) {
    __shared__ u64 amounts[256], still_wanted;
    __shared__ u32 found;
    u32 prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        FOR_EACH_IN_BLOCK(digit, 256) amounts[digit] = 0;
        __syncthreads();
#pragma unroll 4
        FOR_EACH_IN_BLOCK(id, count) {
            const Item item = read(id);
            if (item.amount && item.key >> shift >> 8 == prefix) atomicAdd(&amounts[item.key >> shift & 255], item.amount);
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            u64 above = 0, rest = wanted;
            u32 lowest = 0;
#pragma unroll 16
            for (int digit = 255; digit >= 0; digit--) {
                if (amounts[digit] && above < wanted) lowest = digit, rest = wanted - above;
                above += amounts[digit];
            }
            found = lowest, still_wanted = rest;
        }
        __syncthreads();
        prefix = prefix << 8 | found, wanted = still_wanted;
    }
    return prefix;
}

struct Row {
    const float *logits;
    u32 count;
    // The largest logit. It is not finite if the row holds NaN or infinity, or allows no token.
    float peak;
    // The largest of the logits that this thread reads.
    float own_peak;

    __device__ Row(const float *logits, u32 count) : logits(logits), count(count), own_peak(-INFINITE) {
#pragma unroll 8
        FOR_EACH_IN_BLOCK(id, count) own_peak = Most()(own_peak, logits[id]);
        peak = across_block(own_peak, Most()) + 0.0f;
    }

    __device__ bool is_sound() const { return peak - peak == 0.0f; }

    __device__ float weight(float logit, float temperature) const { return exponential((logit - peak) / temperature); }

    // Returns the sum of the weights of the logits that are at least `floor`.
    __device__ double total(float temperature, float floor) const {
        double sum = 0;
#pragma unroll 8
        FOR_EACH_IN_BLOCK(id, count) sum += logits[id] >= floor ? (double)weight(logits[id], temperature) : 0.0;
        return across_block(sum, Sum());
    }

    __device__ u32 count_at_least(float floor) const {
        u32 found = 0;
#pragma unroll 8
        FOR_EACH_IN_BLOCK(id, count) found += logits[id] >= floor;
        return across_block(found, Sum());
    }

    // Returns the k-th largest logit that is at least `floor`, or the smallest such logit if there are fewer. `k` is
    // left with how many of its ties are wanted.
    __device__ float kth_largest(u64 &k, float floor) const {
        // Each of k groups of threads has a logit as high as the lowest group maximum, which rules out most logits.
        if (k <= blockDim.x) {
            int lanes = WARP;
            while (blockDim.x / lanes < k) lanes /= 2;
            floor = Most()(floor, across_block(across_lanes(own_peak, Most(), lanes), Least()));
        }
        const float *values = logits;
        return value_of(crossing_key(count, k, [=](u32 id) { return Item{key_of(values[id]), values[id] >= floor}; }));
    }
};
