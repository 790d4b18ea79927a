//! The half of the engine that plans: it turns requests into the scheduler's sequences, and plans into steps.

use std::collections::HashMap;
use std::sync::Arc;

use super::ids::SequenceId;
use super::output::{Failure, Progress};
use super::request::ValidRequest;
use super::scheduler::{NewSequence, Plan, Scheduler};
use super::step::{StartedSequence, StepInput};
use super::version::WeightVersion;

/// Call [`Self::next_step`], have the executor run it, and [`Self::advance`] each of its sequences. While a step
/// runs, requests may be submitted and ended, and [`Self::step_ahead`] may plan one more.
pub struct Dispatcher {
    pub scheduler: Scheduler,
    /// The executor hears of a sequence, as a request and a choice, only when it first runs.
    unstarted: HashMap<SequenceId, (Arc<ValidRequest>, usize)>,
    ended: Vec<SequenceId>,
    version: Arc<WeightVersion>,
}

impl Dispatcher {
    pub(super) fn new(scheduler: Scheduler, version: Arc<WeightVersion>) -> Self {
        Self { scheduler, unstarted: HashMap::new(), ended: Vec::new(), version }
    }

    pub fn version(&self) -> &Arc<WeightVersion> {
        &self.version
    }

    /// Names the weights of all later steps. Call it between steps. If the weights are others, the executor must get
    /// them before its next step, and nothing that was computed so far is used again.
    pub fn adopt(&mut self, label: String, fingerprint: String) {
        if fingerprint != self.version.fingerprint {
            self.scheduler.reset_cache(true);
        } else if label == self.version.label {
            return;
        }
        self.version = Arc::new(WeightVersion { number: self.version.number + 1, label, fingerprint });
    }

    /// Queues one sequence for each of the request's choices, with consecutive ids from `first` on.
    pub fn submit(&mut self, first: SequenceId, request: &Arc<ValidRequest>) {
        for choice in 0..request.choices() {
            let id = first.of_choice(choice);
            self.unstarted.insert(id, (Arc::clone(request), choice));
            self.scheduler.add(NewSequence {
                id,
                tenant: request.tenant,
                priority: request.priority,
                prompt: Arc::clone(request.prompt_of(choice)),
                max_tokens: request.max_tokens_of(choice),
                scope: request.cache_scope,
                scores_prompt: request.prompt_logprobs.is_some(),
            });
        }
    }

    /// Plans the next step, or returns `None` if there is nothing to do.
    pub fn next_step(&mut self) -> Option<StepInput> {
        self.scheduler.plan().map(|plan| self.input_for(plan))
    }

    /// Plans the step after the one that is under way, unless there is nothing to do or the plan has to wait for it.
    pub fn step_ahead(&mut self) -> Option<StepInput> {
        self.scheduler.plan_ahead().map(|plan| self.input_for(plan))
    }

    fn input_for(&mut self, plan: Plan) -> StepInput {
        let start = |&(id, cached_tokens): &(SequenceId, usize)| {
            let (request, choice) = self.unstarted.remove(&id).expect("a sequence starts once");
            StartedSequence { id, request, choice, cached_tokens }
        };
        StepInput { started: plan.started.iter().map(start).collect(), plan, version: Arc::clone(&self.version) }
    }

    /// Takes in what a step did for one sequence, and ends the sequence if it finished or failed.
    pub fn advance(&mut self, id: SequenceId, result: &Result<Progress, Failure>) {
        let Ok(progress) = result else { return self.end(id) };
        let tokens: Vec<u32> = progress.emitted.iter().map(|token| token.id).collect();
        self.scheduler.advance(id, &tokens);
        self.scheduler.charge_drafts(id, progress.draft.map_or(0, |draft| draft.tokens));
        if progress.finish.is_some() {
            self.end(id);
        }
    }

    /// Ends a sequence, finished or not.
    pub fn end(&mut self, id: SequenceId) {
        if self.scheduler.remove(id) && self.unstarted.remove(&id).is_none() {
            self.ended.push(id);
        }
    }

    /// Yields the sequences that the executor may now forget.
    pub fn take_ended(&mut self) -> impl Iterator<Item = SequenceId> {
        self.ended.drain(..)
    }
}
