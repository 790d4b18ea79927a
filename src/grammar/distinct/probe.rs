//! Searches ahead in the grammar for a way to finish a member without repeating an earlier one.

use std::collections::HashMap;

use llguidance::earley::ParserRecognizer;
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie, TrieNode};

use super::members::{Checkpoint, DistinctMembers, MemberId};
use super::{DISTINCT_MARK, TooManyProbes};

/// The most bytes that are tried for one mask.
const MAX_PROBES: usize = 4_000_000;
/// Outside a string, the search tries first the bytes that end a member soonest or change a number most.
const BETWEEN_STRINGS: &[u8] = b"]},\":9876543210[{-.+etrufalsn";

/// Tries bytes on the grammar and on the members together.
pub struct Probe<'a, 'p> {
    pub members: &'a mut DistinctMembers,
    grammar: &'a mut ParserRecognizer<'p>,
    /// The parser has already moved past these bytes, since nothing else can come next.
    forced: Vec<u8>,
    /// The number of bytes that are being tried.
    depth: usize,
    probes: usize,
    start: Checkpoint,
    /// The result of the search from each text so far. Many tokens differ only in white space.
    verdicts: HashMap<u64, bool>,
}

/// A place in the search.
struct Branch {
    key: u64,
    /// The bytes that are still to be tried there.
    untried: std::vec::IntoIter<u8>,
    has_next_byte: bool,
    /// What takes back the byte that led there.
    saved: (usize, Checkpoint),
}

/// Returns the bytes to try after an unfinished escape sequence. If the search itself has begun the sequence, it needs
/// only those characters that have no shorter spelling.
fn escape_bytes(escape: &[u8], is_begun_by_search: bool) -> &'static [u8] {
    match escape {
        b"\\" if is_begun_by_search => b"\"\\bfnrtu",
        b"\\u" | b"\\u0" if is_begun_by_search => b"0",
        b"\\u00" if is_begun_by_search => b"01",
        b"\\u000" if is_begun_by_search => b"01234567bef",
        _ => b"\"\\/nrtu0123456789abcdef",
    }
}

impl<'a, 'p> Probe<'a, 'p> {
    pub fn new(members: &'a mut DistinctMembers, grammar: &'a mut ParserRecognizer<'p>, forced: Vec<u8>) -> Self {
        Self { start: members.checkpoint(), members, grammar, forced, depth: 0, probes: 0, verdicts: HashMap::new() }
    }

    pub fn is_at_risk(&self) -> bool {
        self.members.at_risk().next().is_some()
    }

    fn grammar_allows(&mut self, byte: u8) -> bool {
        self.probes += 1;
        self.forced.get(self.depth).map_or_else(|| self.grammar.byte_allowed(byte), |forced| *forced == byte)
    }

    pub fn push(&mut self, byte: u8) -> bool {
        self.probes += 1;
        if !self.forced.get(self.depth).map_or_else(|| self.grammar.try_push_byte(byte), |forced| *forced == byte) {
            return false;
        }
        self.depth += 1;
        let opens_distinct = b"[{".contains(&byte) && self.grammar_allows(DISTINCT_MARK);
        self.members.push(byte, opens_distinct)
    }

    fn save(&mut self) -> Result<(usize, Checkpoint), TooManyProbes> {
        self.probes += 8 + self.members.member_count() / 16 + self.depth / 32;
        if self.probes > MAX_PROBES { Err(TooManyProbes) } else { Ok((self.depth, self.members.checkpoint())) }
    }

    fn restore(&mut self, (depth, checkpoint): (usize, Checkpoint)) {
        self.grammar.pop_bytes(self.depth.saturating_sub(depth.max(self.forced.len())));
        self.depth = depth;
        self.members.restore(checkpoint);
    }

