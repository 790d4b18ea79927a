//! Attention over the paged cache. A query's result is the same in any tile and any task.

mod float;
mod integer;
mod query;
mod tasks;
#[cfg(test)]
mod tests;
mod tiles;

use float::{FloatScratch, FloatTask};
use half::f16;
use integer::{IntegerScratch, IntegerTask};
use query::{Context, Query};
use tasks::Tasks;

use super::page_store::PageStore;
use super::pool::{Disjoint, Pool};
use super::simd::Isa;
use crate::tensor::{AttentionMask, Batch, KvDtype, KvPlace};

/// The most tiles in one task, which read each block while it is in the L1 cache. A task over floats has fewer, because
/// it keeps all its scores.
const MOST_INTEGER_TILES: usize = 8;
const MOST_FLOAT_TILES: usize = 4;

#[derive(Default)]
pub struct AttentionScratch {
    tasks: Tasks,
    threads: Vec<(FloatScratch, IntegerScratch)>,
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
    let place @ KvPlace { heads, table, .. } = store.format.kv[layer];
    let width = qkv.len() / batch.tokens().len().max(1);
    let group = heads.query_heads / heads.kv_heads;
    let most_tiles = if store.format.dtype == KvDtype::I16 { MOST_INTEGER_TILES } else { MOST_FLOAT_TILES };
    let AttentionScratch { tasks, threads } = scratch;
    threads.resize_with(pool.threads(), Default::default);
    tasks.plan(pool, batch, place, attention_mask, most_tiles);
    let output = Disjoint::new(output);
    pool.for_each_with(threads, heads.kv_heads * tasks.queries.len(), |(of_floats, of_integers), task| {
        let kv_head = task / tasks.queries.len();
        let query = |index: usize| {
            let (segment, row_in_segment) = tasks.rows[index / group];
            let segment = &batch.segments()[segment];
            let row = segment.rows.start + row_in_segment;
            let head = kv_head * group + index % group;
            let place = row * heads.query_width() + head * heads.head_dim;
            Query {
                values: &qkv[row * width + head * heads.head_dim..][..heads.head_dim],
                sink: sinks.map(|sinks| sinks[head]),
                sees: attention_mask.seen(segment, row_in_segment),
                pages: batch.table(segment, table),
                // SAFETY: each row's query head belongs to one task.
                output: unsafe { output.slice(place..place + heads.head_dim) },
            }
        };
        let queries = &mut Vec::from_iter(tasks.queries[task % tasks.queries.len()].clone().map(query));
        let layout = store.head(layer, kv_head);
        match store.format.dtype {
            KvDtype::F32 => {
                let context = Context { memory: store.memory.numbers::<f32>(), layout };
                isa.run(FloatTask { context, score_divisor, queries, scratch: of_floats })
            }
            KvDtype::F16 => {
                let context = Context { memory: store.memory.numbers::<f16>(), layout };
                isa.run(FloatTask { context, score_divisor, queries, scratch: of_floats })
            }
            KvDtype::I16 => {
                let context = Context { memory: store.memory.numbers::<u32>(), layout };
                isa.run(IntegerTask { context, score_divisor, queries, scratch: of_integers })
            }
        }
    });
}
