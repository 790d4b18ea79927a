// The layout of the matmul's operands. Weights are written once at load, and activation rows before each matmul.
//
// Both are stored as f16, in lines of 64 inputs. A line has eight pieces of 16 bytes, which are swizzled by the line's
// index as tensor cores expect in shared memory. A block can therefore load its share of a step (64 inputs) with one
// contiguous copy.
//
// Each output's weights and each row are scaled by a power of two, so that the largest magnitude is just under 2^15.
// Nothing can then overflow, and a bf16 weight stays exact unless it is under 2^-31 of its output's largest weight.
//
// A row takes PARTS columns of the right operand: its values rounded to f16 and, if PARTS is 2, the rounding residuals.

constexpr u32 STEP = 64, PIECE = 8, LINE_PIECES = STEP / PIECE, LINE_BYTES = 2 * STEP;
// The weights of this many outputs form a tile, which is stored contiguously, one step after another.
constexpr u32 TILE = 64;

DEVICE u32 steps_of(u32 inputs) { return (inputs + STEP - 1) / STEP; }

// Returns the index of a piece of inputs in line `line`, where each step has `lines` lines.
DEVICE u64 piece_at(u32 piece, u32 line, u32 lines) {
    return ((u64)(piece / LINE_PIECES) * lines + line) * LINE_PIECES + (piece ^ line) % LINE_PIECES;
}

DEVICE u64 weight_piece_at(u32 piece, u32 output, u32 inputs) {
    return (u64)(output / TILE) * steps_of(inputs) * TILE * LINE_PIECES + piece_at(piece, output % TILE, TILE);
}

// The order must match `Format` in `tiles.rs`.
enum Format : u32 { F16, Q8_0, Q4_0, MXFP4 };

// Quantized weights are stored as the MMA fragments of a tile's 128 threads. Each thread has 16 bytes of codes, or two
// sets of 16 bytes for 8-bit codes. The f16 scales follow. Each group of four threads has the scales of its two
// outputs, for both of the step's blocks of 32 inputs.
constexpr u32 TILE_THREADS = 128, CODE_BYTES = 16 * TILE_THREADS, BLOCK_SCALE_BYTES = 4 * TILE;

DEVICE u32 tile_bytes(u32 format) {
    return format == F16 ? TILE * LINE_BYTES : (format == Q8_0 ? 2 : 1) * CODE_BYTES + BLOCK_SCALE_BYTES;
}

// A matrix has its tiles, then each output's scale, and then each output's bias.
DEVICE const float *scales_of(const char *matrix, u32 tiles, u32 inputs, u32 format) {
    return (const float *)(matrix + (u64)tiles * steps_of(inputs) * tile_bytes(format));
}

// Decodes the two codes in the low bits of each half of `codes` into an f16 pair. The block's scale is not applied.
template <Format FORMAT> DEVICE u32 decode_pair(u32 codes) {
    // ORing a code with these bits gives the f16 whose value is 1,024 plus the code.
    constexpr u32 BASE = 0x64006400;
    if (FORMAT == Q8_0) return subtract_pairs((codes & 0x00ff00ff) | BASE, BASE | 0x00800080);
    if (FORMAT == Q4_0) return subtract_pairs((codes & 0x000f000f) | BASE, BASE | 0x00080008);
    // We move the 4-bit float's sign, exponent and mantissa into those of an f16, which gives its value times 2^-14.
    return (codes & 0x00070007) << 9 | (codes & 0x00080008) << 12;
}

