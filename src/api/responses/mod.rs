//! OpenAI's Responses API: `POST /v1/responses`.

mod calls;
mod history;
mod input;
mod reply;
mod request;
mod toolbox;
mod tools;
mod writer;

use std::sync::Arc;

pub use reply::Response;
pub use request::ResponsesRequest;
use request::{Settings, Truncation};
use writer::{Keeping, ResponseWriter};

use super::body::to_json;
use super::reading::{Field, Result};
use super::reply_writer::Accepted;
use super::service::Service;
use crate::budget::Purpose;

pub const PATH: &str = "/v1/responses";

pub fn accept(body: Field, service: Arc<Service>) -> Result<Accepted> {
    let request: ResponsesRequest = body.clone().read()?;
    let history = request.read_history(&body)?;
    let mut keeping = None;
    if request.store != Some(false) {
        let budget = body.parsing.budget.clone();
        let messages = to_json(&history.messages);
        let loaded_tools = to_json(&history.toolbox.loaded);
        let charge = budget.charge(Purpose::Work, 2 * (messages.len() + loaded_tools.len()))?;
        keeping = Some(Keeping { messages, loaded_tools, budget, _charge: charge });
    }
    let asks_to_truncate = request.truncation == Some(Truncation::Auto);
    let (options, input, tool_names) = request.into_chat(&body, history)?;
    let output_items = options.into_output_items(&body, input, service).map_err(|error| {
        if !asks_to_truncate || !error.is_context_overflow() {
            return error;
        }
        let advice =
            "`truncation` can't be \"auto\" then, since this server drops no input; use `truncate_prompt_tokens`.";
        error.with_advice(advice).with_param("truncation")
    })?;
    let settings = Settings::new(body.value, tool_names);
    Ok(output_items.accepted(|output_items| ResponseWriter::new(output_items, settings, keeping)))
}

pub fn count_tokens(body: Field) -> Result<String> {
    let request: ResponsesRequest = body.clone().read()?;
    let history = request.read_history(&body)?;
    let (options, input, _) = request.into_chat(&body, history)?;
    options.count_tokens(&body, input, "response.input_tokens")
}
