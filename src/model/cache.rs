//! The memory in which a model's layers keep what later passes read. The engine's cache owns it.

use crate::backend::{self, Backend};
use crate::tensor::{PageFormat, PageId};

/// Beside what the layers keep, each position keeps the head's input, so that it can be scored without being recomputed.
pub struct ModelCache<B: Backend>(pub(super) B::Pages);

impl<B: Backend> ModelCache<B> {
    pub fn new(backend: &mut B, format: &PageFormat, pages: usize) -> backend::Result<Self> {
        backend.new_pages(format, pages).map(Self)
    }

    /// Copies the keys and values in a page of a window's table, or of the main one.
    pub fn copy_page(&mut self, backend: &mut B, table: Option<usize>, from: PageId, to: PageId) {
        backend.copy_page(&mut self.0, table, from, to);
    }
}
