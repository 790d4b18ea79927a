//! The user's texts, read a line at a time.

use std::path::Path;

use serde_json::{Value, json};

use super::Error;
use crate::chat::TemplateInput;
use crate::engine::ModelInfo;
use crate::lines::{LineFile, parse_json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum InputFormat {
    Text,
    Jsonl,
}

enum Content {
    Plain(String),
    Messages(Vec<Value>),
}

pub struct Text {
    /// The text's line number in the file, counted from 1.
    pub line: usize,
    content: Content,
}

pub struct Corpus {
    pub(super) file: LineFile,
    format: InputFormat,
}

impl Corpus {
    /// Opens a corpus, and reads the whole file once to find any mistakes in it.
    pub fn open(path: &Path, format: Option<InputFormat>) -> Result<Self, Error> {
        let mut corpus = Self { file: LineFile(path.to_owned()), format: InputFormat::Text };
        if !path.metadata().map_err(|error| corpus.file.error(error))?.is_file() {
            return Err(corpus.file.error("it is read more than once, so it must be a regular file"));
        }
        let (_, first) = corpus.file.lines()?.next().ok_or_else(|| corpus.file.error("it has no text"))??;
        let named = path
            .extension()
            .is_some_and(|name| ["jsonl", "ndjson", "json"].iter().any(|known| name.eq_ignore_ascii_case(known)));
        let looks = serde_json::from_str::<Value>(&first).is_ok_and(|first| first.is_object());
        corpus.format = format.unwrap_or(if named || looks { InputFormat::Jsonl } else { InputFormat::Text });
        corpus.texts()?.try_for_each(|text| text.map(drop))?;
        Ok(corpus)
    }

    pub(super) fn texts(&self) -> Result<impl Iterator<Item = Result<Text, Error>>, Error> {
        Ok(self.file.lines()?.map(|line| {
            let (line, text) = line?;
            let content = match self.format {
                InputFormat::Text => Content::Plain(text),
                InputFormat::Jsonl => parse(&text).map_err(|cause| self.file.line_error(line, cause))?,
            };
            Ok(Text { line, content })
        }))
    }

    pub(super) fn tokenize(&self, text: &Text, info: &ModelInfo) -> Result<Vec<u32>, Error> {
        let (rendered, add_special_tokens) = match (&text.content, &info.chat.template) {
            (Content::Plain(plain), _) => (plain.clone(), true),
            (Content::Messages(_), None) => {
                return Err(self.file.line_error(text.line, format!("{} has no chat template", info.source)));
            }
            (Content::Messages(messages), Some(template)) => {
                let chat = TemplateInput { messages: messages.clone(), ..TemplateInput::default() };
                (template.render(chat).map_err(|cause| self.file.line_error(text.line, cause))?, false)
            }
        };
        info.tokenizer.encode(&rendered, add_special_tokens).map_err(|cause| self.file.line_error(text.line, cause))
    }
}

/// Training data sets may have these fields beside `prompt` or `messages`. We refuse them, since they wouldn't be
/// scored.
const UNSCORED_FIELDS: [&str; 5] = ["completion", "chosen", "rejected", "tools", "chat_template_kwargs"];

fn parse(line: &str) -> Result<Content, String> {
    let json = parse_json(line)?;
    let is_given = |key: &&str| !json[key].is_null() && json[key] != json!([]) && json[key] != json!({});
    if let Some(key) = UNSCORED_FIELDS.into_iter().find(is_given) {
        return Err(format!(
            "`{key}` would be left out of the text; put all that is to be scored in `text` or `messages`"
        ));
    }
    if let Some(messages) = json["messages"].as_array().filter(|messages| !messages.is_empty()) {
        return match messages.iter().position(|message| !message["role"].is_string() || !message["content"].is_string())
        {
            Some(index) => Err(format!("messages[{index}] needs a string `role` and a string `content`")),
            None => Ok(Content::Messages(messages.clone())),
        };
    }
    let text = [&json, &json["text"], &json["prompt"]].into_iter().find_map(Value::as_str);
    Ok(Content::Plain(text.ok_or("it needs a string `text` or a list of `messages`")?.to_owned()))
}
