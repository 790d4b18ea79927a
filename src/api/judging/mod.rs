//! The routes that score prompts and generate nothing. Each reads its body into one engine request, and writes one
//! reply from the scores of all that request's prompts.

mod answer;
mod candidates;
pub mod decisions;
pub mod likelihoods;
pub mod pooling;

use std::io;
use std::sync::Arc;

use self::decisions::{openai, systemone};
use self::pooling::{classify, embeddings, pool, rerank, score};
use super::error::{ApiError, ErrorKind};
use super::generation::refusal;
use super::options::QueueFields;
use super::reading::{Declared, Field, Result, ServedModel, request_type};
use super::reply_writer::Output;
use super::served::tasks_of;
use super::service::Service;
use super::usage::Usage;
use crate::engine::{Delta, Finish, Outputs, Prompt, PromptReport, PromptScores, Request, ValidRequest};
use crate::model::Tasks;

pub type JudgingReader = fn(Field) -> Result<Judging>;

pub const JUDGING_ROUTES: &[(&str, JudgingReader)] = &[
    (likelihoods::PATH, likelihoods::accept),
    (systemone::PATH, systemone::accept),
    (openai::PATH, openai::accept),
    (classify::PATH, classify::accept),
    (pool::PATH, pool::accept),
    (embeddings::PATH, embeddings::accept),
    (score::PATH, score::accept),
    (score::V1_PATH, score::accept),
    (rerank::PATH, rerank::accept),
    (rerank::V1_PATH, rerank::accept),
    (rerank::V2_PATH, rerank::accept),
];

/// Returns the reader of the route at `path`, if that route only scores prompts.
pub fn judging_route(path: &str) -> Option<JudgingReader> {
    JUDGING_ROUTES.iter().find(|(known, _)| *known == path).map(|&(_, read)| read)
}

/// Returns true if the route at `path` reads the field `name`. It knows the routes that Python has methods for. A route
/// ignores a field that it doesn't know, and those methods must refuse a misspelled argument.
pub fn reads_field(path: &str, name: &str) -> bool {
    match path {
        likelihoods::PATH => likelihoods::LikelihoodsRequest::declares(name),
        openai::PATH => openai::DecisionsRequest::declares(name),
        classify::PATH => classify::ClassifyRequest::declares(name),
        embeddings::PATH => embeddings::EmbeddingRequest::declares(name),
        _ => false,
    }
}

request_type! {
    /// The fields that all judging routes share.
    pub struct JudgingFields<'a> {}
    includes { queue: QueueFields<'a> }
    checks { model: Option<ServedModel> }
}

/// The parts of a request that each judging route reads in its own way.
pub struct ScoredPrompts {
    pub id_prefix: &'static str,
    pub prompts: Vec<Prompt>,
    pub scores: PromptScores,
    /// See [`Request::shares_prefixes`].
    pub shares_prefixes: bool,
}

type WriteReply = dyn FnOnce(&Scored, &mut Output) -> serde_json::Result<()> + Send;

/// Gives a reply's numbers to a caller that wants them without JSON.
pub enum ScoreReader {
    Likelihoods(Arc<likelihoods::PlacedCandidates>),
    /// Each prompt has one row of values.
    Pooled(pooling::Readout),
}

/// A request for the engine, and the way to write its reply.
pub struct Judging {
    pub request: Arc<ValidRequest>,
    /// The time of the request, in Unix seconds.
    created: i64,
    write: Box<WriteReply>,
    /// Only some routes have one.
    pub reader: Option<ScoreReader>,
}

/// What the engine computed for a request, and what every reply says about that.
pub struct Scored {
    pub request: Arc<ValidRequest>,
    pub created: i64,
    pub model: String,
    pub fingerprint: String,
    pub usage: Usage,
    /// Each prompt has a report.
    pub reports: Vec<Arc<PromptReport>>,
}

impl JudgingFields<'_> {
    /// Returns the tasks of the model or the adapter that the request names.
    pub fn tasks(&self, body: &Field) -> Tasks {
        tasks_of(body.service, self.model.as_ref())
    }

    /// Builds the request. The route must have checked each prompt's length, so that the error names the right field.
    pub fn into_judging(
        self,
        body: &Field,
        ScoredPrompts { id_prefix, prompts, scores, shares_prefixes }: ScoredPrompts,
        write: impl FnOnce(&Scored, &mut Output) -> serde_json::Result<()> + Send + 'static,
    ) -> Result<Judging> {
        let outputs = Outputs { prompt_scores: Some(scores), ..Outputs::default() };
        let request = Request {
            adapter: self.model.and_then(|model| model.0),
            shares_prefixes,
            ..self.queue.request(body.parsing, id_prefix, prompts, outputs)
        };
        let request = ValidRequest::new(request, &body.service.info).map_err(|error| refusal(error, "body"))?;
        Ok(Judging { request: Arc::new(request), created: body.parsing.time, write: Box::new(write), reader: None })
    }
}

impl Judging {
    fn with_reader(self, reader: ScoreReader) -> Self {
        Self { reader: Some(reader), ..self }
    }

    /// Gathers the scores from one finished delta for each prompt. Returns `None` if the weights changed between the
    /// prompts. Such scores can't be compared with each other, so the request must run again.
    pub fn gather(&self, service: &Service, choices: Vec<Delta>) -> Result<Option<Scored>> {
        if choices.iter().any(|choice| choice.finish == Some(Finish::Abort)) {
            let message = "The request was aborted before all its scores were computed.";
            return Err(ApiError::new(ErrorKind::Conflict, message).with_code("aborted"));
        }
        let version = choices[0].version.clone().expect("a finished choice has a version");
        if choices.iter().any(|choice| choice.versions.has_other_than(&version, &self.request)) {
            return Ok(None);
        }
        let request = &self.request;
        let usage = Vec::from_iter(choices.iter().map(|choice| choice.usage));
        Ok(Some(Scored {
            request: Arc::clone(request),
            created: self.created,
            model: request.adapter.as_ref().map_or(&service.model_name, |adapter| &adapter.name).clone(),
            fingerprint: version.fingerprint_for(request),
            usage: Usage::of(request, &usage),
            reports: choices.into_iter().map(|choice| choice.prompt.expect("a scored prompt has a report")).collect(),
        }))
    }

    pub fn write(self, scored: &Scored, output: &mut Output) -> io::Result<()> {
        Ok((self.write)(scored, output)?)
    }
}
