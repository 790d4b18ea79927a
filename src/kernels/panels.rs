//! Weights repacked for the matmul.
//!
//! A panel holds two vectors' worth of outputs. It has one line for each input, so that the kernel reads it straight
//! through. Weights keep their stored width, and are widened in registers.

use std::io;

use super::memory::{Arena, Block};
use super::pool::Pool;
use super::simd::Isa;
use crate::tensor::{Dtype, StoredTensor};

/// Inputs are padded with zeros to a multiple of this.
pub const DEPTH_STEP: usize = 16;

pub struct PackedMatrix {
    pub(super) data: Block,
    pub(super) isa: Isa,
    pub(super) dtype: Dtype,
    pub(super) panels: usize,
    /// Each panel's first vector is of the gate, and its second of the same outputs' up projection.
    pub(super) gated: bool,
    inputs: usize,
    outputs: usize,
}

impl PackedMatrix {
    /// The rows of `parts`, one after another, as outputs.
    pub fn stacked(isa: Isa, pool: &mut Pool, arena: &mut Arena, parts: &[StoredTensor]) -> io::Result<Self> {
        let outputs = parts.iter().map(|part| part.rows).sum();
        let lanes = isa.lanes_and_registers().0;
        let mut matrix = Self::zeroed(isa, arena, parts, outputs, false)?;
        matrix.fill(pool, |panel, side, lane| {
            let mut row = (2 * panel + side) * lanes + lane;
            for part in parts {
                if row < part.rows {
                    return Some(part.row(row));
                }
                row -= part.rows;
            }
            None
        });
        Ok(matrix)
    }

    /// The two input projections of a gated MLP, so that one pass yields `silu(gate) * up`.
    pub fn gated(isa: Isa, pool: &mut Pool, arena: &mut Arena, gate_and_up: [StoredTensor; 2]) -> io::Result<Self> {
        let outputs = gate_and_up[0].rows;
        let lanes = isa.lanes_and_registers().0;
        let mut matrix = Self::zeroed(isa, arena, &gate_and_up, outputs, true)?;
        matrix.fill(pool, |panel, side, lane| {
            let row = panel * lanes + lane;
            (row < outputs).then(|| gate_and_up[side].row(row))
        });
        Ok(matrix)
    }

    fn zeroed(isa: Isa, arena: &mut Arena, parts: &[StoredTensor], outputs: usize, gated: bool) -> io::Result<Self> {
        let inputs = parts[0].columns;
        assert!(parts.iter().all(|part| part.columns == inputs));
        let dtype = if parts.iter().all(|part| part.dtype == parts[0].dtype) { parts[0].dtype } else { Dtype::F32 };
        let lanes = isa.lanes_and_registers().0;
        let panels = outputs.div_ceil(if gated { lanes } else { 2 * lanes });
        let data = arena.allocate(panels * inputs.next_multiple_of(DEPTH_STEP) * 2 * lanes * dtype.bytes())?;
        Ok(Self { data, isa, dtype, panels, gated, inputs, outputs })
    }

    /// `source` gives the stored row of a panel's side and lane; none leaves zeros.
    fn fill<'a>(&mut self, pool: &mut Pool, source: impl Fn(usize, usize, usize) -> Option<StoredTensor<'a>> + Sync) {
        let (dtype, lanes, panel_bytes) = (self.dtype, self.isa.lanes_and_registers().0, self.panel_bytes());
        pool.for_chunks(&mut self.data, panel_bytes, |panel, bytes| {
            for (side, lane) in (0..2 * lanes).map(|column| (column / lanes, column % lanes)) {
                let Some(row) = source(panel, side, lane) else { continue };
                let place = place_in_line(dtype, lanes, side, lane);
                if dtype == Dtype::F32 {
                    scatter(row.values().map(f32::to_le_bytes), bytes, place, 2 * lanes);
                } else {
                    scatter(row.bytes.as_chunks::<2>().0.iter().copied(), bytes, place, 2 * lanes);
                }
            }
        });
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub(super) fn depth(&self) -> usize {
        self.inputs.next_multiple_of(DEPTH_STEP)
    }

    pub(super) fn panel_bytes(&self) -> usize {
        self.data.len() / self.panels
    }

    /// One output's weights: an embedding lookup, which lets a tied head and embedding share their memory.
    pub fn read_row(&self, output: usize, out: &mut [f32]) {
        assert!(!self.gated && output < self.outputs && out.len() == self.inputs);
        let (lanes, size) = (self.isa.lanes_and_registers().0, self.dtype.bytes());
        let panel = &self.data[output / (2 * lanes) * self.panel_bytes()..];
        let place = place_in_line(self.dtype, lanes, output / lanes % 2, output % lanes);
        for (value, line) in out.iter_mut().zip(panel.chunks_exact(2 * lanes * size)) {
            *value = self.dtype.widen(&line[place * size..]);
        }
    }
}

/// bf16 sides are interleaved, because a shift and a mask then widen both from one load.
fn place_in_line(dtype: Dtype, lanes: usize, side: usize, lane: usize) -> usize {
    if dtype == Dtype::Bf16 { 2 * lane + side } else { side * lanes + lane }
}

fn scatter<const SIZE: usize>(values: impl Iterator<Item = [u8; SIZE]>, panel: &mut [u8], place: usize, line: usize) {
    for (line, value) in panel.as_chunks_mut::<SIZE>().0.chunks_exact_mut(line).zip(values) {
        line[place] = value;
    }
}
