//! Python's rules for white space, lines, case and positions in a string.

use std::ops::Range;

pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

/// Returns a predicate for the characters that Python's `strip` removes.
pub fn stripped(letters: Option<&str>) -> impl Fn(char) -> bool + Copy {
    move |letter| letters.map_or(is_space(letter), |letters| letters.contains(letter))
}

pub fn lines(mut text: &str, keeps_ends: bool) -> Vec<&str> {
    let is_break = |letter| matches!(letter, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !text.is_empty() {
        let end = text.find(is_break).unwrap_or(text.len());
        let ending =
            if text[end..].starts_with("\r\n") { 2 } else { text[end..].chars().next().map_or(0, char::len_utf8) };
        lines.push(&text[..if keeps_ends { end + ending } else { end }]);
        text = &text[end + ending..];
    }
    lines
}

/// Splits at runs of white space into at most `parts`, from the left or else from the right.
pub fn words(mut text: &str, parts: usize, from_left: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        text = if from_left { text.trim_start_matches(is_space) } else { text.trim_end_matches(is_space) };
        let split = if from_left {
            text.split_once(is_space)
        } else {
            text.rsplit_once(is_space).map(|(rest, word)| (word, rest))
        };
        let Some((word, rest)) = split.filter(|_| words.len() + 1 < parts) else { break };
        words.push(word);
        text = rest;
    }
    if !text.is_empty() {
        words.push(text);
    }
    words
}

/// Returns the byte range of the characters from `start` to `end`. As in Python, a negative index counts from the end.
/// Returns `None` if `start` is past `end`.
pub fn span(text: &str, start: Option<i64>, end: Option<i64>) -> Option<Range<usize>> {
    if start.is_none() && end.is_none() {
        return Some(0..text.len());
    }
    let count = text.chars().count() as i64;
    let place = |index: i64| if index < 0 { (index + count).max(0) } else { index };
    let start = place(start.unwrap_or(0));
    let end = place(end.unwrap_or(count)).min(count);
    let offset = |index: i64| text.char_indices().nth(index as usize).map_or(text.len(), |(offset, _)| offset);
    (start <= end).then(|| offset(start)..offset(end))
}

/// Implements Python's `str.title`: a letter is uppercased unless it follows another letter, and otherwise lowercased.
pub fn title(text: &str) -> String {
    let mut out = String::new();
    let mut follows_letter = false;
    for letter in text.chars() {
        if follows_letter {
            out.extend(letter.to_lowercase())
        } else {
            out.extend(letter.to_uppercase())
        }
        follows_letter = letter.is_lowercase() || letter.is_uppercase();
    }
    out
}
