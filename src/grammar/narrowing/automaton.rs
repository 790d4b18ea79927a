//! Writes a regular language as a regex without intersection or complement, by eliminating the states of its automaton.

use std::collections::BTreeMap;

use llguidance::derivre::{Regex, RegexAst};

const MAX_STATES: usize = 400;
const MAX_TEXT_BYTES: usize = 24 << 10;
/// This character represents all non-ASCII characters when we explore the automaton.
const WIDE: char = 'é';

/// Writes a language directly as a regex. Returns `None` if it has an intersection or a complement.
pub fn plain_text(language: &RegexAst) -> Option<String> {
    let texts = || language.get_args().iter().map(plain_text).collect::<Option<Vec<_>>>();
    Some(match language {
        RegexAst::Regex(text) => text.clone(),
        RegexAst::Literal(text) => fancy_regex::escape(text).into_owned(),
        RegexAst::EmptyString => String::new(),
        RegexAst::Concat(_) => texts()?.concat(),
        RegexAst::Or(_) => format!("(?:{})", texts()?.join("|")),
        _ => return None,
    })
}

/// Returns true if the language treats all non-ASCII characters alike. Validators disagree on whether digits and word
/// characters include non-ASCII ones, so those classes count as distinguishing between them.
pub fn treats_wide_characters_alike(language: &RegexAst) -> bool {
    const SIGNS: [&str; 8] = [r"\s", r"\S", r"\p", r"\P", r"\x", r"\u", "(?i", "0-9"];
    match language {
        RegexAst::Regex(text) => text.is_ascii() && !SIGNS.iter().any(|sign| text.contains(sign)),
        RegexAst::Literal(text) => text.is_ascii(),
        _ => language.get_args().iter().all(treats_wide_characters_alike),
    }
}

fn class(letters: &[char]) -> String {
    let spelled =
        |letter: char| if letter.is_ascii_alphanumeric() { letter.into() } else { format!(r"\x{:02x}", letter as u32) };
    let runs = letters.chunk_by(|a, b| *a as u32 + 1 == *b as u32).map(|run| match *run {
        [WIDE] => r"\x80-\x{10ffff}".to_owned(),
        [first, .., last] => format!("{}-{}", spelled(first), spelled(last)),
        _ => spelled(run[0]),
    });
    let inner: String = runs.collect();
    if matches!(letters, [only] if only.is_ascii()) { inner } else { format!("[{inner}]") }
}

/// The regex alternatives on each edge, keyed by `(from, to)`. State 0 is the start and state 1 is the end.
type Edges = BTreeMap<(usize, usize), Vec<String>>;

fn explore(matcher: &mut Regex, with_wide: bool) -> Option<(Edges, usize)> {
    let mut states = vec![matcher.initial_state()];
    let mut edges = Edges::from([((0, 2), vec![String::new()])]);
    let mut index = 0;
    while let Some(&state) = states.get(index) {
        let mut letters = BTreeMap::<_, Vec<_>>::new();
        for letter in (' '..='~').chain(with_wide.then_some(WIDE)) {
            let next = matcher.transition_bytes(state, letter.encode_utf8(&mut [0; 4]).as_bytes());
            if !next.is_dead() {
                let known = states.iter().position(|known| *known == next);
                if known.is_none() {
                    states.push(next);
                }
                letters.entry(known.unwrap_or(states.len() - 1)).or_default().push(letter);
            }
        }
        edges.extend(letters.iter().map(|(next, letters)| ((index + 2, next + 2), vec![class(letters)])));
        if matcher.is_accepting(state) {
            edges.insert((index + 2, 1), vec![String::new()]);
        }
        index += 1;
        if states.len() > MAX_STATES {
            return None;
        }
    }
    Some((edges, states.len() + 2))
}

fn grouped(branches: &[String]) -> String {
    if let [only] = branches { only.clone() } else { format!("(?:{})", branches.join("|")) }
}

/// Writes the automaton as a regex, or returns `None` if that would be too long. The regex matches only printable
/// ASCII, and also non-ASCII characters if `with_wide` is set.
pub fn spell(matcher: &mut Regex, with_wide: bool) -> Option<String> {
    let (mut edges, count) = explore(matcher, with_wide)?;
    let mut left = Vec::from_iter((2..count).rev());
    while !left.is_empty() {
        // Removing a state copies each incoming edge once per outgoing edge, and vice versa. We remove the cheapest.
        let mut sizes = vec![[(0_usize, 0_usize); 2]; count];
        for (&(from, to), branches) in edges.iter().filter(|((from, to), _)| from != to) {
            let bytes: usize = branches.iter().map(String::len).sum();
            for (state, side) in [(to, 0), (from, 1)] {
                sizes[state][side] = (sizes[state][side].0 + 1, sizes[state][side].1 + bytes);
            }
        }
        let added_bytes = |state: usize| {
            let [(entries, entry_bytes), (exits, exit_bytes)] = sizes[state];
            entry_bytes * exits.saturating_sub(1) + exit_bytes * entries.saturating_sub(1)
        };
        let state = left.remove((0..left.len()).min_by_key(|&index| added_bytes(left[index]))?);
        let circle =
            edges.remove(&(state, state)).map_or(String::new(), |branches| format!("(?:{})*", branches.join("|")));
        let (entries, exits): (Vec<_>, Vec<_>) =
            edges.extract_if(.., |&(from, to), _| from == state || to == state).partition(|((_, to), _)| *to == state);
        let kept_bytes: usize = edges.values().flatten().map(String::len).sum();
        if kept_bytes + added_bytes(state) + circle.len() * entries.len() * exits.len() > 4 * MAX_TEXT_BYTES {
            return None;
        }
        for ((from, _), entry) in &entries {
            for ((_, to), exit) in &exits {
                edges.entry((*from, *to)).or_default().push(format!("{}{circle}{}", grouped(entry), grouped(exit)));
            }
        }
    }
    Some(grouped(edges.get(&(0, 1))?)).filter(|text| text.len() <= MAX_TEXT_BYTES)
}
