//! Writes the object cases as schemas.

use std::collections::HashSet;

use llguidance::derivre::RegexAst;
use serde_json::{Map, Value, json};

use super::language::complement;
use super::rules::{Case, Kind, Result, Rule, Term, UNBOUNDED};
use super::scalars::with_length;
use super::writing::{Form, Writer, placeholder};
use crate::grammar::schema::REAL_DATE;

/// llguidance expands "at least one of these properties" into one alternative per property, so we limit their number.
const MAX_ALTERNATIVE_MEMBERS: usize = 32;
/// The length limit of a property name with a pattern is capped, because the automaton needs states for each character.
const MAX_PATTERNED_NAME: usize = 48;

fn format_languages(format: &str) -> Result<Vec<RegexAst>> {
    let patterns = match format {
        "uuid" => vec!["[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"],
        "date" => vec!["[12][0-9]{3}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|30)", REAL_DATE],
        _ => return Err(format!("`propertyNames` can't have the format `{format}`")),
    };
    Ok(patterns.into_iter().map(|pattern| RegexAst::Regex(pattern.to_owned())).collect())
}

impl<'a> Writer<'a> {
    /// Returns the names that `propertyNames` lists explicitly, and the regular languages of any other names it allows.
    fn allowed_names(&mut self, terms: &[Term]) -> Result<(Vec<&'a str>, Vec<RegexAst>)> {
        let mut listed = Vec::new();
        let mut languages = Vec::new();
        for case in self.cases(terms)?.iter().filter(|case| case.kind == Kind::String) {
            if let Some(values) = self.solver.listed_values(case)? {
                listed.extend(values.into_iter().filter_map(Value::as_str));
                continue;
            }
            let mut factors = self.solver.factors(case)?;
            let (least, most) = case.size();
            for rule in &case.rules {
                if let Rule::Format(format) = rule {
                    factors.extend(format_languages(format)?);
                }
            }
            let most =
                if factors.is_empty() || most == UNBOUNDED { most } else { most.min(MAX_PATTERNED_NAME.max(least)) };
            languages.push(with_length(factors, (least, most)));
        }
        Ok((listed, languages))
    }

    /// Returns `patternProperties` for the properties not in `names`. llguidance requires the patterns to be disjoint.
    fn open_members(
        &mut self,
        case: &Case<'a>,
        names: &[&str],
        allowed: Option<RegexAst>,
    ) -> Result<Map<String, Value>> {
        let mut patterns = Vec::new();
        let mut written = Map::new();
        for &(pattern, _) in case.members().flat_map(|members| &members.patterns) {
            if !patterns.contains(&pattern) {
                patterns.push(pattern);
            }
        }
        let is_open = case.members().all(|members| members.named.is_empty() && members.patterns.is_empty())
            || case.members().any(|members| members.other.is_some());
        // `None` stands for the names that match no pattern.
        for own in patterns.iter().copied().map(Some).chain(is_open.then_some(None)) {
            let mut terms = Vec::new();
            for members in case.members() {
                let matching = members.patterns.iter().find(|(pattern, _)| Some(*pattern) == own);
                terms.extend(matching.map(|found| found.1).or(members.other));
            }
            if !self.solver.is_possible(&terms)? {
                continue;
            }
            let engine = &mut self.solver.patterns;
            let own_language = own.map(|pattern| engine.language(pattern, false)).transpose()?;
            let mut factors = Vec::from_iter(own_language.into_iter().chain(allowed.clone()));
            let so_far = with_length(factors.clone(), (0, UNBOUNDED));
            for &other in patterns.iter().filter(|&&other| Some(other) != own) {
                let overlap = RegexAst::And(vec![so_far.clone(), engine.language(other, false)?]);
                if !engine.is_empty(&overlap)? {
                    factors.push(engine.language(other, true)?);
                }
            }
            let mut taken = Vec::new();
            for name in names {
                let is_matched = own.map_or(Ok(true), |pattern| engine.matches(pattern, name))?;
                if is_matched {
                    taken.push(RegexAst::Literal((*name).to_owned()));
                }
            }
            if !taken.is_empty() {
                factors.push(complement(RegexAst::Or(taken)));
            }
            let language = with_length(factors, (0, UNBOUNDED));
            if engine.is_empty(&language)? {
                continue;
            }
            match engine.spell(&language) {
                Ok(pattern) => drop(written.insert(pattern, placeholder(self.definition(&terms, "")))),
                // We drop a pattern that can't be written if the object has other properties, since it is still useful.
                Err(_) if !names.is_empty() || !written.is_empty() => {}
                Err(cause) => return Err(cause),
            }
            self.solver.spend(1)?;
        }
        Ok(written)
    }

