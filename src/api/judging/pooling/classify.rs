//! `POST /classify`: the label of each input, and the value of every label.

use schemars::JsonSchema;
use serde::Serialize;

use super::input::InputFields;
use super::readout::{Readout, Rows};
use super::reply::write_list;
use super::unread;
use super::wire::widened;
use crate::api::judging::{Judging, JudgingFields, ScoreReader, Scored};
use crate::api::reading::{Declared, Field, Result, request_type};
use crate::api::reply_writer::Output;
use crate::api::served::unserved;

pub const PATH: &str = "/classify";

request_type! {
    #[schemars(example = serde_json::json!({"input": ["It works.", "It leaks."]}))]
    pub struct ClassifyRequest<'a> {
        /// If false, `probs` has the head's logits.
        use_activation: Option<bool>,
    }
    includes { shared: JudgingFields<'a>, input: InputFields<'a> }
}

#[derive(Serialize, JsonSchema)]
pub struct Classification {
    index: usize,
    /// The label with the highest logit. A tie goes to the lower id.
    label: String,
    probs: Vec<f64>,
    num_classes: usize,
}

pub fn accept(body: Field) -> Result<Judging> {
    let request: ClassifyRequest = body.clone().read()?;
    let tasks = request.shared.tasks(&body);
    let Some(head) = tasks.head.clone().filter(|head| !head.is_per_token) else {
        return Err(unserved(&tasks));
    };
    unread::refuse(&body, ClassifyRequest::declares)?;
    let readout = Readout::of_logits(&head, request.use_activation);
    let prompts = Rows::PooledLogits(&head).of_prompts("classify", request.input.prompts(&body)?);
    let write = move |scored: &Scored, output: &mut Output| {
        write_list(scored, output, scored.reports.len(), |index| {
            let logits = &scored.reports[index].scores[0].values;
            let label = head.labels[argmax(logits)].clone();
            Classification { index, label, probs: widened(readout.apply(logits)), num_classes: logits.len() }
        })
    };
    Ok(request.shared.into_judging(&body, prompts, write)?.with_reader(ScoreReader::Pooled(readout)))
}

fn argmax(values: &[f32]) -> usize {
    (1..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}
