//! Elementwise functions that a back end applies to activations.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pointwise {
    Scale(f32),
    Sigmoid,
    Silu,
    /// GELU in its tanh form.
    Gelu,
    /// GELU as it is defined, with the error function.
    ErfGelu,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
    Clamp {
        low: f32,
        high: f32,
    },
}

/// How a gated MLP combines its gate `g` and its up projection `u`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    #[default]
    Silu,
    Gelu,
    /// `(u + 1) * g * sigmoid(alpha * g)`, where `g` is capped at `limit` and `u` is clamped to `-limit..=limit`.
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
