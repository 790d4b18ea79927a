//! Adjusts a block drafter's logits for the preceding draft token, which is not yet known during the block's forward
//! pass.

use super::buffers::DrafterStream;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::blocks::{Linear, LinearSpec, Loader};
use crate::tensor::Pointwise;

pub enum TransitionSpec {
    /// DSpark adds the previous token's row of a low-rank table to the logits.
    Markov { rank: usize },
    /// DFlash2 also gates that term by the row's hidden state. It chooses among the top `candidates` tokens of the
    /// unadjusted logits.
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
    /// Adds the transition term to `stream.residual`, which must hold the given `rows` of `stream.logits`.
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
