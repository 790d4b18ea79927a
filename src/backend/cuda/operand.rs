//! The one buffer in which rows become the matmul's right operand.

use super::driver::DeviceAddress;
use super::launch::Arguments;
use super::stream::{Buffer, Stream};
use super::tiles::STEP;
use crate::backend::Result;

/// The columns of the narrowest and of the widest variant of the matmul.
const NARROWEST: usize = 8;
const WIDEST: usize = 256;

/// `Operand` of `operands.cuh`.
#[derive(Clone, Copy)]
pub struct Operand {
    pieces: DeviceAddress,
    scales: DeviceAddress,
    columns: usize,
    inputs: usize,
    /// Tells these contents of the buffer from all others.
    serial: u64,
}

impl Operand {
    /// A variant reads whole groups of columns, whatever they hold.
    pub fn padded_columns(columns: usize) -> usize {
        if columns < WIDEST { columns.next_power_of_two().max(NARROWEST) } else { columns.next_multiple_of(WIDEST) }
    }

    pub fn arguments(self) -> Arguments {
        Arguments::new(&[self.pieces, self.scales], &[self.columns, self.inputs])
    }

    /// Returns the size of a block that writes one row. Sums depend on it, so it depends only on the width.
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
    /// Gives up what the buffer held, and returns where a kernel may write `rows`.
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
