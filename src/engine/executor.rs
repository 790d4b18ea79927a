//! The thread that owns the model. A step is: draft, one forward pass over every sequence's rows, decide, commit.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use actix::Recipient;
use crossbeam_channel::{Receiver, Sender};

use super::attribution::attribute;
use super::dump::DumpSettings;
use super::events::Failure;
use super::prompt_scorer::PromptScorer;
use super::slot::Slot;
use super::step::{ExecutorNews, Joining, Order, Progress};
use crate::backend::Backend;
use crate::draft::{Chosen, Speculator};
use crate::model::{Decoder, ModelCard};
use crate::scheduler::{Plan, SequenceId, Work};
use crate::telemetry::{Metrics, StepReport};
use crate::tensor::Batch;
use crate::text::TokenBytes;

pub struct Executor<B: Backend> {
    decoder: Decoder<B>,
    speculator: Speculator<Decoder<B>>,
    dump: Option<DumpSettings>,
    token_bytes: Arc<TokenBytes>,
    metrics: Arc<Metrics>,
    slots: HashMap<SequenceId, Slot>,
    batch: Batch,
    scorer: PromptScorer,
}

impl<B: Backend> Executor<B> {
    pub fn new(
        decoder: Decoder<B>,
        speculator: Speculator<Decoder<B>>,
        card: &ModelCard,
        dump_folder: Option<PathBuf>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let dump = |folder| DumpSettings { folder, layout: decoder.layout(), fingerprint: card.fingerprint.clone() };
        Self {
            dump: dump_folder.map(dump),
            decoder,
            speculator,
            token_bytes: Arc::clone(card.tokenizer.bytes()),
            metrics,
            slots: HashMap::new(),
            batch: Batch::default(),
            scorer: PromptScorer::default(),
        }
    }

    /// The thread ends when the sender is dropped, or when the model can't be trusted any more.
    pub fn spawn(mut self, news: Recipient<ExecutorNews>) -> Sender<Order> {
        let (sender, orders) = crossbeam_channel::unbounded();
        let serve = move || {
            let served = catch_unwind(AssertUnwindSafe(|| self.serve(&orders, &news)));
            if let Err(cause) = served.unwrap_or(Err("the executor panicked outside a step")) {
                news.do_send(ExecutorNews::Stopped(cause));
            }
        };
        std::thread::Builder::new().name("executor".to_owned()).spawn(serve).expect("a thread for the executor");
        sender
    }

