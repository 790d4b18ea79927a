//! `POST /score`: a score for each pair of a query and a document.

use schemars::JsonSchema;
use serde::Serialize;

use super::pairs::{PairFields, PairText, PairTexts, Pairs};
use super::reply::write_list;
use super::unread;
use crate::api::error::ApiError;
use crate::api::judging::{Judging, JudgingFields, Scored};
use crate::api::reading::{Declared, Field, Result, request_type};
use crate::api::reply_writer::Output;

pub const PATH: &str = "/score";
pub const V1_PATH: &str = "/v1/score";

request_type! {
    #[schemars(example = serde_json::json!({"queries": "Sky?", "documents": ["It is blue.", "Cheese."]}))]
    pub struct ScoreRequest<'a> {
        /// One query for all documents, or one for each.
        queries: Option<PairTexts<'a>>,
        documents: Option<PairTexts<'a>>,
        /// Another name for `queries`.
        text_1: Option<PairTexts<'a>>,
        /// Another name for `documents`.
        text_2: Option<PairTexts<'a>>,
        /// Another name for `queries`.
        data_1: Option<PairTexts<'a>>,
        /// Another name for `documents`.
        data_2: Option<PairTexts<'a>>,
        /// Another name for `documents`.
        items: Option<PairTexts<'a>>,
    }
    includes { shared: JudgingFields<'a>, pairing: PairFields<'a> }
}

#[derive(Serialize, JsonSchema)]
pub struct PairScore {
    index: usize,
    object: &'static str,
    score: f64,
}

/// The texts of one side of the pairs, and the name under which they were sent.
struct Named<'t, 'a> {
    name: &'static str,
    texts: &'t [PairText<'a>],
}

/// Finds the one name that a side was sent under. The first is the one that a missing side is reported by.
fn find_side<'t, 'a>(body: &Field, names: &[(&'static str, &'t Option<PairTexts<'a>>)]) -> Result<Named<'t, 'a>> {
    let mut sent = names.iter().filter_map(|&(name, texts)| Some(Named { name, texts: texts.as_ref()?.as_slice() }));
    let side = sent.next().ok_or_else(|| body.missing(names[0].0))?;
    match sent.next() {
        Some(other) => Err(ApiError::invalid(other.name, format!("can't be used beside `{}`", side.name))),
        None => Ok(side),
    }
}

impl<'a> ScoreRequest<'a> {
    fn pairs(&self, body: &Field) -> Result<Pairs<'_, 'a>> {
        let Self { queries, documents, text_1, text_2, data_1, data_2, items, .. } = self;
        let queries = find_side(body, &[("queries", queries), ("text_1", text_1), ("data_1", data_1)])?;
        let documents =
            find_side(body, &[("documents", documents), ("text_2", text_2), ("data_2", data_2), ("items", items)])?;
        let count = documents.texts.len();
        if ![1, count].contains(&queries.texts.len()) {
            let found = queries.texts.len();
            let problem = format!("must have 1 text, or as many as `{}` has ({count}); got {found}", documents.name);
            return Err(ApiError::invalid(queries.name, problem));
        }
        Ok(Pairs { queries: queries.texts, documents: documents.texts })
    }
}

pub fn accept(body: Field) -> Result<Judging> {
    let request: ScoreRequest = body.clone().read()?;
    unread::refuse(&body, ScoreRequest::declares)?;
    let pairs = request.pairs(&body)?;
    let count = pairs.documents.len();
    let (prompts, scorer) = request.pairing.prompts(&body, &request.shared.tasks(&body), "score", pairs)?;
    let write = move |scored: &Scored, output: &mut Output| {
        let entry = |index| PairScore { index, object: "score", score: scorer.score(scored, index) };
        write_list(scored, output, count, entry)
    };
    request.shared.into_judging(&body, prompts, write)
}
