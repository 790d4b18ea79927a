//! The memory of the cache's pages, and where each head's keys and values lie in it.

use std::io;
use std::ops::Range;

use half::f16;

use super::halves::{inverse, round, round_pairs, scale_for_length, scale_for_peak};
use super::memory::{Number, SparseNumbers};
use super::pool::{Disjoint, Pool};
use super::simd::{Isa, Kernel, Simd};
use crate::tensor::{Batch, KvDtype, KvPlace, PAGE_TOKENS, PageFormat, PageId};

/// The location of one KV head of one layer. In each page, the head's keys come before its values.
///
/// Keys are `[dimension][position]` and values `[position][dimension]`, so that in both products of attention the
/// lanes of a vector are different outputs. With integers, a word has two dimensions of a key, or two positions of a
/// value, since those are what the products sum over.
#[derive(Clone, Copy)]
pub(super) struct HeadLayout {
    pub head_dim: usize,
    pub value_width: usize,
    /// `start`, `page_stride` and `length` count floats in a float cache, and 32-bit words in an integer cache.
    start: usize,
    page_stride: usize,
    length: usize,
}

/// The offsets of the parts of one head's page in an integer cache, in words from its first key.
#[derive(Clone, Copy)]
pub(super) struct IntegerParts {
    pub values: usize,
    pub key_scales: usize,
    pub value_scales: usize,
    pub end: usize,
}

impl HeadLayout {
    pub fn keys_at(self, page: PageId) -> usize {
        self.start + page as usize * self.page_stride
    }

    #[inline(always)]
    pub fn integer_parts(self) -> IntegerParts {
        let values = PAGE_TOKENS * self.head_dim.div_ceil(2);
        let end = self.length;
        IntegerParts { values, key_scales: end - 2 * PAGE_TOKENS, value_scales: end - PAGE_TOKENS, end }
    }
}

/// A key or value in the cache.
pub(super) trait Cached: Number + Send + Sync {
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

/// The memory of the KV cache. It becomes resident only as pages are first written.
pub struct PageStore {
    pub(super) memory: SparseNumbers,
    pub format: PageFormat,
    pages: usize,
}

impl PageStore {
    pub fn new(format: &PageFormat, pages: usize) -> io::Result<Self> {
        let offsets_of_heads = |&KvPlace { heads, offset, .. }: &KvPlace| {
            (0..heads.kv_heads).map(move |head| offset + head * PageFormat::head_words(heads, format.dtype))
        };
        let regions = format.kv.iter().flat_map(offsets_of_heads).filter(|_| format.groups.is_plain());
        let starts = [0].into_iter().chain(regions.map(|offset| offset * pages));
        Ok(Self {
            memory: SparseNumbers::new(format.words.saturating_mul(pages), starts)?,
            format: format.clone(),
            pages,
        })
    }

    /// Locates the `words` words at `offset` in the page format. Returns their start for page zero, and the stride from
    /// one page to the next.
    ///
    /// If all pages have the same contents, each such region is stored contiguously across pages, which is the fastest
    /// layout for attention to read.
    fn span(&self, offset: usize, words: usize) -> (usize, usize) {
        if self.format.groups.is_plain() { (offset * self.pages, words) } else { (offset, self.format.words) }
    }

    pub(super) fn head(&self, layer: usize, head: usize) -> HeadLayout {
        let KvPlace { heads, offset, .. } = self.format.kv[layer];
        let dtype = self.format.dtype;
        let words = PageFormat::head_words(heads, dtype);
        let per_word = if dtype == KvDtype::F16 { 2 } else { 1 };
        let (start, stride) = self.span(offset + head * words, words);
        let head_dim = heads.head_dim;
        let value_width = PageFormat::value_width(heads);
        HeadLayout {
            head_dim,
            value_width,
            start: start * per_word,
            page_stride: stride * per_word,
            length: words * per_word,
        }
    }

    fn final_state_at(&self, slot: usize) -> Range<usize> {
        let width = self.format.hidden;
        let start = slot / PAGE_TOKENS * self.span(0, PAGE_TOKENS * width).1 + slot % PAGE_TOKENS * width;
        start..start + width
    }

    pub fn final_state(&self, slot: usize) -> &[f32] {
        &self.memory.numbers()[self.final_state_at(slot)]
    }

    pub fn final_state_mut(&mut self, slot: usize) -> &mut [f32] {
        let place = self.final_state_at(slot);
        &mut self.memory.numbers_mut()[place]
    }

    /// Copies one page's keys and values for the layers that use `table`. That is a sliding window's page table, or the
    /// main one if it is `None`. The main table's final hidden states are copied too.
    pub fn copy_page(&mut self, table: Option<usize>, from: PageId, to: PageId) {
        if table.is_none() {
            let [from, to] = [from, to].map(|page| self.final_state_at(page as usize * PAGE_TOKENS).start);
            let words = PAGE_TOKENS * self.format.hidden;
            self.memory.numbers_mut::<f32>().copy_within(from..from + words, to);
        }
        for layer in 0..self.format.kv.len() {
            let place = self.format.kv[layer];
            let words = PageFormat::head_words(place.heads, self.format.dtype);
            for head in (0..place.heads.kv_heads).filter(|_| place.table == table) {
                let (start, stride) = self.span(place.offset + head * words, words);
                let [from, to] = [from, to].map(|page| start + page as usize * stride);
                self.memory.numbers_mut::<f32>().copy_within(from..from + words, to);
            }
        }
    }

