//! The output file. A run locks it, proves that it is the run's own, and only then appends to it.

use std::fs::{File, TryLockError};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::error::{Error, file_error};
use super::output_line::{OutputLine, StoredLine};
use super::plan::Plan;
use super::state::State;
use super::tally::Tally;
use crate::api::Service;

pub struct OutputFile {
    path: PathBuf,
    /// The lock lasts until the file is closed, which a kill does too.
    file: File,
    /// The state of the run that began the file. It is `None` if the file is empty.
    earlier: Option<State>,
    /// The length of the file without a last line that was cut short.
    whole_bytes: u64,
}

impl OutputFile {
    /// Opens or creates the file, and changes nothing in it.
    pub fn lock(path: &Path, plan: &Plan) -> Result<Self, Error> {
        check_kind(path, &plan.path)?;
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.map_err(|error| file_error(path, error))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(file_error(path, "another run is writing it; each run or shard needs its own --output"));
            }
            // Some cluster file systems are mounted without locks.
            Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => {
                tracing::warn!("{} can't be locked, so make sure that no other run writes it", path.display());
            }
            Err(TryLockError::Error(error)) => return Err(file_error(path, format!("it can't be locked: {error}"))),
        }
        let state_path = State::path_beside(path);
        let is_empty = file.metadata().map_err(|error| file_error(path, error))?.len() == 0;
        let earlier = match State::read(&state_path)? {
            // An empty file has nothing to lose. A run was killed before its first line, or its output was deleted.
            _ if is_empty => None,
            Some(state) => {
                state.check_input(plan).map_err(|cause| refusal(path, &cause))?;
                Some(state)
            }
            None => return Err(refusal(path, &format!("it has content, and there is no {}", state_path.display()))),
        };
        Ok(Self { path: path.to_owned(), file, earlier, whole_bytes: 0 })
    }

    /// Checks the lines that the file has, marks them as done in the plan, and counts them.
    pub fn mark_done_lines(&mut self, plan: &mut Plan) -> Result<Tally, Error> {
        let mut tally = Tally::of_lines(plan.lines.len());
        let Some(state) = &self.earlier else { return Ok(tally) };
        let mut reader = BufReader::new(&self.file);
        loop {
            let place = tally.done() + 1;
            match StoredLine::read(&state.run_id, &mut reader).map_err(|error| file_error(&self.path, error))? {
                StoredLine::End => return Ok(tally),
                StoredLine::Foreign => {
                    return Err(refusal(&self.path, &format!("its line {place} was edited, or is from another run")));
                }
                StoredLine::Whole { number, status, bytes } => {
                    let Some(planned) = plan.line_mut(number).filter(|planned| !planned.is_done) else {
                        return Err(refusal(&self.path, &format!("its line {place} repeats an earlier one")));
                    };
                    planned.is_done = true;
                    tally.count(number, status);
                    self.whole_bytes += bytes;
                }
            }
        }
    }

    /// Records the loaded model's set-up, or checks it against the earlier run's. Then drops a line that was cut short.
    pub fn begin(self, plan: &Plan, service: &Service) -> Result<Appender, Error> {
        let Self { path, file, earlier, whole_bytes } = self;
        let state = match earlier {
            Some(state) => {
                state.check_setup(service).map_err(|cause| refusal(&path, &cause))?;
                state
            }
            None => {
                let state = State::new(plan, service);
                let state_path = State::path_beside(&path);
                state.write(&state_path).map_err(|error| file_error(&state_path, error))?;
                state
            }
        };
        if file.metadata().map_err(|error| file_error(&path, error))?.len() > whole_bytes {
            file.set_len(whole_bytes).map_err(|error| file_error(&path, error))?;
        }
        Ok(Appender { path, file: BufWriter::new(file), run_id: state.run_id })
    }
}

fn refusal(path: &Path, cause: &str) -> Error {
    file_error(path, format!("{cause}. To start anew, move it or choose another --output"))
}

/// Refuses a path that exists and can't serve as an output.
fn check_kind(path: &Path, input: &Path) -> Result<(), Error> {
    let Ok(output) = path.metadata() else { return Ok(()) };
    if !output.is_file() {
        return Err(file_error(path, "--output must be a file, so that a later run can go on from it"));
    }
    let others = [
        ("the input", input),
        ("standard output", Path::new("/dev/stdout")),
        ("standard error", Path::new("/dev/stderr")),
    ];
    for (name, other) in others {
        if other.metadata().is_ok_and(|other| other.dev() == output.dev() && other.ino() == output.ino()) {
            return Err(file_error(path, format!("--output is the same file as {name}")));
        }
    }
    Ok(())
}

pub struct Appender {
    path: PathBuf,
    file: BufWriter<File>,
    run_id: String,
}

impl Appender {
    /// Returns the line's status. The line is flushed, so from then on it survives a kill.
    pub fn append(&mut self, line: OutputLine) -> Result<u16, Error> {
        let status = line.write(&self.run_id, &mut self.file).map_err(|error| self.write_error(error))?;
        self.file.flush().map_err(|error| self.write_error(error))?;
        Ok(status)
    }

    /// Waits until the lines are on the disk. A network file system may report a full disk only now.
    pub fn finish(self) -> Result<(), Error> {
        self.file.get_ref().sync_data().map_err(|error| self.write_error(error))
    }

    fn write_error(&self, cause: io::Error) -> Error {
        file_error(&self.path, format!("it can't be written: {cause}. Fix that, and run the same command to go on"))
    }
}
