//! Compares results, and says where the first difference is.

use crate::backend::{BackendError, Result};

pub const NAME: &str = "the start-up check";

pub fn failure(cause: &str) -> BackendError {
    BackendError::Device(format!("{NAME} failed, so nothing is served (see --cuda-kernels): {cause}"))
}

/// Rows that the device computed.
pub struct Output {
    /// The kernels that computed them, and from what.
    pub origin: String,
    pub width: usize,
    pub values: Vec<f32>,
}

impl Output {
    /// Requires each value to be within `tolerance` of the wanted one, relative to the sum of that value's size and
    /// the root mean square of all. A sum's error doesn't shrink when its terms happen to cancel.
    pub fn require_near(&self, wanted: &[f64], tolerance: f64, reference: &str) -> Result<()> {
        assert_eq!(self.values.len(), wanted.len());
        let typical = (wanted.iter().map(|value| value * value).sum::<f64>() / wanted.len() as f64).sqrt();
        let mut worst = 0.0_f64;
        for (index, (&found, &wanted)) in self.values.iter().zip(wanted).enumerate() {
            let error = (f64::from(found) - wanted).abs() / (wanted.abs() + typical);
            if error.is_nan() || error > tolerance {
                return Err(self.difference(index, &format!("{reference} gives {}", wanted as f32)));
            }
            worst = worst.max(error);
        }
        tracing::debug!("{}: within {worst:.1e} of {reference}", self.origin);
        Ok(())
    }

    /// Requires the same bits as `wanted`, as far as both go.
    pub fn require_same(&self, wanted: &[f32], reference: &str) -> Result<()> {
        match self.values.iter().zip(wanted).position(|(found, wanted)| found.to_bits() != wanted.to_bits()) {
            Some(index) => Err(self.difference(index, &format!("{reference} gives other bits, {}", wanted[index]))),
            None => Ok(()),
        }
    }

    fn difference(&self, index: usize, expectation: &str) -> BackendError {
        let row = index / self.width;
        let column = index % self.width;
        let found = self.values[index];
        failure(&format!("{} gives {found} at row {row}, column {column}, where {expectation}", self.origin))
    }
}
