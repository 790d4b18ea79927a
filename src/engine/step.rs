//! The messages of one step: its order to the executor, and what comes back.

use std::sync::Arc;

use actix::Message;

use super::events::{ChoiceUsage, Failure, Finish, Lane};
use super::request::GenerationRequest;
use crate::sampling::TokenLogprobs;
use crate::scheduler::{Plan, SequenceId};
use crate::tenant::Tenant;

/// A sequence that runs for the first time.
pub struct Joining {
    pub id: SequenceId,
    pub request: Arc<GenerationRequest>,
    pub tenant: Arc<Tenant>,
    pub choice: usize,
    pub cached_tokens: usize,
}

pub enum Order {
    Step { joining: Vec<Joining>, plan: Plan },
    Forget(SequenceId),
}

pub struct Emitted {
    pub id: u32,
    pub lane: Lane,
    pub was_draft: bool,
    /// Leading bytes that aren't shown.
    pub hidden_bytes: usize,
    pub logprobs: Option<TokenLogprobs>,
}

/// What a step did for one sequence.
#[derive(Default)]
pub struct Progress {
    /// Of the next prompt tokens. All come before any token is emitted.
    pub prompt_logprobs: Vec<TokenLogprobs>,
    pub emitted: Vec<Emitted>,
    /// The last bytes of the content that may begin a stop string; once finished, those that are cut off.
    pub withheld_bytes: usize,
    pub finish: Option<Finish>,
    pub draft_rows: usize,
    pub usage: ChoiceUsage,
}

impl Progress {
    pub fn records(&self) -> impl Iterator<Item = &TokenLogprobs> {
        self.prompt_logprobs.iter().chain(self.emitted.iter().filter_map(|token| token.logprobs.as_ref()))
    }

    pub fn logprob_rows(&self) -> usize {
        self.records().count()
    }
}

#[derive(Message)]
#[rtype(result = "()")]
pub enum ExecutorNews {
    /// One outcome for each piece of the plan's work.
    StepDone(Vec<(SequenceId, Result<Progress, Failure>)>),
    /// It takes no more orders, for this reason.
    Stopped(&'static str),
}
