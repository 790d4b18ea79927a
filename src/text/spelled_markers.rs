//! Finds reasoning markers that are plain text. OLMo 3's `<think>` and `</think>` span several tokens, and share tokens
//! with the text around them: `.</`, `think`, `>The`. Its chat template opens the reasoning, so a reply has only the
//! closing marker.

use super::token_bytes::TokenBytes;

const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";
/// This string identifies OLMo 3's template. For other templates with plain-text markers, the reasoning stays in the
/// content, where their clients look for it.
const SIGN_OF_FAMILY: &str = "<function_calls>";

pub fn are_written_by(template: &str) -> bool {
    template.contains(OPEN) && template.contains(SIGN_OF_FAMILY)
}

/// Returns true if the prompt's last turn leaves the reasoning open.
pub fn is_open_after(prompt: &[u32], tokens: &TokenBytes) -> bool {
    let turn = prompt.rsplit(|&id| tokens.is_special(id)).next().unwrap_or_default();
    let text = Vec::from_iter(turn.iter().flat_map(|&id| tokens.bytes(id)).copied());
    let last = |marker: &str| text.windows(marker.len()).rposition(|bytes| bytes == marker.as_bytes());
    last(OPEN) > last(CLOSE)
}

/// The length of the prefix of the closing marker that the reasoning currently ends with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClosingMatch(pub usize);

impl ClosingMatch {
    pub const LENGTH: usize = CLOSE.len();

    /// Reads `bytes`, stopping at the end of the marker. If the marker ends in them, returns how many bytes were read.
    pub fn push(&mut self, bytes: &[u8]) -> Option<usize> {
        for (index, &byte) in bytes.iter().enumerate() {
            // `<` occurs only at the start of the marker, so after a mismatch only that byte can begin a new match.
            self.0 = if byte == CLOSE.as_bytes()[self.0] { self.0 + 1 } else { usize::from(byte == b'<') };
            if self.0 == Self::LENGTH {
                self.0 = 0;
                return Some(index + 1);
            }
        }
        None
    }

    /// Returns true if a token with these bytes would end the marker and go on into the answer.
    pub fn is_overrun_by(mut self, bytes: &[u8]) -> bool {
        self.push(bytes).is_some_and(|end| !bytes[end..].trim_ascii().is_empty())
    }
}
