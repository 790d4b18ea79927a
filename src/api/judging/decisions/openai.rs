//! `POST /v1/decisions`: decisions in OpenAI's format.

use schemars::{JsonSchema, json_schema};
use serde::Serialize;
use serde_json::Value;

use super::input::{DecisionInput, DecisionText};
use super::outcome::{AnswerEvidence, Outcome};
use super::plan::{DecisionFields, Plan};
use super::question::{AnswerOption, Content, Kind, MAX_OPTIONS, MAX_QUESTIONS, Question};
use super::wording::PROMPT_VERSION;
use crate::api::error::ApiError;
use crate::api::judging::{Judging, JudgingFields, Scored};
use crate::api::reading::{Declared, Field, FromField, Lazy, List, Result, inline_schema, keywords, request_type};
use crate::api::reply_writer::Output;
use crate::api::served::require_generation;
use crate::api::unread;

pub const PATH: &str = "/v1/decisions";

request_type! {
    /// A request to answer `questions` about an `input`.
    #[schemars(example = serde_json::json!({
        "input": "The tap leaks.", "questions": [{"type": "predicate", "instructions": "Is it urgent?"}]
    }))]
    pub struct DecisionsRequest<'a> {
        input: DecisionInput<'a>,
        questions: List<Lazy<'a, DecisionQuestion<'a>>, 1, MAX_QUESTIONS>,
    }
    includes { decision: DecisionFields, shared: JudgingFields<'a> }
}

keywords! {
    enum DecisionQuestionType { Predicate = "predicate", Choice = "choice", Score = "score" }
}

request_type! {
    struct DecisionQuestion<'a> {
        r#type: DecisionQuestionType,
        instructions: DecisionText<'a>,
        /// The answer repeats this name. It never reaches the model.
        name: Option<&'a str>,
        /// The options of a `choice`. No two may have the same value.
        choices: Option<List<DecisionChoice<'a>, 2, MAX_OPTIONS>>,
        /// The levels of a `score`, from the lowest to the highest.
        levels: Option<List<DecisionLevel<'a>, 2, MAX_OPTIONS>>,
    }
    refuses ["criteria", "options"] with "This route takes `choices` or `levels`."
}

request_type! {
    struct DecisionChoice<'a> {
        value: ChoiceValue<'a>,
        description: Option<&'a str>,
    }
}

request_type! {
    struct DecisionLevel<'a> {
        label: &'a str,
        description: Option<&'a str>,
    }
}

struct ChoiceValue<'a>(&'a Value);

impl<'a> FromField<'a> for ChoiceValue<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(_) | Value::Bool(_) => Ok(Self(field.value)),
            _ => Err(field.must_be("a string, true or false")),
        }
    }
}

inline_schema!(impl [] ChoiceValue<'_>, |_| json_schema!({"type": ["string", "boolean"]}));

/// What an answer repeats from its question.
struct AnswerForm {
    name: Option<String>,
    kind: Kind,
    /// The values of a choice, or the labels of a score's levels.
    values: Vec<Value>,
}

fn read_question<'a>(lazy: &Lazy<'a, DecisionQuestion<'a>>) -> Result<(Question<'a>, AnswerForm)> {
    let field = &lazy.field;
    let given = lazy.get()?;
    let mut values = Vec::new();
    let mut options = Vec::new();
    let kind = match given.r#type {
        DecisionQuestionType::Predicate => {
            field.refuse_members(["choices", "levels"]).map_err(for_other_type)?;
            options.resize_with(2, AnswerOption::default);
            Kind::Predicate
        }
        DecisionQuestionType::Choice => {
            field.refuse_members(["levels"]).map_err(for_other_type)?;
            let List(choices) = given.choices.ok_or_else(|| field.missing("choices"))?;
            for DecisionChoice { value: ChoiceValue(value), description } in choices {
                if let Some(earlier) = values.iter().position(|other: &Value| other == value) {
                    let path = field.path_of(&format!("choices[{}].value", values.len()));
                    return Err(ApiError::invalid(&path, format!("is the same as that of `choices[{earlier}]`")));
                }
                values.push(value.clone());
                options.push(described(Content::from(value), description));
            }
            Kind::Choice
        }
        DecisionQuestionType::Score => {
            field.refuse_members(["choices"]).map_err(for_other_type)?;
            let List(levels) = given.levels.ok_or_else(|| field.missing("levels"))?;
            for DecisionLevel { label, description } in levels {
                values.push(Value::from(label));
                options.push(described(Content::from(label), description));
            }
            Kind::Score
        }
    };
    let mut images = Vec::new();
    let instructions = Some(Content::Text(given.instructions.text(&mut images)));
    if let Some(image) = images.first() {
        return Err(ApiError::invalid(&image.field, "can't be in a question; put the image into `input`"));
    }
    let question = Question { field: field.path().to_owned(), kind, instructions, options };
    Ok((question, AnswerForm { name: given.name.map(str::to_owned), kind, values }))
}

fn described<'a>(name: Content<'a>, description: Option<&'a str>) -> AnswerOption<'a> {
    AnswerOption { name: Some(name), description: description.map(Content::from) }
}

fn for_other_type(error: ApiError) -> ApiError {
    error.with_advice("It belongs to another `type` of question.")
}

