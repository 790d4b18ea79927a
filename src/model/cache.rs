//! The memory in which a model's layers keep what later passes read. The engine's cache owns it.

use super::spec::ModelSpec;
use crate::backend::{self, Backend};
use crate::tensor::{KvDtype, KvShape, PAGE_TOKENS, PageId};

pub struct ModelCache<B: Backend> {
    /// Keys and values, with one entry for each group of attention layers.
    pub(super) kv_pages: Vec<B::KvPages>,
    /// Each position keeps the head's input, so that it can be scored without being recomputed.
    pub(super) final_states: B::States,
}

fn kv_shapes(spec: &ModelSpec, dtype: KvDtype, pages: usize) -> impl Iterator<Item = KvShape> {
    spec.kv_groups().into_groups().map(move |(heads, layers)| KvShape { dtype, layers, heads, pages })
}

impl<B: Backend> ModelCache<B> {
    pub fn bytes_per_token(spec: &ModelSpec, dtype: KvDtype) -> usize {
        kv_shapes(spec, dtype, 1).map(B::kv_bytes_per_token).sum::<usize>() + spec.hidden * size_of::<f32>()
    }

    pub fn new(backend: &mut B, spec: &ModelSpec, dtype: KvDtype, pages: usize) -> backend::Result<Self> {
        let kv_pages = kv_shapes(spec, dtype, pages).map(|shape| backend.new_kv_pages(shape));
        Ok(Self {
            kv_pages: kv_pages.collect::<Result<_, _>>()?,
            final_states: backend.new_states(spec.hidden, pages.saturating_mul(PAGE_TOKENS))?,
        })
    }

    /// Copies a page's keys and values, and leaves its final states behind.
    pub fn copy_page(&mut self, backend: &mut B, from: PageId, to: PageId) {
        self.kv_pages.iter_mut().for_each(|pages| backend.copy_page(pages, from, to));
    }
}
