//! Runs the drafters for a step as the controller asks, and keeps their faults away from the step.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::controller::{Choice, Controller, DraftSizing, Entrant, Pass, Step, Turn};
use super::seam::{Draft, DraftRequest, Drafter, Job, Owner};
use crate::scheduler::SequenceId;
use crate::telemetry::Metrics;

/// A drafter that fails this often in a row is left alone until the server restarts.
const MAX_FAILURES: usize = 3;

struct Seat<Target> {
    drafter: Box<dyn Drafter<Target>>,
    failures: usize,
}

impl<Target> Seat<Target> {
    /// None if the drafter failed, or has failed too often.
    fn call<T>(&mut self, call: impl FnOnce(&mut dyn Drafter<Target>) -> Result<T, String>) -> Option<T> {
        if self.failures >= MAX_FAILURES {
            return None;
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| call(&mut *self.drafter)));
        let outcome = outcome.unwrap_or_else(|_| Err("it panicked".to_owned()));
        if let Err(cause) = &outcome {
            self.failures += 1;
            let sequel = if self.failures == MAX_FAILURES { ", and is now off" } else { "" };
            tracing::warn!("the drafter `{}` failed{sequel}: {cause}", self.drafter.name());
        }
        outcome.ok()
    }
}

/// The draft that gets rows.
#[derive(Default)]
pub struct Chosen {
    pub drafter: usize,
    pub tokens: Vec<u32>,
}

pub struct Speculator<Target> {
    seats: Vec<Seat<Target>>,
    controller: Controller,
    vocabulary: usize,
    metrics: Arc<Metrics>,
    /// Of the step in progress: by drafter, and then by request.
    drafts: Vec<Vec<Draft>>,
}

impl<Target> Speculator<Target> {
    /// `drafters` are in the order of their cost.
    pub fn new(
        drafters: Vec<Box<dyn Drafter<Target>>>,
        sizing: DraftSizing,
        vocabulary: usize,
        metrics: Arc<Metrics>,
    ) -> Self {
        let seats: Vec<_> = drafters.into_iter().map(|drafter| Seat { drafter, failures: 0 }).collect();
        Self { controller: Controller::new(sizing, seats.len()), seats, vocabulary, metrics, drafts: Vec::new() }
    }

    /// A draft for each request, or none at all.
    pub fn propose(
        &mut self,
        target: &mut Target,
        requests: &[DraftRequest],
        known_rows: usize,
        allowances: &[usize],
    ) -> Vec<Chosen> {
        let Self { seats, controller, vocabulary, metrics, drafts } = self;
        drafts.clear();
        if requests.is_empty() || !controller.could_pay(known_rows) {
            return Vec::new();
        }
        let entrant = |request: &DraftRequest| {
            let &DraftRequest { id, allowance, room, generated, remaining, .. } = request;
            let backlogs = seats.iter_mut().map(|seat| seat.call(|drafter| Ok(drafter.backlog(request))).flatten());
            Entrant { id, allowance, room, generated, remaining, backlogs: backlogs.collect() }
        };
        let entrants: Vec<_> = requests.iter().map(entrant).collect();
        drafts.resize(seats.len(), vec![Draft::default(); requests.len()]);

        let run = |drafter: usize, turns: &[Turn], drafts: &mut [Draft]| {
            let mut unclaimed: Vec<_> = drafts.iter_mut().map(Some).collect();
            let job = |&Turn { index, rows }: &Turn| {
                Some(Job { request: &requests[index], rows, draft: unclaimed[index].take()? })
            };
            let mut jobs: Vec<_> = turns.iter().filter_map(job).collect();
            let lengths: Vec<_> = jobs.iter().map(|job| job.draft.tokens.len()).collect();
            let (start, seat) = (Instant::now(), &mut seats[drafter]);
            let rows = seat.call(|drafter| drafter.extend(target, &mut jobs).map_err(|error| error.to_string()));
            if rows.is_some() {
                seat.failures = 0;
            }
            metrics.drafts.passed(drafter, rows);
            for (job, before) in jobs.iter_mut().zip(lengths) {
                make_safe(job.draft, if rows.is_some() { job.request.room } else { 0 }, *vocabulary);
                job.draft.is_closed |= job.draft.tokens.len() <= before;
            }
            Pass { rows: rows.unwrap_or(0), seconds: start.elapsed().as_secs_f64() }
        };
        let choices = controller.choose(&Step { known_rows, allowances, entrants: &entrants }, drafts, run);
        let chosen = |(index, Choice { drafter, length })| {
            let draft: &Draft = &drafts[drafter][index];
            Chosen { drafter, tokens: draft.tokens[..length].to_vec() }
        };
        choices.into_iter().enumerate().map(chosen).collect()
    }

