//! Rows of activations, and the launches of `rows.cu`.

use std::cell::Cell;
use std::ops::Range;

use super::driver::{Allocation, DeviceAddress};
use super::launch::{Arguments, Launch, padded};
use super::operand::{Operand, OperandBuffer};
use super::stream::{Buffer, Stream};
use crate::backend::staging::Memory;
use crate::backend::{Result, RowFilter};
use crate::tensor::Pointwise;

const UPDATE_THREADS: usize = 256;
const UPDATES_PER_THREAD: usize = 4;

/// A batch of activations. Kernels work on the padded number of rows. The padding rows may hold garbage, and no other
/// row depends on them.
#[derive(Default)]
pub struct CudaRows {
    buffer: Buffer,
    pub rows: usize,
    pub width: usize,
    /// The matmul operand to which these rows were last converted, if they haven't changed since.
    operand: Cell<Option<Operand>>,
}

/// The order must match `Update` in `rows.cu`.
#[derive(Clone, Copy)]
pub enum Update {
    Replace,
    Add,
    Multiply,
}

/// The values that an update reads, with their row stride and their column stride.
pub struct Others {
    pub first: DeviceAddress,
    pub steps: [usize; 2],
}

impl CudaRows {
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub fn address(&self) -> DeviceAddress {
        self.buffer.address()
    }

    /// Returns the address for a kernel that changes the rows.
    pub fn address_mut(&mut self) -> DeviceAddress {
        self.operand.set(None);
        self.address()
    }

    pub fn padded_rows(&self) -> usize {
        padded(self.rows)
    }

    /// Sets the shape and returns the rows' address. The contents are not cleared.
    pub fn reshape(&mut self, stream: &mut Stream, rows: usize, width: usize) -> Result<DeviceAddress> {
        self.rows = 0;
        self.width = 0;
        stream.reserve(&mut self.buffer, padded(rows) * width)?;
        self.rows = rows;
        self.width = width;
        Ok(self.address_mut())
    }

    /// Returns rows with the given values, in memory of their own.
    pub fn upload(stream: &mut Stream, values: &[f32], width: usize) -> Result<Self> {
        let mut rows = Self::default();
        rows.reshape(stream, values.len() / width, width)?;
        stream.upload(bytemuck::cast_slice(values), &mut rows.buffer)?;
        Ok(rows)
    }

    /// Describes a launch with one block for each row. `value_bytes` is the memory traffic per value, for profiling.
    pub fn each_row(&self, kernel: &'static str, threads: usize, value_bytes: usize) -> Launch {
        Launch::new(kernel, [self.padded_rows(), 1, 1], threads).moving(self.padded_rows() * self.width * value_bytes)
    }

    /// Returns the rows as a matmul operand. The conversion to f16 is skipped if the buffer still holds its result.
    pub fn narrowed(&self, stream: &mut Stream, buffer: &mut OperandBuffer) -> Result<Operand> {
        if let Some(operand) = self.operand.get().filter(|operand| buffer.holds(operand)) {
            return Ok(operand);
        }
        let operand = buffer.begin(stream, self.padded_rows(), self.width)?;
        let launch = self.each_row("narrow_rows", operand.threads(), 4 + 2 * stream.target.parts);
        stream.launch(launch, operand.arguments().and(&[self.address()], &[]));
        self.operand.set(Some(operand));
        Ok(operand)
    }

    pub fn set_to_norm(
        &mut self,
        stream: &mut Stream,
        buffer: &mut OperandBuffer,
        input: &Self,
        weight: &Allocation,
        epsilon: f32,
    ) -> Result<()> {
        let output = self.reshape(stream, input.rows, input.width)?;
        let pointers = [input.address(), weight.address, output];
        let operand = buffer.begin(stream, self.padded_rows(), self.width)?;
        let launch = self.each_row("rms_norm", operand.threads(), 8 + 2 * stream.target.parts);
        stream.launch(launch, operand.arguments().and(&pointers, &[]).floats(&[epsilon]));
        self.operand.set(Some(operand));
        Ok(())
    }

    pub fn norm_runs(&mut self, stream: &mut Stream, columns: Range<usize>, weight: &Allocation, epsilon: f32) {
        let rows = self.padded_rows();
        let run = weight.words;
        let threads = (run / 8).next_power_of_two().clamp(32, 512);
        let launch = Launch::new("rms_norm_runs", [rows, columns.len() / run, 1], threads);
        let pointers = [self.address_mut().after_words(columns.start), weight.address];
        let arguments = Arguments::new(&pointers, &[run, self.width]).floats(&[epsilon]);
        stream.launch(launch.moving(8 * rows * columns.len()), arguments);
    }

    pub fn columns(&self, columns: Range<usize>) -> Others {
        Others { first: self.address().after_words(columns.start), steps: [self.width, usize::from(columns.len() > 1)] }
    }

    /// Fills `columns` from `input`. `sources` holds two optional lists: the input row of each row, and the input
    /// column of each column. A null list means that the indices are the same.
    pub fn gather(&mut self, stream: &mut Stream, columns: Range<usize>, input: &Self, sources: [DeviceAddress; 2]) {
        let grid = [self.padded_rows(), columns.len().div_ceil(UPDATE_THREADS * UPDATES_PER_THREAD), 1];
        let pointers = [self.address_mut().after_words(columns.start), input.address(), sources[0], sources[1]];
        let launch = Launch::new("gather_rows", grid, UPDATE_THREADS).moving(8 * grid[0] * columns.len());
        stream.launch(launch, Arguments::new(&pointers, &[columns.len(), self.width, input.width]));
    }

    pub fn set_to_filtered(
        &mut self,
        stream: &mut Stream,
        RowFilter { weights, taps, first_offset, group, block }: RowFilter<Allocation>,
        [offsets, input]: [&Self; 2],
    ) -> Result<()> {
        let output = self.reshape(stream, input.rows, input.width)?;
        let pointers = [output, input.address(), weights.address, offsets.address().after_words(first_offset)];
        let arguments = Arguments::new(&pointers, &[input.width, offsets.width, taps, group, block]);
        stream.launch(self.each_row("filter_rows", UPDATE_THREADS, 8), arguments);
        Ok(())
    }

    /// Updates each value with `function` of one of `others`.
    pub fn update(&mut self, stream: &mut Stream, update: Update, others: Others, function: Pointwise) {
        let (code, parameter) = function_code(function);
        let [row_step, column_step] = others.steps;
        let grid = [self.padded_rows(), self.width.div_ceil(UPDATE_THREADS * UPDATES_PER_THREAD), 1];
        let counts = [self.width, row_step, column_step, update as usize, code];
        let arguments = Arguments::new(&[self.address_mut(), others.first], &counts).floats(&[parameter]);
        stream.launch(Launch::new("update_rows", grid, UPDATE_THREADS).moving(8 * grid[0] * self.width), arguments);
    }
}

/// Returns the `Function` of `rows.cu`, and its parameter.
fn function_code(function: Pointwise) -> (usize, f32) {
    match function {
        Pointwise::Scale(factor) => (0, factor),
        Pointwise::Sigmoid => (1, 0.0),
        Pointwise::Silu => (2, 0.0),
        Pointwise::Gelu => (3, 0.0),
        Pointwise::SoftCap(cap) => (4, cap),
        Pointwise::ErfGelu | Pointwise::Clamp { .. } => unreachable!("`check_op` has refused the model"),
    }
}
