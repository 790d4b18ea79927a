//! Starts the actors around an engine, and is the handlers' way to reach them.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use actix::{Actor, Addr, AsyncContext};
use futures_util::stream;
use parking_lot::Mutex;

use super::accounting::StepAccounts;
use super::controls::{EngineControls, EngineStatus, Pause};
use super::error::RequestError;
use super::executor_thread::ExecutorThread;
use super::request_actor::Reply;
use super::scheduler_actor::{AcceptedRequest, Backpressure, MemoryFreed, SchedulerActor, ShutDown};
use crate::backend::Backend;
use crate::engine::{Engine, LogitDump, SequenceId, ValidRequest};
use crate::server::budget::Purpose;
use crate::server::telemetry::Metrics;
use crate::server::tenant::{Tenants, Ticket};
use crate::text::TokenBytes;

pub struct ActorOptions {
    /// A step that takes longer stops the engine.
    pub step_timeout: Duration,
    /// A step is planned while the one before it runs.
    pub plans_ahead: bool,
    pub max_draft_tokens: usize,
    pub dump_folder: Option<PathBuf>,
}

pub struct EngineHandle {
    pub controls: EngineControls,
    scheduler: Addr<SchedulerActor>,
    token_bytes: Arc<TokenBytes>,
    next_sequence: AtomicU64,
}

impl EngineHandle {
    /// Starts the actors. Call it inside an actix system, since the scheduler's actor runs on the calling thread.
    pub fn start<B: Backend>(
        engine: Engine<B>,
        options: ActorOptions,
        tenants: Arc<Tenants>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let Engine { info, dispatcher, executor, .. } = engine;
        let memory = Arc::clone(&tenants.memory);
        let dump = |folder| LogitDump { folder, layout: executor.layout() };
        let (dump, accounts) = (options.dump_folder.map(dump), StepAccounts { metrics: Arc::clone(&metrics), tenants });
        let status = Arc::new(Mutex::new(EngineStatus { pause: None, version: Arc::clone(&info.first_version) }));
        let steps_ahead = if options.plans_ahead { 2 } else { 1 };
        let tokens_ahead = steps_ahead * (1 + options.max_draft_tokens);
        let backpressure = Backpressure::new(tokens_ahead, Arc::clone(info.tokenizer.bytes()));
        let scheduler = SchedulerActor::create(|context| {
            context.add_message_stream(stream::unfold(memory, async |memory| {
                memory.freed().await;
                Some((MemoryFreed, memory))
            }));
            let commands = ExecutorThread { executor, dump, accounts }.spawn(context.address().recipient());
            SchedulerActor::new(
                dispatcher,
                backpressure,
                commands,
                options.step_timeout,
                options.plans_ahead,
                Arc::clone(&status),
                metrics,
            )
        });
        let controls = EngineControls { scheduler: scheduler.clone().recipient(), status };
        Self { controls, scheduler, token_bytes: Arc::clone(info.tokenizer.bytes()), next_sequence: AtomicU64::new(0) }
    }

    pub fn is_alive(&self) -> bool {
        self.scheduler.connected()
    }

    /// Fails the requests that are left, and any later one.
    pub fn shut_down(&self) {
        self.scheduler.do_send(ShutDown);
    }

    /// Charges a request to its tenant and queues it. Dropping the returned reply cancels the request. A reply that
    /// `is_kept_whole` until its end needs more memory than one that is written as it comes.
    pub fn submit(
        &self,
        request: Arc<ValidRequest>,
        ticket: Arc<Ticket>,
        arrived: Instant,
        is_kept_whole: bool,
    ) -> Result<Reply, RequestError> {
        // The scheduler checks this too, but by then a stream has begun with status 200.
        if self.controls.status().pause == Some(Pause::Closed) {
            return Err(RequestError::Paused);
        }
        let budget = &ticket.budget;
        let peak = request.peak_bytes(is_kept_whole);
        budget.check_fits(request.queued_bytes() + request.prepared_bytes() + peak)?;
        let charges = [
            budget.charge(Purpose::Queue, request.queued_bytes())?,
            budget.charge(Purpose::Work, request.prepared_bytes())?,
            budget.charge(Purpose::Headroom, peak)?,
        ];
        ticket.pay_for_prompt(request.prompt_tokens())?;
        let first_sequence = SequenceId(self.next_sequence.fetch_add(request.choices() as u64, Ordering::Relaxed));
        let accepted =
            AcceptedRequest { request, ticket, arrived, first_sequence, is_kept_whole, _charges: Arc::new(charges) };
        Ok(Reply::start(accepted, self.scheduler.clone(), Arc::clone(&self.token_bytes)))
    }
}
