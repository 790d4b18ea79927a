//! Divides a pass's attention into the tasks of `attention.cu`. No way of dividing it changes a bit.

use std::ops::Range;

use super::launch::{NONE, padded, push_padded};
use super::lists::Lists;
use crate::tensor::{AttentionMask, Batch, Segment, cache_slot};

/// `CHUNK` of `attention.cu`.
pub const CHUNK: usize = 64;
/// The sizes of `RowPlace` and of `Task`, in words.
const ROW_WORDS: usize = 4;
const TASK_WORDS: usize = 6;
const IDLE_TASK: [u32; TASK_WORDS] = [0, 0, 0, 1, 0, 0];

/// What a plan depends on beside the batch. Layers that agree in this share a plan.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PlanKey {
    pub table: Option<usize>,
    pub attention_mask: AttentionMask,
    /// The query heads of one KV head, and the queries of one task.
    pub group: usize,
    pub tile_queries: usize,
    /// So many tasks keep the device busy.
    pub wanted_tasks: usize,
    /// There is room for the partial results of so many chunks of a row.
    pub max_partials: usize,
}

#[derive(Default)]
pub struct Plan {
    /// They begin with the rows' places.
    pub lists: Lists,
    pub first_task_word: usize,
    pub tasks: usize,
    pub partials: usize,
    /// The positions that the sequences see, and the sum of those that each row sees.
    pub keys_read: usize,
    pub scores: usize,
}

impl PlanKey {
    /// Returns the positions that some of a sequence's rows see.
    fn seen(self, segment: &Segment, rows: Range<usize>) -> Range<usize> {
        self.attention_mask.seen(segment, rows.start).start..self.attention_mask.seen(segment, rows.end - 1).end
    }

    fn chunks(self, segment: &Segment, rows: Range<usize>) -> Range<usize> {
        let seen = self.seen(segment, rows);
        seen.start / CHUNK..seen.end.div_ceil(CHUNK)
    }

    /// Yields each tile's queries, with the chunks that they see.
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
            // Partial results cost memory traffic, which pays only where few tiles would each run long.
            let is_split = chunks > share
                && 8 * tiles <= key.wanted_tasks.max(8)
                && self.partials + rows * chunks <= key.max_partials;
            for (row, position) in (segment.first_position..).take(rows).enumerate() {
                let first_partial = if is_split { self.partials as u32 } else { NONE };
                let slot = cache_slot(table, position);
                let seen = key.attention_mask.seen(segment, row);
                self.lists.push(&[slot as u32, seen.start as u32, seen.end as u32 - 1, first_partial]);
                self.partials += if is_split { key.chunks(segment, row..row + 1).len() } else { 0 };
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
