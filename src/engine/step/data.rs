//! What goes into a step, and what comes out.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::DeviceTraffic;
use crate::engine::draft::DrafterPass;
use crate::engine::ids::{SequenceId, TenantId};
use crate::engine::output::{Failure, Progress};
use crate::engine::request::ValidRequest;
use crate::engine::scheduler::Plan;
use crate::engine::version::WeightVersion;
use crate::sampling::SampleTimes;

/// A sequence that runs for the first time.
pub struct StartedSequence {
    pub id: SequenceId,
    pub request: Arc<ValidRequest>,
    pub choice: usize,
    pub cached_tokens: usize,
}

pub struct StepInput {
    pub started: Vec<StartedSequence>,
    pub plan: Plan,
    pub version: Arc<WeightVersion>,
}

impl StepInput {
    /// Lists the sequences that fail if the step does. A started sequence may have no rows, if the same plan preempted
    /// it. A started sequence with rows is listed twice, which is harmless, since a sequence ends only once.
    pub fn sequence_ids(&self) -> Vec<SequenceId> {
        self.plan.work.iter().map(|work| work.id).chain(self.started.iter().map(|started| started.id)).collect()
    }
}

pub struct SequenceOutput {
    pub id: SequenceId,
    pub tenant: TenantId,
    /// Counts the rows that the sequence had in the pass, drafts included.
    pub rows: usize,
    /// The range of the sequence's rows among the step's logits.
    pub logit_rows: Range<usize>,
    pub work: SequenceWork,
    pub result: Result<Progress, Failure>,
}

/// Measures one sequence's work in a step, so that the step's time can be divided among its sequences.
#[derive(Clone, Copy, Default)]
pub struct SequenceWork {
    pub first_position: usize,
    pub may_draft: bool,
    pub search_time: Duration,
    /// The time that one thread spent sampling for this sequence. Several threads sample in parallel.
    pub sample_time: Duration,
    pub scoring_time: Duration,
}

/// The results and statistics of one step.
pub struct StepOutput {
    /// The outputs are in the order of the plan's sequences.
    pub sequences: Vec<SequenceOutput>,
    pub drafter_passes: Vec<DrafterPass>,
    /// True if this step produced any prompt logprobs, whether computed or cached.
    pub scored_prompts: bool,
    /// The part of [`Self::sample_times`] that went into the logprobs of prompts.
    pub prompt_logprob_time: Duration,
    /// Counts the prompt positions that went through the LM head for their logprobs.
    pub projected_prompt_rows: usize,
    /// Counts the tiles of images whose encoding this step finished.
    pub encoded_tiles: usize,
    pub sample_times: SampleTimes,
    pub traffic: DeviceTraffic,
}

impl StepOutput {
    pub fn rows(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.rows).sum()
    }

    pub fn logprob_rows(&self) -> usize {
        self.progress().map(Progress::logprob_rows).sum()
    }

    /// Yields the progress of the sequences that didn't fail.
    pub fn progress(&self) -> impl Iterator<Item = &Progress> {
        self.sequences.iter().filter_map(|sequence| sequence.result.as_ref().ok())
    }
}
