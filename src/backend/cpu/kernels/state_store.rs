//! Stores one row of floats for each slot of the cache.

use std::io;

use super::memory::SparseFloats;

/// Memory becomes resident as slots are first written.
pub struct StateStore {
    values: SparseFloats<f32>,
    width: usize,
}

impl StateStore {
    pub fn new(width: usize, slots: usize) -> io::Result<Self> {
        Ok(Self { values: SparseFloats::new(width.saturating_mul(slots))?, width })
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn row(&self, slot: usize) -> &[f32] {
        &self.values[slot * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, slot: usize) -> &mut [f32] {
        &mut self.values[slot * self.width..][..self.width]
    }
}