// Dequantizes one thread's fragments for one step of a tile. There is one fragment for every 16 inputs.
template <Format FORMAT> DEVICE void decode_fragments(const char *tile, u32 thread, uint4 (&fragments)[4]) {
    const uint4 low = ((const uint4 *)tile)[thread], high = FORMAT == Q8_0 ? ((const uint4 *)(tile + CODE_BYTES))[thread] : low;
    const uint2 scales = ((const uint2 *)(tile + tile_bytes(FORMAT) - BLOCK_SCALE_BYTES))[thread / 4];
    const u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (u32 part = 0; part < 4; part++) {
        const u32 both = part < 2 ? scales.x : scales.y;
        const u32 factors[2] = {__byte_perm(both, 0, 0x1010), __byte_perm(both, 0, 0x3232)};
        u32 pairs[4];
#pragma unroll
        for (u32 pair = 0; pair < 4; pair++) {
            const u32 codes = FORMAT == Q8_0 ? words[2 * part + pair / 2] >> pair % 2 * 8 : words[part] >> 4 * pair;
            pairs[pair] = multiply_pairs(decode_pair<FORMAT>(codes), factors[pair % 2]);
        }
        fragments[part] = uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}

DEVICE void decode_fragments(u32 format, const char *tile, u32 thread, uint4 (&fragments)[4]) {
    if (format == Q8_0) decode_fragments<Q8_0>(tile, thread, fragments);
    else if (format == Q4_0) decode_fragments<Q4_0>(tile, thread, fragments);
    else decode_fragments<MXFP4>(tile, thread, fragments);
}

struct Piece {
    float values[PIECE];
};

// Reads piece `index` of a vector of `length` values, padded with zeros. Vectors are stored back to back, so vector
// loads are aligned only if `length` is a multiple of 4.
DEVICE Piece read_piece(const float *values, u32 index, u32 length) {
    if (length % 4) {
        Piece piece;
#pragma unroll
        for (u32 at = 0; at < PIECE; at++) piece.values[at] = index * PIECE + at < length ? values[index * PIECE + at] : 0.0f;
        return piece;
    }
    const float4 *quads = (const float4 *)values + 2 * index;
    const float4 low = index * PIECE < length ? quads[0] : float4{}, high = index * PIECE + 4 < length ? quads[1] : float4{};
    return Piece{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// The block scales one vector and converts it to f16. It gets each piece from `read`, and passes the rounded values and
// their residuals to `write`. Returns the factor that undoes the scaling.
template <typename Read, typename Write> DEVICE float narrow_vector(u32 inputs, Read read, Write write) {
    const u32 pieces = steps_of(inputs) * LINE_PIECES;
    float largest = 0.0f;
#pragma unroll 2
    FOR_EACH_IN_BLOCK(index, pieces) {
        const Piece piece = read(index);
#pragma unroll
        for (u32 at = 0; at < PIECE; at++) largest = fmaxf(largest, fabsf(piece.values[at]));
    }
    // The lower bound keeps the scale and its inverse from being subnormal or infinite.
    const u32 exponent = max(__float_as_uint(across_block(largest, Most())) >> 23, 15u);
    const float scale = __uint_as_float((127 + 127 + 14 - exponent) << 23);
#pragma unroll 2
    FOR_EACH_IN_BLOCK(index, pieces) {
        const Piece piece = read(index);
        u32 rounded[4], rest[4];
#pragma unroll
        for (u32 pair = 0; pair < 4; pair++) {
            const float first = piece.values[2 * pair] * scale, second = piece.values[2 * pair + 1] * scale;
            rounded[pair] = narrow_pair(first, second), rest[pair] = rest_of_pair(rounded[pair], first, second);
        }
        write(index, uint4{rounded[0], rounded[1], rounded[2], rounded[3]}, uint4{rest[0], rest[1], rest[2], rest[3]});
    }
    return __uint_as_float((exponent - 14) << 23);
}

// The buffer that holds a batch of rows as the matmul's right operand. Each step has room for `columns` lines.
struct Operand {
    uint4 *pieces;
    float *scales;
    u32 columns, inputs;
};

// The block writes one row of the operand, and gets the row's pieces from `read`.
template <typename Read> DEVICE void write_operand(const Operand &operand, u32 row, Read read) {
    const float scale = narrow_vector(operand.inputs, read, [&](u32 index, uint4 rounded, uint4 rest) {
        operand.pieces[piece_at(index, PARTS * row, operand.columns)] = rounded;
        if (PARTS == 2) operand.pieces[piece_at(index, PARTS * row + 1, operand.columns)] = rest;
    });
    if (threadIdx.x == 0) operand.scales[row] = scale;
}
