// Samples a token from each row of logits in the same way as the CPU sampler. It applies the logits processors and the
// min_p, top_k and top_p cutoffs, and then runs an exponential race with the same ChaCha8 noise. In the race, each
// token's arrival time is an exponential variate divided by its weight, and the earliest token wins.

enum Status : u32 { SOUND, NOT_FINITE, NOTHING_ALLOWED };

// Offsets are in words, from the start of the jobs.
struct PickJob {
    double top_p;
    u32 key[8];
    u32 row, edited_row, mask_at, edits_at, edits, top_k;
    float temperature, min_p;
    // The lead is how far another token's logit would have to rise for that token to win. It is measured up to this
    // limit, or not at all if the limit is zero.
    float most_lead;
    u32 unused;
};

struct Edit {
    u32 id;
    // A repetition penalty of zero means that the token hasn't occurred.
    float bias, repetition, frequency, presence;
};

struct Picked {
    u32 status, token, survivors;
    float floor, lead;
};

struct PickArguments {
    const float *logits;
    float *edited;
    const u32 *jobs;
    Picked *picks;
    u32 vocabulary, stride;
};

DEVICE void chacha8(const u32 (&key)[8], u32 stream, u32 block, u32 (&out)[16]) {
    const u32 start[16] = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574, key[0], key[1], key[2], key[3],
                           key[4],     key[5],     key[6],     key[7],     block,  0,      stream, 0};
    u32 x[16];
#pragma unroll
    for (int word = 0; word < 16; word++) x[word] = start[word];
#pragma unroll
    for (int quarter = 0; quarter < 32; quarter++) {
        // The quarter rounds alternate between four columns and four diagonals.
        const int first = quarter % 4, slant = quarter / 4 % 2;
        u32 &a = x[first], &b = x[4 + (first + slant) % 4], &c = x[8 + (first + 2 * slant) % 4];
        u32 &d = x[12 + (first + 3 * slant) % 4];
        a += b, d ^= a, d = d << 16 | d >> 16;
        c += d, b ^= c, b = b << 12 | b >> 20;
        a += b, d ^= a, d = d << 8 | d >> 24;
        c += d, b ^= c, b = b << 7 | b >> 25;
    }
#pragma unroll
    for (int word = 0; word < 16; word++) out[word] = x[word] + start[word];
}

// One ChaCha block of the first stream holds the noise's high bits for this many tokens.
constexpr u32 BLOCK_TOKENS = 64;

DEVICE u32 high_bits(const u32 (&block)[16], u32 token) { return block[token % BLOCK_TOKENS / 4] >> (token % 4 * 8) & 255; }

DEVICE double arrival(const u32 (&key)[8], u32 token, u32 high, float weight) {
    u32 block[16];
    chacha8(key, 1, token / 8, block);
    const u64 low = (u64)block[token % 8 * 2 + 1] << 32 | block[token % 8 * 2];
    return -log1p(-((double)((u64)high << 44 | low >> 20) + 0.5) / 4503599627370496.0) / (double)weight;
}

struct Leader {
    double time;
    u32 token;
};

// Compares `leader` with every other token whose logit is at least `floor`, and returns the one that arrives first.
DEVICE Leader race(const Row &row, const PickJob &job, float floor, Leader leader) {
    const u32 first = leader.token;
    FOR_EACH_IN_BLOCK(index, (row.count + BLOCK_TOKENS - 1) / BLOCK_TOKENS) {
        u32 highs[16];
        bool has_noise = false;
        for (u32 token = index * BLOCK_TOKENS; token < min(row.count, (index + 1) * BLOCK_TOKENS); token++) {
            if (row.logits[token] < floor || token == first) continue;
            if (!has_noise) chacha8(job.key, 0, index, highs), has_noise = true;
            const u32 high = high_bits(highs, token);
            const float weight = row.weight(row.logits[token], job.temperature);
            // An arrival time is at least the uniform divided by the weight, so the high bits rule out most tokens.
            if (!((double)high < 256.0 * leader.time * (double)weight)) continue;
            const double time = arrival(job.key, token, high, weight);
            if (time < leader.time || (time == leader.time && token < leader.token)) leader = Leader{time, token};
        }
    }
    const double time = across_block(leader.time, Least());
    return Leader{time, across_block(leader.time == time ? leader.token : NONE, Least())};
}

