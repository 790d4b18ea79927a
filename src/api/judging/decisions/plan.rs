//! Turns questions into the prompts of one request, and that request's scores into outcomes.
//!
//! Each rotation of each question is a chat of its own, so no question can move another's answer. The engine finds the
//! prefixes that the chats share.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::outcome::{AnswerEvidence, DecisionPrompt, LabelledOption, Outcome};
use super::question::{Content, Kind, MAX_OPTIONS, Question};
use super::wording::{self, PROMPT_VERSION};
use crate::api::error::ApiError;
use crate::api::images::process_images;
use crate::api::judging::answer::AnswerFrame;
use crate::api::judging::candidates::{
    Candidate, CandidateBatch, CandidatePlaces, Tokenized, normalized, total_probability,
};
use crate::api::judging::{Scored, ScoredPrompts};
use crate::api::options::TextOrIds;
use crate::api::parsing::Parsing;
use crate::api::reading::{Count, Field, Result, request_type};
use crate::budget::{Charge, Purpose};
use crate::chat::{Conversation, Ending, ImageSource, Message, Messages, Part, Role};

/// By default, a choice gets as many rotations as list this many options in all. Rotations remove most of the order
/// bias, and the limit keeps their cost from growing with the square of the options.
const DEFAULT_LISTED_OPTIONS: usize = 64;
const MAX_PROMPTS: usize = 4096;
/// Labels have a limit of their own, because each is tokenized together with the end of its prompt.
const MAX_LABELS: usize = 32_768;
/// The most text in all prompts. The input counts once for each, because each prompt is rendered and tokenized whole.
const MAX_PROMPT_BYTES: usize = 32 << 20;
/// A label takes this much until the reply is written: its text, the places of its scores, and its entry in the reply.
const LABEL_BYTES: usize = 512;
/// The wording makes at most this many copies of the client's text before a prompt is rendered.
const WORDING_COPIES: usize = 4;

request_type! {
    /// The fields that we add to a request in both formats.
    pub struct DecisionFields {
        /// Averages a choice's probabilities over this many evenly spaced rotations of its options, or over all
        /// rotations if it has fewer options. The default is 64 divided by the number of options, and at least 1.
        x_rotations: Option<Count<1, MAX_OPTIONS>>,
        /// Adds `x_prompts` to each answer.
        x_return_prompts: Option<bool>,
    }
    checks { x_prompt_version: Option<Count<PROMPT_VERSION, PROMPT_VERSION>> }
}

/// Says where each question's scores are.
pub struct Plan {
    questions: Vec<PlannedQuestion>,
    _memory: Charge,
}

struct PlannedQuestion {
    /// Each option has a label, in the request's order.
    labels: Vec<String>,
    rotations: Vec<Rotation>,
}

struct Rotation {
    /// The option that the prompt lists first.
    first_option: usize,
    places: CandidatePlaces,
    /// The result of [`sort_by_tokens`].
    token_order: Vec<usize>,
    /// The prompt is kept only if the reply returns it.
    prompt: Option<TokenizedPrompt>,
}

struct TokenizedPrompt {
    text: String,
    tokenized: Tokenized,
    _memory: Charge,
}

impl DecisionFields {
    pub fn plan(
        &self,
        body: &Field,
        input: &Content,
        images: &[Arc<ImageSource>],
        questions: &[Question],
    ) -> Result<(Plan, ScoredPrompts)> {
        let parsing = body.parsing;
        if body.service.info.chat.template.is_none() {
            let problem = "has no chat template, which decisions need; send your own prompt to /v1/likelihoods";
            return Err(ApiError::invalid("model", problem));
        }
        body.hold_copies(body.value, WORDING_COPIES)?;
        let opening = wording::opening(input);
        let label_count = self.check_work(&opening, questions)?;
        let memory = parsing.budget.charge(Purpose::Queue, label_count * LABEL_BYTES)?;

        let frame = AnswerFrame::new(parsing, &chat(Vec::new()));
        // The images are decoded before the loop, whose prompts each release their memory.
        process_images(parsing, "input", images)?;
        let named = |(image, number)| [Part::Text(wording::image_name(number)), Part::Image(Arc::clone(image))];
        let image_parts = Vec::from_iter(images.iter().zip(1..).flat_map(named));
        let mut batch = CandidateBatch::default();
        let mut planned = Vec::new();
        for question in questions {
            let field = question.field.as_str();
            let labels = wording::labels(question);
            let count = self.rotations(question);
            let mut rotations = Vec::with_capacity(count);
            for rotation in 0..count {
                let first_option = rotation * labels.len() / count;
                let text = [opening.as_str(), &wording::question_text(question, &labels, first_option)].concat();
                let message = image_parts.iter().cloned().chain([Part::Text(text)]).collect();
                let rotated = labels[first_option..].iter().chain(&labels[..first_option]);
                let prompt = parsing.release_holds_after(|| tokenize(parsing, &frame, question, message, rotated));
                let prompt = prompt.map_err(explain_overflow)?;
                rotations.push(Rotation {
                    first_option,
                    token_order: sort_by_tokens(field, &prompt.tokenized.candidates)?,
                    places: batch.add(parsing, field, &prompt.tokenized).map_err(explain_overflow)?,
                    prompt: (self.x_return_prompts == Some(true)).then_some(prompt),
                });
            }
            planned.push(PlannedQuestion { labels, rotations });
        }
        Ok((Plan { questions: planned, _memory: memory }, batch.into_prompts("decision")))
    }

