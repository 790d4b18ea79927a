//! A suffix automaton that counts what followed each substring of a growing text.
//!
//! A state stands for the substrings that end at the same places. Appending takes constant amortized time.

use std::collections::HashMap;

const ROOT: u32 = 0;
const NONE: u32 = u32::MAX;
/// A symbol is counted for this many of the longest contexts that had seen it. Counting it for all would take
/// quadratic time on a text that loops.
const COUNTED_CONTEXTS: usize = 8;

#[derive(Clone, Copy)]
struct State {
    /// The length of the state's longest substring.
    length: u32,
    /// The state of the longest suffix that also ends elsewhere.
    link: u32,
    first_edge: u32,
    /// The edge of the symbol that followed most often, or of the latest among equally frequent ones.
    best_edge: u32,
    followers: u32,
}

#[derive(Clone, Copy)]
struct Edge {
    symbol: u64,
    to: u32,
    count: u32,
    sibling: u32,
}

/// A substring of the text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Match {
    state: u32,
    pub length: u32,
}

/// What most often followed a match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Follower {
    pub symbol: u64,
    pub count: u32,
    /// How many times any symbol followed the match.
    pub total: u32,
    /// The length of the match.
    pub length: u32,
}

pub struct Automaton {
    states: Vec<State>,
    edges: Vec<Edge>,
    edge_ids: HashMap<(u32, u64), u32>,
    last: u32,
}

impl Default for Automaton {
    fn default() -> Self {
        let mut empty = Self { states: Vec::new(), edges: Vec::new(), edge_ids: HashMap::new(), last: ROOT };
        empty.add_state(0, NONE);
        empty
    }
}

impl Automaton {
    /// Returns the match that spans the whole text.
    pub fn end(&self) -> Match {
        Match { state: self.last, length: self.states[self.last as usize].length }
    }

    fn add_state(&mut self, length: u32, link: u32) -> u32 {
        self.states.push(State { length, link, first_edge: NONE, best_edge: NONE, followers: 0 });
        self.states.len() as u32 - 1
    }

    fn add_edge(&mut self, from: u32, symbol: u64, to: u32) -> u32 {
        let id = self.edges.len() as u32;
        let sibling = std::mem::replace(&mut self.states[from as usize].first_edge, id);
        self.edges.push(Edge { symbol, to, count: 0, sibling });
        self.edge_ids.insert((from, symbol), id);
        id
    }

    fn count(&mut self, from: u32, edge: u32) {
        let state = &mut self.states[from as usize];
        state.followers += 1;
        self.edges[edge as usize].count += 1;
        if self.edges.get(state.best_edge as usize).is_none_or(|best| best.count <= self.edges[edge as usize].count) {
            state.best_edge = edge;
        }
    }

    fn edge(&self, from: u32, symbol: u64) -> Option<u32> {
        self.edge_ids.get(&(from, symbol)).copied()
    }

    pub fn push(&mut self, symbol: u64) {
        let new = self.add_state(self.end().length + 1, ROOT);
        let mut state = std::mem::replace(&mut self.last, new);
        while state != NONE && self.edge(state, symbol).is_none() {
            let edge = self.add_edge(state, symbol, new);
            self.count(state, edge);
            state = self.states[state as usize].link;
        }
        let Some(edge) = self.edge(state, symbol) else { return };
        let mut context = state;
        for _ in 0..COUNTED_CONTEXTS {
            let Some(edge) = self.edge(context, symbol) else { break };
            self.count(context, edge);
            context = self.states[context as usize].link;
        }
        let old = self.edges[edge as usize].to;
        let length = self.states[state as usize].length + 1;
        let is_exact = self.states[old as usize].length == length;
        self.states[new as usize].link = if is_exact { old } else { self.split(state, symbol, old, length) };
    }

