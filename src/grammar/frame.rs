//! A grammar of JSON values and the text around them, such as the markers of a tool call.

use std::collections::HashMap;

use llguidance::derivre::RegexAst;
use llguidance::earley::SymIdx;
use serde_json::Value;

use super::cfg::{Budget, Cfg};
use super::json::{self, Entry, JsonSpacing, Written};

#[derive(Clone, Debug)]
pub struct Json {
    pub schema: Value,
    pub spacing: JsonSpacing,
    /// What an error message calls this schema. It is empty for a request's only schema.
    pub title: String,
}

impl Json {
    pub fn new(schema: Value, spacing: JsonSpacing) -> Self {
        Self { schema, spacing, title: String::new() }
    }

    pub(super) fn text(&self) -> String {
        format!("{}{:?}\n", self.schema, self.spacing)
    }
}

/// The index of a rule in its [`Frame`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RuleId(usize);

/// The index of a schema in its [`Frame`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SchemaId(usize);

/// How a string is written where it has no quotes.
#[derive(Debug)]
pub struct RawStrings {
    /// A regex for the texts that would be read as something else than this string.
    pub except: String,
    /// These texts are read as strings although they match `except`.
    pub despite: Vec<String>,
    /// The text after a string. `except` must match every string that contains it.
    pub end: String,
    /// The rules around a string, outside `end`.
    pub around: [RuleId; 2],
    /// Whether a value of another type ends as a string does. Otherwise nothing stands around it.
    pub ends_other_values: bool,
}

#[derive(Debug)]
pub enum FrameRule {
    Literal(String),
    Token(u32),
    /// Any text that is not empty and doesn't match the regex.
    TextExcept(String),
    /// Any text up to and including the first of these texts.
    TextThrough(Vec<String>),
    Regex(String),
    /// These tokens of JSON. Unlike one literal, they can stand beside a JSON value that begins alike.
    JsonTokens(Vec<String>, JsonSpacing),
    Sequence(Vec<RuleId>),
    AnyOf(Vec<RuleId>),
    /// The rule, up to this many times.
    AtMost(RuleId, usize),
    /// A value that fits the subschema at a JSON pointer.
    Value {
        schema: SchemaId,
        pointer: String,
        raw_strings: Option<RawStrings>,
    },
}

/// A rule may refer only to earlier ones, and the last is the start.
#[derive(Debug, Default)]
pub struct Frame {
    rules: Vec<FrameRule>,
    schemas: Vec<Json>,
}

impl From<Json> for Frame {
    fn from(json: Json) -> Self {
        let mut frame = Self::default();
        let schema = frame.add_schema(json);
        frame.add(FrameRule::Value { schema, pointer: String::new(), raw_strings: None });
        frame
    }
}

fn except(language: RegexAst, excluded: &str) -> RegexAst {
    RegexAst::And(vec![language, RegexAst::Not(Box::new(RegexAst::Regex(excluded.to_owned())))])
}

fn json_tokens(cfg: &mut Cfg, tokens: &[String], spacing: &JsonSpacing) -> Result<SymIdx, String> {
    let (skipped, comma, colon) = spacing.punctuation();
    cfg.skip_between_tokens(skipped)?;
    let spaced = tokens.iter().map(|token| match token.as_str() {
        "," => comma,
        ":" => colon,
        other => other,
    });
    let sequence = spaced.map(|token| cfg.literal(token)).collect::<Result<_, _>>()?;
    let inner = cfg.alternatives(&[sequence])?;
    cfg.skip_nothing()?;
    cfg.subgrammar(inner)
}

impl Frame {
    pub fn add(&mut self, rule: FrameRule) -> RuleId {
        self.rules.push(rule);
        RuleId(self.rules.len() - 1)
    }

    pub fn add_schema(&mut self, json: Json) -> SchemaId {
        self.schemas.push(json);
        SchemaId(self.schemas.len() - 1)
    }

    /// Returns a text that two frames have in common only if they are equal.
    pub(super) fn text(&self) -> String {
        self.schemas.iter().map(Json::text).chain([format!("{:?}", self.rules)]).collect()
    }

