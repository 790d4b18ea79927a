//! The table of the routes that generate tokens.

use std::sync::Arc;

use super::choices::{ChoiceFormat, accept};
use super::judging::JUDGING_ROUTES;
use super::reading::{Field, Result};
use super::reply_writer::Accepted;
use super::service::Service;
use super::{ChatBatchFormat, ChatFormat, CompletionFormat, GenerateFormat, messages, responses};

pub type RequestReader = fn(Field, Arc<Service>) -> Result<Accepted>;

/// Amazon SageMaker sends every request here.
pub const INVOCATIONS: &str = "/invocations";

pub const GENERATING_ROUTES: [(&str, RequestReader); 7] = [
    (ChatFormat::PATH, accept::<ChatFormat>),
    (ChatBatchFormat::PATH, accept::<ChatBatchFormat>),
    (CompletionFormat::PATH, accept::<CompletionFormat>),
    (GenerateFormat::PATH, accept::<GenerateFormat>),
    (responses::PATH, responses::accept),
    (messages::PATH, messages::accept),
    (INVOCATIONS, accept_invocation),
];

/// Returns the paths of all routes that run the model: those that generate, then those that only score.
pub fn model_paths() -> impl Iterator<Item = &'static str> {
    let generating = GENERATING_ROUTES.into_iter().map(|(path, _)| path);
    generating.chain(JUDGING_ROUTES.iter().map(|(path, _)| *path))
}

fn accept_invocation(body: Field, service: Arc<Service>) -> Result<Accepted> {
    if body.get("messages").is_some() {
        accept::<ChatFormat>(body, service)
    } else {
        accept::<CompletionFormat>(body, service)
    }
}