// Returns the lowest logit that passes min_p, top_k and top_p. Each filter keeps all ties at its boundary.
DEVICE float cutoff(const Row &row, const PickJob &job) {
    float floor = LOWEST;
    if (job.top_k) {
        u64 k = job.top_k;
        floor = row.kth_largest(k, floor);
    }
    if (job.min_p > 0.0f) {
        float lowest = row.peak;
        row.for_each([&](u32, float logit) {
            if (row.weight(logit, job.temperature) >= job.min_p) lowest = Least()(lowest, logit);
        });
        floor = Most()(floor, across_block(lowest, Least()));
    }
    if (job.top_p >= 1.0) return floor;
    const double unit = 1099511627776.0, total = row.total(job.temperature, floor);
    // The tokens below this weight can be skipped, because together they weigh less than the mass that top_p drops.
    const float least = (float)(0.99 * (1.0 - job.top_p) * total / row.count), temperature = job.temperature;
    u64 wanted = (u64)ceil(job.top_p * (total * unit));
    return value_of(crossing_key(row.logits, row.count, wanted, ByValue(), [=](float logit) {
        const float weight = logit >= floor ? row.weight(logit, temperature) : 0.0f;
        return weight >= least ? (u64)(weight * (float)unit) : 0;
    }));
}

DEVICE void edit_row(const PickArguments &a, const PickJob &job, const float *raw, float *edited) {
    FOR_EACH_IN_BLOCK(id, a.vocabulary) {
        edited[id] = job.mask_at == NONE || a.jobs[job.mask_at + id / 32] >> (id % 32) & 1 ? raw[id] : -INFINITE;
    }
    __syncthreads();
    FOR_EACH_IN_BLOCK(index, job.edits) {
        const Edit edit = ((const Edit *)(a.jobs + job.edits_at))[index];
        float logit = edited[edit.id] + edit.bias;
        if (edit.repetition != 0.0f && logit != -INFINITE) {
            logit = logit > 0.0f ? logit / edit.repetition : logit * edit.repetition;
            logit = Least()(Most()(logit, LOWEST), -LOWEST) - edit.frequency - edit.presence;
        }
        edited[edit.id] = logit;
    }
    __syncthreads();
}

DEVICE Picked pick_from(const Row &row, const PickJob &job) {
    u32 best = NONE;
    if (row.own_peak == row.peak) row.for_each([&](u32 id, float logit) { best = logit == row.peak ? min(best, id) : best; });
    Picked picked = {SOUND, across_block(best, Least()), 1, row.peak, 0.0f};
    if (job.temperature == 0.0f) {
        if (job.most_lead == 0.0f) return picked;
        float second = -INFINITE;
        row.for_each([&](u32 id, float logit) { second = id == picked.token ? second : Most()(second, logit); });
        picked.lead = Least()(row.peak - across_block(second, Most()), job.most_lead);
        return picked;
    }
    picked.floor = cutoff(row, job);
    picked.survivors = row.count_at_least(picked.floor);
    // We compute the most likely token's arrival first, as a bound that rules out most others. The winner is the same.
    u32 highs[16];
    chacha8(job.key, 0, picked.token / BLOCK_TOKENS, highs);
    const Leader favourite = {arrival(job.key, picked.token, high_bits(highs, picked.token), 1.0f), picked.token};
    const Leader winner = race(row, job, picked.floor, favourite);
    picked.token = winner.token;
    if (job.most_lead != 0.0f) {
        const double limit = winner.time * exp(Least()((double)(job.most_lead / job.temperature), 100.0));
        picked.lead = (float)log(race(row, job, picked.floor, Leader{limit, winner.token}).time / winner.time) * job.temperature;
    }
    return picked;
}

KERNEL(pick, PickArguments, 1024) {
    grid_dependency_sync();
    const PickJob &job = ((const PickJob *)a.jobs)[blockIdx.x];
    Row row(a.logits + (u64)job.row * a.stride, a.vocabulary);
    Picked picked = {NOT_FINITE, 0, 0, 0.0f, 0.0f};
    if (row.is_sound() && job.edited_row != NONE) {
        float *edited = a.edited + (u64)job.edited_row * a.vocabulary;
        edit_row(a, job, row.logits, edited);
        row = Row(edited, a.vocabulary), picked.status = NOTHING_ALLOWED;
    }
    if (row.is_sound()) picked = pick_from(row, job);
    if (threadIdx.x == 0) a.picks[blockIdx.x] = picked;
}
