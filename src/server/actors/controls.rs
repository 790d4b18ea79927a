//! Sends commands to the engine, and reads its status.

use std::sync::Arc;

use actix::{Message, Recipient};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::engine::{Command, CommandOutcome, Pause, WeightVersion};

#[derive(Message)]
#[rtype(result = "()")]
pub struct RunCommand {
    pub command: Command,
    pub done: oneshot::Sender<CommandOutcome>,
}

#[derive(Clone)]
pub struct EngineStatus {
    pub pause: Option<Pause>,
    pub version: Arc<WeightVersion>,
}

#[derive(Clone)]
pub struct EngineControls {
    pub(super) scheduler: Recipient<RunCommand>,
    /// The scheduler actor keeps this up to date, so a reader never has to wait for a step to finish.
    pub(super) status: Arc<Mutex<EngineStatus>>,
}

impl EngineControls {
    pub fn status(&self) -> EngineStatus {
        self.status.lock().clone()
    }

    /// The command takes effect whether or not the answer is awaited.
    pub fn send(&self, command: Command) -> oneshot::Receiver<CommandOutcome> {
        let (done, outcome) = oneshot::channel();
        self.scheduler.do_send(RunCommand { command, done });
        outcome
    }
}
