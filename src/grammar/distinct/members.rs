//! Follows the members of the containers that must not repeat one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use serde_json::Value;

use super::DISTINCT_MARK;

/// An array or an object that is open.
#[derive(Clone, Copy)]
struct Level {
    /// Where the container begins in the text, which also identifies it.
    start: usize,
    is_distinct: bool,
    /// Where its current item or key begins. This is `None` in an object's value.
    member_start: Option<usize>,
    /// The container's members are among those from this index on.
    first_member: usize,
    /// Whether the items have an object with few possible keys in any order. Such an item can run out of ways to differ
    /// from an earlier one without having the same beginning.
    has_free_order: bool,
}

/// Identifies the current member of one container.
#[derive(Clone, Copy, PartialEq, Hash)]
pub struct MemberId(usize, Option<usize>);

/// What it takes to undo later bytes.
pub struct Checkpoint {
    position: Position,
    text_bytes: usize,
    member_count: usize,
}

#[derive(Clone, Default)]
struct Position {
    levels: Vec<Level>,
    is_in_string: bool,
    /// The bytes of an unfinished number or escape sequence.
    held: Vec<u8>,
}

/// Follows a reply from the moment that it opens a container with distinct members, until it closes that container.
#[derive(Clone, Default)]
pub struct DistinctMembers {
    position: Position,
    /// The text has no white space, and one spelling for each number and character, so that equal values are equal text.
    text: Vec<u8>,
    /// The finished members of the distinct containers, each with its container's start.
    members: Vec<(usize, Range<usize>)>,
}

fn canonical_number(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    if let Ok(whole) = text.parse::<i128>() {
        return whole.to_string();
    }
    // Adding zero turns -0 into 0. Rust prints a whole float as it prints an integer.
    text.parse::<f64>().map_or_else(|_| text.to_string(), |number| (number + 0.0).to_string())
}

/// Returns true if `whole` has each byte at least as often as `part` has.
fn has_all_bytes(whole: &[u8], part: &[u8]) -> bool {
    let mut counts = [0_isize; 256];
    whole.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    part.iter().for_each(|&byte| counts[usize::from(byte)] -= 1);
    counts.iter().all(|&count| count >= 0)
}

impl DistinctMembers {
    fn earlier(&self, level: &Level) -> impl Iterator<Item = &[u8]> {
        let own = self.members[level.first_member..].iter().filter(move |(container, _)| *container == level.start);
        own.map(|(_, range)| &self.text[range.clone()])
    }

    /// Returns true if the container's current member is so far the same as an earlier one.
    fn may_repeat(&self, level: &Level) -> bool {
        let current = level.member_start.filter(|_| level.is_distinct).map(|start| &self.text[start..]);
        let could_become = |current: &[u8], earlier: &[u8]| {
            earlier.starts_with(current) || (level.has_free_order && has_all_bytes(earlier, current))
        };
        current.is_some_and(|current| self.earlier(level).any(|earlier| could_become(current, earlier)))
    }

    /// Yields the current members that may still become a repetition.
    pub fn at_risk(&self) -> impl Iterator<Item = MemberId> {
        let levels = self.position.levels.iter().filter(|level| self.may_repeat(level));
        levels.map(|level| MemberId(level.start, level.member_start))
    }

    /// Returns true if none of `members`, of which the outermost comes first, can still become a repetition. A member that
    /// has begun inside them counts too, since its container may have no new value left.
    pub fn has_settled(&self, members: &[MemberId]) -> bool {
        let is_outermost = |level: &Level| MemberId(level.start, level.member_start) == members[0];
        !self.position.levels.iter().skip_while(|level| !is_outermost(level)).any(|level| self.may_repeat(level))
    }

    /// Returns true outside every container with distinct members.
    pub fn is_idle(&self) -> bool {
        self.position.levels.is_empty()
    }

    pub fn is_in_string(&self) -> bool {
        self.position.is_in_string
    }

