//! The paged key and value cache, and the rotation that queries and keys get on their way in.

use std::io;
use std::ops::Range;

use half::f16;

use super::memory::{Float, SparseFloats};
use super::pool::Pool;
use super::simd::{Simd, VIRTUAL_LANES};
use crate::tensor::{HeadShape, KvDtype, KvShape, PAGE_TOKENS, PageId};

/// The cosines and sines of a step's positions, shared by all layers.
#[derive(Default)]
pub struct Rotation {
    pairs: usize,
    /// Each row of the table has `pairs` cosines and then `pairs` sines.
    table: Vec<f32>,
}

impl Rotation {
    pub fn prepare(&mut self, positions: &[usize], frequencies: &[f32]) {
        self.pairs = frequencies.len();
        self.table.resize(positions.len() * 2 * self.pairs, 0.0);
        for (row, &position) in self.table.chunks_exact_mut(2 * self.pairs).zip(positions) {
            for (pair, frequency) in frequencies.iter().enumerate() {
                // The angle is rounded to f32, as it was when the model was trained.
                (row[self.pairs + pair], row[pair]) = libm::sincosf(position as f32 * frequency);
            }
        }
    }

    /// Applies the rotary embedding, which pairs each dimension of a head's first half with one of its second half.
    fn apply(&self, row: usize, heads: &mut [f32]) {
        let (cosines, sines) = self.table[row * 2 * self.pairs..][..2 * self.pairs].split_at(self.pairs);
        for head in heads.chunks_exact_mut(2 * self.pairs) {
            let (first, second) = head.split_at_mut(self.pairs);
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    }
}

/// The memory layout of one KV head of one layer. Pages follow each other, and each has its keys and then its values.
///
/// Keys are `[dimension][position]` and values `[position][dimension]`, so that in both products of attention the
/// lanes of a vector are different outputs.
#[derive(Clone, Copy)]
pub(super) struct PageLayout {
    pub head_dim: usize,
    /// The width of a row of values, which is `head_dim` padded to whole vectors.
    pub value_width: usize,
}

impl PageLayout {
    fn new(heads: HeadShape) -> Self {
        Self { head_dim: heads.head_dim, value_width: heads.head_dim.next_multiple_of(VIRTUAL_LANES) }
    }

    pub fn page_floats(self) -> usize {
        PAGE_TOKENS * (self.head_dim + self.value_width)
    }

    pub fn keys_at(self, page: PageId) -> usize {
        page as usize * self.page_floats()
    }

    pub fn values_at(self, page: PageId) -> usize {
        self.keys_at(page) + PAGE_TOKENS * self.head_dim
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

pub(super) enum Pages {
    F32(SparseFloats<f32>),
    F16(SparseFloats<f16>),
}

/// The KV cache, laid out as `[layer][head][page]`. Memory becomes resident as pages are first written.
pub struct KvStore {
    pub(super) pages: Pages,
    shape: KvShape,
    pub(super) layout: PageLayout,
}

impl KvStore {
    pub fn bytes_per_token(shape: KvShape) -> usize {
        let keys_and_values = shape.layers * shape.heads.kv_heads * PageLayout::new(shape.heads).page_floats();
        keys_and_values / PAGE_TOKENS * shape.dtype.bytes()
    }

    pub fn new(shape: KvShape) -> io::Result<Self> {
        let layout = PageLayout::new(shape.heads);
        let floats = (shape.layers * shape.heads.kv_heads * layout.page_floats()).saturating_mul(shape.pages);
        let pages = match shape.dtype {
            KvDtype::F32 => Pages::F32(SparseFloats::new(floats)?),
            KvDtype::F16 => Pages::F16(SparseFloats::new(floats)?),
        };
        Ok(Self { pages, shape, layout })
    }

    pub fn heads(&self) -> HeadShape {
        self.shape.heads
    }

    /// Returns the range of floats that holds the given `heads` of one layer.
    pub(super) fn place_of(&self, layer: usize, heads: Range<usize>) -> Range<usize> {
        let start = |head| (layer * self.shape.heads.kv_heads + head) * self.shape.pages * self.layout.page_floats();
        start(heads.start)..start(heads.end)
    }

    pub fn copy_page(&mut self, pool: &mut Pool, from: PageId, to: PageId) {
        let (layout, head) = (self.layout, self.place_of(0, 0..1).len());
        let (from, to) = (layout.keys_at(from)..layout.keys_at(from + 1), layout.keys_at(to));
        match &mut self.pages {
            Pages::F32(pages) => pool.for_chunks(pages, head, |_, head| head.copy_within(from.clone(), to)),
            Pages::F16(pages) => pool.for_chunks(pages, head, |_, head| head.copy_within(from.clone(), to)),
        }
    }

    /// Rotates the queries and keys of `qkv` in place, and stores each row's keys and values in its slot.
    pub fn write(
        &mut self,
        pool: &mut Pool,
        layer: usize,
        qkv: &mut [f32],
        slots: &[usize],
        rotation: Option<&Rotation>,
    ) {
        const ROWS_PER_TASK: usize = 4;
        let heads = self.shape.heads;
        let width = heads.qkv_width();
        if let Some(rotation) = rotation {
            pool.for_chunks(qkv, ROWS_PER_TASK * width, |task, rows| {
                for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                    rotation.apply(task * ROWS_PER_TASK + index, &mut row[..heads.query_width() + heads.kv_width()]);
                }
            });
        }
        let place = self.place_of(layer, 0..heads.kv_heads);
        match &mut self.pages {
            Pages::F32(pages) => store_rows(pool, heads, qkv, slots, &mut pages[place]),
            Pages::F16(pages) => store_rows(pool, heads, qkv, slots, &mut pages[place]),
        }
    }
}

fn store_rows<T: Cached>(pool: &mut Pool, heads: HeadShape, qkv: &[f32], slots: &[usize], layer: &mut [T]) {
    let layout = PageLayout::new(heads);
    pool.for_chunks(layer, layer.len() / heads.kv_heads, |head, store| {
        for (row, slot) in qkv.chunks_exact(heads.qkv_width()).zip(slots) {
            let (page, place) = ((slot / PAGE_TOKENS) as PageId, slot % PAGE_TOKENS);
            let key = &row[heads.query_width() + head * heads.head_dim..];
            let value = &key[heads.kv_width()..][..heads.head_dim];
            let lines = store[layout.keys_at(page)..layout.values_at(page)].as_chunks_mut::<PAGE_TOKENS>().0;
            lines.iter_mut().zip(key).for_each(|(line, key)| line[place] = T::round(*key));
            let cached = &mut store[layout.values_at(page) + place * layout.value_width..];
            cached.iter_mut().zip(value).for_each(|(cached, value)| *cached = T::round(*value));
        }
    });
}
