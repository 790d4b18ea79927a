//! The inputs that the float and the integer attention kernels share.

use std::ops::Range;

use super::super::page_store::HeadLayout;
use crate::tensor::PageId;

/// The most queries in a tile. They belong to one sequence and one KV head, and so share each read of a page.
pub const TILE_QUERIES: usize = 6;

pub struct Query<'a> {
    pub values: &'a [f32],
    pub sink: Option<f32>,
    pub sees: Range<usize>,
    pub output: &'a mut [f32],
}

/// One sequence's keys and values in one head.
#[derive(Clone, Copy)]
pub struct Context<'a, T> {
    pub memory: &'a [T],
    pub layout: HeadLayout,
    pub pages: &'a [PageId],
}
