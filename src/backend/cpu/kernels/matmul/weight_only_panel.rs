//! A panel of weight-only codes, which keep their stored width.
//!
//! A piece has the inputs of one group, or a part of them. It begins with each column's scale, as a line of floats of
//! that type, and each column's zero point if there are any, as a signed byte that is 128 lower. Lines of codes follow,
//! for the two sides in turn. Each lane of a line is a word of consecutive codes, low bits first.

use super::float_panel::{DEPTH_STEP, place_in_line};
use super::stripes::PanelSize;
use crate::tensor::{ScaleType, StoredTensor, WeightOnly};

/// A longer group is cut into pieces of this many inputs, so that both stripes are read at once.
const MOST_STEPS_IN_PIECE: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub struct WeightOnlyPanel {
    pub format: WeightOnly,
    /// A piece has this many times [`DEPTH_STEP`] inputs.
    pub steps: usize,
}

impl WeightOnlyPanel {
    /// Returns `None` if groups end inside the steps in which a tile reads its inputs.
    pub fn new(format: WeightOnly, inputs: usize) -> Option<Self> {
        let fits = |steps: &usize| format.group >= inputs || format.group.is_multiple_of(steps * DEPTH_STEP);
        (1..=MOST_STEPS_IN_PIECE).rev().find(fits).map(|steps| Self { format, steps })
    }

    #[inline(always)]
    pub fn zero_points_at(self, lanes: usize) -> usize {
        2 * lanes * self.format.scale.bytes()
    }

    #[inline(always)]
    pub fn codes_at(self, lanes: usize) -> usize {
        self.zero_points_at(lanes) + if self.format.code.has_zero_point() { 2 * lanes } else { 0 }
    }

    fn column_bytes(self) -> usize {
        self.steps * DEPTH_STEP * self.format.code.bits() / 8
    }

    #[inline(always)]
    pub fn piece_bytes(self, lanes: usize) -> usize {
        self.codes_at(lanes) + 2 * lanes * self.column_bytes()
    }

    pub fn size(self, inputs: usize, lanes: usize) -> PanelSize {
        PanelSize { pieces: inputs.div_ceil(self.steps * DEPTH_STEP), piece_bytes: self.piece_bytes(lanes) }
    }

    /// Fills a panel. `rows` gives the stored row of each column.
    pub fn fill(self, rows: &[Option<(StoredTensor, usize)>], panel: &mut [u8]) {
        let lanes = rows.len() / 2;
        let scale_bytes = self.format.scale.bytes();
        for (column, row) in rows.iter().enumerate() {
            let Some((tensor, row)) = *row else { continue };
            let stored = self.format.split(tensor.columns, tensor.row_bytes(row));
            let scale_place = match self.format.scale {
                ScaleType::Float(dtype) => place_in_line(dtype, lanes, column),
                ScaleType::Fp8 => column,
            };
            let pieces = panel.chunks_exact_mut(self.piece_bytes(lanes));
            for (index, (piece, codes)) in pieces.zip(stored.codes.chunks(self.column_bytes())).enumerate() {
                let group = index * self.steps * DEPTH_STEP / self.format.group;
                piece[scale_place * scale_bytes..][..scale_bytes]
                    .copy_from_slice(&stored.scales[group * scale_bytes..][..scale_bytes]);
                if let Some(zero_point) = stored.zero_points.get(group) {
                    piece[self.zero_points_at(lanes) + column] = zero_point ^ 0x80;
                }
                let words =
                    piece[self.codes_at(lanes)..].as_chunks_mut::<4>().0[column..].iter_mut().step_by(2 * lanes);
                for (word, codes) in words.zip(codes.chunks(4)) {
                    word.iter_mut().zip(codes).for_each(|(byte, code)| *byte = *code);
                }
            }
        }
    }
}
