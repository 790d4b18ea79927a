//! The buffers that every pass of a drafter reuses.

#[derive(Default)]
pub struct DrafterBuffers<Rows> {
    /// The auxiliary hidden states from the target's last pass, concatenated in each row.
    pub(super) aux_hidden: Rows,
    pub(super) stream: DrafterStream<Rows>,
    /// This buffer stays empty, because no drafter has per-layer embeddings.
    pub(super) layer_inputs: Rows,
}

#[derive(Default)]
pub(super) struct DrafterStream<Rows> {
    pub residual: Rows,
    pub normed: Rows,
    /// Temporary buffers, which hold nothing from one part of a pass to the next.
    pub spare: [Rows; 3],
    pub scratch: [Rows; 4],
    /// The LM head's output in the last pass.
    pub logits: Rows,
    /// DFlash2's gates for the rows of `logits`.
    pub gates: Rows,
}
