//! The inputs that the float and the integer attention kernels share.

use std::ops::Range;

use super::super::page_store::HeadLayout;
use crate::tensor::PageId;

pub struct Query<'a> {
    pub values: &'a [f32],
    pub sink: Option<f32>,
    pub sees: Range<usize>,
    /// The page table of the query's sequence.
    pub pages: &'a [PageId],
    pub output: &'a mut [f32],
}

impl Query<'_> {
    /// Returns the positions that the query sees among the `length` that begin at `origin`, counted from there.
    #[inline(always)]
    pub fn seen(&self, origin: usize, length: usize) -> Range<usize> {
        self.sees.start.saturating_sub(origin).min(length)..self.sees.end.saturating_sub(origin).min(length)
    }
}

/// The keys and values of one head.
#[derive(Clone, Copy)]
pub struct Context<'a, T> {
    pub memory: &'a [T],
    pub layout: HeadLayout,
}
