//! The figures that a threshold may name, as `GROUP.FIGURE`.

use std::collections::HashSet;

pub const ALL: &str = "all";
pub const SERVER: &str = "server";
pub const FULL_STEP: &str = "server.full_step";

/// The figures that exist for each tenant, and for all tenants together.
pub const OF_TRAFFIC: &str = "answered refused left failed peak_in_flight seconds requests_per_second tokens_per_second \
    first_token_p50 first_token_p95 first_token_p99 inter_token_p50 inter_token_p95 inter_token_p99 request_p50 \
    request_p95 request_p99 acceptance logprob_overhead tokens_per_weight slowdown";
pub const OF_SERVER: &str = "replayed full_step draft_overhead scrape_max memory_growth cache_usage_at_end";

pub fn check_name(figure: &str, groups: &HashSet<&str>) -> Result<(), String> {
    let (group, name) = figure.rsplit_once('.').unwrap_or_default();
    let known = if group == SERVER { OF_SERVER } else { OF_TRAFFIC };
    if groups.contains(group) && known.split(' ').any(|known| known == name) {
        return Ok(());
    }
    Err(format!(
        "there is no figure {figure:?}. After a tenant's name or \"all\": {OF_TRAFFIC}. After \"server\": {OF_SERVER}"
    ))
}
