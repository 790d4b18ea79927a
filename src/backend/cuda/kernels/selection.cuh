// Reductions over one row of logits, already cut to the vocabulary. A thread block finds the row's maximum, its softmax
// weights, and its top-k and top-p thresholds, without sorting.

// Maps a float to an integer key that sorts in the same order. -0 and 0 get the same key.
DEVICE u32 key_of(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}

DEVICE float value_of(u32 key) { return __uint_as_float(key ^ (key >> 31 ? 0x80000000u : 0xffffffffu)); }

#define LOWEST __uint_as_float(0xff7fffffu)

// The block calls `visit` for each logit. Each thread issues a batch of loads before it uses any, to hide their
// latency.
template <typename Visit> DEVICE void for_each_value(const float *logits, u32 count, Visit visit) {
    constexpr u32 BATCH = 8;
    for (u32 first = threadIdx.x; first < count; first += BATCH * blockDim.x) {
        float values[BATCH];
#pragma unroll
        for (u32 turn = 0; turn < BATCH; turn++) values[turn] = logits[min(first + turn * blockDim.x, count - 1)];
#pragma unroll
        for (u32 turn = 0; turn < BATCH; turn++) {
            if (first + turn * blockDim.x < count) visit(first + turn * blockDim.x, values[turn]);
        }
    }
}

// A radix select, in which each logit has a key and an amount. Sums the amounts from the highest key down, and returns
// the key at which the sum reaches `wanted`, or the last key if it never does. Amounts are integers, so the order in
// which threads add them doesn't matter. On return, `wanted` holds the amount still needed from logits with that key.
template <typename Key, typename Amount>
DEVICE u32 crossing_key(const float *logits, u32 count, u64 &wanted, Key key_for, Amount amount_for) {
    __shared__ u64 amounts[256], still_wanted;
    __shared__ u32 found;
    u32 prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        FOR_EACH_IN_BLOCK(digit, 256) amounts[digit] = 0;
        __syncthreads();
        // High digits often repeat, so a thread sums a run of equal digits locally before it issues an atomic add.
        u32 digit = 0;
        u64 run = 0;
        for_each_value(logits, count, [&](u32 id, float value) {
            const u32 key = key_for(id, value);
            const u64 amount = key >> shift >> 8 == prefix ? amount_for(value) : 0;
            if (!amount) return;
            if (run && (key >> shift & 255) != digit) atomicAdd(&amounts[digit], run), run = 0;
            digit = key >> shift & 255, run += amount;
        });
        if (run) atomicAdd(&amounts[digit], run);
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

struct ByValue {
    __device__ u32 operator()(u32, float logit) const { return key_of(logit); }
};

struct Row {
    const float *logits;
    u32 count;
    // The largest logit. It is not finite if the row holds NaN or infinity, or allows no token.
    float peak;
    // The largest of the logits that this thread reads.
    float own_peak;

    __device__ Row(const float *logits, u32 count) : logits(logits), count(count), own_peak(-INFINITE) {
        for_each([&](u32, float logit) { own_peak = Most()(own_peak, logit); });
        peak = across_block(own_peak, Most()) + 0.0f;
    }

    template <typename Visit> __device__ __forceinline__ void for_each(Visit visit) const { for_each_value(logits, count, visit); }

    __device__ bool is_sound() const { return peak - peak == 0.0f; }

    __device__ float weight(float logit, float temperature) const {
        return exponential(temperature == 1.0f ? logit - peak : (logit - peak) / temperature);
    }

    // Returns the sum of the weights of the logits that are at least `floor`.
    __device__ double total(float temperature, float floor) const {
        double sum = 0;
        for_each([&](u32, float logit) { sum += logit >= floor ? (double)weight(logit, temperature) : 0.0; });
        return across_block(sum, Sum());
    }

    // Returns the sum of each weight times its exponent, over the logits that are at least `floor`.
    __device__ double weighted_exponents(float temperature, float floor) const {
        double sum = 0;
        for_each([&](u32, float logit) {
            const float own_weight = logit >= floor ? weight(logit, temperature) : 0.0f;
            if (own_weight > 0.0f) sum += (double)(own_weight * ((logit - peak) / temperature));
        });
        return across_block(sum, Sum());
    }

    __device__ u32 count_at_least(float floor) const {
        u32 found = 0;
        for_each([&](u32, float logit) { found += logit >= floor; });
        return across_block(found, Sum());
    }

    // Returns a cheap lower bound on the k-th largest logit, which rules out most logits. The threads form at least k
    // groups, and the bound is the smallest of the groups' maxima.
    __device__ float below_kth_largest(u64 k) const {
        if (k > blockDim.x) return -INFINITE;
        int lanes = WARP;
        while (blockDim.x / lanes < k) lanes /= 2;
        return across_block(across_lanes(own_peak, Most(), lanes), Least());
    }

    // Returns the k-th largest logit that is at least `floor`, or the smallest such logit if there are fewer than k. On
    // return, `k` holds the number of logits equal to the result that belong to the top k.
    __device__ float kth_largest(u64 &k, float floor) const {
        const float least = Most()(floor, below_kth_largest(k));
        return value_of(crossing_key(logits, count, k, ByValue(), [=](float logit) { return logit >= least; }));
    }
};
