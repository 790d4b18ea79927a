//! The paged key and value cache, and the rotation that queries and keys get on their way in.

use std::io;

use super::memory::SparseFloats;
use super::pool::{Disjoint, Pool};
use super::simd::VIRTUAL_LANES;
use crate::tensor::{HeadShape, KvShape, PAGE_TOKENS, PageId};

/// The cosines and sines of a step's positions, shared by all layers.
#[derive(Default)]
pub struct Rotation {
    pairs: usize,
    /// For each row, `pairs` cosines and then `pairs` sines.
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

    /// Turns the two halves of each head against each other.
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

/// Where things lie within one layer's head: page after page, each its keys and then its values.
///
/// Keys are `[dimension][position]` and values `[position][dimension]`, so that in both products of attention the
/// lanes of a vector are different outputs.
#[derive(Clone, Copy)]
pub(super) struct PageLayout {
    pub head_dim: usize,
    /// `head_dim`, padded to whole vectors.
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

/// `[layer][head][page]`, and each position's final state. Memory becomes resident as pages are first written.
pub struct KvStore {
    data: SparseFloats,
    states: SparseFloats,
    shape: KvShape,
    pub(super) layout: PageLayout,
}

impl KvStore {
    pub fn bytes_per_token(shape: KvShape) -> usize {
        let keys_and_values = shape.layers * shape.heads.kv_heads * PageLayout::new(shape.heads).page_floats();
        (keys_and_values / PAGE_TOKENS + shape.hidden) * size_of::<f32>()
    }

    pub fn new(shape: KvShape) -> io::Result<Self> {
        let layout = PageLayout::new(shape.heads);
        let floats = (shape.layers * shape.heads.kv_heads * layout.page_floats()).saturating_mul(shape.pages);
        let states = SparseFloats::new((shape.hidden * PAGE_TOKENS).saturating_mul(shape.pages))?;
        Ok(Self { data: SparseFloats::new(floats)?, states, shape, layout })
    }

    pub fn hidden(&self) -> usize {
        self.shape.hidden
    }

    pub fn state(&mut self, slot: usize) -> &mut [f32] {
        &mut self.states[slot * self.shape.hidden..][..self.shape.hidden]
    }

    pub fn heads(&self) -> HeadShape {
        self.shape.heads
    }

    fn head_floats(&self) -> usize {
        self.shape.pages * self.layout.page_floats()
    }

    pub(super) fn head(&self, layer: usize, head: usize) -> &[f32] {
        &self.data[(layer * self.shape.heads.kv_heads + head) * self.head_floats()..][..self.head_floats()]
    }

    /// Rotates the queries and keys of `qkv` in place, and files each row's keys and values in its slot.
    pub fn write(&mut self, pool: &mut Pool, layer: usize, qkv: &mut [f32], slots: &[usize], turn: Option<&Rotation>) {
        const ROWS_PER_TASK: usize = 4;
        let (heads, layout, head_floats) = (self.shape.heads, self.layout, self.head_floats());
        let width = heads.qkv_width();
        if let Some(rotation) = turn {
            pool.for_chunks(qkv, ROWS_PER_TASK * width, |task, rows| {
                for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                    rotation.apply(task * ROWS_PER_TASK + index, &mut row[..heads.query_width() + heads.kv_width()]);
                }
            });
        }
        let data = Disjoint::new(&mut self.data);
        pool.for_each(heads.kv_heads, |head| {
            let start = (layer * heads.kv_heads + head) * head_floats;
            // SAFETY: each task has a head of its own.
            let store = unsafe { data.slice(start..start + head_floats) };
            for (row, slot) in qkv.chunks_exact(width).zip(slots) {
                let (page, place) = ((slot / PAGE_TOKENS) as PageId, slot % PAGE_TOKENS);
                let key = &row[heads.query_width() + head * heads.head_dim..];
                let value = &key[heads.kv_width()..][..heads.head_dim];
                let lines = store[layout.keys_at(page)..layout.values_at(page)].as_chunks_mut::<PAGE_TOKENS>().0;
                lines.iter_mut().zip(key).for_each(|(line, key)| line[place] = *key);
                store[layout.values_at(page) + place * layout.value_width..][..heads.head_dim].copy_from_slice(value);
            }
        });
    }
}
