//! The user's texts, read a line at a time.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Error;
use crate::engine::ModelInfo;
use crate::text::Chat;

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
    path: PathBuf,
    format: InputFormat,
}

impl Corpus {
    /// Opens a corpus, and reads the whole file once to find any mistakes in it.
    pub fn open(path: &Path, format: Option<InputFormat>) -> Result<Self, Error> {
        let mut corpus = Self { path: path.to_owned(), format: InputFormat::Text };
        if !path.metadata().map_err(|error| corpus.error(error))?.is_file() {
            return Err(corpus.error("it is read more than once, so it must be a regular file"));
        }
        let (_, first) = corpus.lines()?.next().ok_or_else(|| corpus.error("it has no text"))??;
        let named = path
            .extension()
            .is_some_and(|name| ["jsonl", "ndjson", "json"].iter().any(|known| name.eq_ignore_ascii_case(known)));
        let looks = serde_json::from_str::<Value>(&first).is_ok_and(|first| first.is_object());
        corpus.format = format.unwrap_or(if named || looks { InputFormat::Jsonl } else { InputFormat::Text });
        corpus.texts()?.try_for_each(|text| text.map(drop))?;
        Ok(corpus)
    }

    pub(super) fn error(&self, cause: impl Display) -> Error {
        format!("{}: {cause}", self.path.display()).into()
    }

    pub(super) fn line_error(&self, line: usize, cause: impl Display) -> Error {
        self.error(format!("line {line}: {cause}"))
    }

    /// Yields the lines that aren't blank, with their numbers. A line may end in LF, CRLF or CR.
    fn lines(&self) -> Result<impl Iterator<Item = Result<(usize, String), Error>>, Error> {
        let reader = BufReader::new(File::open(&self.path).map_err(|error| self.error(error))?);
        let lines = reader.split(b'\n').flat_map(|bytes| match bytes {
            Ok(bytes) => {
                let end = bytes.iter().rposition(|&byte| byte != b'\r').map_or(0, |last| last + 1);
                bytes[..end].split(|&byte| byte == b'\r').map(|line| Ok(line.to_vec())).collect()
            }
            Err(error) => vec![Err(error)],
        });
        let decode = |(number, bytes): (usize, std::io::Result<Vec<u8>>)| {
            let text =
                String::from_utf8(bytes.map_err(|error| self.error(error))?).ok().filter(|text| !text.contains('\0'));
            let text = text.ok_or_else(|| self.line_error(number, "it is not UTF-8 text; save the file as UTF-8"))?;
            // Concatenated files may have a byte order mark at the start of each part.
            Ok((number, text.trim_start_matches('\u{feff}').to_owned()))
        };
        Ok((1..).zip(lines).map(decode).filter(|line| !line.as_ref().is_ok_and(|(_, text)| text.trim().is_empty())))
    }

    pub(super) fn texts(&self) -> Result<impl Iterator<Item = Result<Text, Error>>, Error> {
        Ok(self.lines()?.map(|line| {
            let (line, text) = line?;
            let content = match self.format {
                InputFormat::Text => Content::Plain(text),
                InputFormat::Jsonl => parse(&text).map_err(|cause| self.line_error(line, cause))?,
            };
            Ok(Text { line, content })
        }))
    }

    pub(super) fn tokenize(&self, text: &Text, info: &ModelInfo) -> Result<Vec<u32>, Error> {
        let (rendered, add_special_tokens) = match (&text.content, &info.template) {
            (Content::Plain(plain), _) => (plain.clone(), true),
            (Content::Messages(_), None) => {
                return Err(self.line_error(text.line, format!("{} has no chat template", info.source)));
            }
            (Content::Messages(messages), Some(template)) => {
                let chat = Chat { messages: messages.clone(), ..Chat::default() };
                (template.render(chat).map_err(|cause| self.line_error(text.line, cause))?, false)
            }
        };
        info.tokenizer.encode(&rendered, add_special_tokens).map_err(|cause| self.line_error(text.line, cause))
    }
}

fn parse(line: &str) -> Result<Content, String> {
    let not_json = |error: serde_json::Error| format!("it is not one JSON value (at column {})", error.column());
    let json: Value = serde_json::from_str(line).map_err(not_json)?;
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