    pub fn object(&mut self, case: &Case<'a>) -> Result<Option<Form>> {
        let name_terms = case.name_terms();
        let (least, most) = case.size();
        let (listed, languages) =
            if name_terms.is_empty() { Default::default() } else { self.allowed_names(&name_terms)? };
        let constrained =
            case.rules.iter().filter_map(|rule| if let Rule::Member(name, _) = rule { Some(*name) } else { None });
        let mut seen = HashSet::new();
        let mut names = Vec::from_iter(case.names().chain(listed).filter(|name| seen.insert(*name)));
        let required = HashSet::<_>::from_iter(case.required());
        let has_names = case.members().any(|members| !members.named.is_empty());

        let others = Vec::from_iter(case.members().filter_map(|members| members.other));
        let has_patterns = !name_terms.is_empty() || case.members().any(|members| !members.patterns.is_empty());
        let is_open = !has_patterns
            && (!has_names || !others.is_empty() || least > names.len())
            && self.solver.is_possible(&others)?;
        if is_open || has_patterns {
            names.extend(constrained.filter(|name| seen.insert(*name)));
        }
        let mut patterns = if has_patterns && (name_terms.is_empty() || !languages.is_empty()) {
            self.open_members(case, &names, (!languages.is_empty()).then_some(RegexAst::Or(languages)))?
        } else {
            Map::new()
        };
        let mut other = is_open.then(|| self.definition(&others, ""));

        let mut members = Vec::new();
        let mut optional = Vec::new();
        let mut needed = Vec::new();
        for name in names {
            let terms = self.solver.member(case, name)?;
            let definition = self.solver.is_possible(&terms)?.then(|| self.definition(&terms, name));
            members.push((name, definition));
            match definition {
                Some(definition) if required.contains(name) => needed.push((name, definition)),
                Some(definition) => optional.push((name, definition)),
                None if required.contains(name) => return Ok(None),
                None => {}
            }
        }
        let Some(room) = most.checked_sub(needed.len()) else { return Ok(None) };
        let mut schema = json!({"type": "object"});
        let missing = least.saturating_sub(needed.len());
        if !optional.is_empty() && (missing > 0 || most != UNBOUNDED) {
            // llguidance can count optional properties only up to one, and only if no other properties are allowed.
            patterns = Map::new();
            other = None;
            if missing <= 1 && (room == 1 || room >= optional.len()) && optional.len() <= MAX_ALTERNATIVE_MEMBERS {
                schema["minProperties"] = least.into();
                if room == 1 {
                    schema["maxProperties"] = most.into();
                }
            } else if missing > optional.len() {
                return Ok(None);
            } else {
                let dropped = optional.split_off(room.min(optional.len()));
                members.retain(|(name, _)| !dropped.iter().any(|(other, _)| other == name));
                needed.extend(&optional[..missing]);
            }
        } else if missing > 0 && other.is_none() && patterns.is_empty() {
            return Ok(None);
        } else if missing > 1 {
            return Err("`minProperties` can ask for only one member beside those that are named".to_owned());
        } else {
            schema["minProperties"] = least.into();
            if most != UNBOUNDED {
                schema["maxProperties"] = most.into();
            }
        }
        let or_none = |definition: Option<usize>| definition.map_or(false.into(), placeholder);
        let is_closed = other.is_none() && patterns.is_empty();
        members.retain(|(_, definition)| definition.is_some() || !is_closed);
        schema["properties"] = members.into_iter().map(|(name, definition)| (name, or_none(definition))).collect();
        schema["required"] = needed.iter().map(|&(name, _)| name).collect();
        schema["patternProperties"] = patterns.into();
        schema["additionalProperties"] = or_none(other);
        let keywords = schema.as_object_mut().expect("it is an object");
        keywords.retain(|keyword, value| {
            !(*value == json!({}) || *value == json!([]) || (keyword == "minProperties" && *value == 0))
        });
        Ok(Some(Form { needs: needed.into_iter().map(|(_, definition)| definition).collect(), ..schema.into() }))
    }
}
