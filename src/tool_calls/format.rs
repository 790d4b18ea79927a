//! The call formats, told apart by the model's chat template.

use super::call::Tool;
use super::families::DIALECTS;
use super::rules::Rules;
use crate::grammar::{Json, Source, literal};
use crate::text::{ChatTemplate, Tokenizer};

pub(super) const TAG_OPEN: &str = "<tool_call>";
pub(super) const TAG_CLOSE: &str = "</tool_call>";
pub(super) const PYTHON_TAG: &str = "<|python_tag|>";
pub(super) const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub(super) const CALL_ID: &str = "[CALL_ID]";
pub(super) const ARGS: &str = "[ARGS]";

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

#[derive(Clone)]
pub struct ToolStyle {
    pub(super) format: CallFormat,
    /// These two flags say what the template renders by itself. Whatever it doesn't is written into the messages as
    /// text.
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

    /// Returns a grammar that accepts calls of `tools` or, if `answer` is given, JSON that fits it instead. An error says
    /// what about a tool this format can't enforce.
    pub fn grammar(&self, tools: &[Tool], is_parallel: bool, answer: Option<Json>) -> Result<Source, String> {
        let mut rules = Rules::new(&self.markers, is_parallel);
        let mut start = match self.format {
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
        if let Some(json) = answer {
            let header = if let CallFormat::Family(index) = self.format { DIALECTS[index].answer_header } else { &[] };
            let header: Vec<_> = header.iter().map(|text| rules.marker(text)).collect();
            start += &format!(" | {} {}", header.join(" "), rules.json("the answer".to_owned(), json));
        }
        Ok(rules.finish(&start))
    }
}
