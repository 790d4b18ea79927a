//! The regular languages of the numbers that satisfy a keyword.
//!
//! A language may leave out some spellings of a number, so a negated keyword is written on its own and never as the
//! complement of such a language.

use llguidance::derivre::RegexAst::{self, Concat, Not, Or};
use serde_json::Number;

use super::Result;
use super::formula::{Atom, Literal};
use super::intersection::intersection;

/// The digits are limited, or a model could write one number until it is cut off. These limits hold every 128-bit
/// integer and, with an exponent, every f64 below 10^308.
const WHOLE: &str = "-?(?:0|[1-9][0-9]{0,39})";
const FRACTION: &str = r"(?:\.[0-9]{1,20})?";
const EXPONENT: &str = r"[eE](?:\+?(?:[0-2]?[0-9]{1,2}|30[0-7])|-(?:[0-2]?[0-9]{1,2}|3[01][0-9]|32[0-3]))";
const ANY_DECIMAL: &str = r"[0-9]+(?:\.[0-9]*)?";
/// llguidance computes remainders in 32 bits.
const MAX_STEP_DIGITS: usize = 8;

fn regex(text: impl Into<String>) -> RegexAst {
    RegexAst::Regex(text.into())
}

/// Matches every number that a reply may have, or with `is_integer` only those without a fraction or an exponent.
pub fn all(is_integer: bool) -> RegexAst {
    regex(if is_integer { WHOLE.to_owned() } else { format!("{WHOLE}{FRACTION}|-?[1-9]{FRACTION}{EXPONENT}") })
}

/// A number's digits, without leading zeros before the point or trailing zeros after it.
struct Decimal {
    is_negative: bool,
    whole: String,
    fraction: String,
}

impl Decimal {
    /// Rust prints a float without an exponent, and with the fewest digits that identify it.
    fn new(number: impl ToString) -> Self {
        let text = number.to_string();
        let digits = text.trim_start_matches('-');
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        Self { is_negative: text != digits && digits != "0", whole: whole.to_owned(), fraction: fraction.to_owned() }
    }

    fn of(number: &Number) -> Self {
        number.as_i128().map_or_else(|| Self::new(number.as_f64().unwrap_or_default()), Self::new)
    }

    /// Returns the nearest value on one side of `number` that a parser into f64 or an integer can tell from it.
    fn next(number: &Number, is_below: bool) -> Self {
        let float = number.as_f64().unwrap_or_default();
        match number.as_i128().filter(|whole| whole.unsigned_abs() >= 1 << 53) {
            Some(whole) => Self::new(if is_below { whole - 1 } else { whole + 1 }),
            None => Self::new(if is_below { float.next_down() } else { float.next_up() }.clamp(f64::MIN, f64::MAX)),
        }
    }

    fn is_zero(&self) -> bool {
        self.whole == "0" && self.fraction.is_empty()
    }
}

/// Matches the decimals without a sign or an exponent that are at least as large as `limit`, or at most.
fn plain_magnitudes(limit: &Decimal, is_upper: bool) -> RegexAst {
    // The first digit that differs from the limit's decides, so the language is built from the last digit backwards.
    let decided = |digit: char, rest: &str| {
        let beyond = String::from_iter(('0'..='9').filter(|&other| other != digit && (other < digit) == is_upper));
        if beyond.is_empty() { RegexAst::NoMatch } else { regex(format!("[{beyond}]{rest}")) }
    };
    let ends_early = |is_allowed| if is_allowed { RegexAst::EmptyString } else { RegexAst::NoMatch };
    let mut language = regex(if is_upper { "0*" } else { "[0-9]*" });
    for digit in limit.fraction.chars().rev() {
        let equal = Concat(vec![RegexAst::Byte(digit as u8), language]);
        language = Or(vec![ends_early(is_upper), decided(digit, "[0-9]*"), equal]);
    }
    language =
        Or(vec![ends_early(is_upper || limit.fraction.is_empty()), Concat(vec![RegexAst::Byte(b'.'), language])]);
    for (remaining, digit) in limit.whole.chars().rev().enumerate() {
        let equal = Concat(vec![RegexAst::Byte(digit as u8), language]);
        language = Or(vec![decided(digit, &format!(r"[0-9]{{{remaining}}}(?:\.[0-9]*)?")), equal]);
    }
    let other_lengths = match limit.whole.len() {
        1 if is_upper => return language,
        length if is_upper => format!("[0-9]{{1,{}}}", length - 1),
        length => format!("[1-9][0-9]{{{length},}}"),
    };
    Or(vec![regex(other_lengths + r"(?:\.[0-9]*)?"), language])
}

/// Matches the signed numbers on one side of `limit`, given the language of all magnitudes and of those on one side.
fn signed(limit: &Decimal, is_upper: bool, any: &str, magnitudes: impl Fn(bool) -> RegexAst) -> RegexAst {
    let positive = |language| Concat(vec![regex(r"\+?"), language]);
    let negative = |language| Concat(vec![RegexAst::Byte(b'-'), language]);
    match (limit.is_negative, is_upper) {
        (false, false) => positive(magnitudes(false)),
        (false, true) => Or(vec![negative(regex(any)), positive(magnitudes(true))]),
        (true, false) => Or(vec![positive(regex(any)), negative(magnitudes(true))]),
        (true, true) => negative(magnitudes(false)),
    }
}

