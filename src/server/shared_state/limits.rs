//! A thread that reports each tenant's use to the store, and brings back its debt and this replica's lease.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use redis::{Connection, RedisResult, Script};

use super::responses;
use super::store::{Store, key};
use crate::server::tenant::{SharedStanding, Tenant, Tenants, UsageReport};

/// A tenant that has work is reported this often, and sooner if its number of sequences changes.
const BUSY_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_INTERVAL: Duration = Duration::from_millis(500);
const LEAST_INTERVAL: Duration = Duration::from_millis(2);

const SOURCE: &str = include_str!("limits.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

struct Exchange {
    replica: String,
    store: Arc<Store>,
    tenants: Arc<Tenants>,
    /// When each tenant was last reported, by its name.
    reported: HashMap<String, Option<Instant>>,
}

/// Makes the first exchange before it returns, so that no request is counted by this replica alone.
pub fn start(
    store: Arc<Store>,
    tenants: Arc<Tenants>,
    wake_scheduler: impl Fn() + Send + 'static,
) -> std::io::Result<()> {
    let replica = format!("{:032x}", rand::random::<u128>());
    let mut exchange = Exchange { replica, store, tenants, reported: HashMap::new() };
    exchange.run();
    let keep_exchanging = move || {
        loop {
            std::thread::sleep(if exchange.store.is_down() { IDLE_INTERVAL } else { LEAST_INTERVAL });
            exchange.tenants.await_load_change(BUSY_INTERVAL);
            if exchange.run() {
                wake_scheduler();
            }
        }
    };
    std::thread::Builder::new().name("shared-state".to_owned()).spawn(keep_exchanging).map(drop)
}

impl Exchange {
    /// Returns true if a tenant may now run more sequences.
    fn run(&mut self) -> bool {
        let tenants = self.tenants.all();
        let limits_before = Vec::from_iter(tenants.iter().map(|tenant| tenant.limits().max_running));
        let result = self.forget_removed(&tenants).and_then(|()| self.exchange(&tenants));
        self.store.note_exchange(result.as_ref().err());
        if result.is_err() {
            for tenant in &tenants {
                tenant.account.lock().count_alone();
                self.reported.insert(tenant.name.clone(), None);
            }
        }
        tenants.iter().zip(limits_before).any(|(tenant, before)| tenant.limits().max_running > before)
    }

    /// Deletes the responses of the tenants that a reload has removed, so that a later tenant of the same name can't
    /// read them.
    fn forget_removed(&mut self, tenants: &[Arc<Tenant>]) -> RedisResult<()> {
        let names = HashSet::<&String>::from_iter(tenants.iter().map(|tenant| &tenant.name));
        for removed in Vec::from_iter(self.reported.keys().filter(|name| !names.contains(name)).cloned()) {
            self.store.call(|connection| responses::remove_all(connection, &removed))?;
            self.reported.remove(&removed);
        }
        Ok(())
    }

    fn exchange(&mut self, tenants: &[Arc<Tenant>]) -> RedisResult<()> {
        let mut due = Vec::new();
        for tenant in tenants {
            let reported = self.reported.entry(tenant.name.clone()).or_default();
            let Some(report) = tenant.account.lock().report() else { continue };
            let is_busy = report.tokens > 0.0 || report.lease + report.load.running + report.load.waiting > 0;
            if is_busy || reported.is_none_or(|time| time.elapsed() > IDLE_INTERVAL) {
                *reported = Some(Instant::now());
                due.push((tenant, report));
            }
        }
        let standings = self.store.call(|connection| self.send(connection, &due))?;
        let now = Instant::now();
        for ((tenant, report), (debt, lease)) in due.iter().zip(standings) {
            tenant.account.lock().adopt(report, SharedStanding { debt, lease }, now);
        }
        Ok(())
    }

    /// Sends all reports in one round trip, and returns each tenant's debt and lease.
    fn send(&self, connection: &mut Connection, due: &[(&Arc<Tenant>, UsageReport)]) -> RedisResult<Vec<(f64, usize)>> {
        let mut pipeline = redis::pipe();
        // Loading the script each time survives a restart of the store, and shows that it answers if nothing is due.
        pipeline.cmd("SCRIPT").arg("LOAD").arg(SOURCE).ignore();
        for (tenant, UsageReport { policy, tokens, load, lease }) in due {
            let mut call = SCRIPT.prepare_invoke();
            call.key(key(&tenant.name, "v1:debt")).key(key(&tenant.name, "v1:leases")).arg(&self.replica);
            call.arg(policy.tokens_per_minute.unwrap_or(0)).arg(tokens);
            call.arg(policy.max_concurrent.unwrap_or(0)).arg(load.running).arg(load.waiting).arg(lease);
            pipeline.invoke_script(&call);
        }
        pipeline.query(connection)
    }
}
