// Computes the values from which the host derives a row's logprobs: the maximum logit, the softmax denominator, and the
// logits of the sampled token, of the tokens requested by id ("named") and of the top tokens.

// Offsets are in words, from the start of the jobs and of the reports.
struct ReportJob {
    u32 row, is_edited, token, top, named_at, named, report_at, with_entropy;
    float temperature, floor;
};

struct Listed {
    u32 id;
    float logit;
};

struct Ranked {
    float logit;
    u32 rank;
};

// The header of a report. It is followed by the named tokens, and then by the top tokens in no particular order.
struct Report {
    double total, weighted_exponents;
    float peak;
    u32 listed;
    Ranked chosen;
};

struct ReportArguments {
    const float *logits, *edited;
    const u32 *jobs;
    u32 *reports;
    u32 vocabulary, stride;
};

// Lists the `top` best tokens, and returns how many it listed. Among ties at the boundary, the lower ids win.
DEVICE u32 list_best(const Row &row, u32 top, float floor, Listed *list) {
    constexpr u32 MOST_CONTENDERS = 1024;
    __shared__ Listed contenders[MOST_CONTENDERS];
    __shared__ u32 found, listed;
    if (threadIdx.x == 0) found = listed = 0;
    const float least = Most()(floor, row.below_kth_largest(top));
    __syncthreads();
    row.for_each([&](u32 id, float logit) {
        const u32 place = logit >= least ? atomicAdd(&found, 1u) : NONE;
        if (place < MOST_CONTENDERS) contenders[place] = Listed{id, logit};
    });
    __syncthreads();
    // Usually there are so few candidates that we can rank each one by counting those ahead of it.
    if (found <= MOST_CONTENDERS) {
        FOR_EACH_IN_BLOCK(index, found) {
            const Listed own = contenders[index];
            u32 ahead = 0;
            for (u32 other = 0; other < found; other++) {
                const Listed rival = contenders[other];
                ahead += rival.logit > own.logit || (rival.logit == own.logit && rival.id < own.id);
            }
            if (ahead < top) list[ahead] = own;
        }
        return min(found, top);
    }
    u64 ties = top;
    const float boundary = row.kth_largest(ties, floor);
    u32 last_tie = NONE;
    if (row.count_at_least(boundary) > top) {
        const auto is_tie = [=](float logit) { return logit == boundary; };
        last_tie = ~crossing_key(row.logits, row.count, ties, [](u32 id, float) { return ~id; }, is_tie);
    }
    row.for_each([&](u32 id, float logit) {
        if (logit > boundary || (logit == boundary && id <= last_tie)) list[atomicAdd(&listed, 1u)] = Listed{id, logit};
    });
    __syncthreads();
    return listed;
}

KERNEL(report, ReportArguments, 1024) {
    grid_dependency_sync();
    const ReportJob &job = ((const ReportJob *)a.jobs)[blockIdx.x];
    const Row row(job.is_edited ? a.edited + (u64)job.row * a.vocabulary : a.logits + (u64)job.row * a.stride, a.vocabulary);
    Report *out = (Report *)(a.reports + job.report_at), report = {0.0, 0.0, row.peak, 0, {row.logits[job.token], 0}};
    if (row.is_sound()) {
        report.total = row.total(job.temperature, job.floor);
        if (job.with_entropy) report.weighted_exponents = row.weighted_exponents(job.temperature, job.floor);
        report.chosen.rank = row.count_at_least(report.chosen.logit);
        Ranked *named = (Ranked *)(out + 1);
        for (u32 index = threadIdx.x / WARP; index < job.named; index += blockDim.x / WARP) {
            Ranked token = {row.logits[a.jobs[job.named_at + index]], 0};
#pragma unroll 8
            for (u32 id = threadIdx.x % WARP; id < row.count; id += WARP) token.rank += row.logits[id] >= token.logit;
            token.rank = across_lanes(token.rank, Sum());
            if (threadIdx.x % WARP == 0) named[index] = token;
        }
        if (job.top) report.listed = list_best(row, job.top, job.floor, (Listed *)(named + job.named));
    }
    if (threadIdx.x == 0) *out = report;
}
