//! `POST /v1/embeddings`, for models that embed a text as its last token's state.

use schemars::JsonSchema;
use serde::Serialize;

use super::input::InputFields;
use super::readout::{Readout, Rows};
use super::reply::write_list;
use super::unread;
use super::wire::{EncodingFields, PooledValues};
use crate::api::judging::{Judging, JudgingFields, ScoreReader, Scored};
use crate::api::reading::{Count, Declared, Field, Result, request_type};
use crate::api::reply_writer::Output;
use crate::api::served::unserved;

pub const PATH: &str = "/v1/embeddings";

request_type! {
    #[schemars(example = serde_json::json!({"input": ["The sky is blue."]}))]
    pub struct EmbeddingRequest<'a> {
        /// Cuts each embedding to this width before it is normalized. Only a Matryoshka model allows that.
        dimensions: Option<Count<1, { u32::MAX as usize }>>,
        /// Whether each embedding is scaled to length one. The default is the model's own.
        use_activation: Option<bool>,
    }
    includes { shared: JudgingFields<'a>, input: InputFields<'a>, encoding: EncodingFields }
}

#[derive(Serialize, JsonSchema)]
pub struct EmbeddingEntry {
    index: usize,
    object: &'static str,
    embedding: PooledValues,
}

pub fn accept(body: Field) -> Result<Judging> {
    let request: EmbeddingRequest = body.clone().read()?;
    let tasks = request.shared.tasks(&body);
    let embedding = tasks.embedding.as_deref().ok_or_else(|| unserved(&tasks))?;
    unread::refuse(&body, EmbeddingRequest::declares)?;
    let dimensions = request.dimensions.as_ref().map(|dimensions| dimensions.0);
    let hidden_size = body.service.info.hidden_size;
    let readout = Readout::of_states(Some(embedding), hidden_size, dimensions, request.use_activation)?;
    let format = request.encoding.format();
    let prompts = Rows::LastState.of_prompts("embd", request.input.prompts(&body)?);
    let write = move |scored: &Scored, output: &mut Output| {
        write_list(scored, output, scored.reports.len(), |index| EmbeddingEntry {
            index,
            object: "embedding",
            embedding: format.encode(&scored.reports[index], readout, false),
        })
    };
    Ok(request.shared.into_judging(&body, prompts, write)?.with_reader(ScoreReader::Pooled(readout)))
}
