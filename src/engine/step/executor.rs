//! Runs a plan: proposes drafts, makes one forward pass over every sequence's rows, samples tokens, and commits them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::data::{StartedSequence, StepInput, StepOutput};
use super::division::TimeDivider;
use super::images;
use super::pooling::pool_prompts;
use super::prompt_scoring::score_prompts;
use super::sequence::{PlannedSequence, SequenceState};
use crate::backend::{self, Backend, HostLogits};
use crate::engine::adapter::RowAdapters;
use crate::engine::draft::{DraftSizing, Drafter, ForcedDrafter, LookupDrafter, PredictionDrafter, Speculator};
use crate::engine::ids::{SequenceId, TenantId};
use crate::engine::info::ModelInfo;
use crate::engine::load::{LoadedModel, NewWeights};
use crate::engine::options::EngineOptions;
use crate::engine::runner::ModelRunner;
use crate::engine::scheduler::{Plan, ScheduledImage, ScheduledSequence};
use crate::engine::version::WeightVersion;
use crate::sampling::RowLayout;
use crate::tensor::Batch;
use crate::text::TokenBytes;

/// The states are boxed to make them cheap to move. Each takes kilobytes, and every step moves its sequences out of the
/// map and back while the device is idle.
type SequenceStates = HashMap<SequenceId, Box<SequenceState>>;

/// A step that is ready to launch. It owns its sequences until it is collected, so a step that fails leaves none of
/// them half advanced.
pub struct PreparedStep {
    adapters: RowAdapters,
    sequences: Vec<PlannedSequence>,
}

pub struct LaunchedStep {
    sequences: Vec<PlannedSequence>,
}

pub struct ModelExecutor<B: Backend> {
    runner: ModelRunner<B>,
    speculator: Speculator<ModelRunner<B>>,
    token_bytes: Arc<TokenBytes>,
    sequences: SequenceStates,
    batch: Batch,
    has_multimodal_rope: bool,
    pub(super) time_divider: TimeDivider,
}

impl<B: Backend> ModelExecutor<B> {
    /// Does the encoding of images that the plan has for one sequence. Returns the sequence's tenant, and the number
    /// of tiles that were finished, unless there was nothing to do.
    pub fn encode_images(&mut self, work: &ScheduledSequence) -> backend::Result<Option<(TenantId, usize)>> {
        let Some(state) = self.sequences.get(&work.id).filter(|_| !work.images.is_empty()) else { return Ok(None) };
        let (device, tower) = self.runner.device_and_tower();
        let mut tiles = 0;
        for ScheduledImage { span, entry, rows_left } in &work.images {
            let tile = &state.request.prompt(state.choice).images()[*span].tile;
            tiles += usize::from(images::encode(device, tower, tile, entry, *rows_left)?);
        }
        Ok(Some((state.request.tenant, tiles)))
    }

    /// Gets drafts, and lays out every sequence's rows in one batch. A sequence that was forgotten since the plan was
    /// made is left out.
    pub fn prepare(&mut self, Plan { work, draft_allowances, .. }: Plan) -> PreparedStep {
        let take = |work: ScheduledSequence| {
            Some(PlannedSequence::new(self.sequences.remove(&work.id)?, work, self.has_multimodal_rope))
        };
        let mut sequences: Vec<_> = work.into_iter().filter_map(take).collect();

        for copy in sequences.iter().flat_map(|sequence| &sequence.work.copies) {
            let backend = &mut self.runner.device.backend;
            self.runner.cache.copy_page(backend, copy);
            if copy.table.is_none() {
                self.speculator.copy_page(backend, copy.from, copy.to);
            }
        }
        let known_rows = sequences.iter().map(|sequence| sequence.work.positions.len()).sum();
        let requests: Vec<_> = sequences.iter().filter_map(PlannedSequence::draft_request).collect();
        let drafts = self.speculator.propose(&mut self.runner, &requests, known_rows, &draft_allowances);
        let drafting = sequences.iter_mut().filter(|sequence| sequence.may_draft());
        for (sequence, draft) in drafting.zip(drafts) {
            sequence.draft = draft;
        }

        self.batch.clear();
        let mut adapters = RowAdapters::default();
        for sequence in &mut sequences {
            sequence.push_rows(&mut self.batch, &mut adapters, self.has_multimodal_rope);
        }
        PreparedStep { adapters, sequences }
    }

    /// Starts the forward pass. On an asynchronous device such as a GPU, this returns at once.
    pub fn launch(&mut self, PreparedStep { adapters, sequences }: PreparedStep) -> LaunchedStep {
        self.runner.launch(&self.batch, &adapters, |backend, tap, rows| {
            self.speculator.read_hidden_states(backend, tap, rows);
        });
        LaunchedStep { sequences }
    }

