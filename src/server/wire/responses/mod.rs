//! `POST /v1/responses`, OpenAI's format of items.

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
use crate::server::budget::Purpose;

pub const PATH: &str = "/v1/responses";

pub fn accept(body: Field, service: Arc<Service>) -> Result<Accepted> {
    let (request, budget): (ResponsesRequest, _) = (body.clone().read()?, body.parsing.budget);
    let conversation = request.conversation(&body)?;
    let keeping = (request.store != Some(false)).then(|| {
        let conversation = to_json(&conversation.0);
        budget.charge(Purpose::Work, 2 * conversation.len()).map(|charge| Keeping {
            conversation,
            budget: budget.clone(),
            _charge: charge,
        })
    });
    let keeping = keeping.transpose()?;
    let outline = request.as_chat(&body, conversation)?.accept("resp", service).map_err(|error| {
        if request.truncation != Some(Truncation::Auto) || !error.is_context_overflow() {
            return error;
        }
        let advice =
            "`truncation` can't be \"auto\" then, since this server drops no input; use `truncate_prompt_tokens`.";
        error.with_advice(advice).with_param("truncation")
    })?;
    Ok(outline.accepted(|outline| ResponseWriter::new(outline, request::settings(body.value), keeping)))
}

pub fn count_tokens(body: Field) -> Result<String> {
    let request: ResponsesRequest = body.clone().read()?;
    request.as_chat(&body, request.conversation(&body)?)?.count_tokens("response.input_tokens")
}
