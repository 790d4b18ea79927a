// Multiplies activations by weights on tensor cores. operands.cuh describes the layout of both.
//
// The inputs (the K dimension) are processed in steps of 64. One producer warp copies each step into a ring of pipeline
// stages in shared memory, and four consumer warps for each tile of outputs multiply it. Every variant accumulates each
// sum over the inputs in order, 16 at a time, and a column's sums don't depend on the other columns. The results are
// therefore bit-identical for any batch size.
//
// This file is compiled twice: with QUANTIZED as 0 for f16 tiles, and as 1 for the other formats.

// The order must match `Epilogue` in `matmul.rs`.
enum Epilogue : u32 { STORE, ACCUMULATE, GATE };

constexpr u32 TILE_WARPS = TILE_THREADS / WARP;
// Blocks that run at the same time cover this many groups of columns, so that both operands stay in the L2 cache.
constexpr u32 BAND = 8;

// Every activation has the form `(u + up_offset) * g * sigmoid(linear * g + cubic * g^3)`. The gate `g` is capped at
// `limit`, and the up projection `u` is clamped to [-limit, limit].
struct Activation {
    float linear, cubic, limit, up_offset;

    __device__ float operator()(float gate, float up) const {
        const float bounded = gate > limit ? limit : gate;
        return times_sigmoid(bounded, bounded * fmaf(bounded * cubic, bounded, linear)) * (within(up, limit) + up_offset);
    }
};

struct MatmulArguments {
    Operand operand;
    // The weights. If `routes` is not null, this points to a list of pointers to the experts' matrices instead.
    const char *matrix;
    // For a grouped GEMM over experts: the number of groups of columns, followed by each group's expert. Otherwise
    // null.
    const u32 *routes;
    // Optional values that a gated matrix adds before its activation. Each row holds those for the gate, followed by
    // those for the up projection.
    const float *addends;
    float *output;
    u32 rows, outputs, tiles, format, epilogue, stages;
    // While earlier kernels finish, we fill the stages and prefetch this many more steps of weights into the L2 cache.
    u32 prefetched_steps;
    Activation activation;
};

