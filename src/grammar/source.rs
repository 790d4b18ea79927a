//! The ways to state a grammar, each turned into llguidance's dialect of Lark.

use serde_json::{Value, json};

use super::gbnf;

/// A space, or a line break and its indentation. Without a bound, a model can emit white space until it is cut off.
const BOUNDED_SPACE: &str = r"[ ]|\n[ \t]{0,24}";

/// What may stand between the tokens of JSON.
#[derive(Clone, Default)]
pub enum JsonSpacing {
    #[default]
    Bounded,
    /// One space after each comma and colon.
    Fixed,
    Pattern(String),
}

impl JsonSpacing {
    /// A rule's body. `schema` is an object.
    pub fn rule_for(&self, schema: &Value) -> String {
        let mut schema = schema.clone();
        schema["x-guidance"] = match self {
            Self::Bounded => json!({"whitespace_pattern": BOUNDED_SPACE}),
            Self::Fixed => json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
            Self::Pattern(pattern) => json!({"whitespace_pattern": pattern}),
        };
        format!("%json {schema}")
    }
}

pub enum Source {
    Json(Value, JsonSpacing),
    Regex(String),
    Choice(Vec<String>),
    /// Lark or GBNF.
    Grammar(String),
}

/// Matches exactly `text`.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

impl Source {
    pub(super) fn lark(&self) -> Result<String, String> {
        Ok(match self {
            Self::Json(schema, spacing) => format!("start: {}", spacing.rule_for(schema)),
            // Whoever writes `\d` wants the ten digits that a program can parse.
            Self::Regex(pattern) => format!("start: /{}/", llguidance::regex_to_lark(pattern, "d")),
            // One terminal, so that a choice may begin with another.
            Self::Choice(texts) => {
                format!(
                    "start: CHOICE\nCHOICE: {}",
                    texts.iter().map(|text| literal(text)).collect::<Vec<_>>().join(" | ")
                )
            }
            Self::Grammar(text) => {
                let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
                if gbnf::is_gbnf(&text) { gbnf::to_lark(&text)? } else { text }
            }
        })
    }
}
