//! Anthropic's Messages API: `POST /v1/messages` and `POST /v1/messages/count_tokens`.

mod blocks;
mod error;
mod reply;
mod request;
mod system;
mod tools;

use std::sync::Arc;

pub use error::AnthropicError;
pub use reply::MessageReply;
use reply::MessageWriter;
pub use request::{CountRequest, MessagesRequest};

use super::reading::{Field, Result};
use super::reply_writer::Accepted;
use super::service::Service;

pub const PATH: &str = "/v1/messages";

pub fn accept(body: Field, service: Arc<Service>) -> Result<Accepted> {
    let (options, input) = body.clone().read::<MessagesRequest>()?.into_chat(&body)?;
    Ok(options.into_output_items(&body, input, service)?.accepted(MessageWriter))
}

pub fn count_tokens(body: Field) -> Result<String> {
    let (options, input) = body.clone().read::<CountRequest>()?.into_chat(&body)?;
    options.count_tokens(&body, input, "token_count")
}
