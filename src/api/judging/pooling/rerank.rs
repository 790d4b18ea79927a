//! `POST /rerank`: documents in the order of their scores for one query.

use schemars::JsonSchema;
use serde::Serialize;

use super::pairs::{PairFields, PairText, PairTexts, Pairs, Scorer};
use super::unread;
use crate::api::judging::{Judging, JudgingFields, Scored};
use crate::api::reading::{Count, Declared, Field, Result, request_type};
use crate::api::reply_writer::Output;
use crate::api::usage::Usage;
use crate::streamed::StreamedList;

pub const PATH: &str = "/rerank";
pub const V1_PATH: &str = "/v1/rerank";
pub const V2_PATH: &str = "/v2/rerank";

request_type! {
    #[schemars(example = serde_json::json!({"query": "Sky?", "documents": ["It is blue.", "Cheese."], "top_n": 1}))]
    pub struct RerankRequest<'a> {
        query: PairText<'a>,
        documents: PairTexts<'a>,
        /// The most results to return. With 0, the default, all are returned.
        top_n: Option<Count<0, { u32::MAX as usize }>>,
    }
    includes { shared: JudgingFields<'a>, pairing: PairFields<'a> }
}

#[derive(Serialize, JsonSchema)]
pub struct Reranking<'a> {
    id: &'a str,
    created: i64,
    model: &'a str,
    system_fingerprint: &'a str,
    /// The best document comes first. Documents with equal scores keep their order.
    results: StreamedList<'a, RankedDocument<'a>>,
    usage: &'a Usage,
}

#[derive(Serialize, JsonSchema)]
struct RankedDocument<'a> {
    /// The document's place in the request.
    index: usize,
    document: RankedText<'a>,
    relevance_score: f64,
}

#[derive(Serialize, JsonSchema)]
struct RankedText<'a> {
    text: &'a str,
}

pub fn accept(body: Field) -> Result<Judging> {
    let request: RerankRequest = body.clone().read()?;
    unread::refuse(&body, RerankRequest::declares)?;
    let pairs = Pairs { queries: std::slice::from_ref(&request.query), documents: request.documents.as_slice() };
    let (prompts, scorer) = request.pairing.prompts(&body, &request.shared.tasks(&body), "rerank", pairs)?;
    let mut texts = Vec::new();
    for document in request.documents.as_slice() {
        document.field.hold_copies(document.field.value, 1)?;
        texts.push(document.get()?.to_owned());
    }
    let top_n = request.top_n.as_ref().map(|top_n| top_n.0).filter(|&top_n| top_n > 0).unwrap_or(texts.len());
    let write = move |scored: &Scored, output: &mut Output| {
        serde_json::to_writer(output, &ranking(scored, scorer, &texts, top_n))
    };
    request.shared.into_judging(&body, prompts, write)
}

fn ranking<'a>(scored: &'a Scored, scorer: Scorer, texts: &'a [String], top_n: usize) -> Reranking<'a> {
    let mut order = Vec::from_iter((0..texts.len()).map(|index| (index, scorer.score(scored, index))));
    order.sort_by(|(_, first), (_, second)| second.total_cmp(first));
    let result = move |(index, relevance_score): (usize, f64)| RankedDocument {
        index,
        document: RankedText { text: &texts[index] },
        relevance_score,
    };
    Reranking {
        id: &scored.request.id,
        created: scored.created,
        model: &scored.model,
        system_fingerprint: &scored.fingerprint,
        results: StreamedList::new(order.into_iter().take(top_n).map(result)),
        usage: &scored.usage,
    }
}
