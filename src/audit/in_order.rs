//! Audits records against one set of weights, in one pass.

use std::sync::Arc;

use super::Error;
use super::findings::Findings;
use super::mixed::Outcome;
use super::record::{Exchange, Record};
use super::verdict::{Tally, Verdict};
use super::window::{Running, Window};
use crate::api::Service;
use crate::engine::Engine;

pub struct PlacedExchange {
    /// Says where the record is, for a finding.
    pub place: String,
    /// The record's share of the audit's progress.
    pub bytes: usize,
    pub exchange: Result<Exchange, Verdict>,
}

pub fn audit_in_order(
    engine: &mut Engine,
    service: &Arc<Service>,
    mut exchanges: impl Iterator<Item = Result<PlacedExchange, Error>>,
    mut findings: Findings<'_>,
) -> Result<Tally, Error> {
    let mut window = Window::new();
    loop {
        for placed in exchanges.by_ref().take(window.room()) {
            let PlacedExchange { place, bytes, exchange } = placed?;
            window.push((place, bytes), start(engine, service, exchange));
        }
        if window.is_empty() {
            return Ok(findings.into_tally());
        }
        for ((place, bytes), outcome) in window.step(engine)? {
            let Outcome::Judged(verdict) = outcome else { unreachable!("a record that is started whole is judged") };
            findings.report(&place, &verdict)?;
            findings.advance(bytes);
        }
    }
}

fn start(engine: &mut Engine, service: &Arc<Service>, exchange: Result<Exchange, Verdict>) -> Result<Running, Outcome> {
    let mut record = Record::read(exchange?)?;
    let adapter = record.request["model"].as_str().and_then(|name| service.info.adapters.get(name));
    record.direct_at(adapter.as_ref().map(|listed| listed.adapter.name.as_str()));
    Running::start(engine, service, record)
}
