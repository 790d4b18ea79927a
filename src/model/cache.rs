//! The memory of a model's KV cache and recurrent states. The engine's cache owns it.

use crate::backend::{self, Backend};
use crate::tensor::{PageFormat, PageId};

/// The cache's pages on a back end. Each position also stores its final hidden state, so that a cached token can be
/// scored without another forward pass.
pub struct ModelCache<B: Backend>(pub(super) B::Pages);

impl<B: Backend> ModelCache<B> {
    pub fn new(backend: &mut B, format: &PageFormat, pages: usize) -> backend::Result<Self> {
        backend.new_pages(format, pages).map(Self)
    }

    /// Copies one page's keys and values for the layers that use `table`. That is a sliding window's page table, or the
    /// main one if it is `None`.
    pub fn copy_page(&mut self, backend: &mut B, table: Option<usize>, from: PageId, to: PageId) {
        backend.copy_page(&mut self.0, table, from, to);
    }
}
