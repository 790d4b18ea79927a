//! Device memory for weights. The driver rounds each allocation up to 2 MiB, which would waste a lot of memory on
//! thousands of experts, so small matrices share an allocation.

use std::sync::Arc;

use super::driver::{Allocation, DeviceAddress, Gpu};
use crate::backend::Result;

pub const WEIGHT_MEMORY: &str = "the weights (use a smaller --model)";
/// A matrix of at least this many words gets its own allocation.
const LARGE_WORDS: usize = 8 << 20;
/// A shared allocation has at most this many words. It is also limited to `1 / GROWTH_DIVISOR` of all the words taken
/// so far, unless the matrix needs more.
const MAX_SHARED_WORDS: usize = 64 << 20;
const GROWTH_DIVISOR: usize = 16;
const ALIGNMENT_WORDS: usize = 64;

/// A part of an allocation. The allocation is freed when its last region is dropped.
pub struct Region {
    allocation: Arc<Allocation>,
    first: usize,
}

impl Region {
    pub fn address(&self) -> DeviceAddress {
        self.allocation.address.after_words(self.first)
    }

    pub fn write(&self, first: usize, host: &[u32]) -> Result<()> {
        self.allocation.write(self.first + first, host)
    }
}

#[derive(Default)]
pub struct Arena {
    /// The unused end of the latest shared allocation.
    rest: Option<Region>,
    taken_words: usize,
}

impl Arena {
    pub fn take(&mut self, gpu: &Arc<Gpu>, words: usize) -> Result<Region> {
        let words = words.next_multiple_of(ALIGNMENT_WORDS);
        let allocate = |words| Ok(Region { allocation: Arc::new(gpu.allocate(words, WEIGHT_MEMORY)?), first: 0 });
        self.taken_words += words;
        if words >= LARGE_WORDS {
            return allocate(words);
        }
        let region = match self.rest.take() {
            Some(rest) if rest.first + words <= rest.allocation.words => rest,
            _ => allocate((self.taken_words / GROWTH_DIVISOR).clamp(words, MAX_SHARED_WORDS))?,
        };
        self.rest = Some(Region { allocation: Arc::clone(&region.allocation), first: region.first + words });
        Ok(region)
    }
}
