//! The graph of all the values that a schema describes, and which of them can be completed.

use indexmap::IndexSet;
use llguidance::derivre::RegexAst;

use super::Result;
use super::containers::{Automaton, Key, Step};
use super::formula::{Formula, Kind, Term};
use super::solver::Solver;
use super::spelling::Spelling;

/// The values that match one list of terms.
pub struct Node<'a> {
    /// Each of these formulas is satisfiable.
    pub scalars: Vec<(Kind, Formula<'a>)>,
    pub containers: Vec<Automaton<'a>>,
}

pub struct Graph<'a> {
    terms: IndexSet<Vec<Term>>,
    pub nodes: Vec<Node<'a>>,
    /// Whether each node has a finite value.
    pub is_productive: Vec<bool>,
}

/// What each state of an automaton can still lead to.
pub struct Endings {
    /// The container can close without a further member.
    pub can_close: Vec<bool>,
    /// The container can close after one or more further members.
    pub can_continue: Vec<bool>,
}

impl Endings {
    pub fn can_end(&self, state: usize) -> bool {
        self.can_close[state] || self.can_continue[state]
    }
}

impl<'a> Graph<'a> {
    /// Builds the nodes that can be reached from `roots`, each of which is a simplified list of terms.
    pub fn new(solver: &mut Solver<'a>, roots: &[Vec<Term>]) -> Result<Self> {
        let mut graph = Self { terms: roots.iter().cloned().collect(), nodes: Vec::new(), is_productive: Vec::new() };
        while let Some(terms) = graph.terms.get_index(graph.nodes.len()).cloned() {
            let node = solver.node(&terms).map_err(|cause| solver.located(&terms, cause))?;
            let states = node.containers.iter().flat_map(|automaton| &automaton.states);
            graph.terms.extend(states.flat_map(|state| &state.steps).map(|step| step.terms.clone()));
            graph.is_productive.push(!node.scalars.is_empty());
            graph.nodes.push(node);
        }
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            // A node usually comes before those that it refers to.
            for index in (0..graph.nodes.len()).rev() {
                for automaton in &graph.nodes[index].containers {
                    if !graph.is_productive[index] && graph.endings(automaton, solver)?.can_end(0) {
                        graph.is_productive[index] = true;
                        has_grown = true;
                    }
                }
            }
        }
        Ok(graph)
    }

    pub fn index_of(&self, terms: &[Term]) -> usize {
        self.terms.get_index_of(terms).expect("every list of terms has a node")
    }

    pub fn terms_of(&self, index: usize) -> &[Term] {
        &self.terms[index]
    }

    pub fn has_value(&self, step: &Step) -> bool {
        self.is_productive[self.index_of(&step.terms)]
    }

    pub fn endings(&self, automaton: &Automaton, solver: &Solver) -> Result<Endings> {
        let states = &automaton.states;
        let mut endings = Endings { can_close: vec![false; states.len()], can_continue: vec![false; states.len()] };
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            solver.budget.spend(states.len())?;
            for (index, state) in states.iter().enumerate().rev() {
                let mut steps = state.steps.iter().filter(|step| self.has_value(step));
                let can_close = state.can_close || state.skip.is_some_and(|skip| endings.can_close[skip]);
                let can_continue = match state.repeats {
                    Some((min, max)) => min.max(1) <= max && steps.next().is_some(),
                    None => {
                        steps.any(|step| endings.can_end(step.next))
                            || state.skip.is_some_and(|skip| endings.can_continue[skip])
                    }
                };
                has_grown |= can_close != endings.can_close[index] || can_continue != endings.can_continue[index];
                endings.can_close[index] = can_close;
                endings.can_continue[index] = can_continue;
            }
        }
        Ok(endings)
    }
}

impl<'a> Solver<'a> {
    fn node(&mut self, terms: &[Term]) -> Result<Node<'a>> {
        self.budget.spend(16)?;
        let scalars = self.scalars(terms)?;
        let mut containers = Vec::new();
        for kind in Kind::CONTAINERS {
            for case in self.cases(terms, kind)? {
                containers.extend(if kind == Kind::Array { self.array(&case)? } else { self.object(&case)? });
            }
        }
        for automaton in
            containers.iter_mut().filter(|automaton| automaton.unique.is_some() || automaton.has_distinct_keys)
        {
            for state in &mut automaton.states {
                if let Some((min @ 2.., _)) = state.repeats
                    && !self.has_distinct_members(&state.steps, min)?
                {
                    state.steps.clear();
                }
            }
        }
        Ok(Node { scalars, containers })
    }

    fn scalars(&mut self, terms: &[Term]) -> Result<Vec<(Kind, Formula<'a>)>> {
        let mut scalars = Vec::new();
        for kind in Kind::SCALARS {
            for case in self.cases(terms, kind)? {
                if self.is_satisfiable(kind, &case.formula)? {
                    scalars.push((kind, case.formula));
                }
            }
        }
        Ok(scalars)
    }

    /// Returns false if the steps certainly have fewer than `wanted` different items or keys.
    fn has_distinct_members(&mut self, steps: &[Step<'a>], wanted: usize) -> Result<bool> {
        let mut languages = Vec::new();
        for step in steps {
            let scalars = match &step.key {
                Key::Unnamed(keys) if self.may_match(&step.terms)? => vec![(Kind::String, keys.clone())],
                Key::Unnamed(_) => Vec::new(),
                _ if self.may_be(&Kind::CONTAINERS, &step.terms)? => return Ok(true),
                _ => self.scalars(&step.terms)?,
            };
            for (kind, formula) in scalars {
                // A string is quoted here, so that "null" and null count as two.
                let language = self.language(kind, &formula, Spelling::Raw)?;
                languages.push(if kind == Kind::String { Spelling::Json.quoted(language) } else { language });
            }
        }
        let negative_zero = RegexAst::Not(Box::new(RegexAst::Literal("-0".to_owned())));
        self.has_words(&RegexAst::And(vec![RegexAst::Or(languages), negative_zero]), wanted)
    }

    /// Adds to an error where it arose, and which keyword is the likeliest cause of a schema being too costly.
    pub fn located(&self, terms: &[Term], cause: String) -> String {
        if cause.starts_with("at #") {
            return cause;
        }
        let subschemas = Vec::from_iter(terms.iter().map(|term| &self.subschemas[term.index]));
        // The work may have run out at a plain subschema, after a costly one has used most of it.
        let costly = subschemas
            .iter()
            .copied()
            .chain(self.subschemas)
            .find_map(|subschema| Some((&subschema.path, subschema.costly_keyword?)));
        match costly {
            Some((path, keyword)) if self.budget.left() == 0 => format!("at {path}, with `{keyword}` {cause}"),
            _ => format!("at {}, {cause}", subschemas.first().map_or("#", |subschema| &subschema.path)),
        }
    }
}
