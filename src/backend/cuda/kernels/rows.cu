// Ops that take one row at a time, each in a block.

struct NormArguments {
    const float *input, *weight;
    float *output;
    u32 width;
    float epsilon;
};

DEVICE float inverse_root_mean(double squares, u32 count, float epsilon) {
    return (float)(1.0 / sqrt(squares / count + (double)epsilon));
}

KERNEL(rms_norm, NormArguments, 512) {
    const float *input = a.input + (u64)blockIdx.x * a.width;
    double squares = 0;
    FOR_EACH_IN_BLOCK(index, a.width) squares += (double)(input[index] * input[index]);
    const float scale = inverse_root_mean(across_block(squares, Sum()), a.width, a.epsilon);
    FOR_EACH_IN_BLOCK(index, a.width) a.output[(u64)blockIdx.x * a.width + index] = input[index] * scale * a.weight[index];
}

struct BiasArguments {
    float *rows;
    const float *bias;
    u32 width;
};

KERNEL(add_bias, BiasArguments, 512) {
    FOR_EACH_IN_BLOCK(index, a.width) a.rows[(u64)blockIdx.x * a.width + index] += a.bias[index];
}

struct StateArguments {
    float *rows, *states;
    const u32 *slots;
    u32 width, stores;
};

// Between a batch's rows and the final states that the cache keeps.
KERNEL(move_states, StateArguments, 512) {
    float *row = a.rows + (u64)blockIdx.x * a.width, *state = a.states + (u64)a.slots[blockIdx.x] * a.width;
    FOR_EACH_IN_BLOCK(index, a.width) {
        if (a.stores) state[index] = row[index];
        else row[index] = state[index];
    }
}