    /// What came of the request at `index` of this step.
    pub fn judge(&mut self, index: usize, id: SequenceId, emitted: &[u32]) {
        for (drafter, drafts) in self.drafts.iter().enumerate() {
            self.controller.judge(id, drafter, &drafts[index], emitted);
        }
    }

    /// The target's part of a step.
    pub fn timed(&mut self, rows: usize, time: Duration) {
        self.controller.timed(rows, time.as_secs_f64());
        self.metrics.drafts.set_step_costs(|rows| self.controller.step_seconds(rows));
    }

    pub fn forget(&mut self, id: SequenceId, reply: Option<(Owner, &[u32])>) {
        self.controller.forget(id);
        for seat in &mut self.seats {
            seat.call(|drafter| {
                drafter.forget(id, reply);
                Ok(())
            });
        }
    }
}

/// Cuts a draft at the first token that the target couldn't take.
fn make_safe(draft: &mut Draft, room: usize, vocabulary: usize) {
    let pairs = draft.tokens.iter().zip(&draft.confidences).take(room);
    let usable = pairs.take_while(|&(&token, _)| (token as usize) < vocabulary).count();
    draft.is_closed |= usable < draft.tokens.len();
    draft.tokens.truncate(usable);
    draft.confidences.truncate(usable);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{self, BackendError};
    use crate::sampling::RowSampler;
    use crate::scheduler::TenantId;
    use crate::telemetry::MetricsSetup;

    type Script = fn(&mut Draft) -> backend::Result<usize>;

    struct Scripted(Script);

    /// Its target counts the passes.
    impl Drafter<usize> for Scripted {
        fn name(&self) -> &'static str {
            "scripted"
        }

        fn backlog(&mut self, _: &DraftRequest) -> Option<usize> {
            Some(1)
        }

        fn extend(&mut self, passes: &mut usize, jobs: &mut [Job]) -> backend::Result<usize> {
            *passes += 1;
            self.0(jobs[0].draft)
        }

        fn forget(&mut self, _: SequenceId, _: Option<(Owner, &[u32])>) {}
    }

    /// The last of ten steps' drafts, and the passes made in all.
    fn drafts_of(script: Script) -> (Vec<u32>, usize) {
        let setup = MetricsSetup {
            model_name: "",
            pages: 1,
            cache_dtype: Default::default(),
            token_budget: 8,
            prefix_cache: false,
            drafters: &["scripted"],
            max_draft_tokens: 3,
        };
        let metrics = Arc::new(Metrics::new(&setup));
        let mut speculator = Speculator::new(vec![Box::new(Scripted(script))], DraftSizing::Fixed(3), 10, metrics);
        let request = [DraftRequest {
            id: SequenceId(0),
            owner: Owner { tenant: TenantId(0), scope: 0 },
            tokens: &[1],
            generated: 0,
            remaining: 9,
            computed: 0,
            pages: &[0],
            sampler: &RowSampler::new(Arc::default(), 0, &[1]),
            room: 3,
            allowance: 0,
        }];
        let (mut passes, mut last) = (0, Vec::new());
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
