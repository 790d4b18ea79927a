//! Divides a batch's queries into tasks, so that sequences which share pages read them in the same task.

use std::ops::Range;

use super::super::pool::Pool;
use super::tiles::TILE_QUERIES;
use crate::tensor::{AttentionMask, Batch, KvPlace, PAGE_TOKENS, Segment};

/// Larger tasks read the KV cache less often, but each thread needs a few so that all finish at about the same time.
const TASKS_PER_THREAD: usize = 4;
/// Two sequences go into the same tasks if they share at least one in this many of the pages that either reads.
const LEAST_SHARED_PART: usize = 8;

#[derive(Default)]
pub struct Tasks {
    /// Each row's segment and its index there. Sequences with a common prefix are neighbours.
    pub rows: Vec<(usize, usize)>,
    /// The queries of each task for one KV head, numbered by `rows` first and then by that head's query heads.
    pub queries: Vec<Range<usize>>,
    order: Vec<usize>,
}

impl Tasks {
    /// Makes tasks of at most `most_tiles` tiles.
    pub fn plan(&mut self, pool: &Pool, batch: &Batch, place: KvPlace, mask: AttentionMask, most_tiles: usize) {
        let segments = batch.segments();
        let group = place.heads.query_heads / place.heads.kv_heads;
        let all_queries = batch.tokens().len() * place.heads.query_heads;
        let most_queries = match all_queries / (TILE_QUERIES * TASKS_PER_THREAD * pool.threads()) {
            0 => all_queries.div_ceil(pool.threads()).clamp(1, TILE_QUERIES),
            tiles => TILE_QUERIES * tiles.min(most_tiles),
        };
        self.rows.clear();
        self.queries.clear();
        self.order.clear();
        self.order.extend((0..segments.len()).filter(|&index| !segments[index].rows.is_empty()));
        // A window's table no longer has the pages of the prefix that it has left behind, so the main table decides.
        self.order.sort_by_key(|&index| batch.pages(&segments[index]));

        let pages_read = |segment: &Segment| {
            let positions = mask.seen(segment, 0).start..mask.seen(segment, segment.rows.len() - 1).end;
            positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)
        };
        let share_pages = |&first: &usize, &second: &usize| {
            let pair = [first, second].map(|index| &segments[index]);
            let [a, b] = pair.map(pages_read);
            let [table_a, table_b] = pair.map(|segment| batch.table(segment, place.table));
            let needed = a.len().max(b.len()).div_ceil(LEAST_SHARED_PART);
            let both = a.start.max(b.start)..a.end.min(b.end);
            both.len() >= needed && both.take(needed).all(|page| table_a[page] == table_b[page])
        };
        for together in self.order.chunk_by(share_pages) {
            let start = self.rows.len() * group;
            for &index in together {
                self.rows.extend((0..segments[index].rows.len()).map(|row| (index, row)));
            }
            let end = self.rows.len() * group;
            let even_size = (end - start).div_ceil((end - start).div_ceil(most_queries));
            let size = even_size.next_multiple_of(TILE_QUERIES).min(most_queries);
            self.queries.extend((start..end).step_by(size).map(|first| first..end.min(first + size)));
        }
    }
}
