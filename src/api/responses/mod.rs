//! OpenAI's Responses API: `POST /v1/responses`.

mod input;
mod reply;
mod request;
mod writer;

use std::sync::Arc;

pub use reply::Response;
pub use request::ResponsesRequest;
use request::Truncation;
use writer::{Keeping, ResponseWriter};

use super::body::to_json;
use super::reading::{Field, Result};
use super::reply_writer::Accepted;
use super::service::Service;
use crate::budget::Purpose;

pub const PATH: &str = "/v1/responses";

pub fn accept(body: Field, service: Arc<Service>) -> Result<Accepted> {
    let request: ResponsesRequest = body.clone().read()?;
    let messages = request.read_messages(&body)?;
    let mut keeping = None;
    if request.store != Some(false) {
        let budget = body.parsing.budget.clone();
        let conversation = to_json(&messages);
        let charge = budget.charge(Purpose::Work, 2 * conversation.len())?;
        keeping = Some(Keeping { conversation, budget, _charge: charge });
    }
    let asks_to_truncate = request.truncation == Some(Truncation::Auto);
    let (options, input) = request.into_chat(&body, messages)?;
    let output_items = options.into_output_items(&body, input, service).map_err(|error| {
        if !asks_to_truncate || !error.is_context_overflow() {
            return error;
        }
        let advice =
            "`truncation` can't be \"auto\" then, since this server drops no input; use `truncate_prompt_tokens`.";
        error.with_advice(advice).with_param("truncation")
    })?;
    Ok(output_items.accepted(|output_items| ResponseWriter::new(output_items, request::settings(body.value), keeping)))
}

pub fn count_tokens(body: Field) -> Result<String> {
    let request: ResponsesRequest = body.clone().read()?;
    let messages = request.read_messages(&body)?;
    let (options, input) = request.into_chat(&body, messages)?;
    options.count_tokens(&body, input, "response.input_tokens")
}
