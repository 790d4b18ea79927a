//! Detokenizes one choice incrementally. A token's text and its logprobs are held back together, so they are always
//! sent in the same delta.

use super::events::{Channel, OutputToken};
use super::progress::Progress;
use crate::engine::request::Prompt;
use crate::text::{TokenBytes, Utf8Stream};

#[derive(Default)]
pub struct Transcript {
    held: Vec<OutputToken>,
    generated: usize,
}

impl Transcript {
    /// Returns a prompt's output tokens, up to the last one whose text the reply can't change.
    pub fn echo(prompt: &Prompt, tokens: &TokenBytes) -> Vec<OutputToken> {
        let mut whole = Self::after_echo(prompt, 0, tokens);
        let complete = whole.decode(whole.held.len(), tokens);
        whole.held.truncate(complete);
        whole.held
    }

    /// Starts with the prompt's tokens from `echoed` on, so that a character may begin there and end in the reply.
    pub fn after_echo(prompt: &Prompt, echoed: usize, tokens: &TokenBytes) -> Self {
        let mut held = Vec::with_capacity(prompt.tokens().len() - echoed);
        let mut at_start = true;
        for (index, &id) in prompt.tokens().iter().enumerate() {
            let shown = tokens.shown_bytes(id, &mut at_start);
            if index < echoed {
                continue;
            }
            held.push(OutputToken {
                id,
                position: None,
                was_draft: false,
                channel: if index < prompt.added_prefix { Channel::Other } else { Channel::Content },
                bytes: shown.to_vec(),
                text: String::new(),
                logprobs: None,
            });
        }
        Self { held, generated: 0 }
    }

    /// Takes the emitted tokens out of `progress`, and returns the output tokens that are final.
    pub fn push(&mut self, progress: &mut Progress, tokens: &TokenBytes) -> Vec<OutputToken> {
        for emitted in progress.emitted.drain(..) {
            self.held.push(OutputToken {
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
            let content_ready = self.output_tokens_before(Channel::Content, progress.withheld_bytes);
            let reasoning_ready = self.output_tokens_before(Channel::Reasoning, progress.withheld_reasoning_bytes);
            self.decode(content_ready.min(reasoning_ready), tokens)
        };
        self.held.drain(..ready).collect()
    }

    /// Counts the held tokens that come before the last `bytes` of a channel.
    fn output_tokens_before(&self, channel: Channel, mut bytes: usize) -> usize {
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
        let first = self.output_tokens_before(channel, bytes);
        for output_token in self.held[first..].iter_mut().rev().filter(|output_token| output_token.channel == channel) {
            if output_token.bytes.len() > bytes {
                output_token.bytes.truncate(output_token.bytes.len() - bytes);
            } else {
                bytes -= output_token.bytes.len();
                output_token.channel = Channel::Other;
                output_token.bytes = tokens.bytes(output_token.id).to_vec();
            }
        }
    }

    /// Decodes the first `count` held tokens as if nothing followed them. Returns how many tokens there are up to the
    /// last character boundary. Later tokens can't change the text of those.
    fn decode(&mut self, count: usize, tokens: &TokenBytes) -> usize {
        let mut stream = Utf8Stream::default();
        let mut complete = 0;
        let mut last_shown = None::<usize>;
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
                complete = index + 1;
            }
        }
        if let Some(index) = last_shown {
            self.held[index].text.push_str(stream.finish());
        }
        complete
    }
}
