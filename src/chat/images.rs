//! Carries a chat's images to its template.
//!
//! The rewrites that fit a chat to a template work on each message's text. So a message with images is one text too,
//! with a mark between its parts, and becomes a list of parts only just before the template sees it.

use std::sync::{Arc, OnceLock};

use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::images::Image;

const MARK_BYTES: usize = 16;
/// A mark is followed by an image's index, or by nothing between two texts, and then by this.
const MARK_END: char = ';';
/// A tool's result says this in the place of images that had to be moved out of it.
const MOVED_IMAGE: &str = "(The image follows.)";

/// An image as the client sent it.
#[derive(Serialize, Deserialize)]
pub struct ImageSource {
    /// The request field that an error about the image names.
    pub field: String,
    pub data_url: String,
    /// An image is decoded once, however many of a request's prompts have it.
    #[serde(skip)]
    pub processed: OnceLock<Arc<Image>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Part {
    Text(String),
    Image(Arc<ImageSource>),
}

impl Part {
    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

pub struct ChatImages {
    /// It is random, so that no client's text has it.
    mark: String,
    pub sources: Vec<Arc<ImageSource>>,
}

impl Default for ChatImages {
    fn default() -> Self {
        Self { mark: Alphanumeric.sample_string(&mut rand::rng(), MARK_BYTES), sources: Vec::new() }
    }
}

impl ChatImages {
    /// Takes the images of a message, and returns its marked text.
    pub(super) fn join(&mut self, parts: Vec<Part>) -> String {
        let mut joined = String::new();
        for part in parts {
            match part {
                Part::Text(text) => joined += &format!("{}{MARK_END}{text}", self.mark),
                Part::Image(source) => {
                    joined += &format!("{}{}{MARK_END}", self.mark, self.sources.len());
                    self.sources.push(source);
                }
            }
        }
        joined
    }

    /// Yields the pieces of a message's marked text, each with the index of any image before it. A message that isn't
    /// marked has none.
    fn pieces<'a>(&self, message: &'a Value) -> Vec<(Option<usize>, &'a str)> {
        let Some((first, rest)) = message["content"].as_str().and_then(|text| text.split_once(&self.mark)) else {
            return Vec::new();
        };
        let marked = rest.split(&self.mark).map(|piece| piece.split_once(MARK_END).expect("a mark has an end"));
        [(None, first)].into_iter().chain(marked.map(|(index, text)| (index.parse().ok(), text))).collect()
    }

    /// Turns each marked text into a list of parts, and returns the images' indices in their order among `messages`.
    pub(super) fn split(&self, messages: &mut [Value]) -> Vec<usize> {
        let mut order = Vec::new();
        for message in messages {
            let mut parts = Vec::new();
            for (image, text) in self.pieces(message) {
                order.extend(image);
                parts.extend(image.map(|_| json!({"type": "image"})));
                parts.extend((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
            }
            if !parts.is_empty() {
                message["content"] = parts.into();
            }
        }
        order
    }

    /// Moves the images of each run of tool results into a user message after it, for a template that shows only text
    /// in a result.
    pub(super) fn out_of_results(&self, messages: Vec<Value>) -> Vec<Value> {
        let mut rewritten = Vec::new();
        let mut moved = String::new();
        let mut messages = messages.into_iter().peekable();
        while let Some(mut message) = messages.next() {
            let pieces = if message["role"] == "tool" { self.pieces(&message) } else { Vec::new() };
            let mut lines = Vec::new();
            for (image, text) in pieces {
                moved.extend(image.map(|index| format!("{}{index}{MARK_END}", self.mark)));
                lines.extend(image.map(|_| MOVED_IMAGE));
                lines.extend(Some(text).filter(|text| !text.is_empty()));
            }
            if !lines.is_empty() {
                message["content"] = lines.join("\n").into();
            }
            rewritten.push(message);
            if !moved.is_empty() && messages.peek().is_none_or(|next| next["role"] != "tool") {
                rewritten.push(json!({"role": "user", "content": std::mem::take(&mut moved)}));
            }
        }
        rewritten
    }
}
