//! A panel of float weights: one line for each input, with a value for each column.

use crate::tensor::{Dtype, StoredTensor};

/// A piece has this many lines. Inputs are padded with zeros to fill the last.
pub const DEPTH_STEP: usize = 16;
/// This many lines are filled together, which is few enough to stay in the L1 cache.
const FILL_LINES: usize = 128;

/// Returns a column's index in a line. The two sides of a bf16 panel are interleaved, because a shift and a mask then
/// widen both from one load.
pub fn place_in_line(dtype: Dtype, lanes: usize, column: usize) -> usize {
    if dtype == Dtype::Bf16 { 2 * (column % lanes) + column / lanes } else { column }
}

/// Fills a panel. `rows` gives the stored row of each column, which must have the type `dtype` unless that is f32.
pub fn fill(dtype: Dtype, rows: &[Option<(StoredTensor, usize)>], panel: &mut [u8]) {
    let width = rows.len();
    let lanes = rows.len() / 2;
    let columns =
        || rows.iter().enumerate().filter_map(|(column, row)| Some((place_in_line(dtype, lanes, column), (*row)?)));
    if dtype == Dtype::F32 {
        for (place, (tensor, row)) in columns() {
            let mut values = vec![0.0; tensor.columns];
            tensor.read_row(row, &mut values);
            let lines = panel.as_chunks_mut::<4>().0.chunks_exact_mut(width);
            lines.zip(values).for_each(|(line, value)| line[place] = value.to_le_bytes());
        }
        return;
    }
    let columns: Vec<_> =
        columns().map(|(place, (tensor, row))| (place, tensor.row_bytes(row).as_chunks::<2>().0)).collect();
    for (run, lines) in panel.as_chunks_mut::<2>().0.chunks_mut(FILL_LINES * width).enumerate() {
        for &(place, values) in &columns {
            let values = values.get(run * FILL_LINES..).unwrap_or_default();
            lines.chunks_exact_mut(width).zip(values).for_each(|(line, value)| line[place] = *value);
        }
    }
}

pub fn read_column(dtype: Dtype, lanes: usize, panel: &[u8], column: usize, out: &mut [f32]) {
    let place = place_in_line(dtype, lanes, column) * dtype.bytes();
    for (value, line) in out.iter_mut().zip(panel.chunks_exact(2 * lanes * dtype.bytes())) {
        *value = dtype.widen(&line[place..]);
    }
}
