//! `--dump-logits`: for each choice, a NumPy file with each emitted token's row, and a JSON file that describes it.

use std::fs::{self, OpenOptions};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::data::StepOutput;
use super::executor::ModelExecutor;
use super::sequence::SequenceState;
use crate::backend::{self, Backend};
use crate::engine::output::Failure;
use crate::npy;
use crate::sampling::RowLayout;

const FORMAT_VERSION: u32 = 1;

pub struct LogitDump {
    pub folder: PathBuf,
    pub layout: RowLayout,
}

impl LogitDump {
    /// Writes the rows of the step that the executor just ran. If a sequence's dump can't be written, only that
    /// sequence fails.
    pub fn write_step<B: Backend>(
        &self,
        executor: &mut ModelExecutor<B>,
        output: &mut StepOutput,
    ) -> backend::Result<()> {
        let (logits, states) = executor.host_logits_and_sequences()?;
        for sequence in &mut output.sequences {
            let Ok(progress) = &sequence.result else { continue };
            if progress.emitted.is_empty() {
                continue;
            }
            let first_row = sequence.logit_rows.end - 1 - progress.draft.map_or(0, |draft| draft.tokens);
            let state = &states[&sequence.id];
            let mut rows = Vec::new();
            for row in (first_row..).take(progress.emitted.len()) {
                logits.export_row(row, &mut rows)?;
            }
            if let Err(error) = self.append(state, &rows) {
                sequence.result = Err(Failure::Dump(Arc::new(error)));
            }
        }
        Ok(())
    }

    /// Appends `rows`, the rows of the sequence's last tokens. Both files are valid after each call, so a reply that is
    /// cancelled leaves a readable dump.
    fn append(&self, state: &SequenceState, rows: &[u8]) -> io::Result<()> {
        let SequenceState { request, choice, versions, .. } = state;
        let stem = self.folder.join(format!("{}-{choice}", request.id));
        let (given, emitted) = state.given_and_emitted();
        self.append_rows(&stem.with_extension("npy"), emitted.len(), rows)?;
        let (latest, _) = versions.0.last().expect("the sequence has emitted a token");
        let mut description = json!({
            "format": "verirow-logits",
            "version": FORMAT_VERSION,
            "system_fingerprint": latest.fingerprint_for(request),
            "vocabulary": self.layout.vocabulary(),
            "stride": self.layout.stride(),
            "prompt_token_ids": given,
            "token_ids": emitted,
        });
        if versions.has_other_than(latest, request) {
            let spans = versions.0.iter().map(|(version, tokens)| {
                let fingerprint = version.fingerprint_for(request);
                json!({"version": version.label, "start": tokens.start, "end": tokens.end, "system_fingerprint": fingerprint})
            });
            description["weight_versions"] = spans.collect();
        }
        fs::write(stem.with_extension("json"), description.to_string())
    }

    fn append_rows(&self, path: &Path, total_rows: usize, rows: &[u8]) -> io::Result<()> {
        let stride = self.layout.stride();
        let mut file = OpenOptions::new().create(true).truncate(false).write(true).open(path)?;
        let offset = npy::HEADER_BYTES + total_rows * stride * size_of::<f32>() - rows.len();
        file.seek(SeekFrom::Start(offset as u64))?;
        file.write_all(rows)?;
        file.rewind()?;
        file.write_all(&npy::header("<f4", &[total_rows, stride]))
    }
}
