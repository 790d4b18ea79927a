//! The fields that report how a choice was computed: its weight versions and its routed experts.

use schemars::JsonSchema;
use serde::Serialize;

use super::choices::Context;
use crate::engine::{Delta, Finish};
use crate::rollout::routes::WireRoutedExperts;

/// A stream has these fields in each choice's last chunk.
#[derive(Default, Serialize, JsonSchema)]
pub struct Provenance {
    /// The range of tokens that each version of the weights generated.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<Vec<WeightSpan>>,
    /// The fingerprint of each of `weight_versions`, if any differs from the reply's.
    #[serde(skip_serializing_if = "Option::is_none")]
    system_fingerprints: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<WireRoutedExperts>,
}

#[derive(Serialize, JsonSchema)]
struct WeightSpan {
    version: String,
    start: usize,
    end: usize,
}

impl Provenance {
    /// Builds the fields once the choice has finished. If any of its tokens came from weights other than those of the
    /// reply's fingerprint, the versions are listed even if `wants_versions` is false. So are those of an aborted
    /// choice, because its text alone doesn't tell an audit after how many tokens it ended.
    pub fn of(context: &Context, delta: &Delta, wants_versions: bool) -> Self {
        if delta.finish.is_none() {
            return Self::default();
        }
        let Context { service, request, version, .. } = context;
        let spans = delta.versions.0.iter();
        let is_mixed = delta.versions.has_other_than(version, request);
        let is_aborted = delta.finish == Some(Finish::Abort);
        let fingerprints = spans.clone().map(|(version, _)| version.fingerprint_for(request));
        let spans = spans.map(|(version, tokens)| WeightSpan {
            version: version.label_with(request.applied_adapter()),
            start: tokens.start,
            end: tokens.end,
        });
        let routed_experts = || {
            let form = service.limits.routed_experts_form?;
            let routing = service.info.routing.as_ref()?;
            let shape =
                [delta.routed_experts.len() / routing.position_bytes(), routing.has_experts.len(), routing.per_row];
            Some(WireRoutedExperts::new(
                form,
                &delta.routed_experts,
                shape,
                routing.id_bytes(),
                request.routed_experts_start_of(delta.choice)?,
            ))
        };
        Self {
            weight_versions: (wants_versions || is_mixed || is_aborted).then(|| spans.collect()),
            system_fingerprints: is_mixed.then(|| fingerprints.collect()),
            routed_experts: routed_experts(),
        }
    }
}