    /// Runs `work` after `bytes`, and then takes them back. Returns `None` if the bytes aren't allowed.
    pub fn after<T>(
        &mut self,
        bytes: &[u8],
        work: impl FnOnce(&mut Self) -> Result<T, TooManyProbes>,
    ) -> Result<Option<T>, TooManyProbes> {
        let saved = self.save()?;
        let result = bytes.iter().all(|&byte| self.push(byte)).then(|| work(self));
        self.restore(saved);
        result.transpose()
    }

    /// Masks the tokens under `node` that lead only to repetitions. It stops where the text differs from every earlier
    /// member, because only a structural token can come back from there.
    pub fn check_subtree(
        &mut self,
        trie: &TokTrie,
        node: &TrieNode,
        allowed: &mut SimpleVob,
    ) -> Result<(), TooManyProbes> {
        for child in trie.node_children(node) {
            if child.byte() == TokTrie::SPECIAL_TOKEN_MARKER || !self.grammar_allows(child.byte()) {
                continue;
            }
            let is_viable = self.after(&[child.byte()], |probe| {
                if !probe.is_at_risk() {
                    return Ok(true);
                }
                let is_viable = probe.is_viable()?;
                if is_viable {
                    probe.check_subtree(trie, child, allowed)?;
                }
                Ok(is_viable)
            })?;
            if is_viable != Some(true) {
                forbid_subtree(trie, child, allowed);
            }
        }
        Ok(())
    }

    /// Returns the bytes to try next. `searched` is the number of bytes that the search has added so far.
    fn candidates(&self, searched: usize) -> Vec<u8> {
        let escape = self.members.escape();
        if !escape.is_empty() {
            return escape_bytes(escape, escape.len() <= searched).to_vec();
        }
        if !self.members.is_in_string() {
            return BETWEEN_STRINGS.to_vec();
        }
        // A different first guess at each place keeps the search from following an earlier member for long.
        let mut letters = Vec::from_iter((b' '..=0xf4).filter(|byte| *byte != b'"'));
        letters.rotate_left(searched % 64);
        [b'"'].into_iter().chain(letters).collect()
    }

    /// Returns true if the grammar can go on until each current member has ended, or differs from the earlier ones. A
    /// member can be long, so the search keeps its own stack.
    pub fn is_viable(&mut self) -> Result<bool, TooManyProbes> {
        let at_risk: Vec<MemberId> = self.members.at_risk().collect();
        if at_risk.is_empty() {
            return Ok(true);
        }
        let mut path: Vec<Branch> = Vec::new();
        let mut arrival = Some(self.save()?);
        loop {
            if let Some(saved) = arrival.take() {
                let key = self.members.hash_since(&self.start, &at_risk);
                let is_safe = self.members.has_settled(&at_risk);
                match self.verdicts.get(&key).copied().or(is_safe.then_some(true)) {
                    Some(true) => {
                        self.restore(saved);
                        for Branch { key, saved, .. } in path.into_iter().rev() {
                            self.verdicts.insert(key, true);
                            self.restore(saved);
                        }
                        return Ok(true);
                    }
                    Some(false) => self.restore(saved),
                    None => {
                        let untried = self.candidates(path.len()).into_iter();
                        path.push(Branch { key, untried, has_next_byte: false, saved });
                    }
                }
            }
            let Some(branch) = path.last_mut() else { return Ok(false) };
            // White space makes no difference, so it is tried only where the grammar allows nothing else.
            let next =
                branch.untried.find(|&byte| self.grammar_allows(byte)).or((!branch.has_next_byte).then_some(b' '));
            branch.has_next_byte = true;
            let Some(byte) = next else {
                let Branch { key, saved, .. } = path.pop().expect("it was just looked at");
                self.verdicts.insert(key, false);
                self.restore(saved);
                continue;
            };
            let saved = self.save()?;
            if self.push(byte) { arrival = Some(saved) } else { self.restore(saved) }
        }
    }
}

fn forbid_subtree(trie: &TokTrie, node: &TrieNode, allowed: &mut SimpleVob) {
    if let Some(id) = node.token_id() {
        allowed.disallow_token(id);
    }
    for child in trie.node_children(node) {
        forbid_subtree(trie, child, allowed);
    }
}
