//! Writes the graph of a schema's values as grammar rules.

use std::collections::HashMap;

use llguidance::derivre::{ExprRef, RegexAst};
use llguidance::earley::SymIdx;
use serde_json::Value;

use super::containers::{Automaton, Key, Step};
use super::formula::{Formula, Kind, UNBOUNDED};
use super::graph::{Endings, Graph};
use super::reading::Document;
use super::solver::Solver;
use super::spelling::Spelling;
use super::{Result, ambiguity};
use crate::grammar::cfg::{Budget, Cfg};
use crate::grammar::distinct::DISTINCT_MARK;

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

impl JsonSpacing {
    /// Returns the text that may be skipped between two tokens, the comma and the colon.
    pub(in crate::grammar) fn punctuation(&self) -> (RegexAst, &'static str, &'static str) {
        match self {
            Self::Bounded => (RegexAst::Regex(BOUNDED_SPACE.to_owned()), ",", ":"),
            Self::Fixed => (RegexAst::NoMatch, ", ", ": "),
            Self::Pattern(pattern) => (RegexAst::Regex(pattern.clone()), ",", ":"),
        }
    }
}

/// A place in a schema whose values a grammar needs.
pub struct Entry<'a> {
    pub pointer: &'a str,
    /// If this is true, scalars are left out of the JSON and returned as languages, with strings not quoted or escaped.
    pub has_raw_strings: bool,
}

/// The values of an [`Entry`]. At least one of the fields is set.
pub struct Written {
    pub json: Option<SymIdx>,
    pub strings: Option<RegexAst>,
    pub other_scalars: Option<RegexAst>,
}

/// Adds the rules for each of a schema's `entries` to `cfg`.
pub fn write(
    cfg: &mut Cfg,
    budget: &Budget,
    schema: &Value,
    spacing: &JsonSpacing,
    entries: &[Entry],
) -> Result<Vec<Written>> {
    let document = Document::new(schema)?;
    let (subschemas, terms) = document.read(&Vec::from_iter(entries.iter().map(|entry| entry.pointer)), budget)?;
    let mut solver = Solver::new(&subschemas, budget);
    let roots = Vec::from_iter(terms.iter().map(|&term| solver.simplified(&[term])));
    let graph = Graph::new(&mut solver, &roots)?;
    for root in &roots {
        ambiguity::check(&mut solver, &graph, graph.index_of(root)).map_err(|cause| solver.located(root, cause))?;
    }

    let (skipped, comma, colon) = spacing.punctuation();
    cfg.skip_between_tokens(skipped)?;
    let mut writer = Writer {
        comma: cfg.literal(comma)?,
        colon: cfg.literal(colon)?,
        values: graph.nodes.iter().map(|_| cfg.symbol()).collect::<Result<_>>()?,
        cfg,
        solver,
        graph: &graph,
        languages: HashMap::new(),
    };
    for (index, node) in graph.nodes.iter().enumerate().filter(|(index, _)| graph.is_productive[*index]) {
        let added = writer.add_values(writer.values[index], &node.scalars, &node.containers);
        added.map_err(|cause| writer.solver.located(graph.terms_of(index), cause))?;
    }
    let written = entries.iter().zip(&roots).map(|(entry, root)| writer.entry(entry, graph.index_of(root)));
    written.collect()
}

struct Writer<'a, 'c, 'g> {
    cfg: &'g mut Cfg<'c>,
    solver: Solver<'a>,
    graph: &'g Graph<'a>,
    comma: SymIdx,
    colon: SymIdx,
    /// The symbol of each node.
    values: Vec<SymIdx>,
    languages: HashMap<(Kind, Formula<'a>), ExprRef>,
}

impl<'a> Writer<'a, '_, '_> {
    fn entry(&mut self, entry: &Entry, index: usize) -> Result<Written> {
        if !self.graph.is_productive[index] {
            return Err(format!("at #{}, no value that the server can write fits", entry.pointer));
        }
        if !entry.has_raw_strings {
            return Ok(Written { json: Some(self.values[index]), strings: None, other_scalars: None });
        }
        let node = &self.graph.nodes[index];
        let mut strings = Vec::new();
        let mut others = Vec::new();
        for (kind, formula) in &node.scalars {
            let language = self.solver.language(*kind, formula, Spelling::Raw)?;
            if *kind == Kind::String { strings.push(language) } else { others.push(language) }
        }
        // Some templates print these as Python does. A model that writes one must not be forced into a longer string.
        for (kind, word) in [(Kind::Null, "None"), (Kind::False, "False"), (Kind::True, "True")] {
            if !strings.is_empty() && node.scalars.iter().any(|(other, _)| *other == kind) {
                others.push(RegexAst::Literal(word.to_owned()));
            }
        }
        let symbol = self.cfg.symbol()?;
        let json = self.add_values(symbol, &[], &node.containers)?.then_some(symbol);
        let [strings, other_scalars] = [strings, others].map(|all| (!all.is_empty()).then_some(RegexAst::Or(all)));
        Ok(Written { json, strings, other_scalars })
    }

