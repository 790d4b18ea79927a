//! Renders a conversation with the model's own Jinja template, as transformers does.

use std::path::PathBuf;
use std::sync::Arc;

use chrono::NaiveDate;
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use super::jinja;
use super::template_input::{ChatError, TemplateInput};
use crate::checkpoint::{Checkpoint, LoadError, read_text};
use crate::text::{ControlTokens, Tokenizer};

const DEFAULT: &str = "chat template";
/// Some models have a second template, for chats with tools.
const TOOL_USE: &str = "tool_use chat template";
const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Older multimodal checkpoints keep the template of their processor in this file.
const PROCESSOR_TEMPLATE_FILE: &str = "chat_template.json";

#[derive(Clone, Default)]
pub struct TemplateOptions {
    /// A template file that replaces the checkpoint's template.
    pub file: Option<PathBuf>,
    /// A fixed date that the template sees as today's.
    pub date: Option<NaiveDate>,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    named_tokens: Map<String, Value>,
    source: String,
    tool_source: Option<String>,
    identity: String,
    controls: Arc<ControlTokens>,
    /// Some multimodal templates show a message only if its content is a list of parts.
    needs_parts: bool,
}

/// Returns the checkpoint's default template and its template for tools. Template files take precedence over the
/// tokenizer's config.
fn own_sources(checkpoint: &Checkpoint, tokenizer: &Tokenizer) -> Result<[Option<String>; 2], LoadError> {
    let in_settings = |name: &str| match tokenizer.settings().get("chat_template")? {
        Value::Array(named) => {
            named.iter().find(|entry| entry["name"] == name)?["template"].as_str().map(str::to_owned)
        }
        template => template.as_str().filter(|_| name == "default").map(str::to_owned),
    };
    match [checkpoint.text(TEMPLATE_FILE)?, checkpoint.text("additional_chat_templates/tool_use.jinja")?] {
        [None, tool_use] => Ok([in_settings("default"), tool_use.or_else(|| in_settings("tool_use"))]),
        files => Ok(files),
    }
}

impl ChatTemplate {
    /// Returns `None` if neither the options nor the checkpoint have a template.
    pub fn load(
        checkpoint: &Checkpoint,
        tokenizer: &Tokenizer,
        options: &TemplateOptions,
    ) -> Result<Option<Self>, LoadError> {
        let fail = |name: &str, cause: String| template_error(checkpoint, options, name, cause);
        let [source, tool_source] = match &options.file {
            Some(file) => [Some(read_text(file).map_err(|error| fail(DEFAULT, error.to_string()))?), None],
            None => own_sources(checkpoint, tokenizer)?,
        };
        if options.file.is_some() && source.as_ref().is_some_and(|source| source.trim().is_empty()) {
            return Err(fail(DEFAULT, "the file is empty".to_owned()));
        }
        source.map(|source| Self::new(source, tool_source, tokenizer, options, fail)).transpose()
    }

    /// Returns the template with which transformers renders chats that have images, if that is in a file of its own.
    pub fn of_processor(
        checkpoint: &Checkpoint,
        tokenizer: &Tokenizer,
        options: &TemplateOptions,
    ) -> Result<Option<Self>, LoadError> {
        if options.file.is_some() || checkpoint.has(TEMPLATE_FILE)? {
            return Ok(None);
        }
        let json: Value = checkpoint.json(PROCESSOR_TEMPLATE_FILE)?.unwrap_or_default();
        let fail = |_: &str, cause: String| template_error(checkpoint, options, PROCESSOR_TEMPLATE_FILE, cause);
        json["chat_template"]
            .as_str()
            .map(|source| Self::new(source.to_owned(), None, tokenizer, options, fail))
            .transpose()
    }

    fn new(
        source: String,
        tool_source: Option<String>,
        tokenizer: &Tokenizer,
        options: &TemplateOptions,
        fail: impl Fn(&str, String) -> LoadError,
    ) -> Result<Self, LoadError> {
        let mut environment = jinja::environment(options.date);
        let sources = [(DEFAULT, &source)].into_iter().chain(tool_source.as_ref().map(|source| (TOOL_USE, source)));
        for (name, source) in sources.clone() {
            jinja::add_template(&mut environment, name, source).map_err(|error| fail(name, error.to_string()))?;
        }

        let all_source: String = sources.map(|(_, source)| source.as_str()).collect();
        let identity = identity(&source, tool_source.as_deref(), tokenizer, options.date);
        let named_tokens = tokenizer.named_tokens().clone();
        let mut template = Self {
            environment,
            named_tokens,
            source,
            tool_source,
            identity,
            controls: Arc::default(),
            needs_parts: false,
        };
        let sample = "A sample.";
        template.needs_parts = !template.shows(sample, sample.into()) && template.shows(sample, as_parts(sample));
        let written: String =
            sample_chats().filter_map(|chat| template.render(chat).ok()).chain([all_source]).collect();
        template.controls =
            Arc::new(tokenizer.control_tokens(&written).map_err(|error| fail(DEFAULT, error.to_string()))?);
        Ok(template)
    }