fn exponents(limit: i64, is_upper: bool) -> RegexAst {
    let limit = Decimal::new(limit);
    let magnitudes = |is_upper| Concat(vec![regex("0*"), plain_magnitudes(&limit, is_upper)]);
    Concat(vec![regex("[eE]"), signed(&limit, is_upper, "[0-9]+", magnitudes)])
}

/// Does what [`plain_magnitudes`] does, for numbers with one digit from 1 to 9 before the point, and an exponent.
fn scientific_magnitudes(limit: &Decimal, is_upper: bool) -> RegexAst {
    if limit.is_zero() {
        return if is_upper { RegexAst::NoMatch } else { regex("[0-9].*[eE].*") };
    }
    let digits = format!("{}{}", limit.whole, limit.fraction);
    let significant = digits.trim_start_matches('0');
    let exponent = limit.whole.len() as i64 - 1 - (digits.len() - significant.len()) as i64;
    let (whole, fraction) = significant.trim_end_matches('0').split_at(1);
    let mantissa = Decimal { is_negative: false, whole: whole.to_owned(), fraction: fraction.to_owned() };
    let beyond = exponents(if is_upper { exponent - 1 } else { exponent + 1 }, is_upper);
    let by_mantissa = Concat(vec![plain_magnitudes(&mantissa, is_upper), exponents(exponent, is_upper)]);
    Or(vec![Concat(vec![regex(ANY_DECIMAL), beyond]), by_mantissa])
}

fn bounded(limit: &Number, is_upper: bool, is_exclusive: bool, is_integer: bool) -> RegexAst {
    let limit = match limit.as_i128() {
        _ if !is_exclusive => Decimal::of(limit),
        Some(whole) if is_integer => Decimal::new(if is_upper { whole - 1 } else { whole + 1 }),
        _ => Decimal::next(limit, is_upper),
    };
    signed(&limit, is_upper, "[0-9].*", |is_upper| match is_integer {
        true => plain_magnitudes(&limit, is_upper),
        false => Or(vec![plain_magnitudes(&limit, is_upper), scientific_magnitudes(&limit, is_upper)]),
    })
}

fn listed(numbers: &[&Number]) -> RegexAst {
    let decimals = Vec::from_iter(numbers.iter().map(|number| Decimal::of(number)));
    // Among 1 and 1.5, a model that has written `1.` must still be able to mean 1.
    let zeros = if decimals.iter().all(|decimal| decimal.fraction.is_empty()) { "" } else { r"(?:\.0+)?" };
    let spelled = |Decimal { is_negative, whole, fraction }: &Decimal| {
        let sign = if *is_negative { "-" } else { "" };
        regex(if fraction.is_empty() {
            format!("{sign}{whole}{zeros}")
        } else {
            format!(r"{sign}{whole}\.{fraction}0*")
        })
    };
    Or(decimals.iter().map(spelled).collect())
}

/// Returns a step as a whole number and a number of decimal places.
fn scaled(step: &Number) -> Option<(u32, u32)> {
    let Decimal { is_negative, whole, fraction } = Decimal::of(step);
    let divisor: u32 = format!("{whole}{fraction}").parse().ok()?;
    let fits = divisor.to_string().len() <= MAX_STEP_DIGITS && (divisor == 1 || fraction.len() <= MAX_STEP_DIGITS);
    (fits && divisor > 0 && !is_negative).then_some((divisor, fraction.len() as u32))
}

pub fn check_step(step: &Number) -> Result<()> {
    scaled(step).map(drop).ok_or_else(|| format!("must be above 0, and have at most {MAX_STEP_DIGITS} digits"))
}

fn multiples((divisor, places): (u32, u32), is_negated: bool) -> Result<RegexAst> {
    let language = match (divisor, places) {
        (1, _) => regex(format!(r"-?[0-9]+(?:\.[0-9]{{0,{places}}}0*)?")),
        (_, 0) => Concat(vec![regex("-?"), RegexAst::MultipleOf(divisor, 0), regex(r"(?:\.0+)?")]),
        // llguidance accepts only some spellings of these, so the complement would be wrong.
        _ if is_negated => return Err("a `multipleOf` with such a fraction can't be negated".to_owned()),
        _ => Concat(vec![regex("-?"), RegexAst::MultipleOf(divisor, places)]),
    };
    Ok(if is_negated { RegexAst::And(vec![regex("[^eE]*"), Not(Box::new(language))]) } else { language })
}

/// Returns a language that has to be intersected with [`all`], for the same `is_integer`.
pub fn language(literal: &Literal, is_integer: bool) -> Result<RegexAst> {
    let is_negated = literal.is_negated;
    Ok(match &literal.atom {
        Atom::Numbers(numbers) if is_negated => {
            let around =
                |number: &&Number| Or([true, false].map(|side| bounded(number, side, true, is_integer)).into());
            intersection(numbers.iter().map(around))
        }
        Atom::Numbers(numbers) => listed(numbers),
        Atom::Minimum { limit, is_exclusive } => bounded(limit, is_negated, *is_exclusive != is_negated, is_integer),
        Atom::MultipleOf(step) => multiples(scaled(step).expect("reading checks every step"), is_negated)?,
        _ => multiples((1, 0), is_negated)?,
    })
}
