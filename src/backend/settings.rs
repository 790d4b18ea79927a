//! What the larger ops are told about their layer.

use crate::tensor::AttentionMask;

/// The frequencies of the pairs of a head's dimensions that turn.
pub struct RopeTable<Vector> {
    pub frequencies: Vector,
    /// With LongRoPE, these take their place in the rows of a sequence that is past the original context.
    pub long_frequencies: Option<Vector>,
    /// Cosines and sines are multiplied by this.
    pub magnitude: f32,
}

impl<Vector> RopeTable<Vector> {
    pub fn long_or_usual(&self) -> &Vector {
        self.long_frequencies.as_ref().unwrap_or(&self.frequencies)
    }
}

pub struct AttentionOp<'a, Vector> {
    /// The index of the layer's keys and values in the pages' format.
    pub layer: usize,
    /// False for a layer that has only queries, and reads the keys and values of an earlier one.
    pub stores_keys: bool,
    /// It is `None` if the pass only stores keys and values. The output then means nothing.
    pub attention_mask: Option<AttentionMask>,
    /// The index of the layer's table among those that the pass began with.
    pub rope: Option<usize>,
    /// The weights of a norm over each query head and each key head, before the rotation.
    pub head_norms: Option<&'a [Vector; 2]>,
    pub epsilon: f32,
    pub score_divisor: f32,
    /// For each query head, a score that takes part in the softmax and has no value.
    pub sinks: Option<&'a Vector>,
}

/// A convolution along each block of rows, with zeros before the block. Each row adds to the weights offsets of its own.
pub struct RowFilter<'a, Vector> {
    /// As `[tap][channel]`. Tap `t` reads the row that is `t` places earlier.
    pub weights: &'a Vector,
    pub taps: usize,
    /// A row's offsets begin at this column, as `[tap][group]`.
    pub first_offset: usize,
    /// The channels in a group, and the rows in a block.
    pub group: usize,
    pub block: usize,
}

pub struct Expert<Matrix, Vector> {
    pub gate_and_up: Matrix,
    pub down: Matrix,
    pub down_bias: Option<Vector>,
}

/// A row's experts are those with its best scores, ties going to the lower id. They are added in rising order of id.
pub struct Experts<Matrix, Vector> {
    pub all: Vec<Expert<Matrix, Vector>>,
    pub per_row: usize,
    /// The weights are a softmax over the chosen experts' scores, or else over all.
    pub renormalizes: bool,
    /// A further factor for each expert's weight.
    pub scales: Option<Vector>,
}

/// The small weights of a Gated DeltaNet layer.
pub struct Recurrence<Vector> {
    /// The index of the layer's state in the pages' format.
    pub layer: usize,
    /// As `[tap][channel]`.
    pub convolution: Vector,
    /// A head's state decays by `exp(rate * softplus(input + bias))` in each row.
    pub decay_rates: Vector,
    pub decay_biases: Vector,
}

/// The rows of a pass that use one adapter.
pub struct AdaptedRows<'a, Adapter> {
    pub adapter: &'a Adapter,
    pub rows: &'a [usize],
}

pub struct Adaptation<'a, Adapter> {
    /// These are the same for all products of a pass, and have no row in common.
    pub groups: &'a [AdaptedRows<'a, Adapter>],
    /// The product's index among the network's.
    pub product: usize,
}
