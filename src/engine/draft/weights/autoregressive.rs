//! The passes of a drafter that adds one token to each draft in a pass, for all sequences in one batch.

use std::collections::HashMap;

use super::picking::DraftPicker;
use crate::backend::{self, Backend};
use crate::engine::draft::drafter::DraftJob;
use crate::engine::ids::SequenceId;
use crate::engine::runner::Device;
use crate::sampling::RowLayout;
use crate::tensor::Batch;

/// For each pass, call [`Self::fill_batch`], run the network over [`Self::batch`], and call [`Self::sample`].
#[derive(Default)]
pub struct AutoregressivePasses {
    pub batch: Batch,
    /// The indices of the jobs that have a row of logits in this pass, in the order of those rows.
    sampled_jobs: Vec<usize>,
    pickers: HashMap<SequenceId, DraftPicker>,
}

pub fn is_first_pass(jobs: &[DraftJob]) -> bool {
    jobs.iter().all(|job| job.draft.tokens.is_empty())
}

impl AutoregressivePasses {
    /// Builds the batch for a pass, and returns false if it has no rows. `push_rows` adds a job's rows to the batch,
    /// and returns true if the last of them has logits.
    pub fn fill_batch(
        &mut self,
        jobs: &mut [DraftJob],
        mut push_rows: impl FnMut(&DraftJob, &mut Batch) -> bool,
    ) -> bool {
        if is_first_pass(jobs) {
            self.pickers.clear();
        }
        self.batch.clear();
        self.sampled_jobs.clear();
        for (index, job) in jobs.iter_mut().enumerate() {
            job.draft.is_closed = true;
            if push_rows(job, &mut self.batch) {
                self.sampled_jobs.push(index);
            }
        }
        !self.batch.tokens().is_empty()
    }

    /// Samples the drafts' next tokens from the device's logits, and returns the number of rows in the pass.
    pub(in crate::engine) fn sample<B: Backend>(
        &mut self,
        device: &mut Device<B>,
        layout: RowLayout,
        jobs: &mut [DraftJob],
    ) -> backend::Result<usize> {
        let mut pickers = Vec::new();
        for &index in &self.sampled_jobs {
            let request = jobs[index].request;
            pickers.push(self.pickers.remove(&request.id).unwrap_or_else(|| DraftPicker::new(request.sampler)));
        }
        device.backend.sample(&device.logits, layout, &mut DraftPicker::for_rows(pickers.iter_mut()))?;
        for (&index, picker) in self.sampled_jobs.iter().zip(pickers) {
            let job = &mut jobs[index];
            job.draft.is_closed = !picker.extend(job.draft);
            self.pickers.insert(job.request.id, picker);
        }
        Ok(self.batch.tokens().len())
    }

    pub fn forget(&mut self, id: SequenceId) {
        self.pickers.remove(&id);
    }
}
