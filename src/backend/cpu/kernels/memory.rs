//! Large zeroed buffers straight from the operating system, resident only once they are written.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::{MmapMut, MmapOptions, MmapRaw};

use super::simd::CACHE_LINE;

const REGION_BYTES: usize = 256 << 20;

/// Returns `length` floats of `buffer` that begin at a cache line, so that no vector of them straddles two.
#[inline(always)]
pub(super) fn aligned(buffer: &mut Vec<f32>, length: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(length + CACHE_LINE), 0.0);
    let start = buffer.as_ptr().align_offset(CACHE_LINE);
    &mut buffer[start..][..length]
}

/// Lists memory that is to be prefetched bit by bit, as the addresses of runs of [`Self::RUN_BYTES`].
#[derive(Default)]
pub(super) struct Upcoming(pub Vec<usize>);

impl Upcoming {
    pub const RUN_BYTES: usize = 8 * CACHE_LINE;

    #[inline(always)]
    pub fn add<T>(&mut self, values: &[T]) {
        for run in values.chunks(Self::RUN_BYTES / size_of::<T>()) {
            self.0.push(run.as_ptr().addr());
        }
    }
}

/// Hands out weight buffers back to back, so that small matrices share huge pages.
#[derive(Default)]
pub struct Arena {
    region: Option<Arc<MmapRaw>>,
    used: usize,
}

impl Arena {
    /// Returns an arena whose first region has just `bytes`, so that no huge page reaches past them.
    pub(super) fn with_capacity(bytes: usize) -> io::Result<Self> {
        Ok(Self { region: Some(Self::map_region(bytes)?), used: 0 })
    }

    fn map_region(bytes: usize) -> io::Result<Arc<MmapRaw>> {
        let map = MmapMut::map_anon(bytes)?;
        // The advice may fail: without huge pages, the weights only stream a little slower.
        #[cfg(target_os = "linux")]
        map.advise(memmap2::Advice::HugePage).ok();
        Ok(Arc::new(map.into()))
    }

    pub(super) fn copy(&mut self, bytes: &[u8]) -> io::Result<Block> {
        let mut block = self.allocate(bytes.len())?;
        block.copy_from_slice(bytes);
        Ok(block)
    }

    pub(super) fn allocate(&mut self, len: usize) -> io::Result<Block> {
        let region = match self.region.take() {
            Some(region) if self.used + len <= region.len() => region,
            _ => {
                self.used = 0;
                Self::map_region(len.max(REGION_BYTES))?
            }
        };
        let block = Block { region: Arc::clone(&region), offset: self.used, len };
        self.used += len.next_multiple_of(CACHE_LINE);
        self.region = Some(region);
        Ok(block)
    }
}

/// Bytes from an [`Arena`], aligned to a cache line.
pub(super) struct Block {
    region: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Deref for Block {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the region, which we keep mapped, and no other block overlaps it.
        unsafe { std::slice::from_raw_parts(self.region.as_ptr().add(self.offset), self.len) }
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped and is this block's alone. A block is never cloned, so this is the only borrow.
        unsafe { std::slice::from_raw_parts_mut(self.region.as_mut_ptr().add(self.offset), self.len) }
    }
}

/// A type for which every bit pattern is a valid value.
pub(super) trait Number: Copy {}
impl Number for f32 {}
impl Number for half::f16 {}
impl Number for u32 {}

/// A buffer of numbers, most of which may never be written.
pub(super) struct SparseNumbers(MmapMut);

impl SparseNumbers {
    /// The buffer is made of regions that fill from their beginnings, which are at the words `starts`.
    ///
    /// Huge pages make attention about a tenth faster. The first in each region would make far more memory resident
    /// than a little use writes, so a region begins with ordinary pages.
    pub fn new(words: usize, starts: impl Iterator<Item = usize>) -> io::Result<Self> {
        let bytes = words.checked_mul(size_of::<f32>()).ok_or(io::ErrorKind::OutOfMemory)?;
        let map = MmapOptions::new().len(bytes).map_anon()?;
        #[cfg(target_os = "linux")]
        {
            const ORDINARY_BYTES: usize = 256 << 10;
            map.advise(memmap2::Advice::HugePage).ok();
            for start in starts.map(|word| word * size_of::<f32>()).filter(|&start| start < bytes) {
                map.advise_range(memmap2::Advice::NoHugePage, start, ORDINARY_BYTES.min(bytes - start)).ok();
            }
        }
        #[cfg(not(target_os = "linux"))]
        drop(starts);
        Ok(Self(map))
    }

    pub fn numbers<T: Number>(&self) -> &[T] {
        // SAFETY: a mapping is aligned to a page, and every bit pattern is a valid `Number`.
        unsafe { self.0.align_to().1 }
    }

    pub fn numbers_mut<T: Number>(&mut self) -> &mut [T] {
        // SAFETY: a mapping is aligned to a page, and every bit pattern is a valid `Number`.
        unsafe { self.0.align_to_mut().1 }
    }
}