// A position in the ring of stages. `parity` flips on each lap, to match the phase of the stages' barriers.
struct Ring {
    u32 stage = 0, parity = 0;
    __device__ void advance(u32 stages) {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
};

#if HOPPER

constexpr u32 COPY_ARRIVALS = 1;

DEVICE void copy_lines(char *to, const char *from, u32 bytes, u64 *barrier) {
    if (threadIdx.x % WARP == 0) copy_bulk(to, from, bytes, barrier);
}

// Starts one step's MMAs, and returns once those of the previous step have finished.
template <int COUNT> DEVICE void multiply_step(float (&sums)[COUNT], u32 format, const char *tile, const char *columns) {
    uint4 fragments[4];
    if (QUANTIZED) {
        decode_fragments(format, tile, threadIdx.x % TILE_THREADS, fragments);
#pragma unroll
        for (u32 part = 0; part < 4; part++) settle(fragments[part]);
    }
    open_gemm_group();
#pragma unroll
    for (u32 part = 0; part < 4; part++) {
        if (QUANTIZED) begin_gemm(sums, fragments[part], describe_lines(columns) + 2 * part);
        else begin_gemm(sums, describe_lines(tile) + 2 * part, describe_lines(columns) + 2 * part);
    }
    close_gemm_group();
    // Quantized weights must also wait for this step, because the next step decodes into the same registers.
    await_gemm_groups<QUANTIZED ? 0 : 1>(sums);
}

template <int COUNT> DEVICE void finish_gemms(float (&sums)[COUNT]) { await_gemm_groups<0>(sums); }

#else

constexpr u32 COPY_ARRIVALS = WARP;

DEVICE void copy_lines(char *to, const char *from, u32 bytes, u64 *barrier) {
#pragma unroll 4
    for (u32 byte = threadIdx.x % WARP * 16; byte < bytes; byte += WARP * 16) copy_piece<16>(to + byte, from + byte, true);
    arrive_after_copies(barrier);
}

template <int COUNT> DEVICE void multiply_step(float (&sums)[COUNT], u32 format, const char *tile, const char *columns) {
    const u32 lane = threadIdx.x % WARP, output = threadIdx.x % TILE_THREADS / WARP * 16 + lane % 16;
    uint4 fragments[4];
    if (QUANTIZED) decode_fragments(format, tile, threadIdx.x % TILE_THREADS, fragments);
#pragma unroll 1
    for (u32 piece = 0; piece < LINE_PIECES; piece += 4) {
        uint4 left[2];
#pragma unroll
        for (u32 part = 0; part < 2; part++) {
            if (QUANTIZED) left[part] = piece ? fragments[2 + part] : fragments[part];
            else left[part] = load_matrices<false>(tile + 16 * piece_at(piece + 2 * part + lane / 16, output, 0));
        }
        const char *line = columns + 16 * piece_at(piece + lane / 8, lane % 8, 0);
#pragma unroll
        for (u32 group = 0; group < COUNT / 4; group++) {
            const uint4 right = load_matrices<false>(line + group * 8 * LINE_BYTES);
            multiply_tiles(sums + 4 * group, left[0], uint2{right.x, right.y});
            multiply_tiles(sums + 4 * group, left[1], uint2{right.z, right.w});
        }
    }
}

template <int COUNT> DEVICE void finish_gemms(float (&)[COUNT]) {}

#endif

// A persistent block that computes one patch of the output after another. A patch is TILES tiles by COLUMNS columns.
template <int TILES, int COLUMNS> struct Matmul {
    static constexpr u32 ROWS = COLUMNS / PARTS;
    // Each lane holds the scales of every 32nd row.
    static constexpr u32 HELD_SCALES = (ROWS + WARP - 1) / WARP;

    struct Patch {
        const char *matrix;
        u32 first_tile, group;
    };

    const MatmulArguments &a;
    const u32 steps = steps_of(a.operand.inputs), lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u32 format = QUANTIZED ? a.format : F16, tile_size = tile_bytes(format);
    // Swizzled lines begin at a multiple of 1,024 bytes.
    const u32 stage_size = (COLUMNS * LINE_BYTES + TILES * tile_size + 1023) / 1024 * 1024;

    __device__ char *columns(u32 stage) const { return shared_memory() + stage * stage_size; }
    __device__ char *weights(u32 stage, u32 tile) const { return columns(stage) + COLUMNS * LINE_BYTES + tile * tile_size; }
    __device__ u64 *filled(u32 stage) const { return (u64 *)columns(a.stages) + 2 * stage; }
    __device__ u64 *emptied(u32 stage) const { return filled(stage) + 1; }

    __device__ u32 groups() const { return a.routes ? a.routes[0] : (a.rows + ROWS - 1) / ROWS; }
    __device__ u32 patches_of_group() const { return (a.tiles + TILES - 1) / TILES; }

    __device__ Patch patch(u32 index) const {
        const u32 band = index / (BAND * patches_of_group()), within = index % (BAND * patches_of_group());
        const u32 width = min(BAND, groups() - band * BAND), group = band * BAND + within % width;
        return Patch{a.routes ? ((const char *const *)a.matrix)[a.routes[1 + group]] : a.matrix, within / width * TILES, group};
    }

    __device__ const char *stored_weights(const Patch &patch, u32 tile, u32 step) const {
        return patch.matrix + ((u64)min(patch.first_tile + tile, a.tiles - 1) * steps + step) * tile_size;
    }

    __device__ void copy_weights(const Patch &patch, u32 step, u32 stage) const {
#pragma unroll
        for (u32 tile = 0; tile < TILES; tile++) copy_lines(weights(stage, tile), stored_weights(patch, tile, step), tile_size, filled(stage));
    }

    // Starts loading the first weights while earlier kernels are still computing the activations. This is safe because
    // no kernel in a pass writes weights. Returns the number of steps loaded.
    __device__ u32 load_early() const {
        if (a.routes) return 0;
        const Patch first = patch(blockIdx.x);
        const u32 early_steps = min(a.stages, steps);
        for (u32 step = 0; step < early_steps; step++) copy_weights(first, step, step);
#if HOPPER
        for (u32 step = early_steps + lane; step < min(steps, early_steps + a.prefetched_steps); step += WARP) {
            for (u32 tile = 0; tile < TILES; tile++) prefetch_bulk(stored_weights(first, tile, step), tile_size);
        }
#endif
        return early_steps;
    }

    __device__ __forceinline__ void load() const {
        const u32 early_steps = load_early();
        await_earlier_kernels();
        Ring ring;
        for (u32 index = blockIdx.x; index < groups() * patches_of_group(); index += gridDim.x) {
            const Patch own = patch(index);
            for (u32 step = 0; step < steps; step++, ring.advance(a.stages)) {
                if (index != blockIdx.x || step >= early_steps) {
                    await_phase(emptied(ring.stage), ring.parity ^ 1);
                    copy_weights(own, step, ring.stage);
                }
                const char *lines = (const char *)a.operand.pieces + ((u64)step * a.operand.columns + own.group * COLUMNS) * LINE_BYTES;
                copy_lines(columns(ring.stage), lines, COLUMNS * LINE_BYTES, filled(ring.stage));
                __syncwarp();
            }
        }
    }

    __device__ void release(u32 stage) const {
        __syncwarp();
        if (lane == 0) arrive(emptied(stage));
    }

    // The values that a thread's epilogue needs to turn its sums into outputs. A thread has two outputs, 8 apart. In a
    // gated matrix, they are the gate and the up projection of the same output.
    struct Ending {
        u32 first_row, first_output;
        float row_scales[HELD_SCALES], weight_scales[2], biases[2];
    };

    __device__ __forceinline__ Ending ending_of(const Patch &patch) const {
        Ending ending = {patch.group * ROWS, patch.first_tile * TILE + warp * 16};
        const float *scales = scales_of(patch.matrix, a.tiles, a.operand.inputs, format);
#pragma unroll
        for (u32 held = 0; held < HELD_SCALES; held++) {
            ending.row_scales[held] = a.operand.scales[min(ending.first_row + held * WARP + lane, a.rows - 1)];
        }
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const u32 output = min(ending.first_output + 8 * half + lane / 4, a.tiles * TILE - 1);
            ending.weight_scales[half] = scales[output], ending.biases[half] = scales[a.tiles * TILE + output];
        }
        return ending;
    }

