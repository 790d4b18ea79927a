//! The logits processors that run before temperature. They are plain data for one row, so any device can apply them.

/// The changes to one token's logit, which apply in the order of the fields.
#[derive(Clone, Copy, Debug)]
pub struct Edit {
    pub id: u32,
    /// A bias of minus infinity bans the token.
    pub bias: f32,
    /// The repetition penalty divides a positive logit and multiplies any other. It is `None` for a token that hasn't
    /// occurred.
    pub repetition: Option<f32>,
    /// The amounts that the frequency penalty and the presence penalty subtract.
    pub subtracted: [f32; 2],
}

impl Edit {
    pub(super) fn none(id: u32) -> Self {
        Self { id, bias: -0.0, repetition: None, subtracted: [0.0; 2] }
    }

    pub(super) fn ban(id: u32) -> Self {
        Self { bias: f32::NEG_INFINITY, ..Self::none(id) }
    }

    fn apply(&self, logit: f32) -> f32 {
        let logit = logit + self.bias;
        let Some(penalty) = self.repetition.filter(|_| logit != f32::NEG_INFINITY) else { return logit };
        let scaled = if logit > 0.0 { logit / penalty } else { logit * penalty };
        scaled.clamp(f32::MIN, f32::MAX) - self.subtracted[0] - self.subtracted[1]
    }
}

#[derive(Default)]
pub struct RowEdits {
    /// A bitmask of the allowed ids, in which id 0 is the lowest bit of the first word. It is empty if every id is
    /// allowed.
    pub mask: Vec<u32>,
    /// Each id has at most one edit.
    pub edits: Vec<Edit>,
}

impl RowEdits {
    pub fn is_empty(&self) -> bool {
        self.mask.is_empty() && self.edits.is_empty()
    }

    pub(super) fn masks(&self, id: u32) -> bool {
        self.mask.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 0)
    }

    pub fn apply(&self, logits: &mut [f32]) {
        for (logits, &word) in logits.chunks_mut(32).zip(&self.mask).filter(|(_, word)| **word != u32::MAX) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        self.edits.iter().for_each(|edit| logits[edit.id as usize] = edit.apply(logits[edit.id as usize]));
    }
}
