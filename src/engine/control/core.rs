//! The half of the engine that decides what happens next. It holds no tensors, reads no clock and never waits.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use super::command::{Command, CommandId, CommandOutcome, Pause, WeightUpdate};
use crate::engine::cache::{Announcement, Cache, CacheEvent};
use crate::engine::ids::SequenceId;
use crate::engine::info::ModelInfo;
use crate::engine::options::EngineOptions;
use crate::engine::output::{Failure, Progress};
use crate::engine::request::ValidRequest;
use crate::engine::scheduler::{NewSequence, Plan, Scheduler, SchedulerConfig, StepCost};
use crate::engine::step::{ExecutorReply, ExecutorRequest, StartedSequence, StepInput, StepOutcome};
use crate::engine::version::WeightVersion;

#[derive(Debug, thiserror::Error)]
#[error("the engine is paused, and takes no new requests")]
pub struct Paused;

/// What a step or an abort did to one sequence. An error, or progress with a finish reason, is its last event.
pub struct SequenceEvent {
    pub id: SequenceId,
    pub result: Result<Progress, Failure>,
}

pub enum Event {
    Sequence(SequenceEvent),
    CommandDone(CommandId, CommandOutcome),
}

struct LiveSequence {
    request: Arc<ValidRequest>,
    choice: usize,
    /// True once the sequence has been scheduled. Until then, the executor doesn't know about it.
    has_started: bool,
}

/// A driver calls [`Self::run_commands`] and [`Self::schedule`], passes each [`Self::next_executor_request`] to the
/// executor in order, and gives the replies to [`Self::handle_reply`]. It reads the results from [`Self::next_event`].
/// Requests may be submitted and cancelled at any time.
pub struct EngineCore {
    pub scheduler: Scheduler,
    async_scheduling: bool,
    prefix_cache: bool,
    sequences: HashMap<SequenceId, LiveSequence>,
    version: Arc<WeightVersion>,
    /// Counts the steps that were scheduled, and whose replies have not come.
    steps_in_flight: usize,
    /// True if the executor ran out of steps, because the engine was idle or paused.
    was_idle: bool,
    pause: Option<Pause>,
    is_draining: bool,
    next_command: u64,
    /// These commands wait for the steps in flight.
    pending_commands: VecDeque<(CommandId, Command)>,
    awaiting_idle: Vec<CommandId>,
    /// These updates wait for the executor to swap the weights. Each has its count of requests in flight.
    awaiting_swap: VecDeque<(CommandId, usize)>,
    executor_requests: VecDeque<ExecutorRequest>,
    events: VecDeque<Event>,
}

/// These methods take requests and run steps.
impl EngineCore {
    pub(in crate::engine) fn new(info: &ModelInfo, options: &EngineOptions) -> Self {
        let config = SchedulerConfig {
            token_budget: options.token_budget,
            shared_token_budget: options.shared_token_budget,
            doubling_position: info.doubling_position,
            short_rope_tokens: info.short_rope_tokens.unwrap_or(usize::MAX),
            encoder_cache_bytes: if options.prefix_cache { info.encoder_cache_bytes } else { 0 },
            max_draft_tokens: options.max_draft_tokens(),
        };
        let cache = Cache::new(info.capacity.pages, info.page_groups.clone(), options.prefix_cache);
        Self {
            scheduler: Scheduler::new(config, cache),
            async_scheduling: options.async_scheduling,
            prefix_cache: options.prefix_cache,
            sequences: HashMap::new(),
            version: Arc::clone(&info.first_version),
            steps_in_flight: 0,
            was_idle: true,
            pause: None,
            is_draining: false,
            next_command: 0,
            pending_commands: VecDeque::new(),
            awaiting_idle: Vec::new(),
            awaiting_swap: VecDeque::new(),
            executor_requests: VecDeque::from([ExecutorRequest::RecordProbe]),
            events: VecDeque::new(),
        }
    }

    /// Queues one sequence for each of the request's choices, with consecutive ids from `first` on.
    pub fn submit(&mut self, first: SequenceId, request: &Arc<ValidRequest>) -> Result<(), Paused> {
        if self.pause == Some(Pause::NewRequests) {
            return Err(Paused);
        }
        let scope = if self.prefix_cache { request.cache_scope } else { request.cache_scope.private_to(first) };
        for choice in 0..request.choices() {
            let id = first.of_choice(choice);
            self.sequences.insert(id, LiveSequence { request: Arc::clone(request), choice, has_started: false });
            self.scheduler.add(NewSequence {
                id,
                tenant: request.tenant,
                priority: request.priority,
                prompt: request.prompt(choice).clone(),
                resumed: request.resumed_tokens_of(choice),
                max_tokens: request.max_tokens_of(choice),
                scope,
                scored: request.scored_positions(choice),
                scores_prefixes: request.outputs.projects_prompt_rows(),
                branch_points: request.branch_points(choice),
            });
            // A salt asks that nobody else learns what is cached, so such pages are in no event. Neither are those
            // of a prompt with images, because an event's token ids would not tell two images apart.
            if self.prefix_cache && !scope.is_salted && !request.has_images() {
                let adapter = request.adapter.as_ref().map(|adapter| adapter.name.clone());
                self.scheduler.cache().announce(id, Announcement { adapter });
            }
        }
        Ok(())
    }