/// SGLang serves another format on this path, whose requests would otherwise get a puzzling error about one field.
fn refuse_sglang_format(body: &Field) -> Result<()> {
    let mut questions = body.value["questions"].as_array().into_iter().flatten();
    if questions.any(|question| question["type"] == "yes_no" || !question["question"].is_null()) {
        let problem = "are in SGLang's format, and this route takes OpenAI's: each has `instructions`, and the `type` \
            `predicate`, `choice` with `choices`, or `score` with `levels`";
        return Err(ApiError::invalid("questions", problem));
    }
    Ok(())
}

pub fn accept(body: Field) -> Result<Judging> {
    refuse_sglang_format(&body)?;
    let request: DecisionsRequest = body.clone().read()?;
    unread::refuse(&body, DecisionsRequest::declares)?;
    require_generation(&request.shared.tasks(&body))?;
    let mut questions = Vec::new();
    let mut forms = Vec::new();
    for lazy in &request.questions.0 {
        let (question, form) = read_question(lazy)?;
        questions.push(question);
        forms.push(form);
    }
    let mut images = Vec::new();
    let input = Content::Text(request.input.text(&mut images));
    let (plan, prompts) = request.decision.plan(&body, &input, &images, &questions)?;
    let write =
        move |scored: &Scored, output: &mut Output| serde_json::to_writer(output, &reply(&plan, &forms, scored));
    request.shared.into_judging(&body, prompts, write)
}

#[derive(Serialize, JsonSchema)]
pub struct DecisionsReply<'a> {
    model: &'a str,
    /// The answers are in the order of the questions.
    answers: Vec<DecisionAnswer<'a>>,
    usage: DecisionUsage,
    created: i64,
    system_fingerprint: &'a str,
    x_prompt_version: usize,
}

#[derive(Serialize, JsonSchema)]
struct DecisionAnswer<'a> {
    #[serde(flatten)]
    verdict: DecisionVerdict<'a>,
    name: Option<&'a str>,
    #[serde(flatten)]
    evidence: AnswerEvidence<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum DecisionVerdict<'a> {
    Predicate { probability: f64 },
    Choice { choice: &'a Value, probabilities: Vec<ChoiceProbability<'a>>, confidence: f64 },
    Score { score: f64, probabilities: Vec<LevelProbability<'a>>, confidence: f64 },
}

#[derive(Serialize, JsonSchema)]
struct ChoiceProbability<'a> {
    value: &'a Value,
    probability: f64,
}

#[derive(Serialize, JsonSchema)]
struct LevelProbability<'a> {
    /// The level's index.
    value: usize,
    label: &'a Value,
    probability: f64,
}

#[derive(Default, Serialize, JsonSchema)]
struct DecisionUsage {
    /// A prefix that several prompts share counts once.
    input_tokens: usize,
    input_tokens_details: DecisionInputDetails,
    output_tokens: usize,
    output_tokens_details: DecisionOutputDetails,
    total_tokens: usize,
}

#[derive(Default, Serialize, JsonSchema)]
struct DecisionInputDetails {
    cached_tokens: usize,
    /// This is always 0, because writing to the prefix cache costs nothing extra.
    cache_write_tokens: usize,
}

#[derive(Default, Serialize, JsonSchema)]
struct DecisionOutputDetails {
    reasoning_tokens: usize,
}

fn verdict<'a>(form: &'a AnswerForm, outcome: &Outcome) -> DecisionVerdict<'a> {
    let options = form.values.iter().zip(outcome.probabilities.iter().copied());
    match form.kind {
        Kind::Predicate => DecisionVerdict::Predicate { probability: outcome.probabilities[0] },
        Kind::Choice => DecisionVerdict::Choice {
            choice: &form.values[outcome.best()],
            probabilities: options.map(|(value, probability)| ChoiceProbability { value, probability }).collect(),
            confidence: outcome.choice_confidence(),
        },
        Kind::Score => {
            let levels =
                options.enumerate().map(|(value, (label, probability))| LevelProbability { value, label, probability });
            DecisionVerdict::Score {
                score: outcome.expected_level(),
                probabilities: levels.collect(),
                confidence: outcome.score_confidence(),
            }
        }
    }
}

fn reply<'a>(plan: &'a Plan, forms: &'a [AnswerForm], scored: &'a Scored) -> DecisionsReply<'a> {
    let mut answers = Vec::new();
    for (form, outcome) in forms.iter().zip(plan.outcomes(scored)) {
        let verdict = verdict(form, &outcome);
        answers.push(DecisionAnswer { verdict, name: form.name.as_deref(), evidence: outcome.evidence });
    }
    let usage = DecisionUsage {
        input_tokens: scored.usage.prompt_tokens,
        input_tokens_details: DecisionInputDetails {
            cached_tokens: scored.usage.cached_tokens(),
            cache_write_tokens: 0,
        },
        total_tokens: scored.usage.prompt_tokens,
        ..DecisionUsage::default()
    };
    DecisionsReply {
        model: &scored.model,
        answers,
        usage,
        created: scored.created,
        system_fingerprint: &scored.fingerprint,
        x_prompt_version: PROMPT_VERSION,
    }
}
