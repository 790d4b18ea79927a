//! What an adapter adds to one product, as every back end reads it.

use std::ops::Range;

/// An adapter's matrices lie in blocks of this many outputs, as `[block][input][output]`. The last is filled with zeros.
pub const LOW_RANK_BLOCK: usize = 16;

/// Each part adds `up * down * input` to its outputs.
pub struct LowRank {
    pub inputs: usize,
    /// The parts' down projections, one after another. Each begins a block.
    pub down: Vec<f32>,
    /// No two have an output in common.
    pub parts: Vec<LowRankPart>,
}

pub struct LowRankPart {
    /// The outputs of `down` that this part reads.
    pub ranks: Range<usize>,
    pub outputs: Range<usize>,
    pub up: Vec<f32>,
}

impl LowRank {
    /// Counts the outputs of `down`, with those that only fill a block.
    pub fn padded_rank(&self) -> usize {
        self.down.len() / self.inputs
    }

    pub fn bytes(&self) -> usize {
        size_of::<f32>() * (self.down.len() + self.parts.iter().map(|part| part.up.len()).sum::<usize>())
    }

    /// Lays a row-major matrix out in blocks.
    pub fn in_blocks(matrix: &[f32], inputs: usize) -> Vec<f32> {
        let mut blocks = vec![0.0; (matrix.len() / inputs).next_multiple_of(LOW_RANK_BLOCK) * inputs];
        for (output, row) in matrix.chunks_exact(inputs).enumerate() {
            let lines = &mut blocks.as_chunks_mut::<LOW_RANK_BLOCK>().0[output / LOW_RANK_BLOCK * inputs..];
            lines.iter_mut().zip(row).for_each(|(line, &value)| line[output % LOW_RANK_BLOCK] = value);
        }
        blocks
    }
}
