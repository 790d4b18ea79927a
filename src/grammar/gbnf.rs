//! Translates GBNF, the grammar notation of llama.cpp and vLLM, into Lark.

use std::collections::HashMap;
use std::str::Chars;

use super::literal::literal;

enum Item<'a> {
    Name(&'a str),
    Defines,
    Text(String),
    /// Any other item, already written in Lark's syntax.
    Other(String),
}

/// Returns whether `letter` may be part of a name. GBNF and Lark allow the same characters.
pub(super) fn is_name_character(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '-' || letter == '_'
}

pub fn is_gbnf(text: &str) -> bool {
    let mut lines = text.lines().map(str::trim_start).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.next().is_some_and(|line| line.trim_start_matches(is_name_character).trim_start().starts_with("::="))
}

/// Parses the quoted string or character class at the start of `text`, and returns it with the text after it.
fn characters(text: &str) -> Result<(Item<'_>, &str), String> {
    let is_class = text.starts_with('[');
    let mut letters = text[1..].chars();
    let mut found = String::new();
    let unclosed =
        || format!("{} is never closed", text.lines().next().unwrap_or_default().chars().take(40).collect::<String>());
    loop {
        let letter = match letters.next().ok_or_else(unclosed)? {
            ']' if is_class => return Ok((Item::Other(format!("/[{found}]/")), letters.as_str())),
            '"' if !is_class => return Ok((Item::Text(found), letters.as_str())),
            operator @ ('^' | '-') if is_class => {
                found.push(operator);
                continue;
            }
            '\\' => escaped(letters.next().ok_or_else(unclosed)?, &mut letters)?,
            other => other,
        };
        if is_class && !letter.is_ascii_alphanumeric() {
            found += &format!("\\x{{{:x}}}", u32::from(letter));
        } else {
            found.push(letter);
        }
    }
}

/// Returns the character that a backslash and `kind` stand for. Any hex digits are taken from `letters`.
fn escaped(kind: char, letters: &mut Chars) -> Result<char, String> {
    let count = match kind {
        'n' => return Ok('\n'),
        'r' => return Ok('\r'),
        't' => return Ok('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        other => return Ok(other),
    };
    let digits: String = letters.take(count).collect();
    let code = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
    code.ok_or_else(|| format!("\\{kind}{digits} is no character"))
}

fn items(whole: &str) -> Result<Vec<Item<'_>>, String> {
    let mut items = Vec::new();
    let mut text = whole;
    loop {
        text = text.trim_start();
        let Some(first) = text.chars().next() else { return Ok(items) };
        let start = whole.len() - text.len();
        let fault = |cause: String| format!("line {}: {cause}", whole[..start].matches('\n').count() + 1);
        let (item, rest) = match first {
            '#' => {
                text = text.split_once('\n').map_or("", |(_, rest)| rest);
                continue;
            }
            '"' | '[' => characters(text).map_err(fault)?,
            '{' => {
                let (count, rest) = text.split_once('}').ok_or_else(|| fault("a { is never closed".to_owned()))?;
                (Item::Other(format!("{}}}", count.replace(char::is_whitespace, ""))), rest)
            }
            '.' => (Item::Other("/(?s:.)/".to_owned()), &text[1..]),
            '(' | ')' | '|' | '*' | '+' | '?' => (Item::Other(first.into()), &text[1..]),
            _ if text.starts_with("::=") => (Item::Defines, &text[3..]),
            _ if is_name_character(first) => {
                let rest = text.trim_start_matches(is_name_character);
                (Item::Name(&text[..text.len() - rest.len()]), rest)
            }
            _ => return Err(fault(format!("GBNF has no use for {first:?} here"))),
        };
        items.push(item);
        text = rest;
    }
}

/// Returns, for each rule, whether it reaches no cycle and so is regular.
fn regular_rules(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        for &rule in used {
            users[rule].push(user);
        }
    }
    let mut open: Vec<_> = uses.iter().map(Vec::len).collect();
    let mut settled: Vec<_> = (0..uses.len()).filter(|&rule| open[rule] == 0).collect();
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            open[user] -= 1;
            if open[user] == 0 {
                settled.push(user);
            }
        }
    }
    open.into_iter().map(|open| open == 0).collect()
}

/// Translates a GBNF grammar into Lark. Unlike GBNF, llguidance's lexer takes the longest terminal and never
/// backtracks. The two agree if the whole grammar is a single terminal, or if every character is its own terminal. We
/// use the first form, which is fast, unless the grammar is recursive.
pub fn to_lark(text: &str) -> Result<String, String> {
    let items = items(text)?;
    let mut numbers = HashMap::new();
    let mut starts = Vec::new();
    for (index, pair) in items.windows(2).enumerate() {
        if let [Item::Name(name), Item::Defines] = pair {
            if numbers.insert(*name, starts.len()).is_some() {
                return Err(format!("the rule `{name}` is defined twice"));
            }
            starts.push(index);
        }
    }
    let number = |name: &str| numbers.get(name).copied().ok_or_else(|| format!("the rule `{name}` is not defined"));
    let ends = starts.iter().copied().skip(1).chain([items.len()]);
    let bodies: Vec<_> = starts.iter().zip(ends).map(|(start, end)| &items[start + 2..end]).collect();
    let used = |body: &&[Item]| {
        body.iter().filter_map(|item| if let Item::Name(name) = item { Some(number(name)) } else { None }).collect()
    };
    let is_regular = regular_rules(&bodies.iter().map(used).collect::<Result<Vec<_>, _>>()?);
    let root = number("root")?;
    let is_terminal = |rule: usize| is_regular[root] && is_regular[rule];
    let symbol = |rule: usize| format!("{}{rule}", if is_terminal(rule) { "R" } else { "r" });

    let mut lark = format!("start: {}", symbol(root));
    for (rule, body) in bodies.iter().enumerate() {
        lark += &format!("\n{}:", symbol(rule));
        for item in *body {
            match item {
                Item::Name(name) => lark += &format!(" {}", symbol(number(name)?)),
                Item::Text(text) if is_terminal(rule) || text.is_empty() => lark += &format!(" {}", literal(text)),
                Item::Text(text) => {
                    let letters: Vec<_> = text.split_inclusive(|_| true).map(literal).collect();
                    lark += &format!(" ({})", letters.join(" "));
                }
                Item::Other(text) => lark += &format!(" {text}"),
                Item::Defines => return Err("a ::= has no name before it".to_owned()),
            }
        }
    }
    Ok(lark)
}
