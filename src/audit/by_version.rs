//! Audits the records of a training run, one version of the weights at a time.
//!
//! A first pass notes which fingerprints each record needs. Each set of weights is then loaded, and checks all that is
//! waiting for it. A reply with several versions is read once for each of them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::Error;
use super::findings::Findings;
use super::mixed::{Outcome, ReplayedSpans};
use super::record::Record;
use super::run_folders::RunFolders;
use super::spans::{needed_fingerprints, weight_labels};
use super::stored::StoredRecords;
use super::verdict::{Tally, Verdict};
use super::window::{Running, Window};
use crate::api::Service;
use crate::engine::{Engine, WeightVersion};

/// The indices of the records that wait for each fingerprint.
type Waiting = BTreeMap<String, BTreeSet<usize>>;

/// What a request must name as its `model` to get a certain fingerprint.
enum Target {
    Model,
    Adapter(String),
}

struct RunAudit<'a, 'w> {
    engine: &'a mut Engine,
    service: &'a Arc<Service>,
    records: &'a dyn StoredRecords,
    folders: RunFolders,
    findings: Findings<'w>,
    waiting: Waiting,
    /// What has run so far of each record with several versions.
    unfinished: HashMap<usize, ReplayedSpans>,
    verdicts: Vec<Option<Verdict>>,
    /// This many of the first verdicts have been reported.
    reported: usize,
}

pub fn audit_by_version(
    engine: &mut Engine,
    service: &Arc<Service>,
    records: &dyn StoredRecords,
    folders: RunFolders,
    findings: Findings<'_>,
) -> Result<Tally, Error> {
    let mut audit = RunAudit {
        engine,
        service,
        records,
        folders,
        findings,
        waiting: Waiting::new(),
        unfinished: HashMap::new(),
        verdicts: (0..records.count()).map(|_| None).collect(),
        reported: 0,
    };
    audit.folders.add_first_weights(audit.engine);
    audit.sort_records()?;
    loop {
        audit.check_loaded_weights()?;
        let wanted: BTreeSet<&str> =
            audit.waiting.keys().map(|fingerprint| WeightVersion::split_fingerprint(fingerprint).0).collect();
        if !audit.folders.load_next_weights(audit.engine, &wanted)? {
            break;
        }
    }
    for fingerprint in Vec::from_iter(audit.waiting.keys().cloned()) {
        audit.give_up(&fingerprint, "weights")?;
    }
    Ok(audit.findings.into_tally())
}

impl RunAudit<'_, '_> {
    fn sort_records(&mut self) -> Result<(), Error> {
        let mut labels: HashSet<String> = HashSet::new();
        for index in 0..self.records.count() {
            let fingerprints = self.records.read(index)?.and_then(Record::read).and_then(|record| {
                labels.extend(weight_labels(&record).map(str::to_owned));
                needed_fingerprints(&record)
            });
            match fingerprints {
                Ok(fingerprints) => self.wait_for(fingerprints, index),
                Err(verdict) => self.settle(index, verdict)?,
            }
        }
        self.folders.prefer(&labels);
        Ok(())
    }

    fn wait_for(&mut self, fingerprints: impl IntoIterator<Item = String>, index: usize) {
        for fingerprint in fingerprints {
            self.waiting.entry(fingerprint).or_default().insert(index);
        }
    }

    /// Checks all that waits for the engine's weights, with each adapter that it needs.
    fn check_loaded_weights(&mut self) -> Result<(), Error> {
        loop {
            for fingerprint in self.waiting_for_loaded_weights() {
                if let Some(target) = self.target_of(&fingerprint) {
                    self.check_version(&fingerprint, &target)?;
                }
            }
            // A record that failed under one version needs none of its others.
            let verdicts = &self.verdicts;
            self.waiting.retain(|_, records| records.iter().any(|&index| verdicts[index].is_none()));
            let adapters =
                self.waiting.keys().filter_map(|fingerprint| WeightVersion::split_fingerprint(fingerprint).1);
            self.folders.keep_adapters(self.engine, &adapters.collect());

            let lacking_adapters = self.waiting_for_loaded_weights();
            if lacking_adapters.is_empty() {
                return Ok(());
            }
            if !self.folders.load_next_adapter(self.engine)? {
                for fingerprint in lacking_adapters {
                    self.give_up(&fingerprint, "adapter")?;
                }
            }
        }
    }

