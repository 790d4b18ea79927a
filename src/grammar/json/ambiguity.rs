//! Refuses a schema in which a reply could be inside an array before it is known whether its items must be unique.
//!
//! The check on tokens can't tell the branches of a grammar apart. It would forbid a repetition that one of them allows.

use std::collections::HashSet;

use super::Result;
use super::containers::{Automaton, Key, Step};
use super::formula::Kind;
use super::graph::Graph;
use super::solver::Solver;

fn steps_of<'g, 'a>(automaton: &'g Automaton<'a>) -> impl Iterator<Item = &'g Step<'a>> {
    automaton.states.iter().flat_map(|state| &state.steps)
}

/// Returns whether an automaton is a unique array, or contains one of the `marked` nodes.
fn leads_to_unique(graph: &Graph, automaton: &Automaton, marked: &[bool]) -> bool {
    automaton.unique.is_some() || steps_of(automaton).any(|step| marked[graph.index_of(&step.terms)])
}

/// Goes through the pairs of nodes that one text can be in at the same time, starting with the node `root`.
pub fn check<'a>(solver: &mut Solver<'a>, graph: &Graph<'a>, root: usize) -> Result<()> {
    let mut has_unique = vec![false; graph.nodes.len()];
    let mut has_grown =
        graph.nodes.iter().flat_map(|node| &node.containers).any(|automaton| automaton.unique.is_some());
    while std::mem::take(&mut has_grown) {
        for (index, node) in graph.nodes.iter().enumerate().rev() {
            solver.budget.spend(1 + node.containers.iter().map(|automaton| automaton.states.len()).sum::<usize>())?;
            if !has_unique[index]
                && node.containers.iter().any(|automaton| leads_to_unique(graph, automaton, &has_unique))
            {
                has_unique[index] = true;
                has_grown = true;
            }
        }
    }

    let mut seen = HashSet::new();
    let mut pending = vec![(root, root)];
    while let Some((one, other)) = pending.pop() {
        if !has_unique[one] || !seen.insert((one, other)) {
            continue;
        }
        for first in graph.nodes[one].containers.iter().filter(|first| leads_to_unique(graph, first, &has_unique)) {
            for second in graph.nodes[other].containers.iter().filter(|second| second.kind == first.kind) {
                let allows_repetition = second.kind == Kind::Array && second.unique.is_none() && second.max_members > 1;
                if let Some(term) = first.unique.filter(|_| allows_repetition) {
                    return Err(format!(
                        "at {}, `uniqueItems` applies in only some of the branches that are open where the array \
                         begins; put a property that tells them apart before it",
                        solver.subschemas[term.index].path
                    ));
                }
                pending.extend(common_members(solver, graph, first, second)?);
            }
        }
    }
    Ok(())
}

/// Returns the pairs of nodes that both automata can expect after the same members.
fn common_members<'a>(
    solver: &mut Solver<'a>,
    graph: &Graph<'a>,
    first: &Automaton<'a>,
    second: &Automaton<'a>,
) -> Result<Vec<(usize, usize)>> {
    let mut members = Vec::new();
    let mut seen = HashSet::new();
    let mut pending = vec![(0, 0)];
    while let Some(pair) = pending.pop() {
        if !seen.insert(pair) {
            continue;
        }
        let one = &first.states[pair.0];
        let other = &second.states[pair.1];
        solver.budget.spend(4 + one.steps.len() * other.steps.len())?;
        if std::ptr::eq(first, second) {
            pending.extend(one.skip.zip(other.skip));
        } else {
            pending.extend(one.skip.map(|skip| (skip, pair.1)));
            pending.extend(other.skip.map(|skip| (pair.0, skip)));
        }
        for step in one.steps.iter().filter(|step| graph.has_value(step)) {
            for twin in other.steps.iter().filter(|step| graph.has_value(step)) {
                let shares_key = match (&step.key, &twin.key) {
                    (Key::Name(name), Key::Name(other)) => name == other,
                    (Key::Name(name), Key::Unnamed(keys)) | (Key::Unnamed(keys), Key::Name(name)) => {
                        solver.satisfies(name, keys)?
                    }
                    (Key::Unnamed(keys), Key::Unnamed(others)) => solver.may_hold(Kind::String, keys, others)?,
                    _ => true,
                };
                if !shares_key {
                    continue;
                }
                members.push((graph.index_of(&step.terms), graph.index_of(&twin.terms)));
                if step.terms == twin.terms || solver.may_match(&[&step.terms[..], &twin.terms].concat())? {
                    pending.push((step.next, twin.next));
                }
            }
        }
    }
    Ok(members)
}
