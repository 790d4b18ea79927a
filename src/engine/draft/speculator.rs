//! Runs the drafters for a step as the controller asks. An error or a panic while drafting doesn't fail the step.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use super::controller::{Controller, DraftChoice, DraftSizing, DraftableSequence, DraftingStep, PassWork, TimedPass};
use super::drafter::{Draft, DraftJob, DraftRequest, DraftTarget, Drafter, Owner};
use crate::backend;
use crate::engine::ids::{SequenceId, TenantId};
use crate::model::Tap;
use crate::tensor::{Batch, PageId};

/// A drafter that fails this many times in a row is disabled until the server restarts.
const MAX_FAILURES: usize = 3;

struct GuardedDrafter<Target: DraftTarget> {
    drafter: Box<dyn Drafter<Target>>,
    failures: usize,
}

impl<Target: DraftTarget> GuardedDrafter<Target> {
    /// Calls the drafter, and returns `None` if it fails now or has failed too often.
    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Drafter<Target>) -> backend::Result<T>) -> Option<T> {
        if self.failures >= MAX_FAILURES {
            return None;
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| call(&mut *self.drafter)));
        let cause = match outcome {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it panicked".to_owned(),
        };
        self.failures += 1;
        let sequel = if self.failures == MAX_FAILURES { ", and is now off" } else { "" };
        tracing::warn!("the drafter `{}` failed{sequel}: {cause}", self.drafter.name());
        None
    }

    /// Calls one of the drafter's methods that return nothing, under the same guard.
    fn notify(&mut self, method: impl FnOnce(&mut dyn Drafter<Target>)) {
        self.call(|drafter| {
            method(drafter);
            Ok(())
        });
    }
}

/// The draft that the target model will verify for one sequence.
#[derive(Default)]
pub struct ChosenDraft {
    pub drafter: usize,
    pub tokens: Vec<u32>,
    /// The time that all drafters spent on this sequence alone.
    pub search_time: Duration,
}

/// A record of one pass of a drafter, for any number of sequences.
pub struct DrafterPass {
    pub drafter: usize,
    /// The rows that the drafter's model ran, or `None` if the pass failed.
    pub rows: Option<usize>,
}

pub struct Speculator<Target: DraftTarget> {
    drafters: Vec<GuardedDrafter<Target>>,
    controller: Controller,
    vocabulary: usize,
    passes: Vec<DrafterPass>,
    /// The current step's drafts, indexed by drafter and then by request.
    drafts: Vec<Vec<Draft>>,
}

impl<Target: DraftTarget> Speculator<Target> {
    /// Makes a speculator for `drafters`, which must be ordered from the cheapest to the costliest.
    pub fn new(
        drafters: Vec<Box<dyn Drafter<Target>>>,
        sizing: DraftSizing,
        vocabulary: usize,
        has_experts: bool,
    ) -> Self {
        let drafters: Vec<_> = drafters.into_iter().map(|drafter| GuardedDrafter { drafter, failures: 0 }).collect();
        Self {
            controller: Controller::new(sizing, drafters.len(), has_experts),
            drafters,
            vocabulary,
            passes: Vec::new(),
            drafts: Vec::new(),
        }
    }

