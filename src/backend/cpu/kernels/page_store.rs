//! The memory of the cache's pages, and where each head's keys and values lie in it.

use std::io;

use half::f16;

use super::memory::{Float, SparseFloats};
use super::pool::{Disjoint, Pool};
use super::simd::Simd;
use crate::tensor::{Batch, KvDtype, KvPlace, PAGE_TOKENS, PageFormat, PageId};

/// Where one KV head of one layer is. In each page it has its keys and then its values.
///
/// Keys are `[dimension][position]` and values `[position][dimension]`, so that in both products of attention the
/// lanes of a vector are different outputs.
#[derive(Clone, Copy)]
pub(super) struct HeadLayout {
    pub head_dim: usize,
    pub value_width: usize,
    /// These two count cached values.
    start: usize,
    page_stride: usize,
}

impl HeadLayout {
    pub fn keys_at(self, page: PageId) -> usize {
        self.start + page as usize * self.page_stride
    }

    pub fn values_at(self, page: PageId) -> usize {
        self.keys_at(page) + PAGE_TOKENS * self.head_dim
    }

    fn end_of(self, page: PageId) -> usize {
        self.values_at(page) + PAGE_TOKENS * self.value_width
    }
}

/// A key or value in the cache.
pub(super) trait Cached: Float + Send + Sync {
    fn round(value: f32) -> Self;
    /// # Safety
    /// `S::LANES` values must be readable at `from`.
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Vector;
}

impl Cached for f32 {
    fn round(value: f32) -> Self {
        value
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Vector {
        // SAFETY: the caller vouches for the range.
        unsafe { simd.load(from) }
    }
}

impl Cached for f16 {
    /// Saturates an outlier, because an infinity in the cache would fail its request.
    fn round(value: f32) -> Self {
        Self::from_f32(value.clamp(Self::MIN.to_f32_const(), Self::MAX.to_f32_const()))
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> S::Vector {
        // SAFETY: the caller vouches for the range.
        unsafe { simd.load_f16(from.cast()) }
    }
}

/// Memory becomes resident as pages are first written.
pub struct PageStore {
    pub(super) memory: SparseFloats,
    pub format: PageFormat,
    pages: usize,
}

impl PageStore {
    pub fn new(format: &PageFormat, pages: usize) -> io::Result<Self> {
        Ok(Self { memory: SparseFloats::new(format.words.saturating_mul(pages))?, format: format.clone(), pages })
    }

    /// Returns the first word of a piece in page zero, and the distance to the same piece of the next page.
    ///
    /// If all pages hold the same pieces, each piece has its pages side by side, which attention streams best.
    fn span(&self, offset: usize, words: usize) -> (usize, usize) {
        if self.format.groups.is_plain() { (offset * self.pages, words) } else { (offset, self.format.words) }
    }

    pub(super) fn head(&self, layer: usize, head: usize) -> HeadLayout {
        let (KvPlace { heads, offset, .. }, dtype) = (self.format.kv[layer], self.format.dtype);
        let (words, per_word) = (PageFormat::head_words(heads, dtype), size_of::<f32>() / dtype.bytes());
        let (start, stride) = self.span(offset + head * words, words);
        let (head_dim, value_width) = (heads.head_dim, PageFormat::value_width(heads));
        HeadLayout { head_dim, value_width, start: start * per_word, page_stride: stride * per_word }
    }

    fn final_state_at(&self, slot: usize) -> std::ops::Range<usize> {
        let width = self.format.hidden;
        let start = slot / PAGE_TOKENS * self.span(0, PAGE_TOKENS * width).1 + slot % PAGE_TOKENS * width;
        start..start + width
    }

    pub fn final_state(&self, slot: usize) -> &[f32] {
        &self.memory.floats()[self.final_state_at(slot)]
    }

    pub fn final_state_mut(&mut self, slot: usize) -> &mut [f32] {
        let place = self.final_state_at(slot);
        &mut self.memory.floats_mut()[place]
    }

    /// Copies the keys and values in a page of a window's table, or of the main one.
    pub fn copy_page(&mut self, table: Option<usize>, from: PageId, to: PageId) {
        for layer in 0..self.format.kv.len() {
            let place = self.format.kv[layer];
            let words = PageFormat::head_words(place.heads, self.format.dtype);
            for head in (0..place.heads.kv_heads).filter(|_| place.table == table) {
                let (start, stride) = self.span(place.offset + head * words, words);
                let [from, to] = [from, to].map(|page| start + page as usize * stride);
                self.memory.floats_mut::<f32>().copy_within(from..from + words, to);
            }
        }
    }

    /// Stores the keys and values that follow the queries in each row of `qkv`.
    pub fn write(&mut self, pool: &mut Pool, layer: usize, batch: &Batch, qkv: &[f32]) {
        match self.format.dtype {
            KvDtype::F32 => self.write_as::<f32>(pool, layer, batch, qkv),
            KvDtype::F16 => self.write_as::<f16>(pool, layer, batch, qkv),
        }
    }

    fn write_as<T: Cached>(&mut self, pool: &mut Pool, layer: usize, batch: &Batch, qkv: &[f32]) {
        let (KvPlace { heads, table, .. }, width) = (self.format.kv[layer], qkv.len() / batch.tokens().len().max(1));
        let layouts: Vec<_> = (0..heads.kv_heads).map(|head| self.head(layer, head)).collect();
        let memory = Disjoint::new(self.memory.floats_mut::<T>());
        pool.for_each(heads.kv_heads, |head| {
            let layout = layouts[head];
            for segment in batch.segments() {
                for (row, position) in segment.rows.clone().zip(segment.first_position..) {
                    let (page, place) = (batch.table(segment, table)[position / PAGE_TOKENS], position % PAGE_TOKENS);
                    let key = &qkv[row * width + heads.query_width() + head * heads.head_dim..];
                    let value = &key[heads.kv_width()..][..heads.head_dim];
                    // SAFETY: each head has one task, and a part of the page to itself.
                    let cached = unsafe { memory.slice(layout.keys_at(page)..layout.end_of(page)) };
                    let (keys, values) = cached.split_at_mut(PAGE_TOKENS * heads.head_dim);
                    let lines = keys.as_chunks_mut::<PAGE_TOKENS>().0;
                    lines.iter_mut().zip(key).for_each(|(line, key)| line[place] = T::round(*key));
                    let cached = &mut values[place * layout.value_width..];
                    cached.iter_mut().zip(value).for_each(|(cached, value)| *cached = T::round(*value));
                }
            }
        });
    }
}
