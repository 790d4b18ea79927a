//! Teacher-forces a corpus through a reference and a candidate model, and reports how far apart they are.

mod corpus;
mod local;
mod output;
mod page;
mod passages;
mod plots;
mod remote;
mod summary;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

pub use corpus::{Corpus, InputFormat};
use local::LocalModel;
use output::Output;
pub use remote::RemoteModel;
use summary::{Setup, Summary};

use crate::backend::{Divergence, DivergenceScratch};
use crate::engine::{EngineBuilder, ModelInfo};
use crate::model::Precision;
use crate::progress::Progress;

pub type Error = Box<dyn std::error::Error>;

pub enum Candidate<Local> {
    Local(Box<Local>),
    Remote(RemoteModel),
}

impl Candidate<EngineBuilder> {
    fn context(&self) -> usize {
        match self {
            Self::Local(model) => model.info.capacity.max_model_len,
            Self::Remote(model) => model.context,
        }
    }
}

fn local_name(ModelInfo { source, precision, .. }: &ModelInfo) -> String {
    if *precision == Precision::default() { source.clone() } else { format!("{source} ({})", precision.label()) }
}

fn check_generates(model: &ModelInfo) -> Result<(), Error> {
    if model.tasks_with(None).generates {
        return Ok(());
    }
    Err(format!("{} is a classifier or an embedding model, and has no logprobs to compare", model.source).into())
}

/// Starts the local models' engines, with a step size that both have room for.
fn start(reference: EngineBuilder, candidate: Candidate<EngineBuilder>) -> (LocalModel, Candidate<LocalModel>) {
    let rows = reference.info.prompt_tile_rows;
    match candidate {
        Candidate::Local(model) => {
            let rows = rows.min(model.info.prompt_tile_rows);
            (LocalModel::new(reference, rows), Candidate::Local(Box::new(LocalModel::new(*model, rows))))
        }
        Candidate::Remote(model) => (LocalModel::new(reference, rows), Candidate::Remote(model)),
    }
}

/// Runs the comparison, and writes its three files into `folder`. Memory use depends on the longest line, not on the
/// number of lines.
pub fn run(
    reference: EngineBuilder,
    candidate: Candidate<EngineBuilder>,
    corpus: &Corpus,
    window: Option<usize>,
    folder: &Path,
) -> Result<Summary, Error> {
    check_generates(&reference.info)?;
    if let Candidate::Local(model) = &candidate {
        check_generates(&model.info)?;
    }
    let context = reference.info.capacity.max_model_len.min(candidate.context());
    let window = window.unwrap_or(context);
    if window > context {
        return Err(format!("--window {window} is more than the {context} tokens that both models take").into());
    }
    let (candidate_name, kl_top_k) = match &candidate {
        Candidate::Local(model) => (local_name(&model.info), None),
        Candidate::Remote(model) => (model.name(), Some(model.top_k)),
    };
    if let Candidate::Local(model) = &candidate
        && !model.info.tokenizer.bytes().agrees_with(reference.info.tokenizer.bytes())
    {
        return Err(format!("{} and {candidate_name} have different tokenizers", reference.info.source).into());
    }

    let mut total = 0;
    for text in corpus.texts()? {
        total += corpus.tokenize(&text?, &reference.info)?.len().saturating_sub(1);
    }
    if total == 0 {
        return Err(corpus.file.error("no text has the two tokens that it takes to score one"));
    }
    let setup = Setup { reference: reference.info.source.clone(), candidate: candidate_name, window, kl_top_k };
    let mut output = Output::create(folder, setup, reference.info.tokenizer.bytes().clone())?;
    let (mut reference, mut candidate) = start(reference, candidate);
    let info = Arc::clone(reference.0.info());
    let progress = Progress::of_tokens("comparing", total as u64);
    let mut done = 0;
    for text in corpus.texts()? {
        let text = text?;
        let tokens = corpus.tokenize(&text, &info)?;
        // Windows overlap by one token, so that each token but the text's first is scored once.
        for start in (0..tokens.len().saturating_sub(1)).step_by(window - 1) {
            let part = &tokens[start..tokens.len().min(start + window)];
            let each = |index: usize, divergence| {
                done += 1;
                progress.advance_to(done);
                output.push(text.line, &tokens, start + index, divergence)
            };
            compare_window(&mut reference, &mut candidate, part, each)
                .map_err(|cause| corpus.file.line_error(text.line, cause))?;
        }
    }
    output.finish()
}

/// Scores `tokens` with both models, and calls `each` with the index and divergence of every token but the first.
fn compare_window(
    reference: &mut LocalModel,
    candidate: &mut Candidate<LocalModel>,
    tokens: &[u32],
    mut each: impl FnMut(usize, Divergence) -> Result<(), Error>,
) -> Result<(), Error> {
    // The last token is only predicted, so it isn't fed to the model.
    let fed = &tokens[..tokens.len() - 1];
    let listed = match candidate {
        Candidate::Local(_) => Vec::new(),
        Candidate::Remote(model) => model.score(tokens)?,
    };
    // LongRoPE's frequencies depend on the sequence length, so positions within the original context are scored in a
    // separate pass that ends there.
    let of_candidate = if let Candidate::Local(model) = candidate { model.0.info().short_rope_tokens } else { None };
    let short_ends = [reference.0.info().short_rope_tokens, of_candidate].into_iter().flatten();
    let pass_ends: BTreeSet<usize> = short_ends.filter(|&end| end < fed.len()).chain([fed.len()]).collect();
    let scratch = &mut DivergenceScratch::default();
    let mut scored = 0;
    for end in pass_ends {
        reference.submit(&fed[..end])?;
        if let Candidate::Local(model) = candidate {
            model.submit(&fed[..end])?;
        }
        let mut positions = 0..0;
        while let Some((rows, ours)) = reference.next_rows()? {
            positions = positions.end..positions.end + rows;
            let theirs = match candidate {
                Candidate::Local(model) => {
                    let step = model.next_rows()?.filter(|&(their_rows, _)| their_rows == rows);
                    Some(step.expect("both engines take steps of one size").1)
                }
                Candidate::Remote(_) => None,
            };
            for (row, position) in positions.clone().enumerate().filter(|&(_, position)| position >= scored) {
                let reference = ours.row(row)?;
                let next = tokens[position + 1];
                let divergence = match theirs {
                    Some(theirs) => Divergence::exact(reference, theirs.row(row)?, next, scratch),
                    None => Divergence::bounded(reference, &listed[position], next, scratch),
                };
                each(position + 1, divergence)?;
            }
        }
        scored = end;
    }
    Ok(())
}
