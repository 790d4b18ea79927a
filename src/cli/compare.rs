//! `verirow compare`.

use std::path::PathBuf;

use clap::Args;

use super::checkpoint::CheckpointArguments;
use super::compute::{ComputeArguments, Device, PrecisionArguments};
use super::{Error, count};
use crate::compare::{self, Candidate, Corpus, InputFormat, RemoteModel};
use crate::engine::{EngineBuilder, LoadOptions};
use crate::model::Precision;

#[derive(Args)]
pub struct CompareArguments {
    /// Plain text with one text on each line, or JSON Lines of {"text": ...} or {"messages": [...]}
    #[arg(value_name = "FILE")]
    input: PathBuf,

    /// The baseline model: a Hub id, a folder or a GGUF file
    #[arg(long, value_name = "ID|PATH")]
    reference: String,

    /// The model to measure: a Hub id, a folder, a GGUF file, or an OpenAI-compatible server that scores prompts
    #[arg(long, value_name = "ID|PATH|URL")]
    candidate: String,

    /// The folder for tokens.jsonl, summary.json and report.html
    #[arg(long, value_name = "DIR", default_value = "comparison")]
    output: PathBuf,

    /// How to read the file [default: from its extension and first line]
    #[arg(long, value_name = "FORMAT")]
    input_format: Option<InputFormat>,

    /// Longer texts are scored in windows of this many tokens [default: the models' context]
    #[arg(long, value_name = "N", value_parser = count(2, 1 << 32))]
    window: Option<usize>,

    /// The model name to request if the candidate is a URL [default: the first that it lists]
    #[arg(long, value_name = "NAME")]
    candidate_model: Option<String>,

    /// The bearer token to send if the candidate is a URL
    #[arg(long, env = "VERIROW_CANDIDATE_API_KEY", value_name = "KEY", hide_env_values = true)]
    candidate_api_key: Option<String>,

    /// How many top logprobs to request if the candidate is a URL
    #[arg(long, value_name = "K", default_value_t = 20, value_parser = count(1, 1 << 24))]
    top_k: usize,

    #[command(flatten)]
    checkpoint: CheckpointArguments,

    #[command(flatten)]
    compute: ComputeArguments,

    #[command(flatten, next_help_heading = "The candidate's precision")]
    precision: PrecisionArguments,
}

pub fn run(arguments: CompareArguments) -> Result<(), Error> {
    // The corpus is opened first, so that a mistake in it is reported before any model is downloaded.
    let corpus = Corpus::open(&arguments.input, arguments.input_format)?;
    let is_remote = ["http://", "https://"].iter().any(|scheme| arguments.candidate.starts_with(scheme));
    // The CPU's defaults apply on every device, so a GPU doesn't give the candidate an f16 KV cache unless a flag asks
    // for one.
    let precision = arguments.precision.precision(Device::Cpu);
    if is_remote && precision != Precision::default() {
        return Err("--precision, --quantization and --kv-cache-dtype can't apply to a URL".into());
    }
    // A precision that the device lacks is refused before the reference is downloaded.
    let candidate_backend = (!is_remote).then(|| arguments.compute.backend(precision)).transpose()?;
    let load = |name: &str, backend, precision| {
        let options = LoadOptions { precision, language_model_only: true, ..arguments.checkpoint.load_options() };
        EngineBuilder::load(name, backend, options)
    };
    let reference = load(&arguments.reference, arguments.compute.backend(Precision::default())?, Precision::default())?;
    let candidate = if let Some(backend) = candidate_backend {
        Candidate::Local(Box::new(load(&arguments.candidate, backend, precision)?))
    } else {
        let key = arguments.candidate_api_key.clone();
        let model = arguments.candidate_model.clone();
        Candidate::Remote(RemoteModel::connect(&arguments.candidate, key, model, arguments.top_k, &reference.info)?)
    };
    let summary = compare::run(reference, candidate, &corpus, arguments.window, &arguments.output)?;
    println!("{summary}\nWrote tokens.jsonl, summary.json and report.html to {}", arguments.output.display());
    Ok(())
}
