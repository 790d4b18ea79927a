//! The processors that come before temperature, as plain data for one row, so that any device can apply them.

/// What happens to one token's logit, in the order of the fields.
#[derive(Clone, Copy, Debug)]
pub struct Edit {
    pub id: u32,
    /// Minus infinity bans it.
    pub bias: f32,
    /// Divides a positive logit and multiplies any other. None for a token that hasn't occurred.
    pub repetition: Option<f32>,
    /// For frequency and for presence.
    pub subtracted: [f32; 2],
}

impl Edit {
    pub(super) fn none(id: u32) -> Self {
        Self { id, bias: -0.0, repetition: None, subtracted: [0.0; 2] }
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
    /// A bit for each id, set if it is allowed, from the lowest bit of the first word. Empty if all are.
    pub mask: Vec<u32>,
    /// At most one for each id.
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
