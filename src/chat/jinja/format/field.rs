//! Prints one value as a field of a format asks.

use minijinja::Error;

use crate::chat::jinja::arguments::{checked_width, invalid};
use crate::chat::jinja::repr;

/// No float has more digits after its point than this, so a higher precision could only add zeros.
const MAX_FLOAT_PRECISION: usize = 1_100;

/// A field's options, with the letters that `str.format` uses for them.
#[derive(Default)]
pub struct Field {
    pub fill: Option<char>,
    pub align: Option<char>,
    pub sign: Option<char>,
    /// Whether the field has the flag `#`.
    pub is_alternate: bool,
    pub width: usize,
    /// The separator between groups of digits.
    pub grouping: Option<char>,
    pub precision: Option<usize>,
    pub kind: Option<char>,
}

impl Field {
    pub fn text(&self, text: &str) -> Result<String, Error> {
        let cut = self.precision.and_then(|precision| text.char_indices().nth(precision));
        let end = cut.map_or(text.len(), |(offset, _)| offset);
        self.pad("", &text[..end], '<')
    }

    /// Prints an integer. The precision is the least number of digits, as it is for `%`.
    pub fn integer(&self, number: i128) -> Result<String, Error> {
        let magnitude = number.unsigned_abs();
        let (marker, digits) = match self.kind {
            Some('b') => ("0b", format!("{magnitude:b}")),
            Some('o') => ("0o", format!("{magnitude:o}")),
            Some('x') => ("0x", format!("{magnitude:x}")),
            Some('X') => ("0X", format!("{magnitude:X}")),
            _ => ("", magnitude.to_string()),
        };
        let zeros = checked_width(self.precision.unwrap_or(0))?.saturating_sub(digits.len());
        let digits = "0".repeat(zeros) + digits.as_str();
        let prefix = [self.sign_of(number < 0), if self.is_alternate { marker } else { "" }].concat();
        let group_size = if marker.is_empty() { 3 } else { 4 };
        let grouped = self.group(&digits, group_size, prefix.len())?;
        self.pad(&prefix, &grouped, '>')
    }

    pub fn float(&self, number: f64) -> Result<String, Error> {
        if self.precision.is_some_and(|precision| precision > MAX_FLOAT_PRECISION) {
            return Err(invalid("the precision is too high"));
        }
        let is_percentage = self.kind == Some('%');
        let magnitude = if is_percentage { number.abs() * 100.0 } else { number.abs() };
        let mut text = if magnitude.is_finite() { self.digits(magnitude) } else { repr::float(magnitude) };
        if matches!(self.kind, Some('E' | 'F' | 'G')) {
            text.make_ascii_uppercase();
        }
        if is_percentage {
            text.push('%');
        }
        let sign = self.sign_of(number.is_sign_negative() && !number.is_nan());
        let whole_length = text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len());
        let (whole, rest) = text.split_at(whole_length);
        let grouped = self.group(whole, 3, sign.len() + rest.len())? + rest;
        self.pad(sign, &grouped, '>')
    }

    /// Prints a finite number that isn't negative.
    fn digits(&self, magnitude: f64) -> String {
        let precision = self.precision.unwrap_or(6);
        let mut text = match self.kind {
            Some('f' | 'F' | '%') => format!("{magnitude:.precision$}"),
            Some('e' | 'E') => {
                let (mantissa, exponent) = scientific(magnitude, precision);
                format!("{mantissa}e{exponent:+03}")
            }
            None if self.precision.is_none() => repr::float(magnitude),
            _ => self.significant_digits(magnitude, precision.max(1)),
        };
        if self.is_alternate && !text.contains('.') {
            let end_of_digits = text.find('e').unwrap_or(text.len());
            text.insert(end_of_digits, '.');
        }
        text
    }

    /// Prints as the kind `g` does. A field without a kind adds `.0` to a whole number, so it needs an exponent one
    /// digit sooner.
    fn significant_digits(&self, magnitude: f64, count: usize) -> String {
        let (mantissa, exponent) = scientific(magnitude, count - 1);
        let decimals = count as i32 - 1 - exponent;
        let least_decimals = i32::from(self.kind.is_none());
        if exponent < -4 || decimals < least_decimals {
            return format!("{}e{exponent:+03}", self.trim_zeros(&mantissa));
        }
        let decimals = decimals as usize;
        let fixed = format!("{magnitude:.decimals$}");
        let trimmed = self.trim_zeros(&fixed);
        if self.kind.is_none() && !trimmed.contains('.') { format!("{trimmed}.0") } else { trimmed.to_owned() }
    }

    fn trim_zeros<'a>(&self, digits: &'a str) -> &'a str {
        if self.is_alternate || !digits.contains('.') {
            digits
        } else {
            digits.trim_end_matches('0').trim_end_matches('.')
        }
    }

    fn sign_of(&self, is_negative: bool) -> &'static str {
        match self.sign {
            _ if is_negative => "-",
            Some('+') => "+",
            Some(' ') => " ",
            _ => "",
        }
    }

    /// Separates groups of `size` digits. Leading zeros are grouped too, so they are added here. `other_length` is the
    /// length of the rest of the number.
    fn group(&self, digits: &str, size: usize, other_length: usize) -> Result<String, Error> {
        let Some(separator) = self.grouping else { return Ok(digits.to_owned()) };
        let mut count = digits.len();
        if count > 0 && self.fill == Some('0') && self.align == Some('=') {
            let wanted = checked_width(self.width)?.saturating_sub(other_length);
            while count + (count - 1) / size < wanted {
                count += 1;
            }
        }
        let padded = "0".repeat(count - digits.len()) + digits;
        let mut out = String::new();
        for (index, digit) in padded.chars().enumerate() {
            if index > 0 && (count - index).is_multiple_of(size) {
                out.push(separator);
            }
            out.push(digit);
        }
        Ok(out)
    }

    /// Fills the field's width. `prefix` is a number's sign and base.
    fn pad(&self, prefix: &str, body: &str, default_align: char) -> Result<String, Error> {
        let missing = checked_width(self.width)?.saturating_sub(prefix.len() + body.chars().count());
        let fill = |count: usize| self.fill.unwrap_or(' ').to_string().repeat(count);
        Ok(match self.align.unwrap_or(default_align) {
            '<' => format!("{prefix}{body}{}", fill(missing)),
            '^' => format!("{}{prefix}{body}{}", fill(missing / 2), fill(missing - missing / 2)),
            '=' => format!("{prefix}{}{body}", fill(missing)),
            _ => format!("{}{prefix}{body}", fill(missing)),
        })
    }
}

/// Returns the mantissa and the exponent of a finite number.
fn scientific(magnitude: f64, decimals: usize) -> (String, i32) {
    let text = format!("{magnitude:.decimals$e}");
    let (mantissa, exponent) = text.split_once('e').expect("a finite number is printed with an exponent");
    (mantissa.to_owned(), exponent.parse().expect("an exponent is an integer"))
}

/// Returns the character with the code point `code`, for the kind `c`.
pub fn character(code: i128) -> Result<String, Error> {
    let letter = u32::try_from(code).ok().and_then(char::from_u32);
    letter.map(|letter| letter.to_string()).ok_or_else(|| invalid("no character has this code"))
}
