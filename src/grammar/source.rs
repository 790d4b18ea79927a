//! The ways to state a grammar, each turned into llguidance's dialect of Lark.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::constraint::short_cause;
use super::literal::literal;
use super::narrowing::{Narrowed, may_dead_end, narrow};
use super::patterns::PatternBudget;
use super::{gbnf, schema};

const MAX_SOURCE_BYTES: usize = 256 << 10;
/// The limit before narrowing is higher, because narrowing removes a schema's descriptions.
const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// Matches a space, or a line break and its indentation. Without a bound, a model can emit white space until it is cut
/// off.
const BOUNDED_SPACE: &str = r"[ ]|\n[ \t]{0,24}";

/// The white space that may stand between the tokens of JSON.
#[derive(Clone, Debug, Default)]
pub enum JsonSpacing {
    #[default]
    Bounded,
    /// Each comma and colon is followed by one space.
    Fixed,
    Pattern(String),
}

pub struct Json {
    /// The schema must be a JSON object.
    pub schema: Value,
    pub spacing: JsonSpacing,
    /// The parameter name that precedes the value, if the value is an argument of a tool call.
    pub key: String,
}

/// What one grammar's schemas share while they are translated.
#[derive(Default)]
pub(super) struct Translation {
    /// Whether to narrow each schema first. Narrowing needs a deep stack and allows fewer replies, so it is a fallback.
    pub narrows: bool,
    pub distinct_keys: BTreeSet<String>,
    patterns: PatternBudget,
}

impl Translation {
    pub fn narrowing() -> Self {
        Self { narrows: true, ..Self::default() }
    }
}

impl Json {
    pub fn new(schema: Value, spacing: JsonSpacing) -> Self {
        Self { schema, spacing, key: String::new() }
    }

    fn rule_body(&self, translation: &mut Translation) -> Result<String, String> {
        let mut schema = if translation.narrows {
            check_limit(&self.schema.to_string(), MAX_SCHEMA_BYTES)?;
            let Narrowed { schema, distinct_keys } = narrow(&self.schema, &self.key)?;
            translation.distinct_keys.extend(distinct_keys);
            schema::enforceable(&schema, &mut translation.patterns)?
        } else {
            check_size(&self.schema.to_string())?;
            if may_dead_end(&self.schema) {
                return Err("a reply could begin a value that has no end".to_owned());
            }
            schema::enforceable(&self.schema, &mut translation.patterns)?
        };
        schema["x-guidance"] = match &self.spacing {
            JsonSpacing::Bounded => json!({"whitespace_pattern": BOUNDED_SPACE}),
            JsonSpacing::Fixed => json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
            JsonSpacing::Pattern(pattern) => json!({"whitespace_pattern": pattern}),
        };
        Ok(format!("%json {schema}"))
    }
}

pub struct JsonRule {
    pub name: String,
    /// The name that an error message uses for this rule.
    pub title: String,
    pub json: Json,
}

pub enum Source {
    Json(Json),
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in Lark or GBNF.
    Grammar(String),
    /// Named JSON schemas, and the Lark rules that use them.
    Framed(Vec<JsonRule>, String),
}

fn check_size(text: &str) -> Result<(), String> {
    check_limit(text, MAX_SOURCE_BYTES)
}

fn check_limit(text: &str, limit: usize) -> Result<(), String> {
    if text.len() <= limit { Ok(()) } else { Err(format!("it takes {} bytes, and the limit is {limit}", text.len())) }
}

impl Source {
    /// Returns the most memory that [`Self::lark`] takes, apart from copies of the source's schemas.
    pub(super) fn translating_bytes(&self) -> usize {
        let text_bytes = match self {
            Self::Regex(text) => text.len(),
            Self::Grammar(text) => 16 * text.len().min(MAX_SOURCE_BYTES),
            Self::Choice(texts) => texts.iter().map(|text| text.len() + 8).sum(),
            Self::Json(_) | Self::Framed(..) => 0,
        };
        4 * MAX_SOURCE_BYTES + 24 * text_bytes
    }

    /// Returns the grammar's cache key. `lark` is its translation without narrowing, if that succeeded.
    pub(super) fn digest(&self, salt: &str, lark: Option<&str>) -> [u8; 32] {
        let mut hasher = Sha256::new_with_prefix(Sha256::digest(salt));
        let mut add =
            |json: &Json| hasher.update(json!([json.schema, json.key, format!("{:?}", json.spacing)]).to_string());
        let rest = match self {
            Self::Json(json) => {
                add(json);
                ""
            }
            Self::Framed(rules, frame) => {
                rules.iter().for_each(|rule| add(&rule.json));
                frame
            }
            _ => lark.unwrap_or("\0"),
        };
        hasher.chain_update([u8::from(self.has_schema())]).chain_update(rest).finalize().into()
    }

    pub(super) fn has_schema(&self) -> bool {
        matches!(self, Self::Json(_) | Self::Framed(..))
    }

    pub(super) fn lark(&self, translation: &mut Translation) -> Result<String, String> {
        let lark = match self {
            Self::Json(json) => format!("start: {}", json.rule_body(translation)?),
            // `\d` is limited to the ten ASCII digits, since users want digits that a program can parse.
            Self::Regex(pattern) => format!("start: /{}/", llguidance::regex_to_lark(pattern, "d")),
            // The choices form one terminal, so that one choice may be a prefix of another.
            Self::Choice(texts) => {
                let literals: Vec<_> = texts.iter().map(|text| literal(text)).collect();
                format!("start: CHOICE\nCHOICE: {}", literals.join(" | "))
            }
            Self::Grammar(text) => {
                check_size(text)?;
                let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
                if gbnf::is_gbnf(&text) { gbnf::to_lark(&text)? } else { text }
            }
            Self::Framed(rules, frame) => {
                let mut lark = String::new();
                for JsonRule { name, title, json } in rules {
                    let body = json.rule_body(translation).map_err(|cause| format!("{title}: {cause}"))?;
                    lark += &format!("{name}: {body}\n");
                    check_size(&lark)?;
                }
                lark + frame
            }
        };
        check_size(&lark)?;
        Ok(lark)
    }

    /// Restates llguidance's error about [`Self::lark`] in terms of what the user wrote.
    pub(super) fn explain(&self, error: &str) -> String {
        let located = error.strip_prefix("at ").and_then(|rest| {
            let (line, rest) = rest.split_once('(')?;
            Some((line.parse::<usize>().ok()?, rest.split_once("): ")?.1))
        });
        let place = located.and_then(|(line, _)| match self {
            Self::Grammar(text) if !gbnf::is_gbnf(text.trim_start_matches('\u{feff}')) => {
                Some(format!("line {line}: "))
            }
            Self::Framed(rules, _) => Some(format!("{}: ", rules.get(line.checked_sub(1)?)?.title)),
            _ => None,
        });
        // llguidance quotes numbered lines of the Lark and points into them with carets. Both are dropped.
        let is_quote =
            |line: &str| line.split_once(" | ").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok());
        let lines = located.map_or(error, |(_, rest)| rest).lines().take_while(|line| !is_quote(line));
        let cause = lines.filter(|line| line.contains(|letter| !" ^".contains(letter))).collect::<Vec<_>>().join(" ");
        short_cause(place.unwrap_or_default() + cause.trim_start_matches("failed to compile JSON schema: "))
    }
}
