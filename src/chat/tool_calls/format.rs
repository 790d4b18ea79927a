//! The tool call formats. A model's format is detected from its chat template.

use super::call::Tool;
use super::cursor::{Cursor, Step};
use super::families::DIALECTS;
use super::rules::{ANY_TEXT, Rules};
use crate::chat::template::ChatTemplate;
use crate::grammar::{Json, Source, literal};
use crate::text::Tokenizer;

pub(super) const TAG_OPEN: &str = "<tool_call>";
pub(super) const TAG_CLOSE: &str = "</tool_call>";
pub(super) const PYTHON_TAG: &str = "<|python_tag|>";
pub(super) const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub(super) const CALL_ID: &str = "[CALL_ID]";
pub(super) const ARGS: &str = "[ARGS]";
/// Matches the replies that are read as a call in Llama's format.
const BARE_CALL: &str = r#"/\s*(<\|python_tag\|>\s*)?\{\s*["']?(name|arguments|parameters|id|type)["']?\s*:(?s:.*)/"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CallFormat {
    /// Qwen, SmolLM3 and any model without a format of its own write
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`.
    Tagged,
    /// Llama 3 writes `{"name": …, "parameters": …}` as its whole reply.
    Bare,
    /// Mistral writes `[TOOL_CALLS][{"name": …, "arguments": …}, …]`.
    Listed,
    /// Later Mistral models write `[TOOL_CALLS]name[ARGS]{…}`. Some put `[CALL_ID]id` after the name.
    Named { has_id: bool },
    /// The format with this index in [`DIALECTS`].
    Family(usize),
}

impl CallFormat {
    /// Yields the formats whose calls begin with a marker in the text.
    pub fn marked() -> impl Iterator<Item = Self> {
        let families = (0..DIALECTS.len()).filter(|&index| !DIALECTS[index].has_headers).map(Self::Family);
        [Self::Tagged, Self::Listed, Self::Named { has_id: false }].into_iter().chain(families)
    }

    /// Reads the calls that the cursor's text begins with.
    pub fn read(self, cursor: &mut Cursor, is_first: bool) -> Step {
        match self {
            Self::Tagged => {
                cursor.take(TAG_OPEN)?;
                if cursor.peek()? == '[' { cursor.json_calls() } else { cursor.json_call() }?;
                // Models sometimes write extra closing braces.
                while !cursor.is_at_end() && cursor.takes("}")? {}
                cursor.close(TAG_CLOSE)
            }
            Self::Bare => {
                cursor.takes(if is_first { PYTHON_TAG } else { ";" })?;
                cursor.json_call().map(drop)
            }
            Self::Listed => {
                cursor.take(TOOL_CALLS)?;
                cursor.json_calls().map(drop)
            }
            Self::Named { .. } => {
                cursor.take(TOOL_CALLS)?;
                let name = cursor.clone().until("[")?.trim_ascii();
                cursor.name(name)?;
                cursor.take(name)?;
                if cursor.takes(CALL_ID)? {
                    cursor.word()?;
                }
                cursor.take(ARGS)?;
                cursor.json_arguments()?;
                cursor.finish_call()
            }
            Self::Family(index) => (DIALECTS[index].read)(cursor),
        }
    }
}

/// What a reply may contain other than tool calls.
pub enum Answer {
    None,
    Json(Json),
    /// Any text, which may also come before or after the calls.
    Text,
}

#[derive(Clone)]
pub struct ToolStyle {
    pub(super) format: CallFormat,
    /// This flag and the next say whether the template itself renders the tools and the earlier calls. Whatever it
    /// doesn't render is written into the messages as text.
    pub(super) lists_tools: bool,
    pub(super) writes_calls: bool,
    /// The format's markers that are a single token, with their ids.
    markers: Vec<(&'static str, u32)>,
}

impl ToolStyle {
    pub fn new(template: Option<&ChatTemplate>, tokenizer: &Tokenizer) -> Self {
        let has = |text: &str| template.is_some_and(|template| template.tool_source().contains(text));
        let dialect = DIALECTS.iter().position(|dialect| dialect.signs.iter().copied().all(has));
        let (format, markers): (_, &[_]) = if let Some(index) = dialect {
            (Some(CallFormat::Family(index)), DIALECTS[index].markers)
        } else if has(TOOL_CALLS) && has(ARGS) {
            (Some(CallFormat::Named { has_id: has(CALL_ID) }), &[TOOL_CALLS, CALL_ID, ARGS])
        } else if has(TOOL_CALLS) {
            (Some(CallFormat::Listed), &[TOOL_CALLS])
        } else if has("ipython") && has("tool_calls") {
            (Some(CallFormat::Bare), &[PYTHON_TAG])
        } else {
            (has(TAG_OPEN).then_some(CallFormat::Tagged), &[TAG_OPEN, TAG_CLOSE])
        };
        Self {
            format: format.unwrap_or(CallFormat::Tagged),
            lists_tools: format.is_some() && has("tools"),
            writes_calls: format.is_some() && has("tool_calls"),
            markers: markers.iter().filter_map(|&text| Some((text, tokenizer.marker_id(text)?))).collect(),
        }
    }

    pub fn marker_ids(&self) -> Vec<u32> {
        self.markers.iter().map(|&(_, id)| id).collect()
    }

    /// Returns the markers that can begin a call in the middle of other text.
    fn openers(&self) -> Vec<&'static str> {
        match self.format {
            CallFormat::Tagged => vec![TAG_OPEN],
            CallFormat::Listed | CallFormat::Named { .. } => vec![TOOL_CALLS],
            CallFormat::Family(index) if !DIALECTS[index].has_headers => {
                [DIALECTS[index].markers[0]].into_iter().chain(DIALECTS[index].other_opener).collect()
            }
            CallFormat::Bare | CallFormat::Family(_) => Vec::new(),
        }
    }

    /// Returns a grammar that accepts calls of `tools`, or the `answer`. An error names the part of a tool's schema
    /// that this format can't enforce.
    pub fn grammar(&self, tools: &[Tool], is_parallel: bool, answer: Answer) -> Result<Source, String> {
        let mut rules = Rules::new(&self.markers, is_parallel);
        let openers = if matches!(answer, Answer::Text) { self.openers() } else { Vec::new() };
        let text_around = rules.allow_text_before(&openers);
        let calls = match self.format {
            CallFormat::Tagged => {
                let call = rules.any_of(tools, |rules, tool| Ok(rules.object(tool, "arguments")))?;
                let tagged = format!("{} \"\\n\" {call} \"\\n\" {}", rules.marker(TAG_OPEN), rules.marker(TAG_CLOSE));
                rules.repeated(&tagged, "\"\\n\"")
            }
            CallFormat::Bare => rules.any_of(tools, |rules, tool| Ok(rules.object(tool, "parameters")))?,
            CallFormat::Listed => format!("{} {}", rules.marker(TOOL_CALLS), rules.objects(tools)?),
            CallFormat::Named { has_id } => {
                let id = if has_id { format!("{} /[a-zA-Z0-9]{{9}}/", rules.marker(CALL_ID)) } else { String::new() };
                let call = rules.any_of(tools, |rules, tool| {
                    Ok(format!("{} {id} {} {}", literal(&tool.name), rules.marker(ARGS), rules.arguments(tool)))
                })?;
                rules.repeated(&format!("{} {call}", rules.marker(TOOL_CALLS)), "")
            }
            CallFormat::Family(index) => (DIALECTS[index].calls)(&mut rules, tools)?,
        };
        let header = if let CallFormat::Family(index) = self.format { DIALECTS[index].answer_header } else { &[] };
        let header = Vec::from_iter(header.iter().map(|text| rules.marker(text))).join(" ");
        let start = match (answer, text_around) {
            (Answer::None, _) => calls,
            (Answer::Json(json), _) => format!("{calls} | {header} {}", rules.json("the answer".to_owned(), json)),
            (Answer::Text, Some(text)) => format!("({calls})? {text}?"),
            (Answer::Text, None) if self.format == CallFormat::Bare => {
                format!("{}? {calls} | {}?", rules.marker(PYTHON_TAG), rules.text_except(BARE_CALL))
            }
            (Answer::Text, None) => format!("{calls} | {header} {ANY_TEXT}"),
        };
        Ok(rules.finish(&start))
    }
}
