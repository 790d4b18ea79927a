//! Turns one choice's tokens into pieces of text. A token's text and its logprobs are held back together, so the two
//! can't drift apart.

use super::events::{Channel, Piece};
use super::progress::Progress;
use crate::engine::request::Prompt;
use crate::text::{TokenBytes, Utf8Stream};

#[derive(Default)]
pub struct Transcript {
    held: Vec<Piece>,
    generated: usize,
}

impl Transcript {
    /// Returns the pieces of a prompt, as far as no reply can change their text.
    pub fn echo(prompt: &Prompt, tokens: &TokenBytes) -> Vec<Piece> {
        let mut whole = Self::after_echo(prompt, 0, tokens);
        let settled = whole.decode(whole.held.len(), tokens);
        whole.held.truncate(settled);
        whole.held
    }

    /// Starts with the prompt's tokens from `echoed` on, so that a character may begin there and end in the reply.
    pub fn after_echo(prompt: &Prompt, echoed: usize, tokens: &TokenBytes) -> Self {
        let (mut held, mut at_start) = (Vec::with_capacity(prompt.tokens.len() - echoed), true);
        for (index, &id) in prompt.tokens.iter().enumerate() {
            let shown = tokens.shown_bytes(id, &mut at_start);
            held.extend((index >= echoed).then(|| Piece {
                id,
                position: None,
                was_draft: false,
                channel: if index < prompt.added_prefix { Channel::Other } else { Channel::Content },
                bytes: shown.to_vec(),
                text: String::new(),
                logprobs: None,
            }));
        }
        Self { held, generated: 0 }
    }

    /// Takes the tokens out of `progress`, and returns the pieces that are final.
    pub fn push(&mut self, progress: &mut Progress, tokens: &TokenBytes) -> Vec<Piece> {
        for emitted in progress.emitted.drain(..) {
            self.held.push(Piece {
                id: emitted.id,
                position: Some(self.generated),
                channel: emitted.channel,
                was_draft: emitted.was_draft,
                bytes: tokens.bytes(emitted.id)[emitted.hidden_bytes..].to_vec(),
                text: String::new(),
                logprobs: emitted.logprobs,
            });
            self.generated += 1;
            self.cut(Channel::Reasoning, emitted.retracted_bytes, tokens);
        }
        let ready = if progress.finish.is_some() {
            self.cut(Channel::Content, progress.withheld_bytes, tokens);
            self.decode(self.held.len(), tokens);
            self.held.len()
        } else {
            let of_content = self.pieces_before(Channel::Content, progress.withheld_bytes);
            self.decode(
                of_content.min(self.pieces_before(Channel::Reasoning, progress.withheld_reasoning_bytes)),
                tokens,
            )
        };
        self.held.drain(..ready).collect()
    }

    /// Counts the held pieces that have no part in a channel's last `bytes`.
    fn pieces_before(&self, channel: Channel, mut bytes: usize) -> usize {
        let mut count = self.held.len();
        while bytes > 0 && count > 0 {
            count -= 1;
            if self.held[count].channel == channel {
                bytes = bytes.saturating_sub(self.held[count].bytes.len());
            }
        }
        count
    }

    /// Takes the last `bytes` out of a channel. A token with nothing left goes to [`Channel::Other`].
    fn cut(&mut self, channel: Channel, mut bytes: usize, tokens: &TokenBytes) {
        let first = self.pieces_before(channel, bytes);
        for piece in self.held[first..].iter_mut().rev().filter(|piece| piece.channel == channel) {
            if piece.bytes.len() > bytes {
                piece.bytes.truncate(piece.bytes.len() - bytes);
            } else {
                bytes -= piece.bytes.len();
                (piece.channel, piece.bytes) = (Channel::Other, tokens.bytes(piece.id).to_vec());
            }
        }
    }

    /// Gives the first `count` pieces their text as if nothing followed, and returns how many of them end between
    /// characters, and so keep that text whatever follows.
    fn decode(&mut self, count: usize, tokens: &TokenBytes) -> usize {
        let (mut stream, mut settled, mut last_shown) = (Utf8Stream::default(), 0, None::<usize>);
        for index in 0..count {
            let channel = self.held[index].channel;
            if channel == Channel::Other {
                self.held[index].text = tokens.label(self.held[index].id);
            } else {
                if let Some(last) = last_shown.replace(index).filter(|&last| self.held[last].channel != channel) {
                    self.held[last].text.push_str(stream.finish());
                }
                self.held[index].text = stream.push(&self.held[index].bytes);
            }
            if stream.is_between_characters() {
                settled = index + 1;
            }
        }
        if let Some(index) = last_shown {
            self.held[index].text.push_str(stream.finish());
        }
        settled
    }
}
