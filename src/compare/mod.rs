//! Teacher-forces a corpus through a reference and a candidate model, and reports how far apart they are.

mod corpus;
mod local;
mod output;
mod page;
mod passages;
mod plots;
mod remote;
mod summary;

use std::path::Path;

pub use corpus::{Corpus, InputFormat};
pub use local::LocalModel;
use output::Output;
pub use remote::RemoteModel;
use summary::{Setup, Summary};

use crate::backend::Backend;
use crate::progress::Progress;
use crate::sampling::{Divergence, DivergenceScratch};

pub type Error = Box<dyn std::error::Error>;

pub enum Candidate<B: Backend> {
    Local(Box<LocalModel<B>>),
    Remote(RemoteModel),
}

impl<B: Backend> Candidate<B> {
    fn context(&self) -> usize {
        match self {
            Self::Local(model) => model.card.capacity.max_model_len,
            Self::Remote(model) => model.context,
        }
    }
}

/// Writes its three files into `folder`. Memory depends on the longest line, not on the number of lines.
pub fn run<B: Backend>(
    mut reference: LocalModel<B>,
    mut candidate: Candidate<B>,
    corpus: &Corpus,
    window: Option<usize>,
    folder: &Path,
) -> Result<Summary, Error> {
    let context = reference.card.capacity.max_model_len.min(candidate.context());
    let window = window.unwrap_or(context);
    if window > context {
        return Err(format!("--window {window} is more than the {context} tokens that both models take").into());
    }
    let (candidate_name, kl_top_k) = match &candidate {
        Candidate::Local(model) => (model.name(), None),
        Candidate::Remote(model) => (model.name(), Some(model.top_k)),
    };
    if let Candidate::Local(model) = &candidate
        && !model.card.tokenizer.bytes().agrees_with(reference.card.tokenizer.bytes())
    {
        return Err(format!("{} and {candidate_name} have different tokenizers", reference.card.source).into());
    }

    let mut total = 0;
    for text in corpus.texts()? {
        total += corpus.tokenize(&text?, &reference.card)?.len().saturating_sub(1);
    }
    if total == 0 {
        return Err(corpus.error("no text has the two tokens that it takes to score one"));
    }
    let setup = Setup { reference: reference.card.source.clone(), candidate: candidate_name, window, kl_top_k };
    let mut output = Output::create(folder, setup, reference.card.tokenizer.bytes().clone())?;
    let (progress, mut done) = (Progress::of_tokens("comparing", total as u64), 0);
    for text in corpus.texts()? {
        let text = text?;
        let tokens = corpus.tokenize(&text, &reference.card)?;
        // Windows overlap by one token, so that each token but the text's first is scored once.
        for start in (0..tokens.len().saturating_sub(1)).step_by(window - 1) {
            let part = &tokens[start..tokens.len().min(start + window)];
            let each = |index: usize, divergence| {
                done += 1;
                progress.advance_to(done);
                output.push(text.line, &tokens, start + index, divergence)
            };
            compare_window(&mut reference, &mut candidate, part, each)
                .map_err(|cause| corpus.line_error(text.line, cause))?;
        }
    }
    output.finish()
}

/// Calls `each` with the index of every token but the first.
fn compare_window<B: Backend>(
    reference: &mut LocalModel<B>,
    candidate: &mut Candidate<B>,
    tokens: &[u32],
    mut each: impl FnMut(usize, Divergence) -> Result<(), Error>,
) -> Result<(), Error> {
    let (listed, tile) = match candidate {
        Candidate::Local(model) => (Vec::new(), reference.tile_rows().min(model.tile_rows())),
        Candidate::Remote(model) => (model.score(tokens)?, reference.tile_rows()),
    };
    let scratch = &mut DivergenceScratch::default();
    for start in (0..tokens.len() - 1).step_by(tile) {
        let positions = start..(tokens.len() - 1).min(start + tile);
        let ours = reference.feed(tokens, positions.clone())?;
        let theirs = match candidate {
            Candidate::Local(model) => Some(model.feed(tokens, positions.clone())?),
            Candidate::Remote(_) => None,
        };
        for (row, position) in positions.enumerate() {
            let (reference, next) = (ours.row(row)?, tokens[position + 1]);
            let divergence = match theirs {
                Some(theirs) => Divergence::exact(reference, theirs.row(row)?, next, scratch),
                None => Divergence::bounded(reference, &listed[position], next, scratch),
            };
            each(position + 1, divergence)?;
        }
    }
    Ok(())
}
