//! Checks that a template leaves no message, call or tool out of the prompt.
//!
//! Looking for a message's own text would not do. A template may trim or escape it, and the same text may be in the
//! prompt for another reason. So the chat is rendered once more with a numbered mark in each part.

use rand::RngExt;
use serde_json::Value;

use super::fitting::calls_mut;
use super::template_input::{ChatError, TemplateInput};

/// What a mark stands for.
enum Part {
    Text { message: usize, role: String },
    Call { message: usize, call: usize },
    Tool(usize),
}

pub struct Marks {
    /// Each mark is this and a number between two copies of it. No filter of a template changes digits, and a client
    /// can't guess them.
    delimiter: String,
    parts: Vec<Part>,
}

impl Marks {
    fn next(&mut self, part: Part) -> String {
        self.parts.push(part);
        format!("{0}{1}{0}", self.delimiter, self.parts.len() - 1)
    }

    /// Puts marks into `chat` and `tools`.
    pub fn put_into(chat: &mut TemplateInput, tools: &mut [Value]) -> Self {
        // The delimiter's first digit occurs in it only once, so it can't overlap itself.
        let digits = (0..12).map(|_| char::from(rand::rng().random_range(b'0'..=b'8')));
        let mut marks = Self { delimiter: ['9'].into_iter().chain(digits).collect(), parts: Vec::new() };
        for (index, message) in chat.messages.iter_mut().enumerate() {
            let role = message["role"].as_str().unwrap_or_default().to_owned();
            if let Some(Value::String(text)) = message.get_mut("content")
                && !text.trim().is_empty()
            {
                // An assistant's text may begin with reasoning, which templates leave out on purpose.
                if role != "assistant" {
                    text.insert_str(0, &marks.next(Part::Text { message: index, role: role.clone() }));
                }
                text.push_str(&marks.next(Part::Text { message: index, role }));
            }
            for (call, written) in calls_mut(message).enumerate() {
                let mark = marks.next(Part::Call { message: index, call });
                match &mut written["function"]["arguments"] {
                    Value::Object(arguments) => drop(arguments.insert("mark".to_owned(), mark.into())),
                    Value::String(text) => text.push_str(&mark),
                    other => *other = vec![mark].into(),
                }
            }
        }
        for (index, tool) in tools.iter_mut().enumerate() {
            if let Value::String(name) = &mut tool["function"]["name"] {
                name.push_str(&marks.next(Part::Tool(index)));
            }
        }
        marks
    }

    /// Fails with the first part whose mark is not in `prompt`.
    pub fn check(&self, prompt: &str) -> Result<(), ChatError> {
        let mut is_found = vec![false; self.parts.len()];
        for number in prompt.split(&self.delimiter).skip(1).step_by(2).filter_map(|text| text.parse::<usize>().ok()) {
            if let Some(is_found) = is_found.get_mut(number) {
                *is_found = true;
            }
        }
        let Some(missing) = is_found.iter().position(|is_found| !is_found) else { return Ok(()) };
        Err(ChatError::LeftOut(match &self.parts[missing] {
            Part::Text { message, role } => format!("the text of message {message}, which has the role `{role}`"),
            Part::Call { message, call } => format!("tool call {call} of message {message}"),
            Part::Tool(index) => format!("`tools[{index}]`"),
        }))
    }
}
