//! OLMo 3's `<think>` and `</think>` are plain text, and so span tokens and share them with their neighbours: `.</`,
//! `think`, `>The`. Its template opens the reasoning, so a reply has only the closing marker.

use super::token_bytes::TokenBytes;

const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";
/// Other templates that spell the markers keep the block in the content, where their clients look for it.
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

/// Counts the bytes of the closing marker with which the reasoning ends so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClosingMatch(pub usize);

impl ClosingMatch {
    pub const LENGTH: usize = CLOSE.len();

    /// Reads `bytes` up to the marker's end. If they have that, returns how many were read.
    pub fn push(&mut self, bytes: &[u8]) -> Option<usize> {
        for (index, &byte) in bytes.iter().enumerate() {
            // Only its first byte can begin the marker anew.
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
