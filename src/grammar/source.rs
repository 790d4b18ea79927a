//! The ways to state a grammar. All but JSON schemas are turned into llguidance's dialect of Lark.

use super::frame::{Frame, Json};
use super::gbnf;
use super::literal::literal;
use super::matcher::short_cause;

pub(super) const MAX_SOURCE_BYTES: usize = 256 << 10;
/// The limit for schemas is higher, because much of a large schema is descriptions.
const MAX_SCHEMA_BYTES: usize = 1 << 20;

pub enum Source {
    Json(Json),
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in Lark or GBNF.
    Grammar(String),
    Framed(Frame),
}

fn check_size(text: &str, limit: usize) -> Result<(), String> {
    if text.len() <= limit { Ok(()) } else { Err(format!("it takes {} bytes, and the limit is {limit}", text.len())) }
}

impl Source {
    /// Returns the most memory that [`Self::text`] takes, apart from copies of the source's schemas.
    pub(super) fn translating_bytes(&self) -> usize {
        let text_bytes = match self {
            Self::Regex(text) => text.len(),
            Self::Grammar(text) => 16 * text.len().min(MAX_SOURCE_BYTES),
            Self::Choice(texts) => texts.iter().map(|text| text.len() + 8).sum(),
            Self::Json(_) | Self::Framed(..) => 0,
        };
        4 * MAX_SOURCE_BYTES + 24 * text_bytes
    }

    pub(super) fn has_schema(&self) -> bool {
        matches!(self, Self::Json(_) | Self::Framed(..))
    }

    /// Returns the grammar in Lark. For a source with schemas, it returns a text that only identifies the grammar.
    pub(super) fn text(&self) -> Result<String, String> {
        let text = match self {
            Self::Json(json) => json.text(),
            Self::Framed(frame) => frame.text(),
            // `\d` is limited to the ten ASCII digits, since users want digits that a program can parse.
            Self::Regex(pattern) => format!("start: /{}/", llguidance::regex_to_lark(pattern, "d")),
            // The choices form one terminal, so that one choice may be a prefix of another.
            Self::Choice(texts) => {
                let literals: Vec<_> = texts.iter().map(|text| literal(text)).collect();
                format!("start: CHOICE\nCHOICE: {}", literals.join(" | "))
            }
            Self::Grammar(text) => {
                check_size(text, MAX_SOURCE_BYTES)?;
                let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
                if gbnf::is_gbnf(&text) { gbnf::to_lark(&text)? } else { text }
            }
        };
        check_size(&text, if self.has_schema() { MAX_SCHEMA_BYTES } else { MAX_SOURCE_BYTES })?;
        Ok(text)
    }

    /// Restates llguidance's error about [`Self::text`] in terms of what the user wrote.
    pub(super) fn explain(&self, error: &str) -> String {
        let located = error.strip_prefix("at ").and_then(|rest| {
            let (line, rest) = rest.split_once('(')?;
            Some((line.parse::<usize>().ok()?, rest.split_once("): ")?.1))
        });
        let is_lark = matches!(self, Self::Grammar(text) if !gbnf::is_gbnf(text.trim_start_matches('\u{feff}')));
        let place = located.filter(|_| is_lark).map(|(line, _)| format!("line {line}: "));
        // llguidance quotes numbered lines of the Lark and points into them with carets. Both are dropped.
        let is_quote =
            |line: &str| line.split_once(" | ").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok());
        let lines = located.map_or(error, |(_, rest)| rest).lines().take_while(|line| !is_quote(line));
        let cause = lines.filter(|line| line.contains(|letter| !" ^".contains(letter))).collect::<Vec<_>>().join(" ");
        short_cause(place.unwrap_or_default() + &cause)
    }
}
