//! The state file beside an output, which says what the output's lines were computed from. It is written once, before
//! the first line. docs/batch.md has its format, and later releases must still read version 1.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::error::{Error, file_error};
use super::plan::Plan;
use crate::api::{Limits, Service};
use crate::rollout::routes::RouteForm;
use crate::sampling::LogprobMode;

const FORMAT: &str = "verirow-batch";
const VERSION: u32 = 1;
/// A file that isn't ours may be of any size.
const MAX_STATE_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct State {
    format: String,
    version: u32,
    /// A random name. It is part of each line's checksum, so lines from another run never pass as this one's.
    pub run_id: String,
    input_sha256: String,
    shard: String,
    setup: Map<String, Value>,
}

impl State {
    pub fn new(plan: &Plan, service: &Service) -> Self {
        Self {
            format: FORMAT.to_owned(),
            version: VERSION,
            run_id: format!("{:016x}", rand::random::<u64>()),
            input_sha256: plan.sha256.clone(),
            shard: plan.shard.to_string(),
            setup: setup_of(service),
        }
    }

    pub fn path_beside(output: &Path) -> PathBuf {
        output.with_added_extension("state")
    }

    /// Returns `None` if there is no file at `path`.
    pub fn read(path: &Path) -> Result<Option<Self>, Error> {
        let file = match File::open(path) {
            Ok(file) => file,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(file_error(path, error)),
        };
        let mut bytes = Vec::new();
        file.take(MAX_STATE_BYTES).read_to_end(&mut bytes).map_err(|error| file_error(path, error))?;
        let json: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if json["format"] != FORMAT {
            return Err(file_error(path, "it is not the state of a batch; move it, or choose another --output"));
        }
        if json["version"] != VERSION {
            let cause = format!("it has version {}, and this release reads version {VERSION}", json["version"]);
            return Err(file_error(path, cause));
        }
        serde_json::from_value(json).map(Some).map_err(|error| file_error(path, error))
    }

    /// Writes the file under another name and then renames it, so that it is never seen in part.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        let temporary = path.with_added_extension(&self.run_id);
        let mut file = File::create_new(&temporary)?;
        let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
        let renamed = written.and_then(|()| fs::rename(&temporary, path));
        if renamed.is_err() {
            fs::remove_file(&temporary).ok();
        }
        renamed
    }

    pub fn check_input(&self, plan: &Plan) -> Result<(), String> {
        if self.input_sha256 != plan.sha256 {
            return Err(format!("it was begun from another input, or {} has changed since", plan.path.display()));
        }
        if self.shard != plan.shard.to_string() {
            return Err(format!("it was begun with --shard {}, and this run has {}", self.shard, plan.shard));
        }
        Ok(())
    }

    pub fn check_setup(&self, service: &Service) -> Result<(), String> {
        let setup = setup_of(service);
        let mut names = self.setup.keys().chain(setup.keys());
        let Some(name) = names.find(|name| self.setup.get(name.as_str()) != setup.get(name.as_str())) else {
            return Ok(());
        };
        let value_in = |setup: &Map<String, Value>| setup.get(name).map_or("unset".to_owned(), Value::to_string);
        Err(format!("it was begun with {name} {}, and this run has {}", value_in(&self.setup), value_in(&setup)))
    }
}

/// Returns all that a reply depends on besides its request. A flag that is off is left out, so that adding a flag
/// doesn't invalidate older state files.
fn setup_of(service: &Service) -> Map<String, Value> {
    let Service { limits, model_name, info, .. } = service;
    // The pattern names every field, so that a new limit can't be forgotten here.
    let Limits {
        max_logprobs,
        max_logprob_cells,
        logprobs_mode,
        return_sampling_mask,
        return_tokens_as_token_ids,
        force_include_usage: _,
        routed_experts_form,
        allow_control_tokens,
    } = *limits;
    let mut adapters = Map::new();
    for listed in info.adapters.list() {
        let fingerprint = info.first_version.fingerprint_with(Some(&listed.adapter));
        adapters.insert(listed.adapter.name.clone(), fingerprint.into());
    }
    let logprobs_mode = logprobs_mode.map(|mode| if mode == LogprobMode::Raw { "raw" } else { "processed" });
    let routed_experts_form = routed_experts_form.map(|form| match form {
        RouteForm::Vllm => "vllm",
        RouteForm::PrimeRl => "prime-rl",
    });
    let settings: [(&str, Value); 12] = [
        ("system_fingerprint", info.fingerprint().into()),
        ("image_fingerprint", info.first_version.image_fingerprint.clone().into()),
        ("--lora-modules", (!adapters.is_empty()).then_some(adapters).into()),
        ("--served-model-name", model_name.as_str().into()),
        ("--max-model-len", info.capacity.max_model_len.into()),
        ("--max-logprobs", max_logprobs.into()),
        ("--max-logprob-cells", (max_logprob_cells != usize::MAX).then_some(max_logprob_cells).into()),
        ("--logprobs-mode", logprobs_mode.into()),
        ("--return-sampling-mask", return_sampling_mask.into()),
        ("--return-tokens-as-token-ids", return_tokens_as_token_ids.into()),
        ("--enable-return-routed-experts", routed_experts_form.into()),
        ("--allow-control-tokens", allow_control_tokens.into()),
    ];
    let mut setup = Map::new();
    for (name, value) in settings {
        if !matches!(value, Value::Null | Value::Bool(false)) {
            setup.insert(name.to_owned(), value);
        }
    }
    setup
}
