//! Times each kernel separately if this module's log level is trace. Passes then run without CUDA graphs, and kernels
//! do not overlap.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::driver::Gpu;
use super::launch::{Arguments, Launch};
use crate::backend::Result;

/// The forward pass that launches belong to. A pass is sent in several batches of launches.
#[derive(Clone, Copy, Default)]
pub struct Pass {
    pub number: u64,
    pub rows: usize,
}

pub fn are_wanted() -> bool {
    tracing::enabled!(tracing::Level::TRACE)
}

/// Runs the launches through `send`, and logs one line for each set of launches that do the same work.
pub fn log(
    gpu: &Arc<Gpu>,
    pass: Pass,
    queue: &[(Launch, Arguments)],
    send: impl Fn(&(Launch, Arguments)) -> Result<()>,
) -> Result<()> {
    let mut events = vec![gpu.mark()?];
    for queued in queue {
        send(queued)?;
        events.push(gpu.mark()?);
    }
    gpu.wait()?;
    let mut times: BTreeMap<_, Vec<Duration>> = BTreeMap::new();
    for ((launch, _), around) in queue.iter().zip(events.windows(2)) {
        let work = (launch.kernel, launch.least_bytes, launch.operations, launch.issued_operations);
        times.entry(work).or_default().push(around[1].since(&around[0])?);
    }
    for ((kernel, least_bytes, operations, issued_operations), mut times) in times {
        times.sort_unstable();
        let launches = times.len();
        let median_seconds = times[times.len() / 2].as_secs_f64();
        tracing::trace!(
            pass = pass.number,
            rows = pass.rows,
            kernel,
            launches,
            median_seconds,
            least_bytes,
            operations,
            issued_operations
        );
    }
    Ok(())
}
