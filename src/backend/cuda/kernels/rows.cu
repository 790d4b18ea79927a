// Ops that take one row at a time, each in a block.

// The input and the output may be the same memory. Their rows are `stride` apart.
struct NormArguments {
    const float *input, *weight;
    float *output;
    u32 width, stride;
    float epsilon;
};

DEVICE float inverse_root_mean(double squares, u32 count, float epsilon) {
    return (float)(1.0 / sqrt(squares / count + (double)epsilon));
}

KERNEL(rms_norm, NormArguments, 512) {
    const float *input = a.input + (u64)blockIdx.x * a.stride;
    double squares = 0;
    FOR_EACH_IN_BLOCK(index, a.width) squares += (double)(input[index] * input[index]);
    const float scale = inverse_root_mean(across_block(squares, Sum()), a.width, a.epsilon);
    FOR_EACH_IN_BLOCK(index, a.width) a.output[(u64)blockIdx.x * a.stride + index] = input[index] * scale * a.weight[index];
}

// With an `addend_stride` of zero, every row gets the same addend, which is a bias.
struct AddArguments {
    float *rows;
    const float *addend;
    u32 width, addend_stride;
};

KERNEL(add_rows, AddArguments, 512) {
    const float *addend = a.addend + (u64)blockIdx.x * a.addend_stride;
    FOR_EACH_IN_BLOCK(index, a.width) a.rows[(u64)blockIdx.x * a.width + index] += addend[index];
}

struct StateArguments {
    float *rows, *states;
    const u32 *slots;
    u32 width, stores;
};

// Copies between a batch's rows and the final states that the cache keeps.
KERNEL(move_states, StateArguments, 512) {
    float *row = a.rows + (u64)blockIdx.x * a.width, *state = a.states + (u64)a.slots[blockIdx.x] * a.width;
    FOR_EACH_IN_BLOCK(index, a.width) {
        if (a.stores) state[index] = row[index];
        else row[index] = state[index];
    }
}
