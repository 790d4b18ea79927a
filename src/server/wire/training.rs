//! The bodies and queries of the training routes.

use actix_web::http::StatusCode;

use super::error::{ApiError, shown};
use super::reading::{Field, Lazy, List, Result, Text, UNLIMITED, keywords, request_type};
use crate::server::updates::{AdapterUpdate, WeightUpdate};

type Folder<'a> = Text<'a, 4096>;
type Name<'a> = Text<'a, 256>;

pub fn transfer_refusal() -> ApiError {
    let message = "Weights can't be sent over NCCL or another direct transfer. Save them in a folder within \
        --updates-from, and POST it to /update_weights as `weight_dir`. In prime-rl, set `weight_broadcast.type` to \
        \"filesystem\"; in TRL's async trainer, train a LoRA adapter.";
    ApiError::new(StatusCode::BAD_REQUEST, message).with_code("unsupported_route")
}

#[derive(Clone, Copy, PartialEq)]
pub enum PauseMode {
    Abort,
    Wait,
    Keep,
}

pub struct Query<'a>(pub &'a str);

impl Query<'_> {
    /// Takes any case, since Python's clients write `False`.
    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)], default: T) -> Result<T> {
        let Some((_, given)) = url::form_urlencoded::parse(self.0.as_bytes()).filter(|(key, _)| key == name).last()
        else {
            return Ok(default);
        };
        choices.iter().find(|(text, _)| text.eq_ignore_ascii_case(&given)).map(|&(_, value)| value).ok_or_else(|| {
            let known = Vec::from_iter(choices.iter().map(|(text, _)| *text)).join(", ");
            ApiError::invalid(name, format!("must be one of {known}; got {}", shown(&given.into())))
        })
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
        Ok(body.read::<Self>()?.mode.unwrap_or(SglangPauseMode::Abort))
    }
}

request_type! {
    pub struct AbortRequests<'a> {
        /// A reply's `id`, a `request_id` or an `X-Request-Id`. Without any, all requests are aborted.
        request_ids: Option<List<&'a str, 0, UNLIMITED>>,
    }
}

impl AbortRequests<'_> {
    pub fn ids(body: Field) -> Result<Vec<String>> {
        Ok(body.read::<AbortRequests>()?.request_ids.into_iter().flat_map(|ids| ids.0).map(str::to_owned).collect())
    }
}

fn weight_update(folder: Folder, label: Option<Name>, aborts: Option<bool>) -> WeightUpdate {
    WeightUpdate {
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
    }
}

impl UpdateWeights<'_> {
    pub fn update(body: Field) -> Result<WeightUpdate> {
        // This is how vLLM's clients begin a transfer on the same path.
        if body.get("update_info").is_some() {
            return Err(transfer_refusal().with_param("update_info"));
        }
        body.read().map(|UpdateWeights { weight_dir, weight_version }| weight_update(weight_dir, weight_version, None))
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
}

request_type! {
    struct ReloadArguments<'a> {
        weights_path: Folder<'a>,
    }
}

impl CollectiveRpc<'_> {
    pub fn update(body: Field) -> Result<WeightUpdate> {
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
}

impl UpdateFromDisk<'_> {
    pub fn update(body: Field) -> Result<WeightUpdate> {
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
        /// What requests give as their `model`.
        lora_name: Lazy<'a, Name<'a>>,
        lora_path: Folder<'a>,
        /// Replaces another adapter of this name.
        load_inplace: Option<bool>,
    }
}

impl LoadAdapter<'_> {
    pub fn update(body: Field) -> Result<AdapterUpdate> {
        let LoadAdapter { lora_name, lora_path, load_inplace } = body.read()?;
        let name = lora_name.get()?.0;
        if name.is_empty() || name == lora_name.field.service.model_name {
            return Err(lora_name.field.must_be("neither empty nor the model's own name"));
        }
        Ok(AdapterUpdate {
            name: name.to_owned(),
            folder: lora_path.0.to_owned(),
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
