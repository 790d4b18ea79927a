//! The precision of a back end's matrix multiplications.

/// Both modes are deterministic and batch-invariant. Their results differ, so each has its own fingerprint.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Arithmetic {
    #[default]
    Exact,
    /// Products take 16-bit activations, or 8-bit ones with Q8_0 weights on a CPU
    Fast,
}