    /// Stores the keys and values that follow the queries in each row of `qkv`.
    pub fn write(&mut self, isa: Isa, pool: &mut Pool, layer: usize, batch: &Batch, qkv: &[f32]) {
        match self.format.dtype {
            KvDtype::F32 => self.write_with(pool, layer, batch, qkv, |fill: PageFill<f32>| isa.run(fill)),
            KvDtype::F16 => self.write_with(pool, layer, batch, qkv, |fill: PageFill<f16>| isa.run(fill)),
            KvDtype::I16 => self.write_with(pool, layer, batch, qkv, |fill: PageFill<u32>| isa.run(fill)),
        }
    }

    fn write_with<T: Number + Send>(
        &mut self,
        pool: &mut Pool,
        layer: usize,
        batch: &Batch,
        qkv: &[f32],
        fill: impl Fn(PageFill<T>) + Sync,
    ) {
        let KvPlace { heads, table, .. } = self.format.kv[layer];
        let width = qkv.len() / batch.tokens().len().max(1);
        let mut runs = Vec::new();
        for segment in batch.segments() {
            let mut row = segment.rows.start;
            let mut position = segment.first_position;
            while row < segment.rows.end {
                let place = position % PAGE_TOKENS;
                let count = (PAGE_TOKENS - place).min(segment.rows.end - row);
                runs.push((batch.table(segment, table)[position / PAGE_TOKENS], row, place..place + count));
                row += count;
                position += count;
            }
        }
        // Sorting by page gives all writes to a page to one task, even if several sequences write to it.
        runs.sort_by_key(|&(page, ..)| page);
        let pages = Vec::from_iter(runs.chunk_by(|a, b| a.0 == b.0));
        let layouts = Vec::from_iter((0..heads.kv_heads).map(|head| self.head(layer, head)));
        let memory = Disjoint::new(self.memory.numbers_mut::<T>());
        pool.for_each(heads.kv_heads * pages.len(), |task| {
            let head = task / pages.len();
            let runs = pages[task % pages.len()];
            for (page, row, places) in runs {
                let layout = layouts[head];
                let start = layouts[head].keys_at(*page);
                let keys = &qkv[row * width + heads.query_width() + head * heads.head_dim..];
                // SAFETY: each head of each page has one task, and a part of the page to itself.
                let cached = unsafe { memory.slice(start..start + layout.length) };
                fill(PageFill {
                    layout,
                    keys,
                    values: &keys[heads.kv_width()..],
                    width,
                    places: places.clone(),
                    cached,
                });
            }
        });
    }
}

/// Writes consecutive positions of one head in one page. In `keys` and `values`, the positions are `width` apart.
struct PageFill<'a, T> {
    layout: HeadLayout,
    keys: &'a [f32],
    values: &'a [f32],
    width: usize,
    places: Range<usize>,
    cached: &'a mut [T],
}

impl<T: Cached> Kernel for PageFill<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let HeadLayout { head_dim, value_width, .. } = self.layout;
        let (keys, values) = self.cached.split_at_mut(PAGE_TOKENS * head_dim);
        for (row, place) in self.places.enumerate() {
            for (line, key) in keys.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(&self.keys[row * self.width..]) {
                line[place] = T::round(*key);
            }
            let value = &self.values[row * self.width..][..head_dim];
            for (cached, value) in values[place * value_width..].iter_mut().zip(value) {
                *cached = T::round(*value);
            }
        }
    }
}

impl Kernel for PageFill<'_, u32> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let HeadLayout { head_dim, value_width, .. } = self.layout;
        let parts = self.layout.integer_parts();
        let mut words = vec![0; head_dim.div_ceil(2)];
        for (row, place) in self.places.enumerate() {
            let [key, value] = [self.keys, self.values].map(|rows| &rows[row * self.width..][..head_dim]);
            let key_scale = scale_for_length(simd, key);
            let value_scale = scale_for_peak(value);
            self.cached[parts.key_scales + place] = key_scale.to_bits();
            self.cached[parts.value_scales + place] = value_scale.to_bits();
            round_pairs(key, key_scale, &mut words);
            for (line, word) in self.cached.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(&words) {
                line[place] = *word;
            }
            let shift = 16 * (place % 2);
            let inverse = inverse(value_scale);
            for (word, &value) in self.cached[parts.values + place / 2 * value_width..].iter_mut().zip(value) {
                *word = *word & !(0xffff << shift) | u32::from(round(value, inverse)) << shift;
            }
        }
    }
}
