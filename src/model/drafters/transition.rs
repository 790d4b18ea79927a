//! Lets a block's row take note of the token before it, which the block's pass couldn't know.

use super::buffers::DrafterStream;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::blocks::{Linear, LinearSpec, Loader};
use crate::tensor::Pointwise;

pub enum TransitionSpec {
    /// DSpark's logits gain a low-rank table's row for the token before.
    Markov { rank: usize },
    /// DFlash2 also gates that by the row's state, and chooses among the best `candidates` of the plain logits.
    Selector { rank: usize, candidates: usize },
}

impl TransitionSpec {
    pub fn load<B: Backend>(
        &self,
        loader: &mut Loader<B>,
        ids: usize,
        head_rows: usize,
    ) -> Result<Transition<B>, LoadError> {
        let (rank, [predecessors, successors], candidates) = match *self {
            Self::Markov { rank } => (rank, ["markov_head.markov_w1.weight", "markov_head.markov_w2.weight"], None),
            Self::Selector { rank, candidates } => (
                rank,
                ["candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"],
                Some(candidates),
            ),
        };
        let gate = LinearSpec::new("candidate_selector.hidden_projection".to_owned(), rank);
        Ok(Transition {
            rank,
            predecessors: loader.table(predecessors, ids, rank)?,
            successors: loader.table(successors, head_rows, rank)?,
            gate: candidates.map(|_| gate.load(loader, loader.hidden)).transpose()?,
            candidates,
        })
    }
}

pub struct Transition<B: Backend> {
    rank: usize,
    predecessors: B::Matrix,
    successors: B::Matrix,
    pub gate: Option<Linear<B>>,
    pub candidates: Option<usize>,
}

impl<B: Backend> Transition<B> {
    /// Adds to the logits in the stream's `residual`, which are those of `rows` in its `logits`.
    pub(super) fn add(&self, backend: &mut B, rows: &[usize], previous: &[u32], stream: &mut DrafterStream<B::Rows>) {
        let DrafterStream { residual: logits, spare: [codes, own_gates, _], gates, .. } = stream;
        backend.embed(&self.predecessors, previous, codes);
        if self.gate.is_some() {
            backend.select_rows(gates, rows, own_gates);
            backend.multiply_rows(codes, own_gates, 0..self.rank, Pointwise::Scale(1.0));
        }
        backend.project_onto(codes, &self.successors, logits);
    }
}