    /// Adds the rules to `cfg`, and returns the start symbol.
    pub(super) fn write(&self, cfg: &mut Cfg, budget: &Budget) -> Result<SymIdx, String> {
        let mut values = HashMap::new();
        for (index, json) in self.schemas.iter().enumerate() {
            let titled = |cause| if json.title.is_empty() { cause } else { format!("{}: {cause}", json.title) };
            values.extend(self.write_values(cfg, budget, SchemaId(index)).map_err(titled)?);
        }
        let mut symbols = Vec::new();
        for (index, rule) in self.rules.iter().enumerate() {
            let symbol = |id: &RuleId| symbols[id.0];
            let added = match rule {
                FrameRule::Literal(text) => cfg.literal(text)?,
                FrameRule::Token(id) => cfg.token(*id)?,
                FrameRule::TextExcept(excluded) => {
                    cfg.terminal(except(RegexAst::Regex("(?s:.+)".to_owned()), excluded))?
                }
                FrameRule::TextThrough(ends) => {
                    let ends = RegexAst::Or(ends.iter().cloned().map(RegexAst::Literal).collect());
                    cfg.lazy_terminal(RegexAst::Concat(vec![RegexAst::Regex("(?s:.*)".to_owned()), ends]))?
                }
                FrameRule::Regex(regex) => cfg.terminal(RegexAst::Regex(regex.clone()))?,
                FrameRule::JsonTokens(tokens, spacing) => json_tokens(cfg, tokens, spacing)?,
                FrameRule::Sequence(ids) => cfg.alternatives(&[ids.iter().map(symbol).collect()])?,
                FrameRule::AnyOf(ids) => cfg.alternatives(&Vec::from_iter(ids.iter().map(|id| vec![symbol(id)])))?,
                FrameRule::AtMost(id, max) => cfg.repeat(symbol(id), 0, Some(*max))?,
                FrameRule::Value { raw_strings, .. } => {
                    let written = values.remove(&index).expect("every value has been written");
                    match raw_strings {
                        Some(raw) => raw.write(cfg, written, raw.around.each_ref().map(symbol))?,
                        None => cfg.subgrammar(written.json.expect("the JSON has every value"))?,
                    }
                }
            };
            symbols.push(added);
        }
        symbols.pop().ok_or_else(|| "it has no rules".to_owned())
    }

    /// Writes the values of the schema `id`, and returns each with the index of its rule.
    fn write_values(&self, cfg: &mut Cfg, budget: &Budget, id: SchemaId) -> Result<Vec<(usize, Written)>, String> {
        let mut indices = Vec::new();
        let mut entries = Vec::new();
        budget.spend(self.rules.len() / 64)?;
        for (index, rule) in self.rules.iter().enumerate() {
            if let FrameRule::Value { schema, pointer, raw_strings } = rule
                && *schema == id
            {
                indices.push(index);
                entries.push(Entry { pointer, has_raw_strings: raw_strings.is_some() });
            }
        }
        let Json { schema, spacing, .. } = &self.schemas[id.0];
        let written = json::write(cfg, budget, schema, spacing, &entries)?;
        cfg.skip_nothing()?;
        Ok(indices.into_iter().zip(written).collect())
    }
}

impl RawStrings {
    /// Returns a symbol for all the `values`. The lexer takes the longest text and never goes back, so a number has the
    /// text after it in its terminal. Otherwise a string that begins alike would win.
    fn write(&self, cfg: &mut Cfg, values: Written, [before, after]: [SymIdx; 2]) -> Result<SymIdx, String> {
        let other_end = if self.ends_other_values { &self.end } else { "" };
        let after_others = Vec::from_iter(self.ends_other_values.then_some(after));
        let mut sequences = Vec::new();
        if let Some(strings) = values.strings {
            sequences.push(vec![before, cfg.terminal(self.language(strings))?, after]);
        }
        if let Some(scalars) = values.other_scalars {
            let ended = cfg.terminal(RegexAst::Concat(vec![scalars, RegexAst::Literal(other_end.to_owned())]))?;
            sequences.push([vec![ended], after_others.clone()].concat());
        }
        if let Some(containers) = values.json {
            let mut sequence = vec![cfg.subgrammar(containers)?];
            if !other_end.is_empty() {
                sequence.push(cfg.literal(other_end)?);
            }
            sequences.push([sequence, after_others].concat());
        }
        cfg.alternatives(&sequences)
    }

    /// Returns the texts for those of `strings` that can be read back.
    fn language(&self, strings: RegexAst) -> RegexAst {
        let exempt = RegexAst::Or(self.despite.iter().cloned().map(RegexAst::Literal).collect());
        let readable = RegexAst::Or(vec![exempt, except(RegexAst::Regex("(?s:.*)".to_owned()), &self.except)]);
        RegexAst::Concat(vec![RegexAst::And(vec![strings, readable]), RegexAst::Literal(self.end.clone())])
    }
}
