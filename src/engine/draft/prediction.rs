//! Drafts from a predicted output, which is the client's guess at the reply.

use std::sync::Arc;

use super::drafter::{DraftJob, DraftRequest, DraftTarget, Drafter, Owner};
use crate::backend;
use crate::engine::ids::SequenceId;

/// After a mismatch, the position in the prediction is found again by matching up to this many of the reply's last
/// tokens.
const LONGEST_MATCH: usize = 16;
/// A client's guess is trusted from the start as if this many tokens had matched.
const FIRST_RUN: usize = 2;

/// A predicted output, with the position in it that the reply has reached.
pub struct Prediction {
    tokens: Arc<[u32]>,
    next: usize,
    /// The number of tokens before `next` that match the end of the reply.
    run: usize,
    /// The end of the last match that was too long to be a coincidence. The search after a mismatch starts here.
    anchor: usize,
    /// The number of the reply's tokens that were predicted correctly.
    accepted: usize,
}

impl Prediction {
    pub fn new(tokens: Arc<[u32]>) -> Self {
        Self { tokens, next: 0, run: FIRST_RUN, anchor: 0, accepted: 0 }
    }

    /// Moves past the last token of `reply`.
    pub fn follow(&mut self, reply: &[u32]) {
        if self.tokens.get(self.next) == reply.last() {
            self.next += 1;
            self.run += 1;
            self.accepted += 1;
            if self.run > FIRST_RUN {
                self.anchor = self.next;
            }
            return;
        }
        let matched = |end: usize| {
            let pairs = self.tokens[..end].iter().rev().zip(reply.iter().rev()).take(LONGEST_MATCH);
            pairs.take_while(|(predicted, found)| predicted == found).count()
        };
        // Among equally long matches, the first one after the anchor wins. If nothing matches, the reply is inserting
        // text, and we wait at the anchor.
        let places = (self.anchor..=self.tokens.len()).chain(0..self.anchor).rev();
        (self.next, self.run) = places.map(|end| (end, matched(end))).max_by_key(|&(_, run)| run).unwrap_or_default();
    }

    /// Returns the numbers of accepted and rejected prediction tokens.
    pub fn outcome(&self) -> [usize; 2] {
        let accepted = self.accepted.min(self.tokens.len());
        [accepted, self.tokens.len() - accepted]
    }

    fn rest(&self) -> &[u32] {
        &self.tokens[self.next..]
    }
}

pub struct PredictionDrafter;

impl<Target: DraftTarget> Drafter<Target> for PredictionDrafter {
    fn name(&self) -> &'static str {
        "prediction"
    }

    fn backlog(&mut self, _: &mut Target, request: &DraftRequest) -> Option<usize> {
        request.prediction.filter(|prediction| !prediction.rest().is_empty()).map(|_| 0)
    }

    fn extend(&mut self, _: &mut Target, jobs: &mut [DraftJob]) -> backend::Result<usize> {
        for DraftJob { request, draft, .. } in jobs {
            let prediction = request.prediction.expect("only such a request has a backlog");
            for (&token, run) in prediction.rest().iter().take(request.room).zip(prediction.run..) {
                draft.push(token, 1.0 - 0.9 / (1.0 + (run * run) as f32 / 2.0).min(100.0));
            }
            draft.is_closed = true;
        }
        Ok(0)
    }

    fn forget(&mut self, _: SequenceId, _: Option<(Owner, &[u32])>) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the reply with a dot for each character that wasn't foreseen.
    fn foreseen(predicted: &str, reply: &str) -> String {
        let ids = |text: &str| Vec::from_iter(text.chars().map(u32::from));
        let mut prediction = Prediction::new(ids(predicted).into());
        let tokens = ids(reply);
        let mark = |(index, letter): (usize, char)| {
            let is_next = prediction.rest().first() == Some(&tokens[index]);
            prediction.follow(&tokens[..=index]);
            if is_next { letter } else { '.' }
        };
        reply.chars().enumerate().map(mark).collect()
    }

    #[test]
    fn the_place_is_found_after_each_kind_of_edit() {
        assert_eq!(foreseen("abcdefgh", "abcXYZdefgh"), "abc...defgh");
        assert_eq!(foreseen("abcdefgh", "abcXYfgh"), "abc...gh");
        assert_eq!(foreseen("abcdefgh", "abcfgh"), "abc.gh");
        assert_eq!(foreseen("abcdefgh", "efghabcd"), ".fgh.bcd");
        assert_eq!(foreseen("", "ab"), "..");
    }

    #[test]
    fn a_repeated_token_leads_to_its_next_occurrence() {
        assert_eq!(foreseen("a=1;b=2;c=3;", "a=1;X=2;c=3;"), "a=1;..2;c=3;");
    }
}
