//! `--dump-logits`: for each choice, a NumPy file with each emitted token's row, and a JSON file that describes it.

use std::fs::{self, OpenOptions};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::events::Failure;
use super::slot::Slot;
use super::step::Progress;
use crate::sampling::{HostLogits, RowLayout};

const FORMAT_VERSION: u32 = 1;
/// Fixed, so that the row count can be rewritten in place.
const HEADER_BYTES: usize = 128;

pub struct DumpSettings {
    pub folder: PathBuf,
    pub layout: RowLayout,
    pub fingerprint: String,
}

impl DumpSettings {
    /// A sequence whose dump can't be written fails, and no other does.
    pub fn write_step(&self, logits: HostLogits, slots: &[Slot], outcomes: &mut [Result<Progress, Failure>]) {
        for (slot, outcome) in slots.iter().zip(outcomes) {
            let emitted = outcome.as_ref().map_or(0, |progress| progress.emitted.len());
            if emitted > 0
                && let Err(failure) = self.write_emitted(logits, slot, emitted)
            {
                *outcome = Err(failure);
            }
        }
    }

    fn write_emitted(&self, logits: HostLogits, slot: &Slot, emitted: usize) -> Result<(), Failure> {
        let mut rows = Vec::new();
        for row in slot.logit_rows.clone().take(emitted) {
            logits.export_row(row, &mut rows).map_err(Failure::new)?;
        }
        let (prompt, reply) = slot.prompt_and_reply();
        let written = self.append(&slot.dump_name(), prompt, reply, &rows);
        written.map_err(|error| Failure::new(format!("could not write the logit dump: {error}")))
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
