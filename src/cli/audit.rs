//! `verirow audit`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;

use super::Error;
use super::checkpoint::CheckpointArguments;
use super::compute::{ComputeArguments, PrecisionArguments};
use super::replies::ReplyArguments;
use crate::api::Service;
use crate::audit::{self, Input, RunFolders};
use crate::checkpoint::Checkpoint;
use crate::engine::{EngineBuilder, LoadOptions};
use crate::lines::LineFile;

#[derive(Args)]
#[command(after_help = "The exit status is 0 if every reply holds, 1 if any doesn't, and 2 if that can't be told.")]
pub struct AuditArguments {
    /// JSON Lines of {"path": ..., "request": ..., "reply": ...}, or a batch's input with --batch-output
    #[arg(value_name = "FILE")]
    input: PathBuf,

    /// The output of the batch whose input is FILE, with one file for each shard
    #[arg(long, value_name = "OUT", num_args = 1..)]
    batch_output: Vec<PathBuf>,

    /// Find each reply's weights and adapter by fingerprint, in the folders within this one
    #[arg(long, env = "VERIROW_UPDATES_FROM", value_name = "DIR")]
    updates_from: Option<PathBuf>,

    /// The model that is claimed to have generated the replies: a Hub id, a folder or a GGUF file
    #[arg(long, env = "VERIROW_MODEL", value_name = "ID|PATH")]
    model: String,

    /// The branch, tag or commit of a model on the Hub; the same as ID@REV [default: main]
    #[arg(long, env = "VERIROW_REVISION", value_name = "REV")]
    revision: Option<String>,

    #[command(flatten)]
    compute: ComputeArguments,

    #[command(flatten, next_help_heading = "As the server had them")]
    precision: PrecisionArguments,

    #[command(flatten)]
    replies: ReplyArguments,

    #[command(flatten)]
    checkpoint: CheckpointArguments,
}

pub fn run(arguments: AuditArguments) -> Result<ExitCode, Error> {
    // A missing file is reported before the model is downloaded. It may be a pipe, so nothing is read yet.
    let input = Input {
        file: LineFile(arguments.input.clone()),
        batch_outputs: arguments.batch_output.iter().cloned().map(LineFile).collect(),
    };
    let takes_updates = arguments.updates_from.is_some();
    input.check(takes_updates)?;
    let folders = arguments.updates_from.as_deref().map(RunFolders::find).transpose()?;
    arguments.replies.check(&arguments.model)?;
    let precision = arguments.precision.precision(arguments.compute.device);
    let options =
        LoadOptions { precision, takes_updates, ..arguments.replies.add_to(arguments.checkpoint.load_options()) };
    let backend = arguments.compute.backend(precision)?;
    let source = Checkpoint::name_at_revision(&arguments.model, arguments.revision.as_deref())?;
    let builder = EngineBuilder::load(&source, backend, options)?;
    let mut engine = builder.build(&audit::engine_options(arguments.replies.max_batch_tokens));
    let service = Service::new(Arc::clone(engine.info()), arguments.model.clone(), arguments.replies.limits());
    let tally = audit::run(&mut engine, &Arc::new(service), &input, folders, &mut std::io::stdout())?;
    writeln!(std::io::stdout(), "{tally}")?;
    Ok(tally.exit_code().into())
}
