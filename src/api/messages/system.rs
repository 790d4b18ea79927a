//! Reads the system prompt, without the billing header that coding agents put before it.

use crate::api::options::Content;

/// The header's values differ from one request to the next, so a prompt that began with it would never hit the prefix
/// cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// Returns what follows the header's `key=value;` pairs, or `None` if the text doesn't begin with the header.
fn after_billing_header(text: &str) -> Option<&str> {
    let mut rest = text.strip_prefix(BILLING_HEADER)?;
    loop {
        rest = rest.trim_start_matches(' ');
        let end = rest.find(|letter: char| letter == ';' || letter.is_whitespace()).unwrap_or(rest.len());
        let (word, after) = rest.split_at(end);
        // Only a pair at the end of the line may lack its semicolon.
        let is_closed = after.is_empty() || after.starts_with([';', '\r', '\n']);
        if !word.contains('=') || !is_closed {
            return Some(rest.trim_start_matches(['\r', '\n']));
        }
        rest = after.strip_prefix(';').unwrap_or(after);
    }
}

/// Returns the blocks' texts, joined by newlines.
pub fn system_prompt(system: &Content) -> String {
    let mut texts = Vec::new();
    for text in system.texts() {
        match after_billing_header(text) {
            None => texts.push(text),
            Some("") => {}
            Some(rest) => texts.push(rest),
        }
    }
    texts.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_headers_pairs_are_left_out() {
        let cases = [
            (" cc_version=1.0; cch=1a2b3;", ""),
            (" cch=1a2b3", ""),
            (" cch=1a2b3\r\n\r\n  Be brief.", "  Be brief."),
            (" cch=1a2b3;\nx=2;", "x=2;"),
            (" cch=1a2b3;Be brief; be kind.", "Be brief; be kind."),
            (" cch=1a2b3; x=2 is given.", "x=2 is given."),
        ];
        for (text, kept) in cases {
            assert_eq!(after_billing_header(&format!("{BILLING_HEADER}{text}")), Some(kept));
        }
        assert_eq!(after_billing_header("Explain x-anthropic-billing-header: a=1;"), None);
    }
}
