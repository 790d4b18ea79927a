//! `POST /v1/messages` and its token count, Anthropic's format.

mod blocks;
mod error;
mod reply;
mod request;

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
    let chat = body.clone().read::<MessagesRequest>()?.as_chat(&body)?;
    Ok(chat.accept("msg", service)?.accepted(MessageWriter))
}

pub fn count_tokens(body: Field) -> Result<String> {
    body.clone().read::<CountRequest>()?.as_chat(&body)?.count_tokens("token_count")
}
