//! Which stored tensors are a model's embedding and its head.

use super::blocks::table_quantization;
use super::spec::ModelSpec;
use crate::checkpoint::{LoadError, Weights};
use crate::tensor::{Arithmetic, Quantization, StoredTensor};

pub(super) struct Tables<'a> {
    pub embedding: &'a str,
    /// The name of the LM head's tensor, or `None` if the head is tied to the embedding.
    pub head: Option<&'a str>,
}

impl ModelSpec {
    /// Returns the names of the embedding and the LM head. Fine-tunes often train the head while the config still says
    /// that it is tied. Like transformers, we then use the stored head.
    pub(super) fn tables(&self, weights: &Weights) -> Result<Tables<'_>, LoadError> {
        let embedding = self.embedding.as_str();
        let head = self.head.as_str();
        let shape = [self.stride, self.hidden];
        let is_tied = match (weights.has(embedding), weights.has(head)) {
            _ if !self.has_lm_head => true,
            _ if !self.ties_head => false,
            (false, _) => return Ok(Tables { embedding: head, head: None }),
            (true, false) => true,
            (true, true) => have_equal_values(weights.tensor(embedding, &shape)?, weights.tensor(head, &shape)?),
        };
        Ok(Tables { embedding, head: (!is_tied).then_some(head) })
    }

    /// Estimates the memory that `weights` take once they are loaded.
    pub fn loaded_bytes(
        &self,
        weights: &Weights,
        quantization: Option<Quantization>,
        arithmetic: Arithmetic,
    ) -> Result<usize, LoadError> {
        let Tables { embedding, head } = self.tables(weights)?;
        let is_table = |name: &str| {
            name == embedding
                || head == Some(name)
                || self.position_table.as_deref() == Some(name)
                || self.layer_inputs.as_ref().is_some_and(|inputs| inputs.table == name)
        };
        let copy = Some(self.head.as_str()).filter(|name| !is_table(name));
        let quantization_of = |name: &str| if is_table(name) { table_quantization(quantization) } else { quantization };
        Ok(weights.loaded_bytes(quantization_of, arithmetic, copy))
    }
}

fn have_equal_values(first: StoredTensor, second: StoredTensor) -> bool {
    if first.encoding == second.encoding && first.bytes() == second.bytes() {
        return true;
    }
    let mut of_first = vec![0.0; first.columns];
    let mut of_second = vec![0.0; first.columns];
    (0..first.rows).all(|row| {
        first.read_row(row, &mut of_first);
        second.read_row(row, &mut of_second);
        of_first == of_second
    })
}
