//! The bodies and queries of the training routes.

use std::collections::HashSet;

use crate::api::ErrorKind;

use super::error::{ApiError, shown};
use super::reading::{Declared, Field, Lazy, List, Result, Text, UNLIMITED, keywords, request_type};

type Folder<'a> = Text<'a, 4096>;
type Name<'a> = Text<'a, 256>;

pub struct WeightUpdateRequest {
    pub folder: String,
    /// Without a label, the version is named after the folder.
    pub label: Option<String>,
    /// If true, requests in flight are aborted when the weights change. Otherwise they continue with the new weights.
    pub aborts: bool,
}

pub struct AdapterUpdateRequest {
    pub name: String,
    pub folder: String,
    pub label: Option<String>,
    pub may_replace: bool,
}

pub fn transfer_refusal() -> ApiError {
    let message = "Weights can't be sent over NCCL or another direct transfer. Save them in a folder within \
        --updates-from, and POST it to /update_weights as `weight_dir`. In prime-rl, set `weight_broadcast.type` to \
        \"filesystem\"; in TRL's async trainer, train a LoRA adapter.";
    ApiError::new(ErrorKind::InvalidRequest, message).with_code("unsupported_route")
}

#[derive(Clone, Copy, PartialEq)]
pub enum PauseMode {
    Abort,
    Wait,
    Keep,
}

pub struct Query<'a>(pub &'a str);

/// Refuses every member of a body for which `is_read` returns false. A route that aborts work must not ignore a
/// misspelled or misplaced field, since it would then act on its default, such as aborting all requests.
fn refuse_others(body: &Field, is_read: impl Fn(&str) -> bool, advice: &str) -> Result<()> {
    match body.object()?.keys().find(|name| !is_read(name)) {
        Some(name) => Err(unknown(name, "field of this route's body").with_advice(advice)),
        None => Ok(()),
    }
}

fn unknown(name: &str, kind: &str) -> ApiError {
    const QUOTED_BYTES: usize = 80;
    ApiError::invalid(&name[..name.floor_char_boundary(QUOTED_BYTES)], format!("is no {kind}, and nothing was done"))
}

/// Reads the body of a route whose options are in the query.
pub fn empty_body(body: Field) -> Result<()> {
    refuse_others(&body, |_| false, "Its options go in the query.")
}

impl Query<'_> {
    /// Refuses every parameter but the `known` ones, and any that is given twice.
    pub fn refuse_others(&self, known: &[&str]) -> Result<()> {
        let mut seen = HashSet::new();
        for (name, _) in url::form_urlencoded::parse(self.0.as_bytes()) {
            if !known.contains(&&*name) {
                return Err(unknown(&name, "parameter of this route's query"));
            }
            if let Some(name) = seen.replace(name) {
                return Err(ApiError::invalid(&name, "is given twice"));
            }
        }
        Ok(())
    }

    /// Reads the parameter `name` as one of `choices`. Case is ignored, because Python clients write `False`.
    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)], default: T) -> Result<T> {
        let Some((_, given)) = url::form_urlencoded::parse(self.0.as_bytes()).find(|(key, _)| key == name) else {
            return Ok(default);
        };
        if let Some(&(_, value)) = choices.iter().find(|(text, _)| text.eq_ignore_ascii_case(&given)) {
            return Ok(value);
        }
        let known = Vec::from_iter(choices.iter().map(|(text, _)| *text)).join(", ");
        Err(ApiError::invalid(name, format!("must be one of {known}; got {}", shown(&given.into()))))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        self.choice(name, &[("true", true), ("false", false), ("1", true), ("0", false)], default)
    }

    pub fn pause_mode(&self) -> Result<PauseMode> {
        let modes = [("abort", PauseMode::Abort), ("wait", PauseMode::Wait), ("keep", PauseMode::Keep)];
        self.choice("mode", &modes, PauseMode::Abort)
    }
}

keywords! {
    pub enum SglangPauseMode { Abort = "abort", Retract = "retract", InPlace = "in_place" }
}

request_type! {
    pub struct PauseGeneration {
        mode: Option<SglangPauseMode>,
    }
}

impl PauseGeneration {
    pub fn mode(body: Field) -> Result<SglangPauseMode> {
        refuse_others(&body, Self::declares, "It takes `mode`.")?;
        Ok(body.read::<Self>()?.mode.unwrap_or(SglangPauseMode::Abort))
    }
}

request_type! {
    pub struct AbortRequests<'a> {
        /// Each is a reply's `id`, a `request_id` or an `X-Request-Id`. If there are none, all requests are aborted.
        request_ids: Option<List<&'a str, 0, UNLIMITED>>,
    }
}

