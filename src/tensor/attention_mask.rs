//! The positions that a query row attends to.

use std::ops::Range;

use super::batch::Segment;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Span {
    /// A row attends to the positions up to and including its own.
    #[default]
    Causal,
    /// Causal attention, except that a row in one of its segment's `bidirectional` ranges sees to that range's end.
    CausalExceptImages,
    /// Causal attention without position zero, for a drafter that pairs each token with the previous hidden state. As
    /// in training, the sliding window starts where it did for the first draft token, so it grows by one with each
    /// later draft token.
    AfterFirst,
    /// The segment is one block of draft tokens. If `is_anchored` is set, the sliding window is measured back from the
    /// block's start, and never hides a position inside the block.
    Block { is_causal: bool, is_anchored: bool },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttentionMask {
    /// The size of the sliding window. A row attends only to positions that are less than this far from its own.
    pub window: usize,
    pub span: Span,
}

impl AttentionMask {
    pub const fn causal(window: usize) -> Self {
        Self { window, span: Span::Causal }
    }

    /// Returns the positions that `row` of the segment attends to. The range's start and end never decrease from row to
    /// row.
    pub fn seen(self, segment: &Segment, row: usize) -> Range<usize> {
        let first = segment.first_position;
        let position = segment.first_position + row;
        let behind = (position + 1).saturating_sub(self.window)..position + 1;
        let last = first + segment.rows.len();
        match self.span {
            Span::Causal | Span::Block { is_causal: true, is_anchored: false } => behind,
            Span::CausalExceptImages => {
                let image = segment.bidirectional.iter().find(|positions| positions.contains(&position));
                behind.start..image.map_or(behind.end, |positions| positions.end)
            }
            Span::AfterFirst => behind.start.saturating_sub(segment.drafts_before).max(1)..behind.end,
            Span::Block { is_causal, is_anchored: true } => {
                first.saturating_sub(self.window)..if is_causal { behind.end } else { last }
            }
            Span::Block { .. } => behind.start..last.min(position.saturating_add(self.window)),
        }
    }
}
