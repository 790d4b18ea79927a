//! What the operating system knows of this process: its memory, and its threads' time and priority.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

fn of_own_process<T>(read: impl FnOnce(&Process) -> Option<T>) -> Option<T> {
    let mut system = System::new();
    let own = sysinfo::get_current_pid().ok()?;
    let memory = ProcessRefreshKind::nothing().with_memory().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    read(system.process(own)?)
}

/// Returns the lowest memory limit among the machine, the container, and the process's cgroup and its ancestors.
pub fn memory_limit() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let groups = [system.cgroup_limits(), of_own_process(Process::cgroup_limits)];
    let limit = groups.into_iter().flatten().map(|group| group.total_memory).fold(system.total_memory(), u64::min);
    usize::try_from(limit).unwrap_or(usize::MAX)
}

/// Returns the memory that this process could still allocate, given its limit and what other programs use.
pub fn free_bytes() -> usize {
    /// This much is reserved for the steps and requests that keep running in the meantime.
    const MARGIN_BYTES: usize = 64 << 20;
    let mut system = System::new();
    system.refresh_memory();
    let of_machine = usize::try_from(system.available_memory()).unwrap_or(usize::MAX);
    of_machine.min(memory_limit().saturating_sub(resident_bytes().unwrap_or(0))).saturating_sub(MARGIN_BYTES)
}

pub fn resident_bytes() -> Option<usize> {
    of_own_process(|process| process.memory().try_into().ok())
}

/// Returns the processor time that the calling thread has used.
pub fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Permanently lowers the calling thread's priority below that of the model's threads. Those synchronize in every
/// layer, so a busy thread that competes with one of them slows them all.
pub fn lower_thread_priority() {
    const NICENESS: i32 = 10;
    // Only Linux gives each thread a priority of its own.
    if cfg!(target_os = "linux") {
        rustix::process::setpriority_process(None, NICENESS).ok();
    }
}
