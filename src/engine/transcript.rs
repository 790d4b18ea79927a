//! Turns one choice's tokens into pieces of text. A token's text and its logprobs are held back together, so the two
//! can't drift apart.

use super::events::{Lane, Piece};
use super::step::Progress;
use crate::text::{TokenBytes, Utf8Stream};

#[derive(Default)]
pub struct Transcript {
    held: Vec<Piece>,
    released: usize,
}

impl Transcript {
    /// Takes the tokens out of `progress`, and returns the pieces that are final.
    pub fn push(&mut self, progress: &mut Progress, tokens: &TokenBytes) -> Vec<Piece> {
        for emitted in progress.emitted.drain(..) {
            self.held.push(Piece {
                id: emitted.id,
                position: self.released + self.held.len(),
                lane: emitted.lane,
                bytes: tokens.bytes(emitted.id)[emitted.hidden_bytes..].to_vec(),
                text: String::new(),
                logprobs: emitted.logprobs,
            });
        }
        let ready = if progress.finish.is_some() {
            self.cut(progress.withheld_bytes, tokens);
            self.decode(self.held.len(), tokens);
            self.held.len()
        } else {
            self.decode(self.pieces_before(progress.withheld_bytes), tokens)
        };
        self.released += ready;
        self.held.drain(..ready).collect()
    }

    /// How many pieces have no part in the content's last `bytes`.
    fn pieces_before(&self, mut bytes: usize) -> usize {
        let mut count = self.held.len();
        while bytes > 0 && count > 0 {
            count -= 1;
            if self.held[count].lane == Lane::Content {
                bytes = bytes.saturating_sub(self.held[count].bytes.len());
            }
        }
        count
    }

    /// Takes the last `bytes` out of the content. A token with nothing left goes to the other lane.
    fn cut(&mut self, mut bytes: usize, tokens: &TokenBytes) {
        let first = self.pieces_before(bytes);
        for piece in self.held[first..].iter_mut().rev().filter(|piece| piece.lane == Lane::Content) {
            if piece.bytes.len() > bytes {
                piece.bytes.truncate(piece.bytes.len() - bytes);
            } else {
                bytes -= piece.bytes.len();
                (piece.lane, piece.bytes) = (Lane::Other, tokens.bytes(piece.id).to_vec());
            }
        }
    }

    /// Gives the first `count` pieces their text as if nothing followed, and returns how many of them end between
    /// characters, and so keep that text whatever follows.
    fn decode(&mut self, count: usize, tokens: &TokenBytes) -> usize {
        let (mut stream, mut settled, mut last_shown) = (Utf8Stream::default(), 0, None);
        for (index, piece) in self.held[..count].iter_mut().enumerate() {
            if piece.lane == Lane::Other {
                piece.text = tokens.label(piece.id);
            } else {
                piece.text = stream.push(&piece.bytes);
                last_shown = Some(index);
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
