//! A fork-join pool for work that lasts microseconds.
//!
//! The calling thread works too, and waits only for the workers that have joined the job. A worker whose core is busy
//! serving HTTP therefore delays nothing. Each thread starts on its own contiguous share of the tasks, which keeps its
//! memory reads sequential, and then steals from the other shares.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A waiting thread polls this many times before it starts to yield its core.
const SPINS: u32 = 400;
/// Workers park after this wait. It outlasts the gap between two steps, so they sleep only when the server is idle.
const PARK_AFTER: Duration = Duration::from_millis(1);

struct Job<'a> {
    tasks: usize,
    /// The closure takes the thread's index and then the task's index.
    work: &'a (dyn Fn(usize, usize) + Sync),
}

/// Pads a value to its own cache lines, to prevent false sharing.
#[repr(align(128))]
#[derive(Default)]
struct Apart<T>(T);

#[derive(Default)]
struct Shared {
    job: AtomicPtr<Job<'static>>,
    jobs_posted: AtomicUsize,
    workers_parked: AtomicUsize,
    closing: AtomicBool,
    shares: Vec<Share>,
    panic: Apart<Mutex<Option<Box<dyn Any + Send>>>>,
}

/// One thread's part in the job.
#[derive(Default)]
struct Share {
    /// Counts the tasks that any thread took from this share.
    taken: Apart<AtomicUsize>,
    is_inside: Apart<AtomicBool>,
}

impl Shared {
    fn take_tasks(&self, job: &Job, thread: usize) {
        let threads = self.shares.len();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (thread..threads).chain(0..thread) {
                let share = job.tasks * owner / threads..job.tasks * (owner + 1) / threads;
                let taken = &self.shares[owner].taken.0;
                // Checking before `fetch_add` keeps every thread from writing to a finished share's counter.
                while taken.load(Relaxed) < share.len() {
                    let task = share.start + taken.fetch_add(1, Relaxed);
                    if task < share.end {
                        (job.work)(thread, task);
                    }
                }
            }
        }));
        if let Err(payload) = outcome {
            *self.panic.0.lock() = Some(payload);
        }
    }

    fn serve(&self, thread: usize) {
        let mut jobs_seen = 0;
        let is_inside = &self.shares[thread].is_inside.0;
        while !self.closing.load(SeqCst) {
            let is_posted = || self.jobs_posted.load(SeqCst) != jobs_seen;
            if !poll_for(PARK_AFTER, is_posted) {
                // The caller either sees this count and unparks us, or has already posted the job that we check for
                // next.
                self.workers_parked.fetch_add(1, SeqCst);
                if !is_posted() {
                    thread::park();
                }
                self.workers_parked.fetch_sub(1, SeqCst);
                continue;
            }
            jobs_seen = self.jobs_posted.load(SeqCst);
            is_inside.store(true, SeqCst);
            // SAFETY: `Pool::for_each_with` clears the pointer, and waits for every `is_inside` to be false before its
            // job goes out of scope. We set `is_inside` before reading the pointer.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                self.take_tasks(job, thread);
            }
            is_inside.store(false, SeqCst);
        }
    }
}

/// Returns whether `ready` became true within `patience`.
fn poll_for(patience: Duration, ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > patience {
            return false;
        }
        thread::yield_now();
    }
    true
}

/// Tasks differ in length, and cores differ in speed. With this many tasks for each thread, all threads finish at about
/// the same time.
const TASKS_PER_THREAD: usize = 8;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// Starts a pool of `threads` threads, of which the calling thread is one.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shares = (0..threads.max(1)).map(|_| Share::default()).collect();
        let mut pool = Self { shared: Arc::new(Shared { shares, ..Shared::default() }), workers: Vec::new() };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("kernel-{index}"));
            pool.workers.push(builder.spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Returns the number of tasks that a job should have, if it can.
    pub fn enough_tasks(&self) -> usize {
        TASKS_PER_THREAD * self.threads()
    }

    /// Runs `work` once for each task, with the running thread's own element of `scratch`.
    pub fn for_each_with<S: Send>(&mut self, scratch: &mut [S], tasks: usize, work: impl Fn(&mut S, usize) + Sync) {
        assert!(scratch.len() >= self.threads());
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| work(&mut scratch[0], task));
        }
        let scratch = Disjoint::new(scratch);
        // SAFETY: each thread has its own index, and runs one task at a time.
        let work = |thread: usize, task: usize| work(unsafe { &mut scratch.slice(thread..thread + 1)[0] }, task);
        let job = Job { tasks, work: &work };

        let shared = &*self.shared;
        shared.shares.iter().for_each(|share| share.taken.0.store(0, Relaxed));
        shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        shared.jobs_posted.fetch_add(1, SeqCst);
        if shared.workers_parked.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.take_tasks(&job, 0);
        shared.job.store(std::ptr::null_mut(), SeqCst);
        for share in &shared.shares {
            poll_for(Duration::MAX, || !share.is_inside.0.load(SeqCst));
        }
        if let Some(payload) = shared.panic.0.lock().take() {
            resume_unwind(payload);
        }
    }

    pub fn for_each(&mut self, tasks: usize, work: impl Fn(usize) + Sync) {
        self.for_each_with(&mut vec![(); self.threads()], tasks, |(), task| work(task));
    }

    /// Runs `work` on each run of `size` items (the last may be shorter), with the run's index.
    pub fn for_chunks<T: Send>(&mut self, items: &mut [T], size: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let count = items.len();
        let items = Disjoint::new(items);
        self.for_each(count.div_ceil(size), |task| {
            // SAFETY: each task runs once, and the tasks' ranges don't overlap.
            work(task, unsafe { items.slice(task * size..count.min((task + 1) * size)) });
        });
    }

    /// Runs `work` on each item, with the running thread's own element of `scratch`.
    pub fn for_items<S: Send, T: Send>(
        &mut self,
        scratch: &mut [S],
        items: &mut [T],
        work: impl Fn(&mut S, &mut T) + Sync,
    ) {
        let count = items.len();
        let items = Disjoint::new(items);
        // SAFETY: each task runs once, and has an item of its own.
        self.for_each_with(scratch, count, |own, task| work(own, unsafe { &mut items.slice(task..task + 1)[0] }));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().ok();
        }
    }
}

/// A slice whose parts are written by different threads.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing a `Disjoint` only hands `&mut T` to other threads, under the contract of `slice`.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No slice from [`Self::slice`] that overlaps it may be live at the same time.
    pub unsafe fn read(&self, range: Range<usize>) -> &'a [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies in the borrowed slice, and the caller keeps writers away from it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// No two slices that are live at the same time may overlap.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller vouches that nobody else holds it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::deadline::with_timeout;

    #[test]
    fn every_task_runs_once_in_each_of_many_jobs() {
        with_timeout("the pool's jobs", || {
            let mut pool = Pool::new(3).unwrap();
            for tasks in (0..2000).map(|round| round % 23) {
                let mut counts = vec![0; tasks];
                pool.for_chunks(&mut counts, 1, |_, count| count[0] += 1);
                assert_eq!(counts, vec![1; tasks]);
            }
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        with_timeout("the pool's jobs", || {
            let mut pool = Pool::new(2).unwrap();
            assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each(8, |task| assert_ne!(task, 7)))).is_err());
            let done = AtomicUsize::new(0);
            pool.for_each(8, |_| _ = done.fetch_add(1, Relaxed));
            assert_eq!(done.into_inner(), 8);
        });
    }
}
