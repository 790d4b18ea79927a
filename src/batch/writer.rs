//! Appends the lines that have ended, while the engine runs its next steps.

use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::error::Error;
use super::output::Appender;
use super::output_line::OutputLine;
use super::progress::BatchProgress;
use super::tally::Tally;

/// Progress is shown this often even if no line ends.
const TICK: Duration = Duration::from_secs(1);

pub struct Ended {
    pub line: OutputLine,
    /// The memory that is reserved for the line until it is written.
    pub reserved_bytes: usize,
}

/// Writes lines until `ended` closes, and sends each one's reserved bytes to `written`.
pub fn write_lines(
    mut output: Appender,
    mut tally: Tally,
    ended: Receiver<Ended>,
    written: Sender<usize>,
) -> Result<Tally, Error> {
    let mut progress = BatchProgress::start(&tally);
    loop {
        match ended.recv_timeout(TICK) {
            Ok(Ended { line, reserved_bytes }) => {
                let number = line.number;
                let status = output.append(line)?;
                tally.count(number, status);
                // The driver leaves as soon as it has sent its last line.
                written.send(reserved_bytes).ok();
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        progress.show(&tally);
    }
    output.finish()?;
    Ok(tally)
}