    __device__ __forceinline__ void multiply() const {
        // The small variants load the epilogue's values before the main loop. The larger ones have no registers to
        // spare for that, and their patches take long enough that it matters little.
        constexpr bool LOOKS_AHEAD = TILES == 1;
        await_earlier_kernels();
        Ring ring;
        for (u32 index = blockIdx.x; index < groups() * patches_of_group(); index += gridDim.x) {
            Ending ending;
            if (LOOKS_AHEAD) ending = ending_of(patch(index));
            float sums[COLUMNS / 2] = {};
            u32 previous = 0;
            for (u32 step = 0; step < steps; step++, ring.advance(a.stages)) {
                await_phase(filled(ring.stage), ring.parity);
                multiply_step(sums, format, weights(ring.stage, warp / TILE_WARPS), columns(ring.stage));
                if (step > 0) release(previous);
                previous = ring.stage;
            }
            finish_gemms(sums);
            release(previous);
            if (!LOOKS_AHEAD) ending = ending_of(patch(index));
            if (a.epilogue == GATE) write<true>(sums, ending);
            else write<false>(sums, ending);
        }
    }

    template <bool IS_GATED> __device__ __forceinline__ void write(const float (&sums)[COLUMNS / 2], const Ending &ending) const {
        const u32 output = (IS_GATED ? ending.first_output / 2 : ending.first_output) + lane / 4;
        // A thread holds two adjacent columns out of every 8. They are either two rows, or the two parts of one row.
#pragma unroll
        for (u32 column = 0; column < COLUMNS / 4; column += PARTS) {
            const u32 base = column / 2 * 8 / PARTS, offset = base + (lane % 4 * 2 + column % 2) / PARTS;
            const float row_scale = __shfl_sync(ALL_LANES, ending.row_scales[base / WARP], offset % WARP);
            float values[2];
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
                const float *parts = sums + column / 2 * 4 + half * 2 + column % 2;
                values[half] = (PARTS == 2 ? parts[0] + parts[1] : parts[0]) * ending.weight_scales[half] * row_scale;
            }
            if (IS_GATED && a.addends) {
                const float *added = a.addends + (u64)min(ending.first_row + offset, a.rows - 1) * 2 * a.outputs + min(output, a.outputs - 1);
                values[0] += added[0], values[1] += added[a.outputs];
            }
            if (IS_GATED) values[0] = a.activation(values[0] + ending.biases[0], values[1] + ending.biases[1]);
            float *out = a.output + (u64)(ending.first_row + offset) * a.outputs + output;
#pragma unroll
            for (u32 half = 0; half < (IS_GATED ? 1 : 2); half++) {
                if (ending.first_row + offset >= a.rows || output + 8 * half >= a.outputs) continue;
                // No other thread writes to this address. We use an atomic add only to avoid waiting for a load.
                if (!IS_GATED && a.epilogue == ACCUMULATE) atomicAdd(out + 8 * half, values[half]);
                else out[8 * half] = values[half];
            }
        }
    }

    __device__ __forceinline__ void run() const {
        admit_next_kernel();
        FOR_EACH_IN_BLOCK(stage, a.stages) {
            make_barrier(filled(stage), (TILES + 1) * COPY_ARRIVALS);
            make_barrier(emptied(stage), TILES * TILE_WARPS);
        }
        __syncthreads();
        if (warp == TILES * TILE_WARPS) load();
        else multiply();
    }
};

#if QUANTIZED
#define MATMUL_KERNEL(shape, ...) KERNEL(quantized_matmul_##shape, __VA_ARGS__)
#else
#define MATMUL_KERNEL(shape, ...) KERNEL(matmul_##shape, __VA_ARGS__)
#endif
// Up to four narrow blocks share a multiprocessor's registers.
#define MATMUL(tiles, columns)                                                                                \
    MATMUL_KERNEL(tiles##x##columns, MatmulArguments, tiles * TILE_THREADS + WARP, columns <= 32 ? 4 : 1) {   \
        Matmul<tiles, columns>{a}.run();                                                                      \
    }
MATMUL(1, 8)
MATMUL(1, 16)
MATMUL(1, 32)
MATMUL(1, 64)
MATMUL(1, 128)
MATMUL(2, 128)
// This variant has no registers to spare for dequantization.
#if !QUANTIZED
MATMUL(2, 256)
#endif
