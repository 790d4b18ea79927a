//! A sequence's images in the scheduler. Encoding a tile costs rows of the token budget, which are spent just before
//! the first position that needs the tile. A large image is so spread over as many steps as a prompt of its cost.

use std::ops::Range;
use std::sync::Arc;

use crate::engine::cache::{CacheScope, EncoderCache, EncoderEntry};
use crate::engine::ids::TenantId;
use crate::engine::request::Prompt;

/// What one step does with one image span.
#[derive(Debug)]
pub struct ScheduledImage {
    /// The span's index in its prompt.
    pub span: usize,
    pub entry: Arc<EncoderEntry>,
    /// The step leaves this many rows of the tile's cost for later. If it computes any of the span, that is none.
    pub rows_left: usize,
}

pub struct SequenceImages {
    prompt: Prompt,
    scope: CacheScope,
    /// Each of the prompt's spans has its tile's entry.
    entries: Vec<Arc<EncoderEntry>>,
}

impl SequenceImages {
    pub fn new(prompt: Prompt, scope: CacheScope) -> Self {
        Self { prompt, scope, entries: Vec::new() }
    }

    /// Takes the cache's present entries. The sequence keeps them until it ends, so preemption loses no encoding.
    pub fn hold(&mut self, tenant: TenantId, cache: &mut EncoderCache) {
        self.entries = self.prompt.images().iter().map(|span| cache.hold(tenant, self.scope, &span.tile)).collect();
    }

    pub fn release(&mut self, cache: &mut EncoderCache) {
        self.entries.drain(..).for_each(|entry| cache.release(entry));
    }

    /// Counts the rows of encoding that `positions` still need. A tile that recurs later may be counted again.
    pub fn encoding_rows(&self, positions: &Range<usize>) -> usize {
        let of_tiles = self.entries[self.prompt.images_in(positions)].chunk_by(Arc::ptr_eq);
        of_tiles.map(|entries| entries[0].unplanned_rows()).sum()
    }

    /// Spends `rows` on `positions` and on the tiles that they need. Returns the end of the positions that are paid for.
    pub fn schedule(&self, positions: Range<usize>, mut rows: usize) -> (usize, Vec<ScheduledImage>) {
        let mut end = positions.start;
        let mut scheduled = Vec::new();
        for index in self.prompt.images_in(&positions) {
            let span = &self.prompt.images()[index];
            let (own, _) = span.overlap(&positions);
            if end + rows <= own.start {
                break;
            }
            rows -= own.start - end;
            end = own.start;
            let entry = Arc::clone(&self.entries[index]);
            rows -= entry.plan(rows);
            scheduled.push(ScheduledImage { span: index, rows_left: entry.unplanned_rows(), entry });
            if span.tile.is_bidirectional && (1..own.len()).contains(&rows) {
                // These rows can't be split. They wait for a step that begins with them, which may exceed its budget.
                return (if end == positions.start { own.end } else { end }, scheduled);
            }
        }
        (positions.end.min(end + rows), scheduled)
    }
}
