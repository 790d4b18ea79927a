//! Attention over the paged cache. A query's result is the same in any tile and any task.

mod float;
mod integer;
mod query;
#[cfg(test)]
mod tests;

use std::ops::Range;

use float::{FloatScratch, Tile};
use half::f16;
use integer::{IntegerScratch, Sweep};
use query::{Context, Query, TILE_QUERIES};

use super::page_store::PageStore;
use super::pool::{Disjoint, Pool};
use super::simd::Isa;
use crate::tensor::{AttentionMask, Batch, KvDtype, KvPlace};

/// The most tiles in one task over an integer KV cache. A task's tiles reuse each block while it is in the L1 cache.
const MOST_TILES_IN_TASK: usize = 8;

#[derive(Default)]
pub struct AttentionScratch {
    tasks: Vec<Task>,
    threads: Vec<(FloatScratch, IntegerScratch)>,
}

struct Task {
    segment: usize,
    kv_head: usize,
    /// The task's queries, numbered by the segment's rows first and then by the query heads of the KV head.
    queries: Range<usize>,
}

/// One layer's attention settings.
#[derive(Clone, Copy)]
pub struct AttentionParams<'a> {
    /// The layer's index in the page format's `kv` list.
    pub layer: usize,
    pub attention_mask: AttentionMask,
    pub score_divisor: f32,
    /// The attention sink of each query head: an extra score that joins the softmax but has no value.
    pub sinks: Option<&'a [f32]>,
}

/// Computes attention for each row, over the positions that the attention mask allows. A row's queries are at the start
/// of its row of `qkv`.
#[allow(clippy::too_many_arguments)]
pub fn attend(
    isa: Isa,
    pool: &mut Pool,
    scratch: &mut AttentionScratch,
    store: &PageStore,
    AttentionParams { layer, attention_mask, score_divisor, sinks }: AttentionParams,
    batch: &Batch,
    qkv: &[f32],
    output: &mut [f32],
) {
    let KvPlace { heads, table, .. } = store.format.kv[layer];
    let width = qkv.len() / batch.tokens().len().max(1);
    let group = heads.query_heads / heads.kv_heads;
    let size = queries_in_task(store.format.dtype, batch.tokens().len() * heads.query_heads, pool);
    scratch.threads.resize_with(pool.threads(), Default::default);
    scratch.tasks.clear();
    for kv_head in 0..heads.kv_heads {
        for (index, segment) in batch.segments().iter().enumerate() {
            let count = segment.rows.len() * group;
            let parts = (0..count).step_by(size).map(|start| start..count.min(start + size));
            scratch.tasks.extend(parts.map(|queries| Task { segment: index, kv_head, queries }));
        }
    }
    let tasks = &scratch.tasks;
    let output = Disjoint::new(output);
    pool.for_each_with(&mut scratch.threads, tasks.len(), |(of_floats, of_integers), task| {
        let task = &tasks[task];
        let segment = &batch.segments()[task.segment];
        let query = |index: usize| {
            let row = segment.rows.start + index / group;
            let head = task.kv_head * group + index % group;
            let place = row * heads.query_width() + head * heads.head_dim;
            Query {
                values: &qkv[row * width + head * heads.head_dim..][..heads.head_dim],
                sink: sinks.map(|sinks| sinks[head]),
                sees: attention_mask.seen(segment, index / group),
                // SAFETY: each row's query head belongs to one task.
                output: unsafe { output.slice(place..place + heads.head_dim) },
            }
        };
        let queries = &mut Vec::from_iter(task.queries.clone().map(query));
        let layout = store.head(layer, task.kv_head);
        let pages = batch.table(segment, table);
        match store.format.dtype {
            KvDtype::F32 => {
                let context = Context { memory: store.memory.numbers::<f32>(), layout, pages };
                isa.run(Tile { context, score_divisor, queries, scratch: of_floats })
            }
            KvDtype::F16 => {
                let context = Context { memory: store.memory.numbers::<f16>(), layout, pages };
                isa.run(Tile { context, score_divisor, queries, scratch: of_floats })
            }
            KvDtype::I16 => {
                let context = Context { memory: store.memory.numbers::<u32>(), layout, pages };
                isa.run(Sweep { context, score_divisor, queries, scratch: of_integers })
            }
        }
    });
}

/// Returns the number of queries in a task. Larger tasks share more reads of the KV cache, but there must be enough
/// tasks to keep every thread busy.
fn queries_in_task(dtype: KvDtype, queries: usize, pool: &Pool) -> usize {
    let most_tiles = if dtype == KvDtype::I16 { MOST_TILES_IN_TASK } else { 1 };
    match queries / (TILE_QUERIES * pool.enough_tasks()) {
        0 => queries.div_ceil(pool.threads()).clamp(1, TILE_QUERIES),
        tiles => TILE_QUERIES * tiles.min(most_tiles),
    }
}
