//! Describes one kernel launch.

use super::driver::{ARGUMENT_WORDS, DeviceAddress, Geometry};

/// Kernels read this as "no such index".
pub const NONE: u32 = u32::MAX;
pub const WARP: usize = 32;

#[derive(Clone, Copy)]
pub struct Launch {
    pub kernel: &'static str,
    pub geometry: Geometry,
    /// The minimum number of bytes of device memory that the kernel must read and write. This and the counts below
    /// are used only for profiling.
    pub least_bytes: usize,
    /// The floating-point operations that the model calls for.
    pub operations: usize,
    /// The operations that tensor cores run, which include those on padding rows and on rounding residuals.
    pub issued_operations: usize,
}

impl Launch {
    pub fn new(kernel: &'static str, grid: [usize; 3], threads: usize) -> Self {
        let geometry = Geometry { grid: grid.map(|count| count as u32), threads: threads as u32, shared_bytes: 0 };
        Self { kernel, geometry, least_bytes: 0, operations: 0, issued_operations: 0 }
    }

    /// Sets the size of the dynamic shared memory.
    pub fn sharing(self, bytes: usize) -> Self {
        Self { geometry: Geometry { shared_bytes: bytes as u32, ..self.geometry }, ..self }
    }

    pub fn moving(self, least_bytes: usize) -> Self {
        Self { least_bytes, ..self }
    }

    pub fn computing(self, operations: usize, issued_operations: usize) -> Self {
        Self { operations, issued_operations, ..self }
    }
}

/// A kernel's argument struct, written field by field.
#[derive(Clone, Copy, Default)]
pub struct Arguments {
    words: [u32; ARGUMENT_WORDS],
    used: usize,
}

impl Arguments {
    pub fn new(pointers: &[DeviceAddress], counts: &[usize]) -> Self {
        Self::default().and(pointers, counts)
    }

    /// Appends pointer fields, and then 32-bit integer fields. A count that is too large for 32 bits becomes [`NONE`].
    pub fn and(self, pointers: &[DeviceAddress], counts: &[usize]) -> Self {
        assert!(pointers.is_empty() || self.used.is_multiple_of(2), "no struct has padding");
        let pointer_words = pointers.iter().flat_map(|pointer| pointer.words());
        let count_words = counts.iter().map(|&count| u32::try_from(count).unwrap_or(NONE));
        pointer_words.chain(count_words).fold(self, Self::word)
    }

    pub fn floats(self, values: &[f32]) -> Self {
        values.iter().map(|value| value.to_bits()).fold(self, Self::word)
    }

    pub fn words(&self) -> &[u32; ARGUMENT_WORDS] {
        &self.words
    }

    fn word(mut self, word: u32) -> Self {
        self.words[self.used] = word;
        Self { used: self.used + 1, ..self }
    }
}

/// Rounds a row count up to one of a few sizes, so that one CUDA graph serves many batch sizes. Up to 64 rows the
/// padding costs nothing, since the matmul's column counts are powers of two anyway.
pub fn padded(rows: usize) -> usize {
    match rows {
        0 => 0,
        1..=64 => rows.next_power_of_two(),
        _ => rows.next_multiple_of((rows.next_power_of_two() / 16).max(64)),
    }
}

/// Appends `records` to `words`, and pads them with `filler` to a power of two. Returns the index of their first word,
/// and the padded number of records.
pub fn push_padded<const WORDS: usize>(
    words: &mut Vec<u32>,
    records: &[[u32; WORDS]],
    filler: [u32; WORDS],
) -> [usize; 2] {
    let start = words.len();
    let count = records.len().next_power_of_two();
    words.extend(records.iter().chain(std::iter::repeat(&filler)).take(count).flatten());
    [start, count]
}
