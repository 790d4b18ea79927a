// Packs 16-bit weights into tiles, and looks up an embedding in tiles of any format.

// `stored` holds rows of a checkpoint's tensor, starting at `first_row`. Each run of 8 rows is placed `spacing` outputs
// after the previous run, so that a gate can be interleaved with its up projection.
struct PackArguments {
    const u16 *stored;
    uint4 *weights;
    float *scales;
    u32 inputs, is_bf16, first_row, first_output, spacing;
};

KERNEL(pack_weights, PackArguments, 512) {
    grid_dependency_sync();
    const u32 row = a.first_row + blockIdx.x, output = a.first_output + row / 8 * a.spacing + row % 8;
    const auto read = [&](u32 index) {
        Piece piece;
#pragma unroll
        for (u32 at = 0; at < PIECE; at++) {
            const u32 input = index * PIECE + at;
            const u16 bits = input < a.inputs ? a.stored[(u64)blockIdx.x * a.inputs + input] : 0;
            piece.values[at] = a.is_bf16 ? __uint_as_float((u32)bits << 16) : widen_f16(bits);
        }
        return piece;
    };
    const auto write = [&](u32 index, uint4 rounded, uint4) { a.weights[weight_piece_at(index, output, a.inputs)] = rounded; };
    const float scale = narrow_vector(a.inputs, read, write);
    if (threadIdx.x == 0) a.scales[output] = scale;
}

struct EmbedArguments {
    const char *matrix;
    const u32 *tokens;
    float *output;
    u32 width, tiles, format;
};

KERNEL(embed, EmbedArguments, 512) {
    grid_dependency_sync();
    const u32 token = a.tokens[blockIdx.x];
    const float scale = scales_of(a.matrix, a.tiles, a.width, a.format)[token];
    const auto put = [&](u32 input, u32 pair) {
        if (input >= a.width) return;
        float *out = a.output + (u64)blockIdx.x * a.width + input;
        out[0] = widen_f16((u16)pair) * scale, out[1] = widen_f16((u16)(pair >> 16)) * scale;
    };
    if (a.format == F16) {
        FOR_EACH_IN_BLOCK(pair, a.width / 2) put(2 * pair, ((const u32 *)a.matrix)[4 * weight_piece_at(pair / 4, token, a.width) + pair % 4]);
        return;
    }
    // In each step, the token's weights are in the fragments of four of the tile's threads.
    FOR_EACH_IN_BLOCK(index, 4 * steps_of(a.width)) {
        const char *tile = a.matrix + ((u64)(token / TILE) * steps_of(a.width) + index / 4) * tile_bytes(a.format);
        uint4 fragments[4];
        decode_fragments(a.format, tile, token % TILE / 16 * WARP + token % 8 * 4 + index % 4, fragments);
#pragma unroll
        for (u32 part = 0; part < 4; part++) {
            const u32 input = index / 4 * STEP + 16 * part + index % 4 * 2;
            put(input, token % 16 < 8 ? fragments[part].x : fragments[part].y);
            put(input + 8, token % 16 < 8 ? fragments[part].z : fragments[part].w);
        }
    }
}
