//! The wire formats. Each reads its JSON into the engine's single request type, and writes the engine's deltas as JSON.
//! This module does not depend on HTTP, so `verirow audit` can use it exactly as the server does.

mod body;
mod chat;
mod choices;
mod completions;
mod conversation;
mod entries;
mod error;
#[cfg(fuzzing)]
mod fuzzing;
mod generate;
mod generation;
mod images;
pub mod judging;
pub mod messages;
mod options;
mod output_items;
mod parsing;
mod provenance;
mod reading;
mod replay;
mod reply_writer;
mod response_store;
pub mod responses;
mod route_error;
mod routes;
mod served;
pub mod server_info;
mod service;
mod token_view;
pub mod tokenize;
pub mod training;
mod unread;
mod usage;

pub use body::{MAX_BODY_BYTES, parse_body, too_large};
pub use chat::{ChatBatchFormat, ChatFormat};
pub use choices::{ChoiceFormat, Envelope};
pub use completions::CompletionFormat;
pub use conversation::TokenCount;
pub use error::{ApiError, ErrorBody, ErrorKind, shown};
#[cfg(fuzzing)]
pub use fuzzing::parse_on_every_route;
pub use generate::GenerateFormat;
pub use reading::Field;
pub use replay::{RecordedRequest, Replay, replay_judging};
pub use reply_writer::{Accepted, Output, ReplyWriter, written};
pub use response_store::{ResponsePart, ResponseStore, SharedResponses, StoreCap, StoredResponse};
pub use route_error::RouteError;
pub use routes::{GENERATING_ROUTES, INVOCATIONS, RequestReader, model_paths};
pub use service::{Limits, Service};