    /// Removes a sequence, without an event. Nothing happens if it has already ended.
    pub fn cancel(&mut self, id: SequenceId) {
        let Some(sequence) = self.sequences.remove(&id) else { return };
        self.scheduler.remove(id);
        if sequence.has_started {
            self.executor_requests.push_back(ExecutorRequest::Forget(id));
        }
    }

    /// Starts to log the changes of the prefix cache. The caller must then keep taking them.
    pub fn start_cache_events(&mut self) {
        self.scheduler.cache().start_event_log();
    }

    pub fn take_cache_events(&mut self) -> Vec<CacheEvent> {
        self.scheduler.cache().take_events()
    }

    pub fn steps_in_flight(&self) -> usize {
        self.steps_in_flight
    }

    /// Returns false if a pause or the steps in flight rule out another step for now.
    pub fn may_schedule(&self) -> bool {
        // A command runs only between steps, so no step may be added in front of one that is waiting.
        let may_overlap = self.async_scheduling && self.pending_commands.is_empty();
        let most_in_flight = if may_overlap { 2 } else { 1 };
        self.pause != Some(Pause::All) && self.steps_in_flight < most_in_flight
    }

    /// Schedules one step, and returns false if there is none to schedule now.
    pub fn schedule(&mut self) -> bool {
        if !self.may_schedule() {
            return false;
        }
        let plan = if self.steps_in_flight == 0 { self.scheduler.plan() } else { self.scheduler.plan_ahead() };
        let Some(plan) = plan else {
            self.was_idle |= self.steps_in_flight == 0;
            return false;
        };
        if std::mem::take(&mut self.was_idle) {
            self.executor_requests.push_back(ExecutorRequest::Wake);
        }
        let input = self.step_input(plan);
        self.executor_requests.push_back(ExecutorRequest::Step(input));
        self.steps_in_flight += 1;
        true
    }

    fn step_input(&mut self, plan: Plan) -> StepInput {
        let mut started = Vec::new();
        for &(id, cached_tokens) in &plan.started {
            let sequence = self.sequences.get_mut(&id).expect("a scheduled sequence was submitted");
            sequence.has_started = true;
            let request = Arc::clone(&sequence.request);
            started.push(StartedSequence { id, request, choice: sequence.choice, cached_tokens });
        }
        StepInput { started, plan, version: Arc::clone(&self.version) }
    }

    pub fn next_executor_request(&mut self) -> Option<ExecutorRequest> {
        self.executor_requests.pop_front()
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn handle_reply(&mut self, reply: ExecutorReply) {
        match reply {
            ExecutorReply::Step(outcome) => self.finish_step(outcome),
            ExecutorReply::WeightsSwapped { old } => {
                let (id, requests) = self.awaiting_swap.pop_front().expect("an update asked for the swap");
                self.events.push_back(Event::CommandDone(id, CommandOutcome { requests, _unused: Some(old) }));
            }
        }
    }

    fn finish_step(&mut self, outcome: StepOutcome) {
        self.steps_in_flight -= 1;
        match outcome {
            StepOutcome::Ran { output, times } => {
                self.scheduler.charge_step(&times.cost);
                for sequence in output.sequences {
                    self.advance(sequence.id, sequence.result);
                }
            }
            StepOutcome::Failed { sequences, failure } => {
                self.scheduler.charge_step(&StepCost::default());
                for id in sequences {
                    self.advance(id, Err(failure.clone()));
                }
            }
            StepOutcome::Skipped => self.scheduler.charge_step(&StepCost::default()),
        }
    }

    fn advance(&mut self, id: SequenceId, result: Result<Progress, Failure>) {
        // The sequence may have been cancelled while the step ran.
        if !self.sequences.contains_key(&id) {
            return;
        }
        if let Ok(progress) = &result {
            let tokens: Vec<u32> = progress.emitted.iter().map(|token| token.id).collect();
            self.scheduler.advance(id, &tokens);
            self.scheduler.charge_drafts(id, progress.draft.map_or(0, |draft| draft.tokens));
        }
        if !result.as_ref().is_ok_and(|progress| progress.finish.is_none()) {
            self.cancel(id);
        }
        self.events.push_back(Event::Sequence(SequenceEvent { id, result }));
    }
}

/// These methods carry out commands.
impl EngineCore {
    pub fn pause(&self) -> Option<Pause> {
        self.pause
    }