    pub fn drafter_names(&self) -> Vec<&'static str> {
        self.drafters.iter().map(|guarded| guarded.drafter.name()).collect()
    }

    /// Returns the passes that the drafters have made since the last call.
    pub fn take_passes(&mut self) -> Vec<DrafterPass> {
        std::mem::take(&mut self.passes)
    }

    /// Returns the controller's estimate of the seconds that a step of `rows` takes.
    pub fn step_seconds(&self, rows: usize) -> f64 {
        self.controller.step_seconds(rows)
    }

    /// Returns a draft for each request, or an empty list if drafting can't pay in this step.
    pub fn propose(
        &mut self,
        target: &mut Target,
        requests: &[DraftRequest],
        known_rows: usize,
        allowances: &[usize],
    ) -> Vec<ChosenDraft> {
        let Self { drafters, controller, vocabulary, passes, drafts } = self;
        drafts.clear();
        if requests.is_empty() || !controller.could_pay(known_rows) {
            return Vec::new();
        }
        let draftable = |request: &DraftRequest| {
            let &DraftRequest { id, allowance, room, generated, remaining, .. } = request;
            let backlogs = drafters
                .iter_mut()
                .map(|guarded| guarded.call(|drafter| Ok(drafter.backlog(target, request))).flatten());
            DraftableSequence { id, allowance, room, generated, remaining, backlogs: backlogs.collect() }
        };
        let sequences: Vec<_> = requests.iter().map(draftable).collect();
        drafts.resize(drafters.len(), vec![Draft::default(); requests.len()]);

        let run = |drafter: usize, pass_work: &[PassWork], drafts: &mut [Draft]| {
            let mut unclaimed: Vec<_> = drafts.iter_mut().map(Some).collect();
            let job = |&PassWork { index, rows }: &PassWork| {
                Some(DraftJob { request: &requests[index], rows, draft: unclaimed[index].take()? })
            };
            let mut jobs: Vec<_> = pass_work.iter().filter_map(job).collect();
            let lengths: Vec<_> = jobs.iter().map(|job| job.draft.tokens.len()).collect();
            let start = Instant::now();
            let guarded = &mut drafters[drafter];
            let rows = guarded.call(|drafter| drafter.extend(target, &mut jobs));
            if rows.is_some() {
                guarded.failures = 0;
            }
            passes.push(DrafterPass { drafter, rows });
            for (job, before) in jobs.iter_mut().zip(lengths) {
                // A failed pass discards the whole draft.
                let room = if rows.is_some() { job.request.room } else { 0 };
                make_safe(job.draft, room, *vocabulary);
                job.draft.is_closed |= job.draft.tokens.len() <= before;
            }
            TimedPass { rows: rows.unwrap_or(0), seconds: start.elapsed().as_secs_f64() }
        };
        let choices = controller.choose(&DraftingStep { known_rows, allowances, sequences: &sequences }, drafts, run);
        let chosen = |(index, DraftChoice { drafter, length }): (usize, _)| {
            let draft: &Draft = &drafts[drafter][index];
            let search_time = drafts.iter().map(|of_drafter| of_drafter[index].search_time).sum();
            ChosenDraft { drafter, tokens: draft.tokens[..length].to_vec(), search_time }
        };
        choices.into_iter().enumerate().map(chosen).collect()
    }

    /// Tells the controller which tokens were emitted for the request at `index` of this step.
    pub fn record_outcome(&mut self, index: usize, id: SequenceId, emitted: &[u32]) {
        for (drafter, drafts) in self.drafts.iter().enumerate() {
            self.controller.record_outcome(id, drafter, &drafts[index], emitted);
        }
    }

    pub fn read_hidden_states(&mut self, backend: &mut Target::Backend, tap: Tap, rows: &Target::Rows) {
        for guarded in &mut self.drafters {
            guarded.notify(|drafter| drafter.read_hidden_states(backend, tap, rows));
        }
    }

    pub fn copy_page(&mut self, backend: &mut Target::Backend, from: PageId, to: PageId) {
        for guarded in &mut self.drafters {
            guarded.notify(|drafter| drafter.copy_page(backend, from, to));
        }
    }

    pub fn finish_target_pass(&mut self, target: &mut Target, batch: &Batch) {
        for guarded in &mut self.drafters {
            guarded.notify(|drafter| drafter.finish_target_pass(target, batch));
        }
    }

    pub fn swap_weights(&mut self, weights: &mut dyn Any) {
        for guarded in &mut self.drafters {
            guarded.notify(|drafter| drafter.swap_weights(weights));
        }
    }

    /// Records how long the target model took for a step of `rows`.
    pub fn record_step(&mut self, rows: usize, time: Duration) {
        self.controller.record_step(rows, time.as_secs_f64());
    }

    pub fn forget(&mut self, id: SequenceId, reply: Option<(Owner, &[u32])>) {
        self.controller.forget(id);
        for guarded in &mut self.drafters {
            guarded.notify(|drafter| drafter.forget(id, reply));
        }
    }

    pub fn forget_tenant(&mut self, tenant: TenantId) {
        for guarded in &mut self.drafters {
            guarded.notify(|drafter| drafter.forget_tenant(tenant));
        }
    }
}