    /// Returns the unfinished escape sequence, which is empty if there is none.
    pub fn escape(&self) -> &[u8] {
        if self.position.is_in_string { &self.position.held } else { &[] }
    }

    pub fn member_count(&self) -> usize {
        self.members.len()
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { position: self.position.clone(), text_bytes: self.text.len(), member_count: self.members.len() }
    }

    pub fn restore(&mut self, checkpoint: Checkpoint) {
        self.position = checkpoint.position;
        self.text.truncate(checkpoint.text_bytes);
        self.members.truncate(checkpoint.member_count);
    }

    /// Returns a hash that is equal for all spellings of the text since `start`.
    pub fn hash_since(&self, start: &Checkpoint, members: &[MemberId]) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.text[start.text_bytes..], &self.position.held, members).hash(&mut hasher);
        hasher.finish()
    }

    /// Ends the innermost container's current member. Returns false if it repeats an earlier one.
    fn end_member(&mut self) -> bool {
        let level = self.position.levels.last_mut().expect("a container is open");
        let start = level.member_start.take();
        let level = *level;
        let Some(start) = start.filter(|&start| level.is_distinct && start < self.text.len()) else { return true };
        let member = &self.text[start..];
        // Two objects are also equal if only the order of their keys differs.
        let parsed = |text: &[u8]| serde_json::from_slice::<Value>(text).ok();
        let is_reordered = |earlier: &[u8]| {
            earlier.len() == member.len()
                && member.contains(&b'{')
                && has_all_bytes(earlier, member)
                && parsed(member).is_some_and(|value| Some(value) == parsed(earlier))
        };
        if self.earlier(&level).any(|earlier| earlier == member || is_reordered(earlier)) {
            return false;
        }
        self.members.push((level.start, start..self.text.len()));
        true
    }

    fn push_in_string(&mut self, byte: u8) {
        let Position { held, is_in_string, .. } = &mut self.position;
        if held.is_empty() && byte != b'\\' {
            *is_in_string = byte != b'"';
            return self.text.push(byte);
        }
        held.push(byte);
        if [2, 6, 12].contains(&held.len())
            && let Ok(letter) = serde_json::from_slice::<Value>(&[b"\"", &held[..], b"\""].concat())
        {
            let spelled = letter.to_string();
            self.text.extend(spelled[1..spelled.len() - 1].bytes());
            held.clear();
        }
    }

    /// Moves past a byte that the grammar accepts. `opens_distinct` says that it opens a container with distinct
    /// members. Returns false if the byte completes a repeated member.
    pub fn push(&mut self, byte: u8, opens_distinct: bool) -> bool {
        if self.position.levels.is_empty() && !opens_distinct {
            return true;
        }
        if self.position.is_in_string {
            self.push_in_string(byte);
            return true;
        }
        let held = &mut self.position.held;
        if byte == b'-' || byte.is_ascii_digit() || (!held.is_empty() && b".eE+".contains(&byte)) {
            held.push(byte);
            return true;
        }
        if !held.is_empty() {
            self.text.extend(canonical_number(&std::mem::take(held)).bytes());
        }
        if byte == DISTINCT_MARK || (b",:]}".contains(&byte) && !self.end_member()) {
            return false;
        }
        if !byte.is_ascii_whitespace() {
            self.text.push(byte);
        }
        let member_start = Some(self.text.len());
        let levels = &mut self.position.levels;
        match byte {
            b'"' => self.position.is_in_string = true,
            b'[' | b'{' => {
                for outer in levels.iter_mut().filter(|_| opens_distinct && byte == b'{') {
                    outer.has_free_order = true;
                }
                // A repeated key would make two equal items look different, so no object in an item may have one.
                let is_distinct = opens_distinct || byte == b'{';
                let first_member = self.members.len();
                levels.push(Level {
                    start: self.text.len(),
                    is_distinct,
                    member_start,
                    first_member,
                    has_free_order: false,
                });
            }
            b']' | b'}' => drop(levels.pop()),
            b',' => levels.last_mut().expect("a container is open").member_start = member_start,
            _ => {}
        }
        true
    }
}
