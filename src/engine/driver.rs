//! Puts an engine together, and drives it on the calling thread.

use std::sync::Arc;

use super::cache::Cache;
use super::dispatcher::Dispatcher;
use super::draft::{
    AutoregressiveDrafter, BlockDrafter, DraftSizing, Drafter, ForcedDrafter, LookupDrafter, PredictionDrafter,
    Speculator,
};
use super::ids::SequenceId;
use super::info::ModelInfo;
use super::load::Loaded;
use super::request::ValidRequest;
use super::runner::ModelRunner;
use super::scheduler::{Scheduler, SchedulerConfig};
use super::step::{Executor, StepOutput, run_step};
use crate::backend::{self, Backend};

#[derive(Clone, Copy)]
pub struct EngineOptions {
    /// The most rows in a step.
    pub token_budget: usize,
    /// The most rows while several tenants have sequences and one of them is decoding.
    pub shared_token_budget: usize,
    pub prefix_cache: bool,
    /// Says how long drafts are. `None` turns speculation off.
    pub draft_sizing: Option<DraftSizing>,
    /// Drafts are also looked up in earlier text.
    pub looks_up: bool,
}

impl EngineOptions {
    pub fn max_draft_tokens(&self) -> usize {
        self.draft_sizing.map_or(0, DraftSizing::max_tokens)
    }
}

pub struct Engine<B: Backend> {
    pub info: Arc<ModelInfo>,
    pub dispatcher: Dispatcher,
    pub executor: Executor<B>,
    next_sequence: SequenceId,
}

impl<B: Backend> Engine<B> {
    pub fn new(
        Loaded { info, runner, draft_model, groups, has_experts, .. }: Loaded<B>,
        options: EngineOptions,
    ) -> Self {
        let config = SchedulerConfig {
            token_budget: options.token_budget,
            shared_token_budget: options.shared_token_budget,
            doubling_position: info.doubling_position,
            short_rope_tokens: info.short_rope_tokens.unwrap_or(usize::MAX),
            max_draft_tokens: options.max_draft_tokens(),
        };
        let scheduler = Scheduler::new(config, Cache::new(info.capacity.pages, groups, options.prefix_cache));

        // The cheapest drafter comes first.
        let mut drafters: Vec<Box<dyn Drafter<ModelRunner<B>>>> = Vec::new();
        if options.draft_sizing.is_some() {
            drafters.push(Box::new(ForcedDrafter));
            drafters.push(Box::new(PredictionDrafter));
            drafters.extend(options.looks_up.then(|| Box::new(LookupDrafter::new(options.prefix_cache)) as _));
            drafters.extend(draft_model.map(|model| match model.block {
                Some(layout) => Box::new(BlockDrafter::new(model.name, layout)) as _,
                None => Box::new(AutoregressiveDrafter::new(model)) as _,
            }));
        }
        let tokens = Arc::clone(info.tokenizer.bytes());
        let speculator = Speculator::new(
            drafters,
            options.draft_sizing.unwrap_or(DraftSizing::Adaptive),
            tokens.vocabulary(),
            has_experts,
        );
        let (dispatcher, executor) = (
            Dispatcher::new(scheduler, Arc::clone(&info.first_version)),
            Executor::new(runner, speculator, tokens, info.doubling_position),
        );
        Self { info: Arc::new(info), dispatcher, executor, next_sequence: SequenceId(0) }
    }

    /// Queues a request, and returns the id of its first choice.
    pub fn submit(&mut self, request: Arc<ValidRequest>) -> SequenceId {
        let first = self.next_sequence;
        self.next_sequence = first.of_choice(request.choices());
        self.dispatcher.submit(first, &request);
        first
    }

    /// Runs one step, or returns `None` if every request has ended. A step that fails ends the sequences in it.
    pub fn step(&mut self) -> backend::Result<Option<StepOutput>> {
        self.dispatcher.take_ended().for_each(|id| self.executor.forget(id));
        let Some(input) = self.dispatcher.next_step() else { return Ok(None) };
        let ids = input.sequence_ids();
        let (output, times) =
            run_step(&mut self.executor, input).inspect_err(|_| ids.iter().for_each(|&id| self.dispatcher.end(id)))?;
        self.dispatcher.scheduler.charge_step(&times.cost);
        output.sequences.iter().for_each(|sequence| self.dispatcher.advance(sequence.id, &sequence.result));
        Ok(Some(output))
    }
}
