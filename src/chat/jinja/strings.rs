//! Python's rules for white space, lines, case and positions in a string.

use std::ops::Range;
use std::sync::LazyLock;

use fancy_regex::Regex;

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

/// Implements Python's `str.istitle`: each word has one capital, at its start.
pub fn is_title(text: &str) -> bool {
    let mut has_word = false;
    let mut follows_letter = false;
    for letter in text.chars() {
        // A title-case letter such as `ǅ` is neither upper nor lower case, but it has a lower-case form.
        let is_capital = letter.is_uppercase() || letter.to_lowercase().ne([letter]);
        if (is_capital && follows_letter) || (letter.is_lowercase() && !follows_letter) {
            return false;
        }
        has_word |= is_capital;
        follows_letter = is_capital || letter.is_lowercase();
    }
    has_word
}

pub fn swapcase(text: &str) -> String {
    // The lower-case form of `Σ` depends on its neighbours, so the whole text is converted at once.
    let lowered = text.to_lowercase();
    let mut lowered = lowered.chars();
    let mut out = String::new();
    for letter in text.chars() {
        let lower: String = lowered.by_ref().take(letter.to_lowercase().len()).collect();
        if letter.is_uppercase() {
            out.push_str(&lower);
        } else if letter.is_lowercase() {
            out.extend(letter.to_uppercase());
        } else {
            out.push(letter);
        }
    }
    out
}

/// Implements Unicode's case folding. A round trip through upper case gives it, except for the dotless `ı`, which
/// stays, and for Cherokee, which folds to upper case.
pub fn casefold(text: &str) -> String {
    let mut out = String::new();
    for letter in text.chars() {
        match letter {
            'ı' => out.push(letter),
            '\u{13a0}'..='\u{13fd}' | '\u{ab70}'..='\u{abbf}' => out.extend(letter.to_uppercase()),
            _ => out.extend(letter.to_lowercase().flat_map(char::to_uppercase).flat_map(char::to_lowercase)),
        }
    }
    out
}

/// Implements Python's `str.center`, which puts an odd fill character on the left only if the width is odd.
pub fn center(text: &str, width: usize, fill: char) -> String {
    let missing = width.saturating_sub(text.chars().count());
    let left = if width.is_multiple_of(2) { missing / 2 } else { missing.div_ceil(2) };
    let fill = fill.to_string();
    format!("{}{text}{}", fill.repeat(left), fill.repeat(missing - left))
}

/// Counts the matches of Python's `\w+`. Unlike Rust's, it doesn't match combining marks.
pub fn count_words(text: &str) -> usize {
    static WORD: LazyLock<Regex> = LazyLock::new(|| regex(r"[\p{L}\p{N}_]+"));
    WORD.find_iter(text).count()
}

pub fn is_decimal(text: &str) -> bool {
    static DECIMAL: LazyLock<Regex> = LazyLock::new(|| regex(r"^\p{Nd}+$"));
    DECIMAL.is_match(text).unwrap_or(false)
}

pub fn is_identifier(text: &str) -> bool {
    static IDENTIFIER: LazyLock<Regex> = LazyLock::new(|| regex(r"^[\p{XID_Start}_]\p{XID_Continue}*$"));
    IDENTIFIER.is_match(text).unwrap_or(false)
}

/// The standard library lacks Unicode's general categories, so these tests need a regular expression.
fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}
