// Finds what a row's logprobs are made from: its maximum, its softmax total, and the logits of the chosen, the named
// and the best tokens.

// Offsets are in words, from the start of the jobs and of the reports.
struct ReportJob {
    u32 row, is_edited, token, top, named_at, named, report_at;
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

// The header of a report. The named tokens follow it, and then the best tokens in no particular order.
struct Report {
    double total;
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
    __shared__ u32 listed;
    u64 ties = top;
    const float boundary = row.kth_largest(ties, floor), *logits = row.logits;
    u32 last_tie = NONE;
    if (row.count_at_least(boundary) > top) {
        last_tie = ~crossing_key(row.count, ties, [=](u32 id) { return Item{~id, logits[id] == boundary}; });
    }
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();
#pragma unroll 8
    FOR_EACH_IN_BLOCK(id, row.count) {
        const float logit = logits[id];
        if (logit > boundary || (logit == boundary && id <= last_tie)) list[atomicAdd(&listed, 1u)] = Listed{id, logit};
    }
    __syncthreads();
    return listed;
}

KERNEL(report, ReportArguments, 1024) {
    const ReportJob &job = ((const ReportJob *)a.jobs)[blockIdx.x];
    const Row row(job.is_edited ? a.edited + (u64)job.row * a.vocabulary : a.logits + (u64)job.row * a.stride, a.vocabulary);
    Report *out = (Report *)(a.reports + job.report_at), report = {0.0, row.peak, 0, {row.logits[job.token], 0}};
    if (row.is_sound()) {
        report.total = row.total(job.temperature, job.floor);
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
