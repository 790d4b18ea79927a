//! How closely a back end's products follow f32.

/// Either keeps every promise of the same bits, under a fingerprint of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Arithmetic {
    #[default]
    Exact,
    /// Activations are rounded to 16 bits for each product; only on a GPU
    Fast,
}
