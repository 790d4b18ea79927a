//! Starts the actors that drive an engine. HTTP handlers reach the actors through `EngineHandle`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use actix::{Actor, Addr, AsyncContext};
use futures_util::stream;
use parking_lot::Mutex;

use super::accounting::StepAccounts;
use super::controls::{EngineControls, EngineStatus};
use super::error::RequestError;
use super::executor_thread;
use super::request_actor::Reply;
use super::scheduler_actor::{AcceptedRequest, Backpressure, RoomFreed, SchedulerActor, ShutDown};
use crate::budget::Purpose;
use crate::engine::{EngineOptions, EngineParts, Pause, SequenceId, ValidRequest};
use crate::server::kv_events::EventPublisher;
use crate::server::telemetry::Metrics;
use crate::server::tenant::{AdmissionPermit, Tenants};
use crate::text::TokenBytes;

pub struct EngineHandle {
    pub controls: EngineControls,
    scheduler: Addr<SchedulerActor>,
    token_bytes: Arc<TokenBytes>,
    next_sequence: AtomicU64,
}

impl EngineHandle {
    /// Starts the actors. Call it inside an actix system, since the scheduler's actor runs on the calling thread.
    /// A step that takes longer than `step_timeout` stops the engine.
    pub fn start(
        EngineParts { info, mut core, executor, .. }: EngineParts,
        options: &EngineOptions,
        step_timeout: Duration,
        publisher: Option<EventPublisher>,
        tenants: Arc<Tenants>,
        metrics: Arc<Metrics>,
    ) -> Self {
        if publisher.is_some() {
            core.start_cache_events();
        }
        let memory = Arc::clone(&tenants.memory);
        let token_bytes = Arc::clone(info.tokenizer.bytes());
        let accounts = StepAccounts { metrics: Arc::clone(&metrics), tenants };
        let status = Arc::new(Mutex::new(EngineStatus { pause: None, version: Arc::clone(&info.first_version) }));
        let backpressure = Backpressure::new(options.max_tokens_in_flight(), Arc::clone(&token_bytes));
        let scheduler = SchedulerActor::create(|context| {
            context.add_message_stream(stream::unfold(memory, async |memory| {
                memory.freed().await;
                Some((RoomFreed, memory))
            }));
            let executor = executor_thread::spawn(executor, accounts, context.address().recipient());
            SchedulerActor::new(core, backpressure, executor, step_timeout, Arc::clone(&status), publisher, metrics)
        });
        let controls = EngineControls { scheduler: scheduler.clone().recipient(), status };
        Self { controls, scheduler, token_bytes, next_sequence: AtomicU64::new(0) }
    }

    pub fn is_alive(&self) -> bool {
        self.scheduler.connected()
    }

    /// Returns a function that makes the scheduler look at the tenants' limits again.
    pub fn waker(&self) -> impl Fn() + Send + use<> {
        let scheduler = self.scheduler.clone();
        move || scheduler.do_send(RoomFreed)
    }

    /// Fails the requests that are left, and any later one.
    pub fn shut_down(&self) {
        self.scheduler.do_send(ShutDown);
    }

    /// Charges a request to its tenant and queues it. Dropping the returned reply cancels the request.
    ///
    /// `is_kept_whole` says that the reply stays in memory until it ends, which needs more memory than a reply whose
    /// deltas are freed as they are sent.
    pub fn submit(
        &self,
        request: Arc<ValidRequest>,
        permit: Arc<AdmissionPermit>,
        arrived: Instant,
        is_kept_whole: bool,
    ) -> Result<Reply, RequestError> {
        // The engine checks both of these too, but by then a stream would already have begun with status 200.
        let status = self.controls.status();
        if status.pause == Some(Pause::NewRequests) {
            return Err(RequestError::Paused);
        }
        request.check_fingerprint(&status.version)?;
        let budget = &permit.budget;
        let peak = request.peak_bytes(is_kept_whole);
        budget.check_fits(request.queued_bytes() + request.prepared_bytes() + peak)?;
        let charges = [
            budget.charge(Purpose::Queue, request.queued_bytes())?,
            budget.charge(Purpose::Work, request.prepared_bytes())?,
            budget.charge(Purpose::Headroom, peak)?,
        ];
        permit.pay_for_prompt(request.prompt_tokens())?;
        let first_sequence = SequenceId(self.next_sequence.fetch_add(request.choices() as u64, Ordering::Relaxed));
        let accepted =
            AcceptedRequest { request, permit, arrived, first_sequence, is_kept_whole, _charges: Arc::new(charges) };
        Ok(Reply::start(accepted, self.scheduler.clone(), Arc::clone(&self.token_bytes)))
    }
}
