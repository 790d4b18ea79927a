//! `POST /v1/systemone`: decisions in TypeSafe's format.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use super::outcome::{AnswerEvidence, Outcome};
use super::plan::{DecisionFields, Plan};
use super::question::{AnswerOption, Content, Kind, MAX_OPTIONS, MAX_QUESTIONS, Question};
use super::wording::PROMPT_VERSION;
use crate::api::error::ApiError;
use crate::api::judging::{Judging, JudgingFields, Scored};
use crate::api::options::QueueFields;
use crate::api::reading::{
    Declared, Entries, Field, FromField, Lazy, List, Result, ServedModel, keywords, request_type,
};
use crate::api::reply_writer::Output;
use crate::api::served::require_generation;
use crate::api::token_view::Ordered;
use crate::api::unread;

pub const PATH: &str = "/v1/systemone";
/// TypeSafe's clients send this name by default.
const DEFAULT_MODEL: &str = "jev-latest";

request_type! {
    /// A request to answer `questions` about a `state`.
    #[schemars(example = serde_json::json!({
        "state": "The tap leaks.", "questions": {"urgent": {"type": "noul", "instructions": "Is it urgent?"}}
    }))]
    pub struct SystemOneRequest<'a> {
        /// The model's name, an adapter's, or `jev-latest` for the model. Any other is a 404.
        model: Option<Lazy<'a, &'a str>>,
        state: Content<'a>,
        /// The questions, by ids of your choice. An id never reaches the model.
        questions: Entries<'a, Lazy<'a, SystemOneQuestion<'a>>, 1, MAX_QUESTIONS>,
    }
    includes { decision: DecisionFields, queue: QueueFields<'a> }
    refuses ["assets"] with "Decisions take only text and JSON."
}

keywords! {
    enum SystemOneQuestionType { Noul = "noul", Choice = "choice", Score = "score" }
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum SystemOneQuestion<'a> {
    Noul(NoulQuestion<'a>),
    Choice(SystemOneChoice<'a>),
    Score(SystemOneScore<'a>),
}

impl<'a> FromField<'a> for SystemOneQuestion<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        field.object()?;
        let advice = |error: ApiError| error.with_advice("This route takes `criteria`.");
        field.refuse_members(["choices", "levels", "options"]).map_err(advice)?;
        match field.member::<SystemOneQuestionType>("type")? {
            SystemOneQuestionType::Noul => field.read().map(Self::Noul),
            SystemOneQuestionType::Choice => field.read().map(Self::Choice),
            SystemOneQuestionType::Score => field.read().map(Self::Score),
        }
    }
}

request_type! {
    /// A yes/no question. It needs `instructions`, or a description in `criteria`.
    struct NoulQuestion<'a> {
        instructions: Option<Content<'a>>,
        /// Descriptions of the answers `true` and `false`.
        criteria: Option<Entries<'a, Option<Content<'a>>, 0, 2>>,
    }
    checks { r#type: SystemOneQuestionType }
}

request_type! {
    struct SystemOneChoice<'a> {
        instructions: Option<Content<'a>>,
        /// The options' descriptions, by their names.
        criteria: Entries<'a, Option<Content<'a>>, 2, MAX_OPTIONS>,
    }
    checks { r#type: SystemOneQuestionType }
}

request_type! {
    struct SystemOneScore<'a> {
        instructions: Option<Content<'a>>,
        /// The levels' descriptions, from the lowest to the highest.
        criteria: List<Content<'a>, 2, MAX_OPTIONS>,
    }
    checks { r#type: SystemOneQuestionType }
}

/// What an answer repeats from its question.
enum AnswerForm {
    Noul,
    Choice { names: Vec<String> },
    Score { legend: Vec<Box<RawValue>> },
}

fn read_question<'a>(lazy: &Lazy<'a, SystemOneQuestion<'a>>) -> Result<(Question<'a>, AnswerForm)> {
    let field = lazy.field.path().to_owned();
    match lazy.get()? {
        SystemOneQuestion::Noul(NoulQuestion { instructions, criteria, .. }) => {
            let options = noul_options(&lazy.field, criteria.map(|criteria| criteria.0).unwrap_or_default())?;
            if instructions.is_none() && options.iter().all(|option| option.description.is_none()) {
                return Err(lazy.field.missing("instructions").with_advice("Only `criteria` can take its place."));
            }
            Ok((Question { field, kind: Kind::Predicate, instructions, options }, AnswerForm::Noul))
        }
        SystemOneQuestion::Choice(SystemOneChoice { instructions, criteria, .. }) => {
            let mut names = Vec::new();
            let mut options = Vec::new();
            for (name, description) in criteria.0 {
                names.push(name.to_owned());
                options.push(AnswerOption { name: Some(Content::from(name)), description });
            }
            Ok((Question { field, kind: Kind::Choice, instructions, options }, AnswerForm::Choice { names }))
        }
        SystemOneQuestion::Score(SystemOneScore { instructions, criteria, .. }) => {
            let mut legend = Vec::new();
            let mut options = Vec::new();
            for level in criteria.0 {
                let json = match &level {
                    Content::Text(text) => to_raw_value(text),
                    Content::Json(value) => to_raw_value(value),
                };
                legend.push(json.expect("a level was read from JSON"));
                options.push(AnswerOption { name: None, description: Some(level) });
            }
            Ok((Question { field, kind: Kind::Score, instructions, options }, AnswerForm::Score { legend }))
        }
    }
}

