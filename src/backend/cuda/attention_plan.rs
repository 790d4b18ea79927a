//! Divides a pass's attention into tasks for `attention.cu`. The results are bit-identical however it is divided.

use std::ops::Range;

use super::launch::{NONE, padded, push_padded};
use super::lists::Lists;
use crate::tensor::{AttentionMask, Batch, Segment, cache_slot};

/// This must match `CHUNK` in `attention.cu`.
pub const CHUNK: usize = 64;
/// The sizes of `RowPlace` and of `Task`, in words.
const ROW_WORDS: usize = 4;
const TASK_WORDS: usize = 6;
const IDLE_TASK: [u32; TASK_WORDS] = [0, 0, 0, 1, 0, 0];

/// Everything that a plan depends on besides the batch. Layers with equal keys share a plan.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PlanKey {
    pub table: Option<usize>,
    pub attention_mask: AttentionMask,
    /// `group` is the number of query heads for each KV head, and `tile_queries` is the most queries in one task.
    pub group: usize,
    pub tile_queries: usize,
    /// The number of tasks needed to keep the device busy.
    pub wanted_tasks: usize,
    /// The capacity of the buffer of partial results. One partial result covers one chunk of one row.
    pub max_partials: usize,
}

#[derive(Default)]
pub struct Plan {
    /// The data for the kernels: each row's `RowPlace`, then the tasks, then the page tables.
    pub lists: Lists,
    pub first_task_word: usize,
    pub tasks: usize,
    pub partials: usize,
    /// `keys_read` is the number of attended positions summed over sequences, and `scores` is that number summed over
    /// rows. They are used only for profiling.
    pub keys_read: usize,
    pub scores: usize,
}

impl PlanKey {
    /// Returns the range of positions that any of the segment's `rows` attends to.
    fn seen(self, segment: &Segment, rows: Range<usize>) -> Range<usize> {
        self.attention_mask.seen(segment, rows.start).start..self.attention_mask.seen(segment, rows.end - 1).end
    }

    fn chunks(self, segment: &Segment, rows: Range<usize>) -> Range<usize> {
        let seen = self.seen(segment, rows);
        seen.start / CHUNK..seen.end.div_ceil(CHUNK)
    }

    /// Yields each tile's range of queries, with the range of chunks that they attend to.
    fn tiles(self, segment: &Segment) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let count = segment.rows.len() * self.group;
        (0..count).step_by(self.tile_queries).map(move |first| {
            let end = count.min(first + self.tile_queries);
            (first..end, self.chunks(segment, first / self.group..end.div_ceil(self.group)))
        })
    }
}

impl Plan {
    pub fn write(&mut self, key: PlanKey, batch: &Batch) {
        let segments = batch.segments().iter().filter(|segment| !segment.rows.is_empty());
        let mut tasks = Vec::new();
        let work: usize = segments.clone().flat_map(|segment| key.tiles(segment)).map(|(_, chunks)| chunks.len()).sum();
        let share = work.div_ceil(key.wanted_tasks);
        let mut tables = Vec::new();
        self.partials = 0;
        self.keys_read = 0;
        self.scores = 0;
        self.lists.words.clear();
        for segment in segments {
            let table = batch.table(segment, key.table);
            let rows = segment.rows.len();
            let tiles = key.tiles(segment).count();
            let chunks = key.chunks(segment, 0..rows).len();
            // Splitting a row's chunks across blocks costs memory traffic for the partial results. It pays off only if
            // there are few tiles and each would run for a long time.
            let is_split = chunks > share
                && 8 * tiles <= key.wanted_tasks.max(8)
                && self.partials + rows * chunks <= key.max_partials;
            for (row, position) in (segment.first_position..).take(rows).enumerate() {
                let first_partial = if is_split { self.partials as u32 } else { NONE };
                let slot = cache_slot(table, position);
                let seen = key.attention_mask.seen(segment, row);
                self.lists.push(&[slot as u32, seen.start as u32, seen.end as u32 - 1, first_partial]);
                if is_split {
                    self.partials += key.chunks(segment, row..row + 1).len();
                }
                self.scores += seen.len();
            }
            self.keys_read += key.seen(segment, 0..rows).len();
            for (queries, chunks) in key.tiles(segment) {
                let length = if is_split { share } else { chunks.len() };
                for first in chunks.clone().step_by(length) {
                    let row = segment.rows.start;
                    let end = chunks.end.min(first + length);
                    tasks.push([row, tables.len(), queries.start, queries.len(), first, end].map(|word| word as u32));
                }
            }
            tables.extend(table);
        }
        let padding = padded(batch.tokens().len()) - batch.tokens().len();
        self.lists.words.extend(std::iter::repeat_n::<[u32; ROW_WORDS]>([NONE, 0, 0, NONE], padding).flatten());
        // The longest tasks start first, so that none is left to run alone at the end.
        tasks.sort_by_key(|&[.., first, end]| std::cmp::Reverse(end - first));
        [self.first_task_word, self.tasks] = push_padded(&mut self.lists.words, &tasks, IDLE_TASK);
        self.lists.push(&tables);
    }

    /// Returns the index of the first word of the page tables.
    pub fn first_table_word(&self) -> usize {
        self.first_task_word + self.tasks * TASK_WORDS
    }
}
