//! EAGLE-3 and MTP heads. One layer computes the next hidden state from a token and the previous hidden state.
//!
//! The keys and values of that pair are stored at the token's position, so a page's contents depend only on the tokens
//! up to its end. Position zero has no previous state, and no row attends to it. A draft token's states and keys are
//! written to the slots that the target's rows overwrite in the same step.

use std::ops::Range;

use super::buffers::DrafterStream;
use super::half_layer::HalfLayer;
use super::vocabulary::Tables;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::blocks::{Linear, LinearSpec, Loader, Norm, Output, Pass};
use crate::model::spec::ModelSpec;
use crate::tensor::cache_slot;

pub enum ChainSpec {
    Eagle(EagleSpec),
    Mtp,
}

pub struct EagleSpec {
    pub norms_all_taps: bool,
    pub norms_each_tap: bool,
    /// If this is true, the residual stream starts from the hidden state after its norm.
    pub norms_residual: bool,
    /// If this is true, the next pass receives the hidden state after the final norm.
    pub norms_output: bool,
}

impl ChainSpec {
    pub fn load<B: Backend>(
        &self,
        loader: &mut Loader<B>,
        body: &ModelSpec,
        taps: usize,
        tap_width: usize,
    ) -> Result<ChainNetwork<B>, LoadError> {
        let hidden = body.hidden;
        let norm = &body.final_norm;
        let all = taps * tap_width;
        let fusion = LinearSpec::new("fc".to_owned(), hidden);
        let (inlet, state_norm, norms_output) = match self {
            Self::Mtp => {
                let token_norm = norm.named("pre_fc_norm_embedding").load(loader)?;
                (Inlet::Mtp { token_norm, fusion: fusion.load(loader, 2 * hidden)? }, "pre_fc_norm_hidden", true)
            }
            &Self::Eagle(EagleSpec { norms_all_taps, norms_each_tap, norms_residual, norms_output }) => {
                let mut norms = Vec::new();
                if norms_all_taps {
                    norms.push((norm.named("input_norm"), 0..all));
                }
                if norms_each_tap {
                    for tap in 0..taps {
                        norms.push((norm.named(format!("fc_norm.{tap}")), tap * tap_width..(tap + 1) * tap_width));
                    }
                }
                let mut tap_norms = Vec::new();
                for (norm, columns) in norms {
                    tap_norms.push((norm.load_over(loader, columns.len())?, columns));
                }
                let inlet = Inlet::Eagle { tap_norms, fusion: fusion.load(loader, all)?, norms_residual };
                (inlet, "model.layers.0.hidden_norm", norms_output)
            }
        };
        let [attention, feed_forward] = HalfLayer::load_both(loader, (0, &body.layers[0]), None)?;
        let state_norm = norm.named(state_norm).load(loader)?;
        let final_norm = norm.named("norm").load(loader)?;
        Ok(ChainNetwork { hidden, inlet, state_norm, attention, feed_forward, final_norm, norms_output })
    }
}

enum Inlet<B: Backend> {
    /// `fusion` combines the auxiliary hidden states into one state. Attention reads the token's embedding and that
    /// state, concatenated.
    Eagle { tap_norms: Vec<(Norm<B>, Range<usize>)>, fusion: Linear<B>, norms_residual: bool },
    /// The state is the target's final hidden state. `fusion` projects the token's embedding and that state into the
    /// residual stream.
    Mtp { token_norm: Norm<B>, fusion: Linear<B> },
}

pub struct ChainNetwork<B: Backend> {
    hidden: usize,
    inlet: Inlet<B>,
    state_norm: Norm<B>,
    attention: HalfLayer<B>,
    feed_forward: HalfLayer<B>,
    final_norm: Norm<B>,
    norms_output: bool,
}

impl<B: Backend> ChainNetwork<B> {
    pub(super) fn write_context(
        &self,
        pass: &mut Pass<B>,
        tables: Tables<B>,
        aux_hidden: &mut B::Rows,
        stream: &mut DrafterStream<B::Rows>,
    ) {
        let mut states = &*aux_hidden;
        if let Inlet::Eagle { tap_norms, fusion, .. } = &self.inlet {
            tap_norms.iter().for_each(|(norm, columns)| norm.in_place(pass.backend, aux_hidden, columns.clone()));
            fusion.forward(pass, aux_hidden, Output::Store(&mut stream.residual));
            states = &stream.residual;
        }
        pass.backend.store_states(states, pass.batch, pass.pages);
        self.attend(pass, &tables, stream);
    }

    /// Leaves each row's logits in the stream.
    pub(super) fn draft(&self, pass: &mut Pass<B>, tables: Tables<B>, stream: &mut DrafterStream<B::Rows>) {
        self.attend(pass, &tables, stream);
        self.feed_forward.forward(pass, stream);
        let DrafterStream { residual, normed, logits, .. } = stream;
        self.final_norm.forward(pass.backend, residual, normed);
        pass.backend.store_states(if self.norms_output { normed } else { residual }, pass.batch, pass.pages);
        pass.backend.project(normed, tables.head, logits);
    }

    fn attend(&self, pass: &mut Pass<B>, tables: &Tables<B>, stream: &mut DrafterStream<B::Rows>) {
        let DrafterStream { residual, normed, spare: [states, embedded, pairs], scratch, .. } = &mut *stream;
        let batch = pass.batch;
        let slots_before = batch.segments().iter().flat_map(|segment| {
            let positions = &batch.positions()[segment.rows.clone()];
            positions.iter().map(|position| cache_slot(batch.pages(segment), position.saturating_sub(1)))
        });
        pass.backend.load_states(pass.pages, &Vec::from_iter(slots_before), states);
        pass.backend.embed(tables.embedding, batch.tokens(), embedded);
        let token_norm =
            if let Inlet::Mtp { token_norm, .. } = &self.inlet { token_norm } else { &self.attention.norm };
        for (norm, input, first) in [(token_norm, &*embedded, 0), (&self.state_norm, &*states, self.hidden)] {
            norm.forward(pass.backend, input, normed);
            pass.backend.place_columns(normed, first, 2 * self.hidden, pairs);
        }
        match &self.inlet {
            Inlet::Eagle { norms_residual, .. } => {
                pass.backend.place_columns(if *norms_residual { normed } else { states }, 0, self.hidden, residual);
                self.attention.block.forward(pass, pairs, scratch, Output::AddTo(residual));
            }
            Inlet::Mtp { fusion, .. } => {
                fusion.forward(pass, pairs, Output::Store(residual));
                self.attention.forward(pass, stream);
            }
        }
    }
}
