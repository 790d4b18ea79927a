//! The buffers that every pass of a drafter reuses.

#[derive(Default)]
pub struct DrafterBuffers<Rows> {
    /// The taps of the target's last pass, side by side.
    pub(super) aux_hidden: Rows,
    pub(super) stream: DrafterStream<Rows>,
    /// It stays empty, since no drafter has inputs for each layer.
    pub(super) layer_inputs: Rows,
}

#[derive(Default)]
pub(super) struct DrafterStream<Rows> {
    pub residual: Rows,
    pub normed: Rows,
    /// These hold nothing between the parts of a pass.
    pub spare: [Rows; 3],
    pub scratch: [Rows; 4],
    /// What the head made of the last pass, and DFlash2's gates for the same rows.
    pub logits: Rows,
    pub gates: Rows,
}
