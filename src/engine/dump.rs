//! `--dump-logits`: for each choice, a NumPy file with each emitted token's row, and a JSON file that describes it.

use std::fs::{self, OpenOptions};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::output::Failure;
use super::step::{Executor, StepOutput};
use crate::backend::{self, Backend};
use crate::sampling::RowLayout;

const FORMAT_VERSION: u32 = 1;
/// The header has a fixed size, so that its row count can be rewritten in place.
const HEADER_BYTES: usize = 128;

pub struct LogitDump {
    pub folder: PathBuf,
    pub layout: RowLayout,
    pub fingerprint: String,
}

impl LogitDump {
    /// Writes the rows of the step that the executor just ran. If a sequence's dump can't be written, only that
    /// sequence fails.
    pub fn write_step<B: Backend>(&self, executor: &mut Executor<B>, output: &mut StepOutput) -> backend::Result<()> {
        let (logits, states) = executor.host_logits_and_sequences()?;
        for sequence in &mut output.sequences {
            let Ok(progress) = &sequence.result else { continue };
            if progress.emitted.is_empty() {
                continue;
            }
            let first_row = sequence.logit_rows.end - 1 - progress.draft.map_or(0, |draft| draft.tokens);
            let (state, mut rows) = (&states[&sequence.id], Vec::new());
            (first_row..).take(progress.emitted.len()).try_for_each(|row| logits.export_row(row, &mut rows))?;
            let name = format!("{}-{}", state.request.id, state.choice);
            if let Err(error) = self.append(&name, state.request.prompt_of(state.choice), state.reply(), &rows) {
                sequence.result = Err(Failure::Dump(Arc::new(error)));
            }
        }
        Ok(())
    }

    /// Appends `rows`, the rows of the last tokens of `generated`. Both files are valid after each call, so a reply
    /// that is cancelled leaves a readable dump.
    fn append(&self, name: &str, prompt: &[u32], generated: &[u32], rows: &[u8]) -> io::Result<()> {
        let stem = self.folder.join(name);
        self.append_rows(&stem.with_extension("npy"), generated.len(), rows)?;
        let description = json!({
            "format": "verirow-logits",
            "version": FORMAT_VERSION,
            "system_fingerprint": self.fingerprint,
            "vocabulary": self.layout.vocabulary(),
            "stride": self.layout.stride(),
            "prompt_token_ids": prompt,
            "token_ids": generated,
        });
        fs::write(stem.with_extension("json"), description.to_string())
    }

    fn append_rows(&self, path: &Path, total_rows: usize, rows: &[u8]) -> io::Result<()> {
        let stride = self.layout.stride();
        let mut file = OpenOptions::new().create(true).truncate(false).write(true).open(path)?;
        file.seek(SeekFrom::Start((HEADER_BYTES + total_rows * stride * size_of::<f32>() - rows.len()) as u64))?;
        file.write_all(rows)?;

        let mut header = b"\x93NUMPY\x01\x00".to_vec();
        header.extend((HEADER_BYTES as u16 - 10).to_le_bytes());
        write!(header, "{{'descr': '<f4', 'fortran_order': False, 'shape': ({total_rows}, {stride}), }}")?;
        header.resize(HEADER_BYTES - 1, b' ');
        header.push(b'\n');
        file.rewind()?;
        file.write_all(&header)
    }
}
