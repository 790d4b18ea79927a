//! Splits a tool's schema into its parameters, for the formats that don't write the arguments as one JSON object.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::call::{ANNOTATIONS, Tool};
use super::rules::Rules;
use super::unquoted::ValueTypes;
use crate::grammar::{FrameRule, Json, JsonSpacing, RawStrings, RuleId, SchemaId};

/// These keywords say nothing about several parameters together.
const SEPARABLE: [&str; 7] = ["type", "properties", "required", "additionalProperties", "$defs", "definitions", "$id"];

/// A tool that isn't enforced may be called with this many parameters.
const MAX_FREE_PARAMETERS: usize = 64;
/// Each parameter's grammar has its own copy of these strings, so their number in one tool is limited.
const MAX_LOOKALIKES: usize = 4096;

pub(super) struct Parameter<'a> {
    /// This is `None` for the parameters of a tool that isn't enforced, which may have any names.
    pub name: Option<&'a str>,
    pub is_required: bool,
    pub types: ValueTypes,
    /// The characters that a name can't have in this format.
    reserved: &'a str,
    schema: SchemaId,
    pointer: String,
}

impl Parameter<'_> {
    /// Matches the parameter's name between two texts.
    pub fn key(&self, rules: &Rules, before: &str, after: &str) -> RuleId {
        if let Some(name) = self.name {
            return rules.text(&[before, name, after].concat());
        }
        let [before, reserved, after] = [before, self.reserved, after].map(regex_syntax::escape);
        rules.add(FrameRule::Regex(format!(r"{before}[^\s{reserved}][^\n{reserved}]{{0,127}}{after}")))
    }

    /// Matches the parameter's value as JSON.
    pub fn json(&self, rules: &Rules) -> RuleId {
        rules.add(FrameRule::Value { schema: self.schema, pointer: self.pointer.clone(), raw_strings: None })
    }

    /// Matches the parameter's value and then `end`. A string has no quotes, and can't match the regex `unwritable`.
    pub fn unquoted(&self, rules: &Rules, unwritable: &str, end: &str) -> RuleId {
        let except = [&self.types.non_string_spellings()[..], &[unwritable]].concat().join("|");
        let strings = ended_by(rules, end, except);
        let despite = self.types.lookalikes().into_iter().map(str::to_owned).collect();
        self.with_strings(rules, RawStrings { despite, ends_other_values: true, ..strings })
    }

    /// Matches the parameter's value, with a string between two copies of `mark`. It can't match the regex `unwritable`.
    pub fn marked(&self, rules: &Rules, mark: &str, unwritable: &str) -> RuleId {
        let strings = ended_by(rules, mark, unwritable.to_owned());
        self.with_strings(rules, RawStrings { around: [rules.text(mark), strings.around[1]], ..strings })
    }

    fn with_strings(&self, rules: &Rules, strings: RawStrings) -> RuleId {
        rules.add(FrameRule::Value { schema: self.schema, pointer: self.pointer.clone(), raw_strings: Some(strings) })
    }
}

/// Describes strings that are followed by `end`, which may be a token.
fn ended_by(rules: &Rules, end: &str, except: String) -> RawStrings {
    let nothing = rules.text("");
    let token = rules.token(end);
    let end = if token.is_some() { String::new() } else { end.to_owned() };
    RawStrings {
        except,
        despite: Vec::new(),
        end,
        around: [nothing, token.unwrap_or(nothing)],
        ends_other_values: false,
    }
}

/// Matches the parameters in their order, with `separator` between those that are given.
pub(super) fn members(
    rules: &Rules,
    parameters: &[Parameter],
    separator: &str,
    member: impl Fn(&Parameter) -> RuleId,
) -> RuleId {
    let separator = rules.text(separator);
    if let [any @ Parameter { name: None, .. }] = parameters {
        let member = member(any);
        let further = rules.add(FrameRule::AtMost(rules.sequence([separator, member]), MAX_FREE_PARAMETERS - 1));
        return rules.optional(rules.sequence([member, further]));
    }
    // The rules are built from the last parameter to the first. Both variables match the remaining parameters: `first`
    // if none has been written yet, and `further` if one has, so that a separator is needed.
    let mut first = rules.text("");
    let mut further = first;
    for parameter in parameters.iter().rev() {
        let from_here = rules.sequence([member(parameter), further]);
        let or_later = |given, later| if parameter.is_required { given } else { rules.any_of([given, later]) };
        first = or_later(from_here, first);
        further = or_later(rules.sequence([separator, from_here]), further);
    }
    first
}

/// Returns the tool's parameters. An error names the part of the schema that can't be enforced one parameter at a time.
/// A name may not have any of the `reserved` characters.
pub(super) fn of<'a>(tool: &'a Tool, rules: &Rules, reserved: &'a str) -> Result<Vec<Parameter<'a>>, String> {
    // A tool that isn't enforced needs a grammar only because another one is. Its calls follow only the format.
    if !tool.is_enforced {
        let schema = rules.add_schema(tool, Json::new(json!({}), JsonSpacing::Fixed));
        let types = ValueTypes::TEXT;
        return Ok(vec![Parameter { name: None, is_required: false, types, reserved, schema, pointer: String::new() }]);
    }
    let whole = &tool.parameters;
    let refusal = |what: String| format!("the tool `{}`: {what} in this model's calls", tool.name);
    let required = IndexSet::<_>::from_iter(whole["required"].as_array().into_iter().flatten().map(Value::as_str));
    let properties = whole["properties"].as_object().into_iter().flatten();
    let mut keywords = whole.as_object().into_iter().flatten().map(|(keyword, _)| keyword.as_str());
    if let Some(keyword) = keywords.find(|keyword| !SEPARABLE.contains(keyword) && !ANNOTATIONS.contains(keyword)) {
        return Err(refusal(format!("`{keyword}` beside the parameters can't be held to")));
    }
    if properties.clone().next().is_none() && whole.get("additionalProperties").is_some_and(|other| *other != false) {
        return Err(refusal("`additionalProperties` without `properties` can't be held to".to_owned()));
    }
    if let Some(name) = required.iter().find(|name| name.is_none_or(|name| whole["properties"].get(name).is_none())) {
        return Err(refusal(format!("the required {} must be among `properties`", json!(name))));
    }

    let schema = rules.add_schema(tool, Json::new(whole.clone(), JsonSpacing::Fixed));
    let all_types = ValueTypes::of_parameters(whole);
    let mut lookalikes = 0;
    let mut parameters = Vec::new();
    for (name, property) in properties {
        let is_required = required.contains(&Some(name.as_str()));
        if name.is_empty()
            || name.trim_ascii() != name
            || name.contains(|letter| letter == '\n' || reserved.contains(letter))
        {
            return Err(refusal(format!("the name {name:?} can't be written")));
        }
        let types = all_types[name].clone();
        lookalikes += types.lookalikes().len();
        if lookalikes > MAX_LOOKALIKES {
            return Err(refusal(format!("`enum` may have only {MAX_LOOKALIKES} strings that look like another type")));
        }
        if *property != false || is_required {
            let pointer = format!("/properties/{}", name.replace('~', "~0").replace('/', "~1"));
            parameters.push(Parameter { name: Some(name), is_required, types, reserved, schema, pointer });
        }
    }
    Ok(parameters)
}
