//! Carries out a trainer's orders, between two steps.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use actix::{Context, Handler};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{AcceptedRequest, SchedulerActor, Tracked, Update};
use crate::engine::{NewWeights, Progress};
use crate::server::actors::controls::{Control, ControlOutcome, EngineStatus, Order, Pause};
use crate::server::actors::executor_thread::{ExecutorCommand, WeightSwap};
use crate::server::telemetry::EndReason;

pub(super) struct Orders {
    pub pause: Option<Pause>,
    /// These wait for the steps under way to end.
    pending: VecDeque<Order>,
    awaiting_idle: Vec<oneshot::Sender<ControlOutcome>>,
    is_draining: bool,
    status: Arc<Mutex<EngineStatus>>,
}

impl Orders {
    pub fn new(status: Arc<Mutex<EngineStatus>>) -> Self {
        Self { pause: None, pending: VecDeque::new(), awaiting_idle: Vec::new(), is_draining: false, status }
    }

    pub fn are_pending(&self) -> bool {
        !self.pending.is_empty()
    }
}

impl Handler<Order> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, order: Order, _: &mut Context<Self>) {
        self.orders.pending.push_back(order);
        self.send_steps();
    }
}

impl SchedulerActor {
    /// Call it only while no step runs.
    pub(super) fn carry_out_orders(&mut self) {
        while let Some(order) = self.orders.pending.pop_front() {
            self.carry_out(order);
        }
        if self.sequences.is_empty() || self.orders.pause != Some(Pause::Closed) {
            for done in self.orders.awaiting_idle.drain(..) {
                let requests = count_requests(self.sequences.values());
                done.send(ControlOutcome { requests, _unused: None }).ok();
            }
        }
    }

    fn carry_out(&mut self, Order { control, done }: Order) {
        let mut outcome = ControlOutcome::default();
        match control {
            Control::Pause(pause) => self.orders.pause = Some(pause).filter(|_| !self.orders.is_draining),
            Control::Resume => self.orders.pause = None,
            Control::Drain => (self.orders.pause, self.orders.is_draining) = (None, true),
            Control::AwaitIdle => return self.orders.awaiting_idle.push(done),
            Control::Abort(ids) => outcome.requests = self.abort(&ids),
            Control::ResetCache { restarts } => self.dispatcher.scheduler.reset_cache(restarts),
            Control::ForgetTenant(tenant) => {
                // A sequence leaves its reply with the drafters as it is forgotten, so that must come first.
                self.forget_ended();
                self.dispatcher.scheduler.forget_tenant(tenant);
                self.executor.send(ExecutorCommand::ForgetTenant(tenant)).ok();
            }
            Control::Adopt { label, weights, aborts } => return self.adopt(label, weights, aborts, done),
        }
        self.publish_status();
        done.send(outcome).ok();
    }

    fn adopt(
        &mut self,
        label: String,
        weights: Option<NewWeights>,
        aborts: bool,
        done: oneshot::Sender<ControlOutcome>,
    ) {
        let (began, requests) = (Instant::now(), count_requests(self.sequences.values()));
        if aborts {
            self.abort(&[]);
        }
        let served = self.dispatcher.version().fingerprint.clone();
        self.dispatcher.adopt(label, weights.as_ref().map_or(&served, |weights| &weights.fingerprint).clone());
        if weights.as_ref().is_some_and(|weights| weights.has_mtp_head) {
            // The head's keys and values lie in the same pages, and the fingerprint says nothing of the head.
            self.dispatcher.scheduler.reset_cache(true);
        }
        self.publish_status();
        match weights {
            // The executor takes its commands in order, so every later step has the new weights.
            Some(weights) if weights.fingerprint != served || weights.has_mtp_head => {
                self.executor.send(ExecutorCommand::Swap(WeightSwap { weights, requests, began, done })).ok();
            }
            unused => _ = done.send(ControlOutcome { requests, _unused: unused }),
        }
    }

    fn abort(&mut self, ids: &[String]) -> usize {
        let ids: HashSet<_> = ids.iter().collect();
        let is_named = |tracked: &Tracked| {
            let AcceptedRequest { request, ticket, .. } = &tracked.submission.accepted;
            ids.is_empty()
                || [&request.id, &ticket.request_id].into_iter().chain(&request.alias).any(|id| ids.contains(id))
        };
        let named: Vec<_> = self.sequences.iter().filter(|(_, tracked)| is_named(tracked)).map(|(&id, _)| id).collect();
        let requests = count_requests(named.iter().map(|id| &self.sequences[id]));
        for id in named {
            let (Tracked { submission, choice, .. }, version) = (&self.sequences[&id], self.dispatcher.version());
            submission.updates.do_send(Update {
                choice: *choice,
                result: Ok(Progress::aborted(version)),
                charge: None,
            });
            self.dispatcher.end(id);
            self.untrack(id, EndReason::Abort);
        }
        requests
    }

    fn publish_status(&self) {
        let (pause, version) = (self.orders.pause, Arc::clone(self.dispatcher.version()));
        self.metrics.training.paused.set(u8::from(pause.is_some()));
        self.metrics.training.version.set(version.number as f64);
        *self.orders.status.lock() = EngineStatus { pause, version };
    }
}

fn count_requests<'a>(sequences: impl Iterator<Item = &'a Tracked>) -> usize {
    HashSet::<_>::from_iter(sequences.map(|tracked| tracked.submission.accepted.first_sequence)).len()
}