    /// Waits for the pass, turns its rows into tokens and logprobs, and commits them.
    pub fn collect(
        &mut self,
        LaunchedStep { mut sequences }: LaunchedStep,
        version: &Arc<WeightVersion>,
    ) -> backend::Result<StepOutput> {
        let mut verifications: Vec<_> = sequences.iter_mut().filter_map(PlannedSequence::verification).collect();
        let mut sample_times = self.runner.sample(&mut verifications)?;
        self.runner.cache_routed_experts(&self.batch)?;
        self.speculator.finish_target_pass(&mut self.runner, &self.batch);
        let scoring = score_prompts(&mut self.runner, &mut sequences)?;
        pool_prompts(&mut self.runner, &mut sequences)?;
        let prompt_logprob_time = scoring.as_ref().map_or(Duration::ZERO, |scoring| scoring.time);
        sample_times.logprobs += prompt_logprob_time;

        let outputs = sequences
            .iter_mut()
            .map(|sequence| sequence.commit(version, self.runner.cache.routed_experts.as_ref()))
            .collect();
        for (index, sequence) in sequences.iter().filter(|sequence| sequence.may_draft()).enumerate() {
            self.speculator.record_outcome(index, sequence.work.id, sequence.emitted());
        }
        self.sequences.extend(sequences.into_iter().map(|sequence| (sequence.work.id, sequence.state)));
        Ok(StepOutput {
            sequences: outputs,
            drafter_passes: self.speculator.take_passes(),
            scored_prompts: scoring.is_some(),
            prompt_logprob_time,
            projected_prompt_rows: scoring.map_or(0, |scoring| scoring.projected_rows),
            encoded_tiles: 0,
            sample_times,
            traffic: self.runner.take_traffic(),
        })
    }
}

/// These methods are called between steps.
impl<B: Backend> ModelExecutor<B> {
    pub(in crate::engine) fn new(model: LoadedModel<B>, info: &ModelInfo, options: &EngineOptions) -> Self {
        // The speculator needs the drafters in order of cost, from the cheapest on.
        let mut drafters: Vec<Box<dyn Drafter<ModelRunner<B>>>> = Vec::new();
        if options.draft_sizing.is_some() {
            drafters.push(Box::new(ForcedDrafter));
            drafters.push(Box::new(PredictionDrafter));
            if options.looks_up {
                drafters.push(Box::new(LookupDrafter::new(options.prefix_cache)));
            }
            drafters.extend(model.drafter);
        }
        let token_bytes = Arc::clone(info.tokenizer.bytes());
        let sizing = options.draft_sizing.unwrap_or(DraftSizing::Adaptive);
        Self {
            runner: model.runner,
            speculator: Speculator::new(drafters, sizing, token_bytes.vocabulary(), model.has_experts),
            token_bytes,
            sequences: HashMap::new(),
            batch: Batch::default(),
            has_multimodal_rope: info.has_multimodal_rope,
            time_divider: TimeDivider::new(info.doubling_position),
        }
    }

    pub fn add_sequence(&mut self, started: StartedSequence, version: &Arc<WeightVersion>) {
        let id = started.id;
        let state = Box::new(SequenceState::new(started, Arc::clone(&self.token_bytes), version));
        self.sequences.insert(id, state);
    }

    /// Returns false if every sequence of the step was forgotten since its plan was made.
    pub fn has_work_in(&self, StepInput { started, plan, .. }: &StepInput) -> bool {
        !started.is_empty() || plan.work.iter().any(|work| self.sequences.contains_key(&work.id))
    }

    /// Drops a sequence that has ended, unless that was done before.
    pub fn forget(&mut self, id: SequenceId) {
        // The state is missing if the sequence was in a failed step, which drops the states that it owns.
        let state = self.sequences.remove(&id);
        self.speculator.forget(id, state.as_ref().map(|state| (state.owner, state.reply())));
    }

    /// Drops what the drafters remember of a tenant's replies.
    pub fn forget_tenant(&mut self, tenant: TenantId) {
        self.speculator.forget_tenant(tenant);
    }

    /// Swaps the served weights for those in `weights`, which then holds the old ones.
    pub fn swap_weights(&mut self, weights: &mut NewWeights) {
        let target = weights.target.downcast_mut().expect("an engine's weights are on its own back end");
        std::mem::swap(&mut self.runner.network, target);
        let tower = weights.tower.downcast_mut().expect("an engine's weights are on its own back end");
        std::mem::swap(&mut self.runner.updated_tower, tower);
        if let Some(of_drafter) = &mut weights.drafter {
            self.speculator.swap_weights(&mut **of_drafter);
        }
    }

    /// Tells the speculator how long the launch and the collection of a step took, for its cost model.
    pub fn record_step_time(&mut self, rows: usize, time: Duration) {
        self.speculator.record_step(rows, time);
    }

    /// Estimates the seconds that a step of `rows` takes, from the recorded step times.
    pub fn expected_step_seconds(&self, rows: usize) -> f64 {
        self.speculator.step_seconds(rows)
    }

    pub fn drafter_names(&self) -> Vec<&'static str> {
        self.speculator.drafter_names()
    }

    pub fn layout(&self) -> RowLayout {
        self.runner.layout()
    }

    /// Brings the last step's logits to the host.
    pub fn host_logits(&mut self) -> backend::Result<HostLogits<'_>> {
        self.runner.host_logits()
    }

    pub(in crate::engine) fn host_logits_and_sequences(
        &mut self,
    ) -> backend::Result<(HostLogits<'_>, &SequenceStates)> {
        Ok((self.runner.host_logits()?, &self.sequences))
    }

    /// Returns the logits of a fixed input. If they ever change, the back end can't be trusted any more.
    pub fn probe(&mut self) -> backend::Result<Vec<u8>> {
        let start = Instant::now();
        let row = self.runner.probe();
        self.time_divider.record_pass(1, start.elapsed());
        self.discard_traffic();
        row
    }

    /// Resets the device's traffic and idle-time counters, so that the next step's output doesn't include them.
    pub fn discard_traffic(&mut self) {
        self.runner.discard_traffic();
    }
}
