//! Keeps an engine on a thread of its own. Any thread may then call it, a caller can stop waiting for a slow load, and
//! a panic ends only that thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use super::error::{Error, guarded};
use super::flags;
use crate::api::Service;
use crate::engine::TenantId;
use crate::offline::Runner;

/// The commands load a model on the main thread, whose stack has this size.
const STACK_BYTES: usize = 8 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(50);

type Job<Tag> = Box<dyn FnOnce(&mut Runner<Tag>) + Send>;

enum Message<Tag> {
    Run(Job<Tag>),
    Stop,
}

struct Link<Tag> {
    messages: Sender<Message<Tag>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

pub(super) struct EngineThread<Tag> {
    pub service: Arc<Service>,
    process_id: u32,
    /// It is `None` only during the drop.
    link: Option<Link<Tag>>,
}

impl<Tag: 'static> EngineThread<Tag> {
    /// Loads a model, and calls `poll` while it waits. If `poll` fails, the load goes on alone and is then dropped.
    pub fn start<E: From<Error>>(words: Vec<String>, mut poll: impl FnMut() -> Result<(), E>) -> Result<Self, E> {
        let (messages, inbox) = crossbeam_channel::unbounded::<Message<Tag>>();
        let (report, loaded) = crossbeam_channel::bounded(1);
        let builder = std::thread::Builder::new().name("engine".to_owned()).stack_size(STACK_BYTES);
        let spawned = builder.spawn(move || serve(words, &report, &inbox));
        let thread = spawned.map_err(|cause| Error::fault(format!("The engine's thread could not start: {cause}.")))?;
        let service = loop {
            match loaded.recv_timeout(POLL_INTERVAL) {
                Ok(outcome) => break outcome?,
                Err(RecvTimeoutError::Timeout) => poll()?,
                Err(RecvTimeoutError::Disconnected) => return Err(E::from(stopped())),
            }
        };
        let link = Link { messages, thread: Mutex::new(Some(thread)) };
        Ok(Self { service, process_id: std::process::id(), link: Some(link) })
    }

    /// Runs `work` on the engine's thread, and waits for it. If `work` panics, the engine stops.
    pub fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Runner<Tag>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let link = self.own_link().ok_or_else(|| Error::fault("The engine belongs to the process that loaded it."))?;
        let (reply, outcome) = crossbeam_channel::bounded(1);
        let job = move |runner: &mut Runner<Tag>| {
            reply.send(work(runner)).ok();
        };
        link.messages.send(Message::Run(Box::new(job))).map_err(|_| stopped())?;
        outcome.recv().map_err(|_| stopped())?
    }
}

impl<Tag> EngineThread<Tag> {
    /// Returns once the engine's memory is free.
    pub fn stop(&self) {
        let Some(link) = self.own_link() else { return };
        link.messages.send(Message::Stop).ok();
        let thread = link.thread.lock().take();
        if let Some(thread) = thread {
            thread.join().ok();
        }
    }

    /// Returns `None` in a forked process, which has none of the engine's threads.
    fn own_link(&self) -> Option<&Link<Tag>> {
        self.link.as_ref().filter(|_| self.process_id == std::process::id())
    }
}

impl<Tag> Drop for EngineThread<Tag> {
    fn drop(&mut self) {
        if self.own_link().is_some() {
            self.stop();
        } else {
            // Dropping the link would take locks and wake a thread, and both belong to the parent process.
            std::mem::forget(self.link.take());
        }
    }
}

fn stopped() -> Error {
    Error::fault("The engine has stopped after a panic. Standard error has the cause. Load the model again.")
}

fn serve<Tag>(words: Vec<String>, report: &Sender<Result<Arc<Service>, Error>>, inbox: &Receiver<Message<Tag>>) {
    let mut runner = match guarded(|| flags::load::<Tag>(words)) {
        Ok(runner) => runner,
        Err(error) => {
            report.send(Err(error)).ok();
            return;
        }
    };
    report.send(Ok(Arc::clone(&runner.service))).ok();
    while let Ok(Message::Run(job)) = inbox.recv() {
        // The engine is dropped after the unwinding, because a second panic during it would abort the process.
        if catch_unwind(AssertUnwindSafe(|| job(&mut runner))).is_err() {
            break;
        }
    }
    release(&runner.service);
}

/// Frees what is large in a service, which lives on as long as the caller keeps its tokenizer.
fn release(service: &Service) {
    service.forget_tenant(TenantId::default());
    for listed in service.info.adapters.list() {
        service.info.adapters.remove(&listed.adapter.name);
    }
}