    fn waiting_for_loaded_weights(&self) -> Vec<String> {
        let loaded = Vec::from_iter(self.engine.version().fingerprints_with(None));
        let fingerprints = self.waiting.keys();
        fingerprints
            .filter(|fingerprint| loaded.iter().any(|own| own == WeightVersion::split_fingerprint(fingerprint).0))
            .cloned()
            .collect()
    }

    /// Adapters are found by their content, because a trainer loads each new one under the same name.
    fn target_of(&self, fingerprint: &str) -> Option<Target> {
        let version = self.engine.version();
        let info = self.engine.info();
        let fits = |adapter: Option<&_>| version.fingerprints_with(adapter).any(|own| own == fingerprint);
        if fits(info.own_adapter.as_ref()) {
            return Some(Target::Model);
        }
        let mut adapters = info.adapters.list().into_iter().map(|listed| listed.adapter);
        let adapter = adapters.find(|adapter| fits(Some(adapter)))?;
        Some(Target::Adapter(adapter.name.clone()))
    }

    fn check_version(&mut self, fingerprint: &str, target: &Target) -> Result<(), Error> {
        let mut indices = self.take_waiting(fingerprint).into_iter();
        let mut window = Window::new();
        loop {
            for index in indices.by_ref().take(window.room()) {
                let record = self.records.read(index)?.and_then(Record::read).map_err(Outcome::from);
                window.push(index, record.and_then(|record| self.start(index, record, target)));
            }
            if window.is_empty() {
                return Ok(());
            }
            for (index, outcome) in window.step(self.engine)? {
                match outcome {
                    Outcome::Judged(verdict) => self.settle(index, verdict)?,
                    Outcome::Unfinished { replayed, ready } => {
                        self.unfinished.insert(index, replayed);
                        self.wait_for(ready, index);
                    }
                }
            }
        }
    }

    fn start(&mut self, index: usize, mut record: Record, target: &Target) -> Result<Running, Outcome> {
        record.direct_at(match target {
            Target::Model => None,
            Target::Adapter(name) => Some(name.as_str()),
        });
        let replayed = self.unfinished.remove(&index).unwrap_or_default();
        Running::start_part(self.engine, self.service, record, replayed)
    }

    /// Removes the records that wait for a fingerprint, and returns those that have no verdict yet.
    fn take_waiting(&mut self, fingerprint: &str) -> Vec<usize> {
        let indices = self.waiting.remove(fingerprint).unwrap_or_default();
        indices.into_iter().filter(|&index| self.verdicts[index].is_none()).collect()
    }

    /// Settles the records that wait for a fingerprint whose `missing` part no folder has.
    fn give_up(&mut self, fingerprint: &str, missing: &str) -> Result<(), Error> {
        for index in self.take_waiting(fingerprint) {
            let cause = format!("no folder in --updates-from has the {missing} of {fingerprint}, with these flags");
            self.settle(index, Verdict::Unknown(cause))?;
        }
        Ok(())
    }

    /// Records a verdict, and reports the verdicts that no earlier record holds back any more.
    fn settle(&mut self, index: usize, verdict: Verdict) -> Result<(), Error> {
        self.unfinished.remove(&index);
        self.verdicts[index] = Some(verdict);
        self.findings.advance(self.records.bytes(index));
        while let Some(Some(verdict)) = self.verdicts.get(self.reported) {
            self.findings.report(&self.records.place(self.reported), verdict)?;
            self.reported += 1;
        }
        Ok(())
    }
}
