//! A LoRA adapter's update to one linear layer, in the layout that every back end reads.

use std::ops::Range;

/// An adapter's matrices are stored in blocks of this many outputs, as `[block][input][output]`. The last block is
/// padded with zeros.
pub const LOW_RANK_BLOCK: usize = 16;

/// Each part adds `up * down * input` to its outputs.
pub struct LowRank {
    pub inputs: usize,
    /// The parts' down projections (LoRA's A matrices), concatenated. Each one starts at a block boundary.
    pub down: Vec<f32>,
    /// The parts' output ranges do not overlap.
    pub parts: Vec<LowRankPart>,
}

pub struct LowRankPart {
    /// The outputs of `down` that this part reads.
    pub ranks: Range<usize>,
    pub outputs: Range<usize>,
    pub up: Vec<f32>,
}

impl LowRank {
    /// Returns the number of outputs of `down`, including the padding in its blocks.
    pub fn padded_rank(&self) -> usize {
        self.down.len() / self.inputs
    }

    pub fn bytes(&self) -> usize {
        size_of::<f32>() * (self.down.len() + self.parts.iter().map(|part| part.up.len()).sum::<usize>())
    }

    /// Converts a row-major matrix to the block layout of [`LOW_RANK_BLOCK`].
    pub fn in_blocks(matrix: &[f32], inputs: usize) -> Vec<f32> {
        let mut blocks = vec![0.0; (matrix.len() / inputs).next_multiple_of(LOW_RANK_BLOCK) * inputs];
        for (output, row) in matrix.chunks_exact(inputs).enumerate() {
            let lines = &mut blocks.as_chunks_mut::<LOW_RANK_BLOCK>().0[output / LOW_RANK_BLOCK * inputs..];
            for (line, &value) in lines.iter_mut().zip(row) {
                line[output % LOW_RANK_BLOCK] = value;
            }
        }
        blocks
    }
}
