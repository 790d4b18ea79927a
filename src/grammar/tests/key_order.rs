//! Searches for the order of keys and the form of numbers in which a grammar takes a value.

use std::collections::{HashMap, HashSet};

use llguidance::toktrie::Recognizer;
use serde_json::Value;

/// The first order that is tried is nearly always the right one. Without a limit, the search for an invalid value would
/// try them all.
const MAX_RETREATS: usize = 200;

#[derive(Clone)]
enum Pending<'a> {
    Text(&'static str),
    Value(&'a Value),
    /// The members of an object that are still to be written.
    Members(&'a Value, Vec<&'a str>),
}

struct Search<'a, 'g> {
    grammar: &'g mut dyn Recognizer,
    text: Vec<u8>,
    retreats: usize,
    /// The pairs of keys whose first has been seen to come before the second. This only guides the search.
    orders: HashSet<(&'a str, &'a str)>,
    /// The text that each value last had, which is tried first.
    spelled: HashMap<*const Value, String>,
}

/// Returns a text of `value` with which the grammar can begin.
pub fn spell(grammar: &mut dyn Recognizer, value: &Value) -> Option<String> {
    grammar.trie_started("key order");
    let mut search = Search { grammar, text: Vec::new(), retreats: 0, orders: HashSet::new(), spelled: HashMap::new() };
    let is_found = search.write(&mut vec![Pending::Value(value)]);
    search.grammar.trie_finished();
    is_found.then(|| String::from_utf8(search.text).unwrap())
}

impl<'a> Search<'a, '_> {
    fn push(&mut self, text: &str) -> bool {
        text.bytes().all(|byte| self.grammar.try_push_byte(byte).then(|| self.text.push(byte)).is_some())
    }

    fn go_back(&mut self, length: usize) {
        self.grammar.pop_bytes(self.text.len() - length);
        self.text.truncate(length);
    }

    fn key_text(&self, key: &str) -> String {
        format!("{}{}:", if self.text.ends_with(b"{") { "" } else { "," }, Value::from(key))
    }

    fn takes_key(&mut self, key: &str) -> bool {
        let length = self.text.len();
        let is_taken = self.push(&self.key_text(key));
        self.go_back(length);
        is_taken
    }

    /// Writes everything in `pending`, from the last entry to the first. On failure, it leaves both as they were.
    fn write(&mut self, pending: &mut Vec<Pending<'a>>) -> bool {
        let Some(next) = pending.pop() else { return true };
        let depth = pending.len();
        let length = self.text.len();
        let ways = if self.retreats > MAX_RETREATS { Vec::new() } else { self.ways(&next) };
        for (text, parts) in ways {
            pending.extend(parts.into_iter().rev());
            if self.push(&text) && self.write(pending) {
                return true;
            }
            pending.truncate(depth);
            self.go_back(length);
            self.retreats += usize::from(matches!(next, Pending::Members(..)));
        }
        pending.push(next);
        false
    }

    /// Returns each way to go on, as a text and what must follow it.
    fn ways(&mut self, next: &Pending<'a>) -> Vec<(String, Vec<Pending<'a>>)> {
        let whole = |text: String| (text, Vec::new());
        let value = match next {
            Pending::Text(text) => return vec![whole((*text).to_owned())],
            Pending::Members(_, keys) if keys.is_empty() => return vec![whole("}".to_owned())],
            Pending::Members(object, keys) => {
                let way = |key: &'a str| {
                    let others = keys.iter().copied().filter(|other| *other != key).collect();
                    vec![Pending::Value(&object[key]), Pending::Members(object, others)]
                };
                return self.next_keys(object, keys).into_iter().map(|key| (self.key_text(key), way(key))).collect();
            }
            Pending::Value(value) => *value,
        };
        let (opening, parts) = match value {
            Value::Array(items) => {
                let items = items.iter().flat_map(|item| [Pending::Text(","), Pending::Value(item)]).skip(1);
                ("[", items.chain([Pending::Text("]")]).collect())
            }
            Value::Object(members) => {
                ("{", vec![Pending::Members(value, members.keys().map(String::as_str).collect())])
            }
            Value::Number(number) if number.is_f64() => {
                let float = number.as_f64().unwrap() + 0.0;
                return vec![whole(float.to_string()), whole(format!("{float:e}"))];
            }
            scalar => return vec![whole(scalar.to_string())],
        };
        let known = self.spelled.get(&(value as _)).cloned().map(whole);
        known.into_iter().chain([(opening.to_owned(), parts)]).collect()
    }

    /// Returns the keys that may come next, beginning with one after which all the others can still come.
    fn next_keys(&mut self, object: &'a Value, keys: &[&'a str]) -> Vec<&'a str> {
        let mut candidates = Vec::from_iter(keys.iter().copied().filter(|key| self.takes_key(key)));
        let mut untried = if candidates.len() > 1 { candidates.clone() } else { Vec::new() };
        let length = self.text.len();
        while !untried.is_empty() {
            let is_first = |key: &&str| !untried.iter().any(|other| self.orders.contains(&(other, key)));
            let key = untried.remove(untried.iter().position(is_first).unwrap_or(0));
            self.push(&self.key_text(key));
            let start = self.text.len();
            // A number is known to be whole only at the comma after it.
            if !self.write(&mut vec![Pending::Text(","), Pending::Value(&object[key])]) {
                self.go_back(length);
                continue;
            }
            self.go_back(self.text.len() - 1);
            self.spelled.insert(&object[key], String::from_utf8_lossy(&self.text[start..]).into_owned());
            let earlier = candidates.iter().copied().find(|other| *other != key && !self.takes_key(other));
            self.go_back(length);
            let Some(earlier) = earlier else {
                candidates.sort_by_key(|other| *other != key);
                break;
            };
            self.orders.insert((earlier, key));
        }
        candidates
    }
}
