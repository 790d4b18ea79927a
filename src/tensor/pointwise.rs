//! Functions that a back end applies to each value by itself.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pointwise {
    Scale(f32),
    Sigmoid,
    Silu,
    /// GELU in its tanh form.
    Gelu,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}

/// How a gated MLP joins its gate `g` and its up projection `u`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    #[default]
    Silu,
    Gelu,
    /// `(u + 1) * g * sigmoid(alpha * g)`, with `g` at most `limit`, and `u` within it on both sides.
    ClampedSilu {
        alpha: f32,
        limit: f32,
    },
}

#[derive(Clone, Default, PartialEq)]
pub struct Gating {
    pub activation: Activation,
    /// The biases of the gate and of the up projection.
    pub biases: Option<[Vec<f32>; 2]>,
}
