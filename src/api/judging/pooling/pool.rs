//! `POST /pooling`: final hidden states or a head's values, for each input or for each of its tokens.

use schemars::JsonSchema;
use serde::Serialize;

use super::input::InputFields;
use super::readout::{Readout, Rows};
use super::reply::write_list;
use super::unread;
use super::wire::{EncodingFields, PooledValues};
use crate::api::error::ApiError;
use crate::api::judging::{Judging, JudgingFields, Scored};
use crate::api::reading::{Count, Declared, Field, Result, keywords, request_type};
use crate::api::reply_writer::Output;
use crate::api::served::{classifier, unserved};
use crate::model::Tasks;

pub const PATH: &str = "/pooling";

request_type! {
    #[schemars(example = serde_json::json!({"input": "The sky is blue.", "task": "embed"}))]
    pub struct PoolingRequest<'a> {
        /// The default is `classify` for a classifier, `token_classify` for a token classifier, and else `embed`.
        task: Option<PoolingTask>,
        /// Cuts each state to this width before it is normalized. Only a Matryoshka model allows that.
        dimensions: Option<Count<1, { u32::MAX as usize }>>,
        /// Whether a head's activation is applied, or a state is scaled to length one. The default is true for a head,
        /// the model's own for an embedding model, and false for any other model's states.
        use_activation: Option<bool>,
    }
    includes { shared: JudgingFields<'a>, input: InputFields<'a>, encoding: EncodingFields }
}

keywords! {
    pub enum PoolingTask {
        Embed = "embed",
        Classify = "classify",
        TokenEmbed = "token_embed",
        TokenClassify = "token_classify",
    }
}

#[derive(Serialize, JsonSchema)]
pub struct PoolingEntry {
    index: usize,
    object: &'static str,
    data: PooledValues,
}

impl PoolingRequest<'_> {
    fn rows<'t>(&self, tasks: &'t Tasks) -> Result<Rows<'t>> {
        let own_task = match &tasks.head {
            None => PoolingTask::Embed,
            Some(head) if head.is_per_token => PoolingTask::TokenClassify,
            Some(_) => PoolingTask::Classify,
        };
        let rows = match self.task.unwrap_or(own_task) {
            PoolingTask::Embed => Some(Rows::LastState),
            PoolingTask::TokenEmbed => Some(Rows::EveryState),
            PoolingTask::Classify => classifier(tasks).map(Rows::PooledLogits),
            PoolingTask::TokenClassify => tasks.head.is_some().then_some(Rows::EveryLogits),
        };
        rows.ok_or_else(|| unserved(tasks).with_param("task"))
    }

    fn readout(&self, body: &Field, tasks: &Tasks, rows: Rows) -> Result<Readout> {
        let dimensions = self.dimensions.as_ref().map(|dimensions| dimensions.0);
        match (rows, &tasks.head) {
            (Rows::PooledLogits(_) | Rows::EveryLogits, Some(head)) => match dimensions {
                Some(_) => Err(ApiError::invalid("dimensions", "applies only to the tasks embed and token_embed")),
                None => Ok(Readout::of_logits(head, self.use_activation)),
            },
            _ => {
                let hidden_size = body.service.info.hidden_size;
                Readout::of_states(tasks.embedding.as_deref(), hidden_size, dimensions, self.use_activation)
            }
        }
    }
}

pub fn accept(body: Field) -> Result<Judging> {
    let request: PoolingRequest = body.clone().read()?;
    let tasks = request.shared.tasks(&body);
    let rows = request.rows(&tasks)?;
    unread::refuse(&body, PoolingRequest::declares)?;
    let readout = request.readout(&body, &tasks, rows)?;
    let format = request.encoding.format();
    let is_per_token = rows.is_per_token();
    let prompts = rows.of_prompts("pool", request.input.prompts(&body)?);
    let write = move |scored: &Scored, output: &mut Output| {
        write_list(scored, output, scored.reports.len(), |index| PoolingEntry {
            index,
            object: "pooling",
            data: format.encode(&scored.reports[index], readout, is_per_token),
        })
    };
    request.shared.into_judging(&body, prompts, write)
}
