//! The thread on which the executor runs the requests of the engine core, such as steps and weight swaps.

use actix::{Message, Recipient};
use crossbeam_channel::Sender;

use super::accounting::StepAccounts;
use crate::engine::{EngineDead, Executor, ExecutorReply, ExecutorRequest, StepOutcome};

/// A reply from the executor. After it sends an error, the executor thread takes no more requests.
#[derive(Message)]
#[rtype(result = "()")]
pub struct ExecutorEvent(pub Result<ExecutorReply, EngineDead>);

/// Starts the thread. It ends when the returned sender is dropped, or when the engine can't go on.
pub fn spawn(
    mut executor: Box<dyn Executor>,
    accounts: StepAccounts,
    events: Recipient<ExecutorEvent>,
) -> Sender<ExecutorRequest> {
    let (sender, requests) = crossbeam_channel::unbounded();
    let serve = move || {
        for request in requests {
            match executor.execute(request) {
                Ok(None) => {}
                Ok(Some(reply)) => {
                    if let ExecutorReply::Step(outcome) = &reply {
                        record(&accounts, &*executor, outcome);
                    }
                    events.do_send(ExecutorEvent(Ok(reply)));
                }
                Err(cause) => return events.do_send(ExecutorEvent(Err(cause))),
            }
        }
    };
    std::thread::Builder::new().name("executor".to_owned()).spawn(serve).expect("a thread for the executor");
    sender
}

fn record(accounts: &StepAccounts, executor: &dyn Executor, outcome: &StepOutcome) {
    match outcome {
        StepOutcome::Ran { output, times } => {
            accounts.record(output, times);
            if !output.scored_prompts {
                accounts.metrics.drafts.set_step_costs(|rows| executor.expected_step_seconds(rows));
            }
        }
        StepOutcome::Failed { .. } => accounts.metrics.server.failed_steps.increment(1),
        StepOutcome::Skipped => {}
    }
}
