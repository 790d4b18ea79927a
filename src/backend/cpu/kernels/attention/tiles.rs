//! Divides a task into tiles. A tile is a few queries that read the same pages in one block of positions, whichever
//! sequences they belong to. Blocks come in order, so each is read from memory once and each query's sums keep their
//! order.

use std::ops::Range;

use super::query::Query;
use crate::tensor::{PAGE_TOKENS, PageId};

/// The most queries in a tile.
pub const TILE_QUERIES: usize = 6;

pub struct Tile {
    /// The block's first position.
    pub origin: usize,
    pub queries: Range<usize>,
    /// The pages of the block that any of the queries sees.
    pub pages: Range<usize>,
    /// This many tiles read the same pages, and this is the tile's index among them. Each prefetches its share of the
    /// next block.
    pub readers: usize,
    pub reader: usize,
}

/// Sets `tiles` to those of `queries`, for blocks of `BLOCK` positions.
#[inline(always)]
pub fn plan<const BLOCK: usize>(queries: &[Query], tiles: &mut Vec<Tile>) {
    tiles.clear();
    let start = queries.iter().map(|query| query.sees.start).min().unwrap_or(0);
    let end = queries.iter().map(|query| query.sees.end).max().unwrap_or(0);
    for origin in (start / BLOCK * BLOCK..end).step_by(BLOCK) {
        let is_active = |query: &Query| !query.seen(origin, BLOCK).is_empty();
        let has_same_pages = |a: &Query, b: &Query| {
            std::ptr::eq(a.pages, b.pages) || block_of::<BLOCK>(a.pages, origin) == block_of::<BLOCK>(b.pages, origin)
        };
        let mut first = 0;
        for run in queries.chunk_by(|a, b| is_active(a) && is_active(b) && has_same_pages(a, b)) {
            let readers = if is_active(&run[0]) { run.len().div_ceil(TILE_QUERIES) } else { 0 };
            let mut done = 0;
            for reader in 0..readers {
                let count = if readers == 1 { run.len() } else { (run.len() - done).div_ceil(readers - reader) };
                let seen = run[done..done + count].iter().map(|query| query.seen(origin, BLOCK));
                let seen = seen.fold(BLOCK..0, |all, own| all.start.min(own.start)..all.end.max(own.end));
                let pages = seen.start / PAGE_TOKENS..seen.end.div_ceil(PAGE_TOKENS);
                tiles.push(Tile { origin, queries: first + done..first + done + count, pages, readers, reader });
                done += count;
            }
            first += run.len();
        }
    }
}

#[inline(always)]
fn block_of<const BLOCK: usize>(pages: &[PageId], origin: usize) -> &[PageId] {
    &pages[origin / PAGE_TOKENS..pages.len().min((origin + BLOCK) / PAGE_TOKENS)]
}

/// Runs `$kernel::<Q, V>` for a tile of `Q` queries, with `V` vectors of accumulators for each.
macro_rules! run_shaped {
    ($simd:ident, $count:expr, $kernel:ident $(<$type:ty>)? ($operands:expr)) => {
        run_shaped!(@arms $simd, $count, $kernel [$($type,)?] $operands, 1 2 3 4 5 6)
    };
    (@arms $simd:ident, $count:expr, $kernel:ident $types:tt $operands:expr, $($queries:literal)*) => {
        match $count {
            $($queries if const { 4 * $queries <= S::REGISTERS * 3 / 4 } => {
                run_shaped!(@call $simd, $kernel $types $operands, $queries, 4)
            }
            $queries => run_shaped!(@call $simd, $kernel $types $operands, $queries, 2),)*
            count => unreachable!("no tile of {count} queries"),
        }
    };
    (@call $simd:ident, $kernel:ident [$($type:ty,)?] $operands:expr, $queries:literal, $vectors:literal) => {
        $simd.run($kernel::<$($type,)? $queries, $vectors>($operands))
    };
}

pub(super) use run_shaped;