    /// Moves the substrings of `old` with at most `length` symbols into a new state, because the new symbol gives them
    /// one more occurrence than the longer ones.
    fn split(&mut self, mut from: u32, symbol: u64, old: u32, length: u32) -> u32 {
        let State { link, first_edge, best_edge, .. } = self.states[old as usize];
        let short = self.add_state(length, link);
        let mut next = first_edge;
        while let Some(&Edge { symbol, to, count, sibling }) = self.edges.get(next as usize) {
            let copy = self.add_edge(short, symbol, to);
            self.edges[copy as usize].count = count;
            self.states[short as usize].followers += count;
            if next == best_edge {
                self.states[short as usize].best_edge = copy;
            }
            next = sibling;
        }
        self.states[old as usize].link = short;
        while let Some(edge) = self.edge(from, symbol).filter(|&edge| self.edges[edge as usize].to == old) {
            self.edges[edge as usize].to = short;
            from = self.states[from as usize].link;
        }
        short
    }

    fn shortened(&self, found: Match) -> Match {
        let state = self.states[found.state as usize].link;
        Match { state, length: self.states[state as usize].length }
    }

    /// Appends `symbol` to `found`, and returns the longest suffix of the result that occurs in the text.
    pub fn extended(&self, mut found: Match, symbol: u64) -> Match {
        loop {
            match self.edge(found.state, symbol) {
                Some(edge) => return Match { state: self.edges[edge as usize].to, length: found.length + 1 },
                None if found.state == ROOT => return Match::default(),
                None => found = self.shortened(found),
            }
        }
    }

    /// Returns the most frequent follower of the longest suffix of `found` that anything followed.
    pub fn follower(&self, mut found: Match) -> Option<Follower> {
        while found.state != ROOT {
            let state = self.states[found.state as usize];
            if let Some(&Edge { symbol, count, .. }) = self.edges.get(state.best_edge as usize) {
                return Some(Follower { symbol, count, total: state.followers, length: found.length });
            }
            found = self.shortened(found);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Returns the length of the longest suffix of `query` that has a follower in `text`, and all of its followers.
    fn by_search(text: &[u64], query: &[u64]) -> Option<(usize, Vec<u64>)> {
        (1..=query.len()).rev().find_map(|length| {
            let places = text.windows(length + 1).filter(|window| query.ends_with(&window[..length]));
            Some((length, places.map(|window| window[length]).collect::<Vec<_>>())).filter(|(_, all)| !all.is_empty())
        })
    }

    #[test]
    fn it_finds_what_a_plain_search_finds() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut automaton = Automaton::default();
        let mut text = Vec::new();
        let mut contested = 0;
        for _ in 0..400 {
            text.push(random.random_range(0..3));
            automaton.push(text[text.len() - 1]);
            let query: Vec<u64> = (0..9).map(|_| random.random_range(0..4)).collect();
            let matched = query.iter().fold(Match::default(), |found, &symbol| automaton.extended(found, symbol));
            for (found, query) in [(automaton.end(), &text[text.len().saturating_sub(30)..]), (matched, &query)] {
                let Some((length, all)) = by_search(&text, query) else {
                    assert_eq!(automaton.follower(found), None);
                    continue;
                };
                let times = |symbol: &u64| all.iter().filter(|other| *other == symbol).count();
                let symbol = *all.iter().max_by_key(|symbol| times(symbol)).unwrap();
                let count = times(&symbol) as u32;
                let total = all.len() as u32;
                let length = length as u32;
                assert_eq!(automaton.follower(found), Some(Follower { symbol, count, total, length }));
                contested += usize::from(count < total);
            }
        }
        assert!(contested > 100);
    }

    #[test]
    fn its_size_is_linear_even_when_the_text_loops() {
        let mut automaton = Automaton::default();
        (0..100_000).for_each(|index| automaton.push(u64::from(index % 50_000 == 0)));
        assert!(automaton.states.len() <= 200_000 && automaton.edges.len() <= 300_000);
        let counted: usize = automaton.edges.iter().map(|edge| edge.count as usize).sum();
        assert!(counted < 100_000 * (COUNTED_CONTEXTS + 8), "{counted}");
    }
}
