//! Which positions a row of attention sees.

use std::ops::Range;

use super::batch::Segment;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Span {
    /// A row sees the positions up to its own.
    #[default]
    Causal,
    /// The same without position zero, in a drafter that pairs each token with the state before it. As in
    /// training, its window stays where it was for the first draft, so it grows by each later one.
    AfterFirst,
    /// A segment is a block of drafts. An anchored window ends where the block begins, and the block is seen whole.
    Block { is_causal: bool, is_anchored: bool },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttentionMask {
    /// A row sees only positions that are less than this far from its own.
    pub window: usize,
    pub span: Span,
}

impl AttentionMask {
    pub const fn causal(window: usize) -> Self {
        Self { window, span: Span::Causal }
    }

    /// Returns what a segment's `row` sees. Neither end falls from one row to the next.
    pub fn seen(self, segment: &Segment, row: usize) -> Range<usize> {
        let first = segment.first_position;
        let position = segment.first_position + row;
        let behind = (position + 1).saturating_sub(self.window)..position + 1;
        let last = first + segment.rows.len();
        match self.span {
            Span::Causal | Span::Block { is_causal: true, is_anchored: false } => behind,
            Span::AfterFirst => behind.start.saturating_sub(segment.drafts_before).max(1)..behind.end,
            Span::Block { is_causal, is_anchored: true } => {
                first.saturating_sub(self.window)..if is_causal { behind.end } else { last }
            }
            Span::Block { .. } => behind.start..last.min(position.saturating_add(self.window)),
        }
    }
}