/// Truncates a draft to `room` tokens, and at the first token that is outside the vocabulary or has no confidence.
fn make_safe(draft: &mut Draft, room: usize, vocabulary: usize) {
    let pairs = draft.tokens.iter().zip(&draft.confidences).take(room);
    let usable = pairs.take_while(|&(&token, _)| (token as usize) < vocabulary).count();
    draft.is_closed |= usable < draft.tokens.len();
    draft.tokens.truncate(usable);
    draft.confidences.truncate(usable);
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::backend::BackendError;
    use crate::sampling::RowSampler;
    use crate::tensor::PageTable;

    type Script = fn(&mut Draft) -> backend::Result<usize>;

    struct Scripted(Script);

    /// The target in these tests is only a counter of the drafter's passes.
    impl DraftTarget for usize {
        type Backend = ();
        type Rows = ();
    }

    impl Drafter<usize> for Scripted {
        fn name(&self) -> &'static str {
            "scripted"
        }

        fn backlog(&mut self, _: &mut usize, _: &DraftRequest) -> Option<usize> {
            Some(1)
        }

        fn extend(&mut self, passes: &mut usize, jobs: &mut [DraftJob]) -> backend::Result<usize> {
            *passes += 1;
            self.0(jobs[0].draft)
        }

        fn forget(&mut self, _: SequenceId, _: Option<(Owner, &[u32])>) {}

        fn finish_target_pass(&mut self, passes: &mut usize, _: &Batch) {
            *passes += 1;
            panic!("an injected fault")
        }
    }

    /// Runs ten steps, and returns the last step's draft and the number of passes made in all.
    fn drafts_of(script: Script) -> (Vec<u32>, usize) {
        let mut speculator = Speculator::new(vec![Box::new(Scripted(script))], DraftSizing::Fixed(3), 10, false);
        let request = [DraftRequest {
            id: SequenceId(0),
            owner: Owner { tenant: TenantId(0), scope: 0 },
            adapter: None,
            tokens: &[1],
            prediction: None,
            generated: 0,
            remaining: 9,
            computed: 0,
            page_table: &PageTable { pages: vec![0], ..PageTable::default() },
            sampler: &RowSampler::new(Arc::default(), 0, &[1]),
            room: 3,
            allowance: 0,
        }];
        let mut passes = 0;
        let mut last = Vec::new();
        (0..10).for_each(|_| last = speculator.propose(&mut passes, &request, 1, &[7]).remove(0).tokens);
        (last, passes)
    }

    #[test]
    fn a_failing_drafter_gives_no_drafts_and_is_switched_off() {
        let panics: Script = |draft| {
            draft.push(1, 0.9);
            panic!("an injected fault")
        };
        let errs: Script = |_| Err(BackendError::Rows(crate::sampling::RowError::NotFinite));
        assert_eq!([drafts_of(panics), drafts_of(errs)], [(vec![], MAX_FAILURES), (vec![], MAX_FAILURES)]);
    }

    #[test]
    fn a_panic_after_the_targets_pass_stays_in_the_drafter() {
        let mut speculator = Speculator::new(vec![Box::new(Scripted(|_| Ok(0)))], DraftSizing::Fixed(3), 10, false);
        let mut passes = 0;
        for _ in 0..10 {
            speculator.finish_target_pass(&mut passes, &Batch::default());
        }
        assert_eq!(passes, MAX_FAILURES);
    }

    #[test]
    fn nonsense_is_cut_to_what_the_target_can_take() {
        fn pushing(draft: &mut Draft, tokens: &[u32]) -> backend::Result<usize> {
            tokens.iter().for_each(|&token| draft.push(token, f32::NAN));
            Ok(1)
        }
        assert_eq!(drafts_of(|draft| pushing(draft, &[4, 10, 5])), (vec![4], 10));
        assert_eq!(drafts_of(|draft| pushing(draft, &[4; 50])), (vec![4; 3], 10));
        assert_eq!(drafts_of(|draft| pushing(draft, &[])), (vec![], 10));
    }
}
