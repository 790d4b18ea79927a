//! Checks recorded replies against a model, or against all the weights of a training run.
//!
//! Each request is replayed with its recorded tokens as draft tokens. For a genuine reply, every draft token is
//! accepted, so the check runs in large chunks like a prefill. The server's own code decides where the reply ends and
//! how it is formatted.

mod assembly;
mod batch_files;
mod by_version;
mod check;
mod chunks;
mod difference;
mod events;
mod findings;
mod in_order;
mod mixed;
mod numbers;
mod record;
mod run_folders;
mod scores;
mod spans;
mod stored;
mod verdict;
mod window;

use std::io::Write;
use std::sync::Arc;

use batch_files::BatchFiles;
use by_version::audit_by_version;
use findings::Findings;
use in_order::{PlacedExchange, audit_in_order};
use record::Exchange;
pub use run_folders::RunFolders;
use stored::{RecordFile, StoredRecords};
pub use verdict::Tally;

use crate::api::Service;
use crate::engine::{DraftSizing, Engine, EngineOptions};
use crate::lines::LineFile;

type Error = Box<dyn std::error::Error>;

/// Each step checks up to this many tokens of one choice.
const DRAFT_TOKENS: usize = 63;

pub fn engine_options(token_budget: usize) -> EngineOptions {
    let draft_sizing = Some(DraftSizing::Fixed(DRAFT_TOKENS));
    EngineOptions { draft_sizing, ..EngineOptions::with_token_budget(token_budget) }
}

pub struct Input {
    /// The records, or a batch's input if there are `batch_outputs`.
    pub file: LineFile,
    pub batch_outputs: Vec<LineFile>,
}

impl Input {
    /// Checks that the files exist, and that none is a pipe if the audit has to read it more than once.
    pub fn check(&self, has_run_folders: bool) -> Result<(), Error> {
        let is_read_again = has_run_folders || !self.batch_outputs.is_empty();
        for file in std::iter::once(&self.file).chain(&self.batch_outputs) {
            let metadata = file.0.metadata().map_err(|error| file.error(error))?;
            if is_read_again && !metadata.is_file() {
                let flag = if has_run_folders { "--updates-from" } else { "--batch-output" };
                return Err(file.error(format!("it must be a plain file, because {flag} reads it more than once")));
            }
        }
        Ok(())
    }
}

/// Audits the input, and writes a line to `output` for each record that fails or can't be checked, in file order. With
/// `folders`, the engine must take updates.
pub fn run(
    engine: &mut Engine,
    service: &Arc<Service>,
    input: &Input,
    folders: Option<RunFolders>,
    output: &mut dyn Write,
) -> Result<Tally, Error> {
    if !input.batch_outputs.is_empty() {
        let records = BatchFiles::open(&input.file, &input.batch_outputs)?;
        audit_stored(engine, service, &records, folders, output)
    } else if folders.is_some() {
        let records = RecordFile::open(&input.file)?;
        audit_stored(engine, service, &records, folders, output)
    } else {
        audit_once_through(engine, service, &input.file, output)
    }
}

/// Reads each line only once, so the file may be a pipe.
fn audit_once_through(
    engine: &mut Engine,
    service: &Arc<Service>,
    file: &LineFile,
    output: &mut dyn Write,
) -> Result<Tally, Error> {
    let findings = Findings::new(output, file.0.metadata().map_err(|error| file.error(error))?.len());
    let read = |(number, text): (usize, String)| PlacedExchange {
        place: format!("line {number}"),
        bytes: text.len() + 1,
        exchange: Exchange::of_line(&text),
    };
    let exchanges = file.lines()?.map(|line| line.map(read));
    audit_in_order(engine, service, exchanges, findings)
}

fn audit_stored(
    engine: &mut Engine,
    service: &Arc<Service>,
    records: &dyn StoredRecords,
    folders: Option<RunFolders>,
    output: &mut dyn Write,
) -> Result<Tally, Error> {
    let findings = Findings::new(output, records.total_bytes());
    if let Some(folders) = folders {
        return audit_by_version(engine, service, records, folders, findings);
    }
    let read = |index: usize| -> Result<PlacedExchange, Error> {
        Ok(PlacedExchange { place: records.place(index), bytes: records.bytes(index), exchange: records.read(index)? })
    };
    audit_in_order(engine, service, (0..records.count()).map(read), findings)
}
