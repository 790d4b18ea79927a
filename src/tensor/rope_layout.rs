//! How RoPE turns the rows of an image.

/// The default is the RoPE of text, which every device has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RopeLayout {
    /// For each pair, the axis of a row's coordinates by which it turns. If the list is empty, all turn by the position.
    pub axes: Vec<usize>,
    /// If this is true, dimensions are paired within each half of a head, and not across the two halves.
    pub pairs_within_halves: bool,
}