    /// Returns true if the prompt for a user's message with this `content` has `text`.
    fn shows(&self, text: &str, content: Value) -> bool {
        let chat =
            TemplateInput { messages: vec![json!({"role": "user", "content": content})], ..TemplateInput::default() };
        self.render(chat).is_ok_and(|prompt| prompt.contains(text))
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Returns the source that renders a chat with tools.
    pub fn tool_source(&self) -> &str {
        self.tool_source.as_ref().unwrap_or(&self.source)
    }

    pub fn controls(&self) -> &Arc<ControlTokens> {
        &self.controls
    }

    /// Returns a string of everything that a rendering depends on besides the chat: the template's source, the special
    /// tokens and the fixed date. It is part of the fingerprint.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    pub fn render(&self, chat: TemplateInput) -> Result<String, ChatError> {
        // The marker is made of private-use characters, which no template treats specially.
        const CUT_HERE: &str = "\u{f8f0}\u{f8f1}\u{f8f2}";
        let TemplateInput { mut messages, add_generation_prompt, continue_final_message, variables, time } = chat;
        if continue_final_message {
            let last_text = match messages.last_mut().map(|message| &mut message["content"]) {
                Some(Value::Array(parts)) => parts.last_mut().and_then(|part| part.get_mut("text")),
                content => content,
            };
            match last_text {
                Some(Value::String(text)) => text.extend([CUT_HERE, " "]),
                _ => return Err(ChatError::NothingToContinue),
            }
        }
        for message in messages.iter_mut().filter(|_| self.needs_parts) {
            if let Some(parts) = message["content"].as_str().map(as_parts) {
                message["content"] = parts;
            }
        }
        let mut context = self.named_tokens.clone();
        context.extend([("tools".to_owned(), Value::Null), ("documents".to_owned(), Value::Null)]);
        context.extend(variables);
        context.insert(jinja::TIME.to_owned(), time.into());
        context.insert("messages".to_owned(), messages.into());
        context.insert("add_generation_prompt".to_owned(), add_generation_prompt.into());
        let name = if self.tool_source.is_some() && !context["tools"].is_null() { TOOL_USE } else { DEFAULT };
        let rendered = self.environment.get_template(name)?.render(Serde(&context))?;
        if !continue_final_message {
            return Ok(rendered);
        }
        let (open, after) = rendered.rsplit_once(CUT_HERE).ok_or(ChatError::FinalMessageDropped)?;
        // If the template trimmed the space after the marker, it would also have trimmed the message's trailing white
        // space.
        Ok(if after.starts_with(' ') { open } else { open.trim_end() }.to_owned())
    }
}

fn as_parts(text: &str) -> Value {
    json!([{"type": "text", "text": text}])
}

fn template_error(checkpoint: &Checkpoint, options: &TemplateOptions, name: &str, cause: String) -> LoadError {
    match &options.file {
        Some(file) => LoadError::new(format!("--chat-template {}: {cause}", file.display())),
        None => checkpoint.error(name, format!("{cause}; --chat-template can replace it")),
    }
}

/// Builds the template's part of the fingerprint. Users store fingerprints, so they must stay stable. The parts after
/// the first three are therefore added only for a template that they affect.
fn identity(source: &str, tool_source: Option<&str>, tokenizer: &Tokenizer, date: Option<NaiveDate>) -> String {
    let mentions = |name: &str| source.contains(name) || tool_source.is_some_and(|source| source.contains(name));
    let listed = tokenizer.listed_tokens();
    let named = tokenizer.named_tokens();
    let differ = listed.keys().chain(named.keys()).any(|name| mentions(name) && listed.get(name) != named.get(name));
    let date = date.filter(|_| mentions("strftime_now")).map(|date| date.to_string());
    let mut parts = vec![json!(source), json!(listed), json!(date)];
    if let Some(tool_source) = tool_source {
        parts.push(json!(tool_source));
    }
    if differ {
        parts.push(json!(named));
    }
    Value::from(parts).to_string()
}

/// Yields sample chats that cover each kind of turn. Rendering them reveals the control tokens that a template builds
/// by concatenation, which don't appear literally in its source.
fn sample_chats() -> impl Iterator<Item = TemplateInput> {
    let call = json!({"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}});
    let message = move |role: &&str| match *role {
        "call" => json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        "tool" => json!({"role": role, "content": ".", "tool_call_id": call["id"]}),
        _ => json!({"role": role, "content": "."}),
    };
    let turns: [&[&str]; 3] = [&["system", "user"], &["user", "assistant", "user"], &["user", "call", "tool"]];
    let chat = move |roles: &[&str]| TemplateInput {
        messages: roles.iter().map(&message).collect(),
        add_generation_prompt: true,
        ..TemplateInput::default()
    };
    turns.into_iter().map(chat)
}
