//! The shared buffer that holds activations as the matmul's right operand.

use super::driver::DeviceAddress;
use super::launch::Arguments;
use super::stream::{Buffer, Stream};
use super::tiles::STEP;
use crate::backend::Result;

/// The columns of the narrowest and of the widest variant of the matmul.
const NARROWEST: usize = 8;
const WIDEST: usize = 256;

/// This mirrors `Operand` in `operands.cuh`.
#[derive(Clone, Copy)]
pub struct Operand {
    pieces: DeviceAddress,
    scales: DeviceAddress,
    columns: usize,
    inputs: usize,
    /// Identifies this use of the buffer, so that we can tell whether the buffer has been overwritten since.
    serial: u64,
}

impl Operand {
    /// Pads a column count, because a matmul variant always reads whole groups of columns, even if some hold garbage.
    pub fn padded_columns(columns: usize) -> usize {
        if columns < WIDEST { columns.next_power_of_two().max(NARROWEST) } else { columns.next_multiple_of(WIDEST) }
    }

    pub fn arguments(self) -> Arguments {
        Arguments::new(&[self.pieces, self.scales], &[self.columns, self.inputs])
    }

    /// Returns the size of a block that writes one row. The summation order depends on it, so it must depend only on
    /// the row's width.
    pub fn threads(self) -> usize {
        (self.inputs / 8).next_power_of_two().clamp(32, 512)
    }
}

#[derive(Default)]
pub struct OperandBuffer {
    buffer: Buffer,
    serial: u64,
}

impl OperandBuffer {
    /// Invalidates the buffer's contents, and returns an operand with room for `rows` rows.
    pub fn begin(&mut self, stream: &mut Stream, rows: usize, inputs: usize) -> Result<Operand> {
        self.serial += 1;
        let columns = Operand::padded_columns(rows * stream.target.parts);
        let words = columns * inputs.next_multiple_of(STEP) / 2;
        let pieces = stream.reserve(&mut self.buffer, words + rows)?;
        Ok(Operand { pieces, scales: pieces.after_words(words), columns, inputs, serial: self.serial })
    }

    pub fn holds(&self, operand: &Operand) -> bool {
        operand.serial == self.serial
    }
}
