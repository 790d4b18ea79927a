// Row-wise ops. Each thread block works on a single row.

struct NarrowArguments {
    Operand operand;
    const float *rows;
};

// Converts rows to f16, as the matmul's right operand.
KERNEL(narrow_rows, NarrowArguments, 1024) {
    grid_dependency_sync();
    const float *row = a.rows + (u64)blockIdx.x * a.operand.inputs;
    write_operand(a.operand, blockIdx.x, [&](u32 index) { return read_piece(row, index, a.operand.inputs); });
}

struct NormArguments {
    Operand operand;
    const float *input, *weight;
    float *output;
    float epsilon;
};

// A matmul usually follows the norm, so this kernel also writes the rows as the matmul's operand.
KERNEL(rms_norm, NormArguments, 1024) {
    const u32 width = a.operand.inputs, pieces = (width + PIECE - 1) / PIECE;
    admit_next_kernel();
    FOR_EACH_IN_BLOCK(index, pieces) prefetch(a.weight + index * PIECE);
    await_earlier_kernels();
    const float *input = a.input + (u64)blockIdx.x * width;
    double squares = 0;
    FOR_EACH_IN_BLOCK(index, pieces) {
        const Piece piece = read_piece(input, index, width);
#pragma unroll
        for (u32 at = 0; at < PIECE; at++) squares += (double)(piece.values[at] * piece.values[at]);
    }
    const float scale = inverse_root_mean(across_block(squares, Sum()), width, a.epsilon);
    const auto normalized = [&](u32 index) {
        Piece piece = read_piece(input, index, width);
        const Piece weight = read_piece(a.weight, index, width);
#pragma unroll
        for (u32 at = 0; at < PIECE; at++) piece.values[at] = piece.values[at] * scale * weight.values[at];
        return piece;
    };
    write_operand(a.operand, blockIdx.x, normalized);
    FOR_EACH_IN_BLOCK(index, pieces) {
        const Piece piece = normalized(index);
        const float *values = piece.values;
        float4 *out = (float4 *)(a.output + (u64)blockIdx.x * width) + 2 * index;
        out[0] = float4{values[0], values[1], values[2], values[3]};
        if (index * PIECE + 4 < width) out[1] = float4{values[4], values[5], values[6], values[7]};
    }
}

// Each row holds consecutive runs of `width` values, which are normalized separately. Rows are `stride` apart.
struct RunNormArguments {
    float *rows;
    const float *weight;
    u32 width, stride;
    float epsilon;
};

KERNEL(rms_norm_runs, RunNormArguments, 1024) {
    grid_dependency_sync();
    float *run = a.rows + (u64)blockIdx.x * a.stride + blockIdx.y * a.width;
    double squares = 0;
    FOR_EACH_IN_BLOCK(index, a.width) squares += (double)(run[index] * run[index]);
    const float scale = inverse_root_mean(across_block(squares, Sum()), a.width, a.epsilon);
    FOR_EACH_IN_BLOCK(index, a.width) run[index] = run[index] * scale * a.weight[index];
}

// The order must match `function_code` in `rows.rs`.
enum Function : u32 { SCALE, SIGMOID, SILU, GELU, SOFT_CAP };
// The order must match `Update` in `rows.rs`.
enum Update : u32 { REPLACE, ADD, MULTIPLY };

DEVICE float apply(u32 function, float parameter, float x) {
    if (function == SCALE) return x * parameter;
    if (function == SOFT_CAP) return parameter * tanhf(x / parameter);
    if (function == GELU) return times_sigmoid(x, x * fmaf(x * x, 0.044715f, 1.0f) * 1.59576912f);
    return times_sigmoid(function == SILU ? x : 1.0f, x);
}

// Each value is updated with a function of `others[row * row_step + column * column_step]`. A `row_step` of zero
// broadcasts over rows, as for a bias. A `column_step` of zero uses one value for a whole row.
struct UpdateArguments {
    float *rows;
    const float *others;
    u32 width, row_step, column_step, update, function;
    float parameter;
};

KERNEL(update_rows, UpdateArguments, 256) {
    grid_dependency_sync();
    float *row = a.rows + (u64)blockIdx.x * a.width;
    const float *others = a.others + (u64)blockIdx.x * a.row_step;
    for (u32 column = blockIdx.y * blockDim.x + threadIdx.x; column < a.width; column += gridDim.y * blockDim.x) {
        const float other = apply(a.function, a.parameter, others[column * a.column_step]);
        row[column] = a.update == REPLACE ? other : a.update == ADD ? row[column] + other : row[column] * other;
    }
}

// Copies `width` columns. If they are not null, `rows` and `columns` give the input index of each output row and
// column. A negative column index yields -inf.
struct GatherArguments {
    float *output;
    const float *input;
    const u32 *rows;
    const float *columns;
    u32 width, output_stride, input_stride;
};

KERNEL(gather_rows, GatherArguments, 256) {
    grid_dependency_sync();
    const float *input = a.input + (u64)(a.rows ? a.rows[blockIdx.x] : blockIdx.x) * a.input_stride;
    for (u32 column = blockIdx.y * blockDim.x + threadIdx.x; column < a.width; column += gridDim.y * blockDim.x) {
        const int from = a.columns ? (int)a.columns[column] : (int)column;
        a.output[(u64)blockIdx.x * a.output_stride + column] = from < 0 ? -INFINITE : input[from];
    }
}

// The arguments of the convolution that `RowFilter` in `settings.rs` describes.
struct FilterArguments {
    float *output;
    const float *input, *weights, *offsets;
    u32 width, offset_stride, taps, group, block;
};

KERNEL(filter_rows, FilterArguments, 256) {
    grid_dependency_sync();
    const u64 row = blockIdx.x;
    FOR_EACH_IN_BLOCK(channel, a.width) {
        float sum = 0.0f;
        for (u32 tap = 0; tap < min(a.taps, blockIdx.x % a.block + 1); tap++) {
            const u32 at = tap * a.width + channel;
            sum += (a.weights[at] + a.offsets[row * a.offset_stride + at / a.group]) * a.input[(row - tap) * a.width + channel];
        }
        a.output[row * a.width + channel] = sum;
    }
}

// A padding row has the slot NONE.
struct StateArguments {
    float *rows, *pages;
    const u32 *slots;
    u32 width, page_words, stores;
};

// Copies between a batch's rows and the final hidden states, which are stored at the start of the cache's pages.
KERNEL(move_states, StateArguments, 1024) {
    grid_dependency_sync();
    const u32 slot = a.slots[blockIdx.x];
    if (slot == NONE) return;
    float4 *row = (float4 *)(a.rows + (u64)blockIdx.x * a.width);
    float4 *state = (float4 *)(a.pages + (u64)(slot / PAGE_TOKENS) * a.page_words + slot % PAGE_TOKENS * a.width);
    FOR_EACH_IN_BLOCK(index, a.width / 4) {
        if (a.stores) state[index] = row[index];
        else row[index] = state[index];
    }
}