impl AbortRequests<'_> {
    pub fn ids(body: Field) -> Result<Vec<String>> {
        refuse_others(&body, AbortRequests::declares, "It takes `request_ids`.")?;
        Ok(body.read::<AbortRequests>()?.request_ids.into_iter().flat_map(|ids| ids.0).map(str::to_owned).collect())
    }
}

fn weight_update(folder: Folder, label: Option<Name>, aborts: Option<bool>) -> WeightUpdateRequest {
    WeightUpdateRequest {
        folder: folder.0.to_owned(),
        label: label.map(|label| label.0.to_owned()),
        aborts: aborts == Some(true),
    }
}

request_type! {
    pub struct UpdateWeights<'a> {
        weight_dir: Folder<'a>,
        /// The label in `weight_versions`. It is the folder's name by default.
        weight_version: Option<Name<'a>>,
        abort_all_requests: Option<bool>,
    }
}

impl UpdateWeights<'_> {
    pub fn update(body: Field) -> Result<WeightUpdateRequest> {
        // vLLM's clients send `update_info` to this same path to begin a direct weight transfer.
        if body.get("update_info").is_some() {
            return Err(transfer_refusal().with_param("update_info"));
        }
        let UpdateWeights { weight_dir, weight_version, abort_all_requests } = body.read()?;
        Ok(weight_update(weight_dir, weight_version, abort_all_requests))
    }
}

keywords! {
    enum RpcMethod { ReloadWeights = "reload_weights" }
}

request_type! {
    pub struct CollectiveRpc<'a> {
        kwargs: ReloadArguments<'a>,
    }
    checks { method: RpcMethod }
    refuses ["args"]
    refuses ["weight_version", "abort_all_requests"] with "Use /update_weights."
}

request_type! {
    struct ReloadArguments<'a> {
        weights_path: Folder<'a>,
    }
    refuses ["weight_version", "abort_all_requests"] with "Use /update_weights."
}

impl CollectiveRpc<'_> {
    pub fn update(body: Field) -> Result<WeightUpdateRequest> {
        Ok(weight_update(body.read::<CollectiveRpc>()?.kwargs.weights_path, None, None))
    }
}

request_type! {
    pub struct UpdateFromDisk<'a> {
        model_path: Folder<'a>,
        /// The label in `weight_versions`. It is the folder's name by default.
        weight_version: Option<Name<'a>>,
        abort_all_requests: Option<bool>,
    }
    refuses ["manifest"]
}

impl UpdateFromDisk<'_> {
    pub fn update(body: Field) -> Result<WeightUpdateRequest> {
        let UpdateFromDisk { model_path, weight_version, abort_all_requests } = body.read()?;
        Ok(weight_update(model_path, weight_version, abort_all_requests))
    }
}

request_type! {
    pub struct NewVersion<'a> {
        new_version: Name<'a>,
        abort_all_requests: Option<bool>,
    }
}

impl NewVersion<'_> {
    pub fn label_and_abort(body: Field) -> Result<(String, bool)> {
        let NewVersion { new_version, abort_all_requests } = body.read()?;
        Ok((new_version.0.to_owned(), abort_all_requests == Some(true)))
    }
}

request_type! {
    pub struct LoadAdapter<'a> {
        /// The name that requests give as their `model` to use this adapter.
        lora_name: Lazy<'a, Name<'a>>,
        lora_path: Folder<'a>,
        /// Replaces another adapter of this name.
        load_inplace: Option<bool>,
        /// The adapter's part of the label in `weight_versions`.
        weight_version: Option<Name<'a>>,
    }
}

impl LoadAdapter<'_> {
    pub fn update(body: Field) -> Result<AdapterUpdateRequest> {
        let LoadAdapter { lora_name, lora_path, load_inplace, weight_version } = body.read()?;
        let name = lora_name.get()?.0;
        if name.is_empty() || name == lora_name.field.service.model_name {
            return Err(lora_name.field.must_be("neither empty nor the model's own name"));
        }
        Ok(AdapterUpdateRequest {
            name: name.to_owned(),
            folder: lora_path.0.to_owned(),
            label: weight_version.map(|label| label.0.to_owned()),
            may_replace: load_inplace == Some(true),
        })
    }
}

request_type! {
    pub struct UnloadAdapter<'a> {
        lora_name: &'a str,
    }
}

impl UnloadAdapter<'_> {
    pub fn name(body: Field) -> Result<String> {
        Ok(body.read::<UnloadAdapter>()?.lora_name.to_owned())
    }
}