fn noul_options<'a>(question: &Field, criteria: Vec<(&str, Option<Content<'a>>)>) -> Result<Vec<AnswerOption<'a>>> {
    let mut yes = AnswerOption::default();
    let mut no = AnswerOption::default();
    for (key, description) in criteria {
        match key {
            "true" => yes.description = description,
            "false" => no.description = description,
            _ => return Err(ApiError::invalid(&question.path_of("criteria"), "may have only `true` and `false`")),
        }
    }
    Ok(vec![yes, no])
}

/// A served name takes precedence, so an operator can make an adapter the clients' default.
fn read_model(name: Option<Lazy<&str>>) -> Result<Option<ServedModel>> {
    let Some(name) = name else { return Ok(None) };
    match name.field.clone().read::<ServedModel>() {
        Err(_) if *name.field.value == DEFAULT_MODEL => Ok(None),
        model => model.map(Some),
    }
}

pub fn accept(body: Field) -> Result<Judging> {
    let request: SystemOneRequest = body.clone().read()?;
    let shared = JudgingFields { model: read_model(request.model)?, queue: request.queue };
    // The format asks that unknown fields be ignored. Nothing is sampled here, so a seed changes no result.
    unread::refuse(&body, |name| SystemOneRequest::declares(name) || name == "seed")?;
    require_generation(&shared.tasks(&body))?;
    let mut questions = Vec::new();
    let mut forms = Vec::new();
    for (id, lazy) in &request.questions.0 {
        let (question, form) = read_question(lazy)?;
        questions.push(question);
        forms.push(((*id).to_owned(), form));
    }
    let (plan, prompts) = request.decision.plan(&body, &request.state, &[], &questions)?;
    let write =
        move |scored: &Scored, output: &mut Output| serde_json::to_writer(output, &reply(&plan, &forms, scored));
    shared.into_judging(&body, prompts, write)
}

/// The format reserves all names without the prefix `x_`.
#[derive(Serialize, JsonSchema)]
pub struct SystemOneReply<'a> {
    model: &'a str,
    answers: Ordered<String, SystemOneAnswer<'a>>,
    usage: SystemOneUsage,
    x_created: i64,
    x_system_fingerprint: &'a str,
    x_prompt_version: usize,
}

#[derive(Serialize, JsonSchema)]
struct SystemOneUsage {
    /// A prefix that several prompts share counts once.
    input_tokens: usize,
    output_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct SystemOneAnswer<'a> {
    #[serde(flatten)]
    verdict: SystemOneVerdict<'a>,
    #[serde(flatten)]
    evidence: AnswerEvidence<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum SystemOneVerdict<'a> {
    Noul {
        noul: f64,
    },
    Choice {
        choice: &'a str,
        probabilities: Ordered<String, f64>,
        confidence: f64,
    },
    Score {
        score: f64,
        #[schemars(with = "Map<String, Value>")]
        legend: Ordered<String, &'a RawValue>,
        probabilities: Ordered<String, f64>,
        confidence: f64,
    },
}

fn by_index<T>(values: impl Iterator<Item = T>) -> Ordered<String, T> {
    Ordered(values.enumerate().map(|(index, value)| (index.to_string(), value)).collect())
}

fn verdict<'a>(form: &'a AnswerForm, outcome: &Outcome) -> SystemOneVerdict<'a> {
    let probabilities = outcome.probabilities.iter().copied();
    match form {
        AnswerForm::Noul => SystemOneVerdict::Noul { noul: outcome.probabilities[0] },
        AnswerForm::Choice { names } => SystemOneVerdict::Choice {
            choice: &names[outcome.best()],
            probabilities: Ordered(names.iter().cloned().zip(probabilities).collect()),
            confidence: outcome.choice_confidence(),
        },
        AnswerForm::Score { legend } => SystemOneVerdict::Score {
            score: outcome.expected_level(),
            legend: by_index(legend.iter().map(|level| &**level)),
            probabilities: by_index(probabilities),
            confidence: outcome.score_confidence(),
        },
    }
}

fn reply<'a>(plan: &'a Plan, forms: &'a [(String, AnswerForm)], scored: &'a Scored) -> SystemOneReply<'a> {
    let mut answers = Vec::new();
    for ((id, form), outcome) in forms.iter().zip(plan.outcomes(scored)) {
        answers.push((id.clone(), SystemOneAnswer { verdict: verdict(form, &outcome), evidence: outcome.evidence }));
    }
    SystemOneReply {
        model: &scored.model,
        answers: Ordered(answers),
        usage: SystemOneUsage { input_tokens: scored.usage.prompt_tokens, output_tokens: 0 },
        x_created: scored.created,
        x_system_fingerprint: &scored.fingerprint,
        x_prompt_version: PROMPT_VERSION,
    }
}
