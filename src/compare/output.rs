//! Collects each token's result, and writes `tokens.jsonl`, `summary.json` and `report.html`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::passages::{Passages, ShownToken};
use super::summary::{Setup, Summary, Tally};
use super::{Error, page};
use crate::backend::Divergence;
use crate::text::{TokenBytes, Utf8Stream};

const FILES: [&str; 3] = ["tokens.jsonl", "summary.json", "report.html"];

pub struct Output {
    folder: PathBuf,
    setup: Setup,
    token_bytes: Arc<TokenBytes>,
    records: BufWriter<File>,
    tally: Tally,
    passages: Passages,
    text: Utf8Stream,
}

/// Returns the temporary path of an output file. Files take their real names only once all are whole, so a run that
/// fails leaves an earlier run's results as they were.
fn unfinished(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.partial"))
}

fn in_folder(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |error| format!("could not write to {}: {error}", folder.display()).into()
}

impl Output {
    pub fn create(folder: &Path, setup: Setup, token_bytes: Arc<TokenBytes>) -> Result<Self, Error> {
        let file = fs::create_dir_all(folder).and_then(|()| File::create(unfinished(folder, FILES[0])));
        Ok(Self {
            records: BufWriter::new(file.map_err(in_folder(folder))?),
            folder: folder.to_owned(),
            setup,
            token_bytes,
            tally: Tally::default(),
            passages: Passages::default(),
            text: Utf8Stream::default(),
        })
    }

    /// Records the result for `tokens[position]` of the text on `line`. A text's positions must come in order from 1.
    pub fn push(&mut self, line: usize, tokens: &[u32], position: usize, divergence: Divergence) -> Result<(), Error> {
        if position == 1 {
            self.text.finish();
            let text = self.text.push(self.token_bytes.bytes(tokens[0]));
            self.passages.push(line, 0, ShownToken { text, divergence: None });
        }
        let id = tokens[position];
        let Divergence { kl, logprobs, best_ids, margin } = divergence;
        let text = self.text.push(self.token_bytes.bytes(id));
        self.passages.push(line, position, ShownToken { text, divergence: Some(divergence) });
        self.tally.push(divergence);
        let record = json!({
            "line": line,
            "position": position,
            "token_id": id,
            "token": self.token_bytes.label(id),
            "kl": kl,
            "kl_is_lower_bound": self.setup.kl_top_k.is_some(),
            "reference_logprob": logprobs[0],
            "candidate_logprob": logprobs[1],
            "logprob_difference": logprobs[1] - logprobs[0],
            "reference_top1": best_ids[0],
            "candidate_top1": best_ids[1],
            "top1_agrees": best_ids[0] == best_ids[1],
            "margin": margin,
        });
        writeln!(self.records, "{record}").map_err(in_folder(&self.folder))
    }

    pub fn finish(mut self) -> Result<Summary, Error> {
        self.passages.trim();
        let folder = &self.folder;
        let summary = self.tally.summary(self.setup);
        let page = page::render(&summary, &self.tally.kl, &self.passages, &self.token_bytes)?;
        let mut write = || {
            self.records.flush()?;
            fs::write(unfinished(folder, FILES[1]), serde_json::to_string_pretty(&summary)? + "\n")?;
            fs::write(unfinished(folder, FILES[2]), &page)?;
            FILES.iter().try_for_each(|name| fs::rename(unfinished(folder, name), folder.join(name)))
        };
        write().map_err(in_folder(folder))?;
        Ok(summary)
    }
}
