//! Runs validated requests: an actor for each request, one for the scheduler, and the model on its own thread.

mod attribution;
mod call_splitter;
mod dump;
mod events;
mod executor;
mod output;
mod prompt_scorer;
mod request;
mod request_actor;
mod scheduler_actor;
mod slot;
mod step;
mod transcript;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext};
pub use events::{ChoiceUsage, Delta, Failure, Finish, Lane, Piece};
use executor::Executor;
pub use request::{GenerationRequest, OutputRules, Prompt};
pub use request_actor::Reply;
use scheduler_actor::{SchedulerActor, ShutDown};

use crate::backend::Backend;
use crate::draft::{DraftSizing, Drafter, ForcedDrafter, LookupDrafter, Speculator, model_drafter};
use crate::model::{Decoder, DraftModel, ModelCard};
use crate::scheduler::{Scheduler, SchedulerConfig};
use crate::telemetry::Metrics;
use crate::tenant::Ticket;
use crate::text::TokenBytes;

/// About what a waiting sequence takes in memory.
const SEQUENCE_BYTES: usize = 1024;

pub struct EngineOptions {
    pub token_budget: usize,
    pub shared_token_budget: usize,
    /// A step that takes longer stops the engine.
    pub step_timeout: Duration,
    pub prefix_cache: bool,
    /// None for no speculation.
    pub draft_sizing: Option<DraftSizing>,
    pub dump_folder: Option<PathBuf>,
}

impl EngineOptions {
    pub fn max_draft_tokens(&self) -> usize {
        self.draft_sizing.map_or(0, DraftSizing::max_tokens)
    }

    /// Cheapest first.
    pub fn drafters<B: Backend>(&self, model: Option<DraftModel<B>>) -> Drafters<B> {
        let mut drafters: Drafters<B> = Vec::new();
        if self.draft_sizing.is_some() {
            drafters.push(Box::new(ForcedDrafter));
            drafters.push(Box::new(LookupDrafter::new(self.prefix_cache)));
            drafters.extend(model.map(model_drafter));
        }
        drafters
    }
}

type Drafters<B> = Vec<Box<dyn Drafter<Decoder<B>>>>;

pub struct Engine {
    scheduler: Addr<SchedulerActor>,
    token_bytes: Arc<TokenBytes>,
    next_sequence: AtomicU64,
}

impl Engine {
    /// Call it inside an actix system: the scheduler's actor runs on the calling thread.
    pub fn start<B: Backend>(
        decoder: Decoder<B>,
        drafters: Drafters<B>,
        card: &ModelCard,
        options: EngineOptions,
        metrics: Arc<Metrics>,
    ) -> Self {
        let scheduler = Scheduler::new(SchedulerConfig {
            pages: card.capacity.pages,
            token_budget: options.token_budget,
            shared_token_budget: options.shared_token_budget,
            doubling_position: card.doubling_position,
            max_draft_tokens: options.max_draft_tokens(),
            prefix_cache: options.prefix_cache,
        });
        let step_timeout = options.step_timeout;
        let (sizing, vocabulary) =
            (options.draft_sizing.unwrap_or(DraftSizing::Adaptive), decoder.layout().vocabulary());
        let speculator = Speculator::new(drafters, sizing, vocabulary, Arc::clone(&metrics));
        let executor = Executor::new(decoder, speculator, card, options.dump_folder, Arc::clone(&metrics));
        let scheduler = SchedulerActor::create(|context| {
            SchedulerActor::new(scheduler, executor.spawn(context.address().recipient()), step_timeout, metrics)
        });
        Self { scheduler, token_bytes: Arc::clone(card.tokenizer.bytes()), next_sequence: AtomicU64::new(0) }
    }

    pub fn is_alive(&self) -> bool {
        self.scheduler.connected()
    }

    /// Fails the requests that are left, and any later one.
    pub fn shut_down(&self) {
        self.scheduler.do_send(ShutDown);
    }

    /// Dropping the reply cancels the request.
    pub fn submit(&self, request: Arc<GenerationRequest>, ticket: Arc<Ticket>) -> Result<Reply, Failure> {
        ticket.hold(request.choices() * SEQUENCE_BYTES + request.prompt_tokens() * size_of::<u32>())?;
        ticket.pay_for_prompt(request.prompt_tokens())?;
        let first_sequence = self.next_sequence.fetch_add(request.choices() as u64, Ordering::Relaxed);
        Ok(Reply::start(request, ticket, first_sequence, self.scheduler.clone(), Arc::clone(&self.token_bytes)))
    }
}
