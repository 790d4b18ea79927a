//! How closely a back end's products follow f32.

/// Either keeps every promise of the same bits, under a fingerprint of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Arithmetic {
    #[default]
    Exact,
    /// Products take 16-bit activations, or 8-bit ones with Q8_0 weights on a CPU
    Fast,
}
