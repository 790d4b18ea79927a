//! A reply's text as vLLM's `LLM` gives it, with the reasoning, the tool calls and their markers left in.

use crate::engine::{Channel, Delta, Finish, OutputRules};
use crate::text::{TokenBytes, Utf8Stream};

pub(super) fn raw_text(rules: &OutputRules, choice: &Delta, tokens: &TokenBytes) -> String {
    let is_parsed = rules.starts_text || rules.thinking_markers.is_some() || rules.calls.is_some();
    if !is_parsed {
        return choice.text(Channel::Content);
    }
    let resumed = &choice.resumed.tokens;
    let mut ids = Vec::from_iter(resumed.iter().map(|token| token.id).chain(choice.generated_ids()));
    if !rules.show_stop && matches!(choice.finish, Some(Finish::EndOfSequence | Finish::StopId(_))) {
        ids.pop();
    }
    let mut all: Vec<u8> = Vec::new();
    let mut shown: Vec<u8> = Vec::new();
    let mut is_shown: Vec<bool> = Vec::new();
    let mut last_start = 0;
    let mut last_shown_start = 0;
    let mut resumed_bytes = 0;
    for (position, id) in ids.into_iter().enumerate() {
        last_start = all.len();
        last_shown_start = shown.len();
        let shows = rules.show_special_tokens || !tokens.is_special(id);
        all.extend_from_slice(tokens.bytes(id));
        is_shown.resize(all.len(), shows);
        if shows {
            shown.extend_from_slice(tokens.bytes(id));
        }
        if position < resumed.len() {
            resumed_bytes = shown.len();
        }
    }
    if let Some(Finish::StopString(stop)) = &choice.finish {
        let kept = if rules.show_stop { stop.len() } else { 0 };
        if let Some(start) = find_stop(&shown, stop, last_shown_start) {
            shown.truncate(start + kept);
        } else if let Some(start) = find_stop(&all, stop, last_start) {
            // This stop string spells a special token that the text skips.
            shown.truncate(is_shown[..start + kept].iter().filter(|&&shows| shows).count());
        }
    }
    let (earlier, own) = shown.split_at(resumed_bytes.min(shown.len()));
    // A character that began in the resumed tokens belongs to the token that completes it.
    let mut stream = Utf8Stream::default();
    stream.push(earlier);
    let text = stream.push(own);
    if own.is_empty() { text } else { text + stream.finish() }
}

/// Returns the start of the first match that ends in the last token. An earlier match didn't end the reply, because it
/// lay in the reasoning or before `min_tokens`.
fn find_stop(bytes: &[u8], stop: &str, last_token_start: usize) -> Option<usize> {
    let earliest = (last_token_start + 1).saturating_sub(stop.len());
    (earliest..bytes.len()).find(|&start| bytes[start..].starts_with(stop.as_bytes()))
}
