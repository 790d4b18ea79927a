//! The wording of a decision's prompt. Users calibrate thresholds on it, so any change to the text that this file makes
//! needs a new [`PROMPT_VERSION`].
//!
//! The message goes from what all questions share to what only one rotation has, so that the shared prefixes are long.

use serde_json::Value;

use super::question::{AnswerOption, Content, Kind, Question};

pub const PROMPT_VERSION: usize = 1;

const TASK: &str = "Read the input, and answer the question about it. Write only the answer's label.";
const DEFAULT_QUESTION: &str = "Which answer fits the input?";
const DIGITS: usize = 10;

/// The input's images come before the rest of the message, each after the name by which the input refers to it.
pub fn image_name(number: usize) -> String {
    format!("[Image {number}]")
}

/// Returns the start of the message's text, which is the same for all questions.
pub fn opening(input: &Content) -> String {
    let json;
    let text: &str = match input {
        Content::Text(text) => text,
        Content::Json(value) => {
            json = value.to_string();
            &json
        }
    };
    // The fence is longer than any run of quotes in the input, so the input can't close it.
    let longest_run = text.split(|letter: char| letter != '"').map(str::len).max().unwrap_or(0);
    let fence = "\"".repeat(longest_run.max(2) + 1);
    format!("{TASK}\n\nInput:\n{fence}\n{text}\n{fence}\n\n")
}

/// Returns each option's label. A choice's labels are its options' names, which small models pick far more reliably
/// than letters that stand for them. The other labels never begin with one another, so they need no end-of-turn token.
pub fn labels(question: &Question) -> Vec<String> {
    let count = question.options.len();
    match question.kind {
        Kind::Predicate => vec!["Yes".to_owned(), "No".to_owned()],
        Kind::Choice => question.options.iter().flat_map(|option| &option.name).map(option_name).collect(),
        Kind::Score if count <= DIGITS => (0..count).map(|level| level.to_string()).collect(),
        Kind::Score => {
            let width = (count - 1).to_string().len();
            (0..count).map(|level| format!("{level:0width$}")).collect()
        }
    }
}

/// Returns the rest of the message. The list of options begins with `first_option` and wraps around.
pub fn question_text(question: &Question, labels: &[String], first_option: usize) -> String {
    let instructions = question.instructions.as_ref().map_or_else(|| DEFAULT_QUESTION.to_owned(), one_line);
    let request = match question.kind {
        Kind::Predicate => "Yes or No?",
        Kind::Choice => "Answer with one of these labels:",
        Kind::Score => "Answer with the number of one level:",
    };
    let mut text = format!("Question: {instructions}\n{request}");
    for (label, option) in labels.iter().zip(&question.options).cycle().skip(first_option).take(labels.len()) {
        match (question.kind, meaning(option)) {
            (_, None) => {}
            (Kind::Choice, Some(meaning)) => text.push_str(&format!("\n{meaning}")),
            (_, Some(meaning)) => text.push_str(&format!("\n{label}: {meaning}")),
        }
    }
    text
}

fn meaning(option: &AnswerOption) -> Option<String> {
    let name = option.name.as_ref().map(option_name);
    let description = option.description.as_ref().map(one_line);
    match (name, description) {
        (Some(name), Some(description)) => Some(format!("{name} - {description}")),
        (name, description) => name.or(description),
    }
}

/// Quotes a name that could be read as a name and a description.
fn option_name(name: &Content) -> String {
    match name {
        Content::Text(text) if text.contains(" -") => quoted(text),
        _ => one_line(name),
    }
}

/// Writes text as it is, unless it could be read as several lines, as other text or as JSON. Then it is a JSON string.
fn one_line(content: &Content) -> String {
    let text: &str = match content {
        Content::Text(text) => text,
        Content::Json(value) => return value.to_string(),
    };
    let has_break = text.contains(|letter: char| letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}'));
    let looks_like_json = text.starts_with(['"', '[', '{']) || matches!(text, "true" | "false");
    let is_plain = !text.is_empty() && text.trim() == text && !has_break && !looks_like_json;
    if is_plain { text.to_owned() } else { quoted(text) }
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