    fn rotations(&self, question: &Question) -> usize {
        let default = (DEFAULT_LISTED_OPTIONS / question.options.len()).max(1);
        let asked = self.x_rotations.as_ref().map_or(default, |count| count.0);
        if question.kind == Kind::Choice { asked.min(question.options.len()) } else { 1 }
    }

    /// Refuses a request that is too much work, before anything is rendered. Returns the number of labels to score.
    fn check_work(&self, opening: &str, questions: &[Question]) -> Result<usize> {
        let mut prompts = 0;
        let mut labels = 0;
        let mut bytes = 0;
        for question in questions {
            let rotations = self.rotations(question);
            let own_text = wording::question_text(question, &wording::labels(question), 0);
            prompts += rotations;
            labels += rotations * question.options.len();
            bytes += rotations * (opening.len() + own_text.len());
        }
        let totals = [
            (prompts, MAX_PROMPTS, "prompts"),
            (labels, MAX_LABELS, "labels"),
            (bytes, MAX_PROMPT_BYTES, "bytes of prompts, each of which has the input"),
        ];
        for (total, limit, unit) in totals {
            if total > limit {
                let problem = format!("make {total} {unit}, and the limit is {limit}");
                let advice = "Split the request, or lower `x_rotations`.";
                return Err(ApiError::invalid("questions", problem).with_advice(advice));
            }
        }
        Ok(labels)
    }
}

fn chat(message: Vec<Part>) -> Conversation {
    Conversation {
        messages: Messages(vec![Message::of_parts(Role::User, message)]),
        tools: Arc::default(),
        ending: Ending::GenerationPrompt,
        effort: None,
        variables: Map::from_iter([("enable_thinking".to_owned(), Value::Bool(false))]),
    }
}

fn tokenize<'a>(
    parsing: &Parsing,
    frame: &AnswerFrame,
    question: &'a Question,
    message: Vec<Part>,
    labels: impl Iterator<Item = &'a String>,
) -> Result<TokenizedPrompt> {
    let field = question.field.as_str();
    let context = frame.context(parsing, field, chat(message), parsing.service.info.capacity.max_model_len)?;
    let text = context.text.as_ref().expect("a chat's context has text").text.clone();
    let candidates = labels.map(|label| Candidate { field, content: TextOrIds::Text(label.as_str()) });
    let mut tokenized = context.tokenize(parsing, candidates.collect())?;
    if question.kind == Kind::Choice {
        // One name may begin with another, so each is scored as the whole answer.
        tokenized.candidates.iter_mut().for_each(|tokens| tokens.extend(&frame.closing));
    }
    let label_tokens: usize = tokenized.candidates.iter().map(Vec::capacity).sum();
    let bytes = text.len() + (tokenized.context.tokens().len() + label_tokens) * size_of::<u32>();
    Ok(TokenizedPrompt { text, tokenized, _memory: parsing.budget.charge(Purpose::Queue, bytes)? })
}

fn explain_overflow(error: ApiError) -> ApiError {
    if error.is_context_overflow() { error.with_advice("A question's prompt includes the input.") } else { error }
}

/// Returns the labels in the order of their tokens, in which `/v1/likelihoods` adds up its `total_probability`. Fails
/// if the labels don't exclude each other, as when the tokenizer lacks their characters.
fn sort_by_tokens(field: &str, labels: &[Vec<u32>]) -> Result<Vec<usize>> {
    let mut order = Vec::from_iter(0..labels.len());
    order.sort_by_key(|&index| &labels[index]);
    if order.windows(2).any(|pair| labels[pair[1]].starts_with(&labels[pair[0]])) {
        return Err(ApiError::invalid(field, "has labels that this model's tokenizer can't tell apart"));
    }
    Ok(order)
}

impl Plan {
    /// Returns an outcome for each question, in the request's order.
    pub fn outcomes(&self, scored: &Scored) -> Vec<Outcome<'_>> {
        self.questions.iter().map(|question| question.outcome(scored)).collect()
    }
}

impl PlannedQuestion {
    fn outcome(&self, scored: &Scored) -> Outcome<'_> {
        let mut totals = vec![0.0_f64; self.labels.len()];
        let mut total_mass = 0.0_f64;
        for rotation in &self.rotations {
            let logprobs = rotation.places.logprobs(scored);
            for (place, probability) in normalized(&logprobs).into_iter().enumerate() {
                totals[self.option_at(rotation, place)] += probability;
            }
            total_mass += total_probability(&logprobs, &rotation.token_order);
        }
        let count = self.rotations.len() as f64;
        let x_prompts = self.rotations.iter().map(|rotation| self.returned_prompt(rotation)).collect();
        Outcome {
            probabilities: totals.into_iter().map(|total| total / count).collect(),
            evidence: AnswerEvidence { x_label_mass: total_mass / count, x_prompts },
        }
    }

    fn option_at(&self, rotation: &Rotation, place: usize) -> usize {
        (rotation.first_option + place) % self.labels.len()
    }

    fn returned_prompt<'a>(&'a self, rotation: &'a Rotation) -> Option<DecisionPrompt<'a>> {
        let TokenizedPrompt { text, tokenized, .. } = rotation.prompt.as_ref()?;
        let mut options = Vec::new();
        for (place, token_ids) in tokenized.candidates.iter().enumerate() {
            let index = self.option_at(rotation, place);
            options.push(LabelledOption { index, label: &self.labels[index], token_ids });
        }
        Some(DecisionPrompt { text, token_ids: tokenized.context.tokens(), options })
    }
}
