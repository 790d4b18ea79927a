//! The per-layer parameters of the larger ops.

use crate::tensor::{AttentionMask, RopeLayout};

/// The RoPE frequencies, one for each rotated pair of a head's dimensions.
pub struct RopeTable<Vector> {
    pub frequencies: Vector,
    /// With LongRoPE, these replace `frequencies` for a sequence that is longer than the original context.
    pub long_frequencies: Option<Vector>,
    /// Cosines and sines are multiplied by this.
    pub magnitude: f32,
    pub layout: RopeLayout,
}

impl<Vector> RopeTable<Vector> {
    pub fn long_or_usual(&self) -> &Vector {
        self.long_frequencies.as_ref().unwrap_or(&self.frequencies)
    }
}

pub struct AttentionOp<'a, Vector> {
    /// The layer's index in the page format's `kv` list.
    pub layer: usize,
    /// False for a layer that has only queries, and reads the keys and values of an earlier one.
    pub stores_keys: bool,
    /// `None` means that the pass only stores keys and values. The output is then undefined.
    pub attention_mask: Option<AttentionMask>,
    /// The index of the layer's RoPE table among those passed to `begin_pass`.
    pub rope: Option<usize>,
    /// The weights of the RMS norms over each query head and each key head, which are applied before RoPE.
    pub head_norms: Option<&'a [Vector; 2]>,
    pub epsilon: f32,
    pub score_divisor: f32,
    /// The attention sink of each query head: a score that takes part in the softmax but has no value vector.
    pub sinks: Option<&'a Vector>,
}

/// A causal convolution along each block of rows, with zero padding before the block. Each row adds its own offsets to
/// the weights.
pub struct RowFilter<'a, Vector> {
    /// The layout is `[tap][channel]`. Tap `t` reads the row that is `t` rows earlier.
    pub weights: &'a Vector,
    pub taps: usize,
    /// A row's offsets begin at this column, and have the layout `[tap][group]`.
    pub first_offset: usize,
    /// `group` is the number of channels that share an offset, and `block` is the number of rows in a block.
    pub group: usize,
    pub block: usize,
}

pub struct Expert<Matrix, Vector> {
    pub gate_and_up: Matrix,
    pub down: Matrix,
    pub down_bias: Option<Vector>,
}

/// A mixture-of-experts layer. A row is routed to the experts with its highest scores, and ties go to the lower id. The
/// experts' results are summed in ascending order of id.
pub struct Experts<Matrix, Vector> {
    pub all: Vec<Expert<Matrix, Vector>>,
    pub per_row: usize,
    /// If set, the routing weights are a softmax over the routed experts' scores only. Otherwise it is over all scores.
    pub renormalizes: bool,
    /// An extra factor for each expert's routing weight.
    pub scales: Option<Vector>,
}

/// The small weights of a Gated DeltaNet layer.
pub struct Recurrence<Vector> {
    /// The layer's index in the page format's `recurrent` list.
    pub layer: usize,
    /// The convolution's weights, with the layout `[tap][channel]`.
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
    /// The groups are the same for every linear layer of a pass, and no row is in two groups.
    pub groups: &'a [AdaptedRows<'a, Adapter>],
    /// The index of the linear layer in the network.
    pub product: usize,
}