    fn serve(&mut self, orders: &Receiver<Order>, news: &Recipient<ExecutorNews>) -> Result<(), &'static str> {
        let healthy = self.probe().ok_or("the model failed its first pass")?;
        // Loading and the probe are no part of any step.
        self.decoder.take_traffic();
        for order in orders {
            match order {
                Order::Forget(id) => {
                    // A step that failed took its slots with it.
                    let slot = self.slots.remove(&id);
                    self.speculator.forget(id, slot.as_ref().map(|slot| (slot.owner, slot.prompt_and_reply().1)));
                }
                Order::Step { joining, plan } => {
                    let outcomes = self.guarded_step(joining, &plan).or_else(|failure| {
                        self.metrics.server.failed_steps.increment(1);
                        if self.probe().as_ref() != Some(&healthy) {
                            return Err("a step failed, and the model no longer computes what it did at start-up");
                        }
                        Ok(plan.work.iter().map(|_| Err(failure.clone())).collect())
                    })?;
                    news.do_send(ExecutorNews::StepDone(plan.work.iter().map(|work| work.id).zip(outcomes).collect()));
                }
            }
        }
        Ok(())
    }

    fn probe(&mut self) -> Option<Vec<u8>> {
        catch_unwind(AssertUnwindSafe(|| self.decoder.probe())).ok()?.ok()
    }

    /// The scheduler publishes pages only for work that succeeded, so a failed step leaves the cache sound.
    fn guarded_step(&mut self, joining: Vec<Joining>, plan: &Plan) -> Result<Vec<Result<Progress, Failure>>, Failure> {
        self.slots.extend(joining.into_iter().map(|new| (new.id, Slot::new(new, Arc::clone(&self.token_bytes)))));
        let outcomes = catch_unwind(AssertUnwindSafe(|| self.step(plan)));
        outcomes.unwrap_or_else(|_| Err(Failure::new("a step of the model panicked")))
    }

    fn step(&mut self, plan: &Plan) -> Result<Vec<Result<Progress, Failure>>, Failure> {
        let take = |id| self.slots.remove(id).expect("a planned sequence has a slot");
        let mut slots: Vec<Slot> = plan.work.iter().map(|work| &work.id).map(take).collect();
        let mut report = StepReport { sequences: slots.len(), ..StepReport::default() };

        let start = Instant::now();
        let drafting = self.draft(plan, &mut slots);
        report.draft = start.elapsed();

        let start = Instant::now();
        self.batch.clear();
        for (work, slot) in plan.work.iter().zip(&mut slots) {
            let tokens = slot.tokens[work.positions.clone()].iter().chain(&slot.draft.tokens).copied();
            let logit_rows = if work.decides && slot.generates() { slot.draft.tokens.len() + 1 } else { 0 };
            slot.logit_rows = self.batch.push(tokens, work.positions.start, &work.pages, logit_rows);
        }
        self.scorer.forget(self.batch.cache_slots());
        self.decoder.forward(&self.batch);
        (report.forward, report.rows) = (start.elapsed(), self.batch.tokens().len());

        let mut verifications: Vec<_> = slots.iter_mut().filter_map(Slot::verification).collect();
        let times = self.decoder.decide(&mut verifications).map_err(Failure::new)?;
        (report.sample, report.logprobs) = (times.sample, times.logprobs);

        self.scorer.score(&mut self.decoder, &plan.work, &mut slots, &mut report).map_err(Failure::new)?;

        let mut outcomes: Vec<_> =
            plan.work.iter().zip(&mut slots).map(|(work, slot)| self.commit(work, slot, &mut report)).collect();
        if let Some(dump) = &self.dump {
            dump.write_step(self.decoder.host_logits().map_err(Failure::new)?, &slots, &mut outcomes);
        }
        for (entrant, &index) in drafting.iter().enumerate() {
            let (work, tokens) = (&plan.work[index], &slots[index].tokens);
            self.speculator.judge(entrant, work.id, &tokens[work.positions.end..]);
        }
        if plan.work.iter().all(|work| work.scoring.is_empty()) {
            self.speculator.timed(report.rows, report.forward + report.sample + report.logprobs);
        }
        attribute(&report, &plan.work, &slots, &outcomes);
        self.slots.extend(plan.work.iter().map(|work| work.id).zip(slots));
        report.traffic = self.decoder.take_traffic();
        self.metrics.steps.record(&report);
        Ok(outcomes)
    }

    /// Returns which of the slots were offered to the drafters.
    fn draft(&mut self, plan: &Plan, slots: &mut [Slot]) -> Vec<usize> {
        slots.iter_mut().for_each(|slot| slot.draft = Chosen::default());
        let drafting: Vec<_> = (0..slots.len()).filter(|&index| plan.work[index].draft_room > 0).collect();
        let requests: Vec<_> = drafting.iter().map(|&index| slots[index].draft_request(&plan.work[index])).collect();
        let known_rows = plan.work.iter().map(|work| work.positions.len()).sum();
        let drafts = self.speculator.propose(&mut self.decoder, &requests, known_rows, &plan.draft_allowances);
        drafting.iter().zip(drafts).for_each(|(&index, draft)| slots[index].draft = draft);
        drafting
    }

    fn commit(&self, work: &Work, slot: &mut Slot, report: &mut StepReport) -> Result<Progress, Failure> {
        let (progress, accepted) = slot.commit(work.decides)?;
        report.logprob_rows += progress.logprob_rows();
        let drafted = slot.draft.tokens.len();
        if drafted > 0 {
            report.drafted_sequences += 1;
            report.draft_tokens += drafted;
            self.metrics.drafts.verified(
                slot.draft.drafter,
                slot.is_greedy(),
                drafted,
                accepted,
                progress.emitted.len(),
            );
            slot.tenant.metrics.drafted(drafted, accepted);
        } else if !progress.emitted.is_empty() {
            self.metrics.drafts.undrafted();
        }
        Ok(progress)
    }
}