    fn language(&mut self, kind: Kind, formula: &Formula<'a>) -> Result<RegexAst> {
        let key = (kind, formula.clone());
        if !self.languages.contains_key(&key) {
            let language = self.solver.language(kind, formula, Spelling::Json)?;
            self.languages.insert(key.clone(), self.cfg.regex(&language)?);
        }
        Ok(RegexAst::ExprRef(self.languages[&key]))
    }

    /// Adds a rule to `symbol` for each of the values. Returns false if there are none.
    fn add_values(
        &mut self,
        symbol: SymIdx,
        scalars: &[(Kind, Formula<'a>)],
        containers: &[Automaton<'a>],
    ) -> Result<bool> {
        let mut has_values = !scalars.is_empty();
        if has_values {
            let languages =
                scalars.iter().map(|(kind, formula)| self.language(*kind, formula)).collect::<Result<_>>()?;
            let terminal = self.cfg.terminal(RegexAst::Or(languages))?;
            self.cfg.add_rule(symbol, &[terminal])?;
        }
        for automaton in containers {
            let endings = self.graph.endings(automaton, &self.solver)?;
            if endings.can_end(0) {
                self.add_container(symbol, automaton, &endings)?;
                has_values = true;
            }
        }
        Ok(has_values)
    }

    fn member(&mut self, step: &Step<'a>) -> Result<Vec<SymIdx>> {
        let value = self.values[self.graph.index_of(&step.terms)];
        let key = match &step.key {
            Key::None => return Ok(vec![value]),
            Key::Name(name) => Spelling::Json.quoted(Spelling::Json.literal(name)),
            Key::Unnamed(keys) => self.language(Kind::String, keys)?,
        };
        Ok(vec![self.cfg.terminal(key)?, self.colon, value])
    }

    fn add_container(&mut self, symbol: SymIdx, automaton: &Automaton<'a>, endings: &Endings) -> Result<()> {
        let [opening, closing] = if automaton.kind == Kind::Array { ["[", "]"] } else { ["{", "}"] };
        let mut opening = RegexAst::Literal(opening.to_owned());
        if automaton.unique.is_some() || automaton.has_distinct_keys {
            opening = RegexAst::Concat(vec![opening, RegexAst::Repeat(Box::new(RegexAst::Byte(DISTINCT_MARK)), 0, 1)]);
            self.cfg.has_distinct_members = true;
        }
        let open = self.cfg.terminal(opening)?;
        let close = self.cfg.literal(closing)?;

        // Both symbols of a state match the rest of the container. `members` begins with a member, and `after` begins
        // with the comma or the bracket that follows one.
        let mut members = Vec::new();
        let mut after = Vec::new();
        for state in 0..automaton.states.len() {
            members.push(self.cfg.symbol()?);
            after.push(self.cfg.symbol()?);
            if endings.can_close[state] {
                self.cfg.add_rule(after[state], &[close])?;
            }
            if endings.can_continue[state] {
                self.cfg.add_rule(after[state], &[self.comma, members[state]])?;
            }
        }
        if endings.can_close[0] {
            self.cfg.add_rule(symbol, &[open, close])?;
        }
        if endings.can_continue[0] {
            self.cfg.add_rule(symbol, &[open, members[0]])?;
        }

        for (index, state) in automaton.states.iter().enumerate().filter(|(index, _)| endings.can_continue[*index]) {
            let mut loops = Vec::new();
            let mut exits = Vec::new();
            for step in state.steps.iter().filter(|step| self.graph.has_value(step) && endings.can_end(step.next)) {
                let member = self.member(step)?;
                if step.next == index {
                    loops.push(member);
                } else {
                    exits.push([member, vec![after[step.next]]].concat());
                }
            }
            exits.extend(state.skip.filter(|&skip| endings.can_continue[skip]).map(|skip| vec![members[skip]]));
            // A loop is written as a repetition, because an Earley parser is slow on deep right recursion.
            let mut prefix = Vec::new();
            if !loops.is_empty() {
                let member = self.cfg.alternatives(&loops)?;
                let with_comma = self.cfg.alternatives(&[vec![member, self.comma]])?;
                let (min, max) = state.repeats.unwrap_or((0, UNBOUNDED));
                prefix.push(self.cfg.repeat(with_comma, min.saturating_sub(1), (max != UNBOUNDED).then(|| max - 1))?);
                if state.can_close || state.repeats.is_some() {
                    exits.push(vec![member, close]);
                }
            }
            for exit in exits {
                self.cfg.add_rule(members[index], &[&prefix[..], &exit].concat())?;
            }
        }
        Ok(())
    }
}
