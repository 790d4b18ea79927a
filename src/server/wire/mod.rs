//! The wire formats. Each translates its JSON into the engine's one request type, and the engine's deltas back.

mod body;
mod chat;
mod completions;
mod error;
mod format;
#[cfg(fuzzing)]
mod fuzzing;
mod generate;
mod generation;
mod options;
mod parsing;
mod provenance;
mod reading;
mod replay;
pub mod server_info;
mod service;
mod token_view;
pub mod tokenize;
pub mod training;
mod usage;

pub use body::{MAX_BODY_BYTES, parse_body, too_large};
pub use chat::ChatFormat;
pub use completions::CompletionFormat;
pub use error::{ApiError, ErrorBody};
pub use format::{Envelope, Format, ReplyWriter};
#[cfg(fuzzing)]
pub use fuzzing::parse_on_every_route;
pub use generate::GenerateFormat;
pub use options::UsageReporting;
pub use reading::Field;
pub use replay::{RecordedRequest, Replay};
pub use service::{Limits, Service};
