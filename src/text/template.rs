//! Renders a conversation with the model's own Jinja template, as transformers does.

use std::fmt::Write;

use chrono::{NaiveDate, NaiveTime, Utc};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::chat::{Chat, ChatError};
use super::python_json::tojson;
use super::tokenizer::Tokenizer;
use crate::checkpoint::{Checkpoint, LoadError};

const NAME: &str = "chat template";
/// One rendering may run this many instructions. That is ample for thousands of messages, and stops an endless loop.
const FUEL: u64 = 50_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
    named_tokens: Map<String, Value>,
    source: String,
    identity: String,
}

impl ChatTemplate {
    /// Loads the checkpoint's template, if it has one. `date` pins what the template takes for today.
    pub fn load(
        checkpoint: &Checkpoint,
        tokenizer: &Tokenizer,
        date: Option<NaiveDate>,
    ) -> Result<Option<Self>, LoadError> {
        let in_settings = || match tokenizer.settings().get("chat_template")? {
            Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
            template => template.as_str(),
        };
        let source = checkpoint.text("chat_template.jinja")?.or_else(|| in_settings().map(str::to_owned));
        let named_tokens = tokenizer.named_tokens().map(|(name, text)| (name.to_owned(), text.into())).collect();
        let compile =
            |source: String| Self::new(&source, named_tokens, date).map_err(|error| checkpoint.error(NAME, error));
        source.map(compile).transpose()
    }

    fn new(source: &str, named_tokens: Map<String, Value>, date: Option<NaiveDate>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", |message: String| -> Result<String, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", move |format: String| {
            let now = date.map_or_else(|| Utc::now().naive_utc(), |date| date.and_time(NaiveTime::MIN));
            let mut text = String::new();
            let written = write!(text, "{}", now.and_utc().format(&format));
            written.map(|()| text).map_err(|_| Error::new(ErrorKind::InvalidOperation, "bad strftime format"))
        });
        environment.add_template_owned(NAME, without_generation_tags(source))?;
        let date = date.filter(|_| source.contains("strftime_now")).map(|date| date.to_string());
        let identity = serde_json::json!([source, named_tokens, date]).to_string();
        Ok(Self { environment, named_tokens, source: source.to_owned(), identity })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Returns all that a rendering depends on besides the chat: the source, the named tokens and the pinned date.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    pub fn render(&self, chat: Chat) -> Result<String, ChatError> {
        // The marker is made of private-use characters, which no template treats specially.
        const CUT_HERE: &str = "\u{f8f0}\u{f8f1}\u{f8f2}";
        let Chat { mut messages, add_generation_prompt, continue_final_message, variables } = chat;
        if continue_final_message {
            match messages.last_mut().map(|message| &mut message["content"]) {
                Some(Value::String(content)) => content.extend([CUT_HERE, " "]),
                _ => return Err(ChatError::NothingToContinue),
            }
        }
        let mut context = self.named_tokens.clone();
        context.extend([("tools".to_owned(), Value::Null), ("documents".to_owned(), Value::Null)]);
        context.extend(variables);
        context.insert("messages".to_owned(), messages.into());
        context.insert("add_generation_prompt".to_owned(), add_generation_prompt.into());
        let rendered = self.environment.get_template(NAME)?.render(Serde(&context))?;
        if !continue_final_message {
            return Ok(rendered);
        }
        let (open, after) = rendered.rsplit_once(CUT_HERE).ok_or(ChatError::FinalMessageDropped)?;
        // A template that trims the marker's space would have trimmed the message's own.
        Ok(if after.starts_with(' ') { open } else { open.trim_end() }.to_owned())
    }
}

/// Replaces `{% generation %}` blocks, which only mark text for training, with `{% if true %}`. That keeps their effect
/// on white space.
fn without_generation_tags(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut out = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let tag =
            piece.split_once("%}").map(|(tag, _)| tag.trim_matches(|c: char| c.is_whitespace() || "+-".contains(c)));
        out.push_str("{%");
        match tag {
            Some("generation") => out.push_str(&piece.replacen("generation", "if true", 1)),
            Some("endgeneration") => out.push_str(&piece.replacen("endgeneration", "endif", 1)),
            _ => out.push_str(piece),
        }
    }
    out
}
