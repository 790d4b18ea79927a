//! Drafts a block for each sequence, all from one pass. Its rows are picked from in order, since each token's noise
//! and options depend on the tokens before it.

use super::drafter::{DraftJob, DraftRequest, Drafter, Owner};
use super::picking::DraftPicker;
use crate::backend::{self, Backend};
use crate::engine::ids::SequenceId;
use crate::engine::runner::ModelRunner;
use crate::model::BlockLayout;
use crate::tensor::Batch;

pub struct BlockDrafter {
    name: &'static str,
    layout: BlockLayout,
    batch: Batch,
}

impl BlockDrafter {
    pub fn new(name: &'static str, layout: BlockLayout) -> Self {
        Self { name, layout, batch: Batch::default() }
    }
}

struct OpenDraft<'a, 'job> {
    job: &'a mut DraftJob<'job>,
    picker: DraftPicker,
    /// Its rows among those that went through the head, from the next one on.
    rows: std::ops::Range<usize>,
}

impl OpenDraft<'_, '_> {
    fn last_token(&self) -> u32 {
        let DraftJob { request, draft, .. } = &*self.job;
        *draft.tokens.last().unwrap_or(&request.tokens[request.computed])
    }
}

impl<B: Backend> Drafter<ModelRunner<B>> for BlockDrafter {
    fn name(&self) -> &'static str {
        self.name
    }

    fn backlog(&mut self, target: &mut ModelRunner<B>, request: &DraftRequest) -> Option<usize> {
        target.cache.draft_backlog(request.cached())
    }

    /// A block counts as one row, since the controller prices a pass by its sequences.
    fn extend(&mut self, target: &mut ModelRunner<B>, jobs: &mut [DraftJob]) -> backend::Result<usize> {
        target.cache.begin_drafts();
        self.batch.clear();
        let (mut open, mut head_rows) = (Vec::new(), Vec::new());
        for job in jobs {
            job.draft.is_closed = true;
            let (first, first_head_row) = (self.batch.tokens().len() + self.layout.first_row, head_rows.len());
            if target.cache.push_draft_block(job.request.cached(), self.layout, &mut self.batch) {
                head_rows.extend((first..self.batch.tokens().len()).take(job.request.room));
                open.push(OpenDraft {
                    picker: DraftPicker::new(job.request.sampler),
                    job,
                    rows: first_head_row..head_rows.len(),
                });
            }
        }
        if open.is_empty() {
            return Ok(0);
        }
        let mut candidates = target.draft_blocks(&self.batch, &head_rows)?;
        while !open.is_empty() {
            let (rows, previous): (Vec<_>, Vec<_>) = open.iter().map(|one| (one.rows.start, one.last_token())).unzip();
            for OpenDraft { picker, rows, .. } in &mut open {
                picker.sampler.set_candidates(rows.next().and_then(|row| candidates.get_mut(row)).map(std::mem::take));
            }
            target.pick_from_blocks(
                &rows,
                &previous,
                &mut DraftPicker::for_rows(open.iter_mut().map(|one| &mut one.picker)),
            )?;
            open.retain_mut(|OpenDraft { job, picker, rows }| {
                picker.extend(job.draft) && rows.start < rows.end && !job.draft.is_hopeless()
            });
        }
        Ok(self.batch.segments().len())
    }

    fn forget(&mut self, _: SequenceId, _: Option<(Owner, &[u32])>) {}
}
