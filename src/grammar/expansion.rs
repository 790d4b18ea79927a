//! Measures how long a Lark grammar's definitions are once its terminals are written out.
//!
//! llguidance checks its limits only between the items of a definition, and not when it joins them. A few levels of
//! terminals that each repeat the previous one would exhaust memory, and a failed allocation can't be caught.

use std::collections::HashMap;

use super::gbnf::is_name_character;

#[derive(Default)]
struct Definition<'a> {
    bytes: usize,
    names: Vec<&'a str>,
}

/// Returns the length of the name, string, regex, comment or other character that `text` begins with.
fn item_length(text: &str, first: char) -> usize {
    if first == '#' || text.starts_with("//") {
        return text.find('\n').unwrap_or(text.len());
    }
    if first == '"' || first == '/' {
        let mut is_escaped = true;
        let closes = |letter: char| {
            !std::mem::replace(&mut is_escaped, false) && {
                is_escaped = letter == '\\';
                letter == first
            }
        };
        return text.find(closes).map_or(text.len(), |end| end + 1);
    }
    (text.len() - text.trim_start_matches(is_name_character).len()).max(first.len_utf8())
}

/// Collects the definitions by name. Those that share a name in nested grammars count as one, which can only
/// overestimate the length.
fn definitions(mut text: &str) -> HashMap<&str, Definition<'_>> {
    let mut definitions = HashMap::<_, Definition>::new();
    let mut current = "";
    while let Some(first) = text.chars().next() {
        let item;
        (item, text) = text.split_at(item_length(text, first));
        let is_name = first.is_ascii_alphabetic() || first == '_';
        // A priority may stand between a name and its colon.
        if is_name && text.trim_start_matches(|c: char| " \t.-+".contains(c) || c.is_ascii_digit()).starts_with(':') {
            current = item;
            continue;
        }
        let definition = definitions.entry(current).or_default();
        definition.bytes += item.len();
        let is_terminal = is_name && !item.contains(|c: char| c.is_ascii_lowercase());
        if is_terminal {
            definition.names.push(item);
        }
    }
    definitions
}

/// Returns the expanded length of the longest definition. The function recurses as deep as the terminals nest.
pub fn longest_definition(lark: &str) -> usize {
    fn length<'a>(name: &'a str, all: &HashMap<&'a str, Definition<'a>>, known: &mut HashMap<&'a str, usize>) -> usize {
        let Some(definition) = all.get(name).filter(|_| !known.contains_key(name)) else {
            return known.get(name).copied().unwrap_or(0);
        };
        // A cycle counts as nothing here; the compiler refuses it.
        known.insert(name, 0);
        let bytes =
            definition.names.iter().fold(definition.bytes, |sum, name| sum.saturating_add(length(name, all, known)));
        known.insert(name, bytes);
        bytes
    }
    let all = definitions(lark);
    let mut known = HashMap::new();
    all.keys().map(|name| length(name, &all, &mut known)).max().unwrap_or(0)
}
