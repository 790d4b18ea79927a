//! Writes languages of characters as languages of the bytes that spell them.

use llguidance::derivre::RegexAst;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind};

/// Matches one character of a JSON string, in every spelling that JSON has.
const ANY_SPELLING: &str = r#"[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?i-u:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"#;
const SHORT_ESCAPES: [(char, &str); 7] =
    [('"', "\""), ('\\', r"\\"), ('\x08', "b"), ('\x0c', "f"), ('\n', "n"), ('\r', "r"), ('\t', "t")];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Spelling {
    /// The text is as in a JSON string. Printable ASCII has only its shortest spelling, so that a grammar can force it.
    /// Every other character may be escaped.
    Json,
    /// The text has no quotes and no escapes.
    Raw,
}

fn class(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

fn is_plain(letter: char) -> bool {
    matches!(letter, ' '..='~') && !matches!(letter, '"' | '\\')
}

/// Returns a regex for the numbers in `ranges`, written with `digits` hexadecimal digits of either case.
fn hexadecimal(ranges: &[(u32, u32)], digits: u32) -> String {
    if ranges == [(0, (1 << (4 * digits)) - 1)] {
        return "[0-9a-fA-F]".repeat(digits as usize);
    }
    let span = 1 << (4 * (digits - 1));
    // Each entry has the regex for the remaining digits, and the first digits that share it.
    let mut groups: Vec<(String, String)> = Vec::new();
    for digit in 0..16 {
        let low = digit * span;
        let high = low + span - 1;
        let overlapping = ranges.iter().filter(|(first, last)| *first <= high && *last >= low);
        let inner = Vec::from_iter(overlapping.map(|&(first, last)| (first.max(low) - low, last.min(high) - low)));
        if inner.is_empty() {
            continue;
        }
        let rest = hexadecimal(&inner, digits - 1);
        let letters = format!("{digit:x}{digit:X}");
        match groups.iter_mut().find(|(known, _)| *known == rest) {
            Some((_, firsts)) => firsts.push_str(&letters),
            None => groups.push((rest, letters)),
        }
    }
    let branches = Vec::from_iter(groups.iter().map(|(rest, firsts)| format!("[{firsts}]{rest}")));
    format!("(?:{})", branches.join("|"))
}

/// Returns regexes for the surrogate pairs of the characters from `first` to `last`, which are beyond U+FFFF.
fn surrogate_pairs(mut first: u32, last: u32) -> Vec<String> {
    let high = |code: u32| 0xd800 + ((code - 0x1_0000) >> 10);
    let low = |code: u32| 0xdc00 + (code & 0x3ff);
    let mut pairs = Vec::new();
    while first <= last {
        // A piece has either one high surrogate, or all the low ones.
        let whole_blocks = if first.is_multiple_of(0x400) { (last - first + 1) / 0x400 } else { 0 };
        let end = if whole_blocks > 0 { first + whole_blocks * 0x400 - 1 } else { last.min(first | 0x3ff) };
        let highs = hexadecimal(&[(high(first), high(end))], 4);
        pairs.push(format!(r"\\u{highs}\\u{}", hexadecimal(&[(low(first), low(end))], 4)));
        first = end + 1;
    }
    pairs
}

fn json_class(letters: &ClassUnicode) -> RegexAst {
    let mut unescaped = letters.clone();
    unescaped.difference(&class(&[('\0', '\x1f'), ('"', '"'), ('\\', '\\')]));
    let mut branches = Vec::new();
    if !unescaped.ranges().is_empty() {
        branches.push(Hir::class(Class::Unicode(unescaped)).to_string());
    }
    for (letter, escape) in SHORT_ESCAPES {
        if letters.iter().any(|range| (range.start()..=range.end()).contains(&letter)) {
            branches.push(format!(r"\\{escape}"));
        }
    }
    let mut basic = Vec::new();
    for range in letters.iter() {
        let [first, last] = [range.start(), range.end()].map(u32::from);
        for (low, high) in [(0, 0x1f), (0x7f, 0xd7ff), (0xe000, 0xffff)] {
            if first <= high && last >= low {
                basic.push((first.max(low), last.min(high)));
            }
        }
        branches.extend(surrogate_pairs(first.max(0x1_0000), last));
    }
    if !basic.is_empty() {
        branches.push(format!(r"\\u{}", hexadecimal(&basic, 4)));
    }
    if branches.is_empty() { RegexAst::NoMatch } else { RegexAst::Regex(branches.join("|")) }
}

impl Spelling {
    pub fn literal(self, text: &str) -> RegexAst {
        if self == Self::Raw || text.chars().all(is_plain) {
            return RegexAst::Literal(text.to_owned());
        }
        let spelled = |letter| match is_plain(letter) {
            true => RegexAst::Literal(String::from(letter)),
            false => json_class(&class(&[(letter, letter)])),
        };
        RegexAst::Concat(text.chars().map(spelled).collect())
    }

    /// Matches any text in this spelling. A complement must be intersected with this.
    pub fn any_text(self) -> RegexAst {
        static JSON: std::sync::LazyLock<RegexAst> =
            std::sync::LazyLock::new(|| json_class(&class(&[('\0', char::MAX)])));
        let letter = if self == Self::Raw { RegexAst::Regex("(?s:.)".to_owned()) } else { JSON.clone() };
        RegexAst::Repeat(Box::new(letter), 0, u32::MAX)
    }

    /// Matches any text of `min` to `max` characters. Nothing here is forced, so JSON may escape every character.
    pub fn sized(self, min: u32, max: u32) -> RegexAst {
        let letter = if self == Self::Raw { "(?s:.)" } else { ANY_SPELLING };
        RegexAst::Repeat(Box::new(RegexAst::Regex(letter.to_owned())), min, max)
    }

    /// Matches the whole value, given a language for its characters.
    pub fn quoted(self, text: RegexAst) -> RegexAst {
        if self == Self::Raw { text } else { RegexAst::Concat(vec![RegexAst::Byte(b'"'), text, RegexAst::Byte(b'"')]) }
    }

    /// Spells a regex that has no assertions.
    pub fn regex(self, regex: &Hir) -> RegexAst {
        let each = |parts: &[Hir]| parts.iter().map(|part| self.regex(part)).collect();
        match regex.kind() {
            HirKind::Empty => RegexAst::EmptyString,
            HirKind::Literal(bytes) => self.literal(&String::from_utf8_lossy(&bytes.0)),
            HirKind::Class(Class::Unicode(letters)) if self == Self::Json => json_class(letters),
            HirKind::Class(Class::Unicode(_)) => RegexAst::Regex(regex.to_string()),
            // Only the class that matches nothing is a class of bytes.
            HirKind::Class(Class::Bytes(_)) | HirKind::Look(_) => RegexAst::NoMatch,
            HirKind::Repetition(repeated) => {
                RegexAst::Repeat(Box::new(self.regex(&repeated.sub)), repeated.min, repeated.max.unwrap_or(u32::MAX))
            }
            HirKind::Capture(group) => self.regex(&group.sub),
            HirKind::Concat(parts) => RegexAst::Concat(each(parts)),
            HirKind::Alternation(parts) => RegexAst::Or(each(parts)),
        }
    }
}
