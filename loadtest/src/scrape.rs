//! One reading of a server's `/metrics`.

use std::collections::HashMap;
use std::time::Instant;

use crate::accounts::Account;
use crate::client::Client;

pub const RUNNING: &str = "vllm:num_requests_running";
pub const WAITING: &str = "vllm:num_requests_waiting";
pub const CACHE_USAGE: &str = "vllm:kv_cache_usage_perc";
pub const MEMORY: &str = "process_resident_memory_bytes";
const TENANT: &str = "tenant";
const TENANT_WEIGHT: &str = "verirow_tenant_weight";

pub struct Scrape {
    /// The time of the reading, in seconds from the round's start.
    pub at: f64,
    /// The seconds that the reading took, or infinity if there was no answer.
    pub took: f64,
    /// The labels and value of each series, by metric name. Histogram buckets are left out.
    series: HashMap<String, Vec<(String, f64)>>,
}

impl Scrape {
    pub fn take(client: &Client, accounts: &[&Account], round_start: Instant) -> Self {
        let asked = Instant::now();
        let page = client.metrics_page(None);
        let took = page.as_ref().map_or(f64::INFINITY, |_| asked.elapsed().as_secs_f64());
        let mut scrape = Self::parse(&page.unwrap_or_default(), round_start.elapsed().as_secs_f64(), took);
        for account in accounts {
            // On the API's port, a tenant's own series are shown only to a request with that tenant's key.
            if let Account { name: Some(name), key: Some(key) } = account
                && scrape.sum(TENANT_WEIGHT, &[]).is_some()
                && scrape.sum(TENANT_WEIGHT, &[(TENANT, name)]).is_none()
                && let Some(page) = client.metrics_page(Some(key))
            {
                scrape.add_tenant(Self::parse(&page, scrape.at, took));
            }
        }
        scrape
    }

    /// Adds one tenant's series. They take the place of the sums over all tenants, which would count them twice.
    fn add_tenant(&mut self, own: Self) {
        for (name, series) in own.series.into_iter().filter(|(name, _)| name.starts_with("verirow_tenant_")) {
            let known = self.series.entry(name).or_default();
            known.retain(|(labels, _)| labels.contains(&format!("{TENANT}=")));
            known.extend(series);
        }
    }

    pub fn parse(page: &str, at: f64, took: f64) -> Self {
        let mut series: HashMap<String, Vec<_>> = HashMap::new();
        for (key, value) in page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '))
        {
            let (name, labels) = key.split_once('{').unwrap_or((key, ""));
            if let (false, Ok(value)) = (name.ends_with("_bucket"), value.parse()) {
                series.entry(name.to_owned()).or_default().push((labels.to_owned(), value));
            }
        }
        Self { at, took, series }
    }

    /// Sums the series of `name` that have all of `labels`, or returns `None` if there are none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let wanted: Vec<_> = labels.iter().map(|(label, value)| format!("{label}=\"{value}\"")).collect();
        let matching =
            self.series.get(name)?.iter().filter(|(found, _)| wanted.iter().all(|label| found.contains(label)));
        matching.map(|(_, value)| *value).reduce(|a, b| a + b)
    }
}