    /// Returns the version of the weights that the next step will have.
    pub fn version(&self) -> &Arc<WeightVersion> {
        &self.version
    }

    /// Queues a command. An [`Event::CommandDone`] with the returned id says when it has taken effect.
    pub fn enqueue(&mut self, command: Command) -> CommandId {
        let id = CommandId(self.next_command);
        self.next_command += 1;
        self.pending_commands.push_back((id, command));
        id
    }

    /// Carries out the queued commands, unless a step is in flight.
    pub fn run_commands(&mut self) {
        if self.steps_in_flight > 0 {
            return;
        }
        while let Some((id, command)) = self.pending_commands.pop_front() {
            self.run_command(id, command);
        }
        if self.sequences.is_empty() || self.pause != Some(Pause::NewRequests) {
            for id in std::mem::take(&mut self.awaiting_idle) {
                self.complete(id, self.requests_in_flight());
            }
        }
    }

    fn run_command(&mut self, id: CommandId, command: Command) {
        let mut requests = 0;
        match command {
            Command::Pause(_) if self.is_draining => {}
            Command::Pause(pause) => {
                self.pause = Some(pause);
                self.was_idle |= pause == Pause::All;
            }
            Command::Resume => self.pause = None,
            Command::Drain => {
                self.pause = None;
                self.is_draining = true;
            }
            Command::AwaitIdle => return self.awaiting_idle.push(id),
            Command::Abort(names) => requests = self.abort(&names),
            Command::ResetCache { restarts } => self.scheduler.reset_cache(restarts),
            Command::ForgetTenant(tenant) => {
                self.scheduler.forget_tenant(tenant);
                self.executor_requests.push_back(ExecutorRequest::ForgetTenant(tenant));
            }
            Command::UpdateWeights { update, aborts } => return self.update_weights(id, update, aborts),
        }
        self.complete(id, requests);
    }

    fn complete(&mut self, id: CommandId, requests: usize) {
        self.events.push_back(Event::CommandDone(id, CommandOutcome { requests, _unused: None }));
    }

    fn update_weights(&mut self, id: CommandId, WeightUpdate { label, weights }: WeightUpdate, aborts: bool) {
        let requests = self.requests_in_flight();
        if aborts {
            self.abort(&[]);
        }
        let served = &self.version;
        let (fingerprint, image_fingerprint) = match &weights {
            Some(new) => (new.fingerprint.clone(), new.image_fingerprint.clone()),
            None => (served.fingerprint.clone(), served.image_fingerprint.clone()),
        };
        let changes_bits = fingerprint != served.fingerprint || image_fingerprint != served.image_fingerprint;
        if changes_bits || label != served.label {
            self.version = Arc::new(WeightVersion { number: served.number + 1, label, fingerprint, image_fingerprint });
        }
        match weights {
            // An MTP head is not in the fingerprint, but its KV cache shares the model's page numbers. So a new head
            // needs a cache reset too.
            Some(weights) if changes_bits || weights.has_mtp_head => {
                self.scheduler.reset_cache(true);
                // The executor takes its requests in order, so every later step has the new weights.
                self.executor_requests.push_back(ExecutorRequest::SwapWeights(weights));
                self.awaiting_swap.push_back((id, requests));
            }
            unused => self.events.push_back(Event::CommandDone(id, CommandOutcome { requests, _unused: unused })),
        }
    }

    /// Aborts the requests that have one of `names`, or all if there are no names. Returns how many it aborted.
    fn abort(&mut self, names: &[String]) -> usize {
        let names: HashSet<&String> = names.iter().collect();
        let is_named = |request: &ValidRequest| {
            names.is_empty() || names.contains(&request.id) || request.aliases.iter().any(|alias| names.contains(alias))
        };
        let named = self.sequences.iter().filter(|(_, sequence)| is_named(&sequence.request));
        let mut ids: Vec<SequenceId> = named.map(|(&id, _)| id).collect();
        ids.sort();
        let requests_before = self.requests_in_flight();
        for id in ids {
            self.cancel(id);
            self.events.push_back(Event::Sequence(SequenceEvent { id, result: Ok(Progress::aborted(&self.version)) }));
        }
        requests_before - self.requests_in_flight()
    }

    /// Counts the requests that have a live sequence. A request is identified by the id of its first choice.
    fn requests_in_flight(&self) -> usize {
        let first_ids = self.sequences.iter().map(|(id, sequence)| id.0 - sequence.choice as u64);
        first_ids.collect::<HashSet<_>>().len()
    }
}
