//! Queues a pass's launches, and replays them as CUDA graphs when the same launches come again.
//!
//! The data that changes from step to step (tokens, positions, page tables) is in buffers, and counts are padded to a
//! few sizes, so many steps have identical launches. A graph is keyed by a hash of all its launches and their
//! arguments, so it is never replayed for different ones.

use std::collections::HashMap;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::compiler::{self, Target};
use super::driver::{Allocation, DeviceAddress, Function, Geometry, Gpu, Graph};
use super::idle_time::IdleTimer;
use super::kernel_times::{self, Pass};
use super::launch::{Arguments, Launch};
use crate::backend::staging::Memory;
use crate::backend::{DeviceTraffic, Result};

/// A queue with fewer launches than this gains nothing from a graph.
const LEAST_GRAPH_LAUNCHES: usize = 8;
const MAX_GRAPHS: usize = 1024;
/// Once a pass has queued this many launches, we send them, so that the device works while the host queues the rest.
const OPENING_LAUNCHES: usize = 32;

/// Device memory that is reused from step to step.
#[derive(Default)]
pub struct Buffer(Option<Allocation>);

impl Buffer {
    pub fn address(&self) -> DeviceAddress {
        self.0.as_ref().map_or(DeviceAddress::NULL, |allocation| allocation.address)
    }
}

pub struct Stream {
    pub gpu: Arc<Gpu>,
    pub target: Target,
    functions: HashMap<&'static str, Function>,
    queue: Vec<(Launch, Arguments)>,
    /// True until the first launches of the current pass have been sent.
    is_opening: bool,
    /// The graphs by the hash of their launches. A pass seen only once has `None`, and is captured the next time.
    graphs: HashMap<u128, Option<Graph>>,
    traffic: DeviceTraffic,
    idle_timer: IdleTimer,
    pass: Pass,
    /// If this is set, each launch adds its kernel's name. The start-up check uses that to say what failed.
    pub launched: Option<Vec<&'static str>>,
}

impl Stream {
    /// Compiles and loads the kernels.
    pub fn new(gpu: Arc<Gpu>, target: Target) -> Result<Self> {
        let mut functions = HashMap::new();
        for module in compiler::compile(target)? {
            functions.extend(module.kernels.iter().copied().zip(gpu.load_kernels(&module.cubin, &module.kernels)?));
        }
        Self::with_kernels(gpu, target, functions)
    }

    /// Opens a second stream with the same kernels.
    pub fn sibling(&self) -> Result<Self> {
        Self::with_kernels(self.gpu.with_new_stream()?, self.target, self.functions.clone())
    }

    fn with_kernels(gpu: Arc<Gpu>, target: Target, functions: HashMap<&'static str, Function>) -> Result<Self> {
        Ok(Self {
            idle_timer: IdleTimer::new(&gpu)?,
            gpu,
            target,
            functions,
            queue: Vec::new(),
            is_opening: true,
            graphs: HashMap::new(),
            traffic: DeviceTraffic::default(),
            pass: Pass::default(),
            launched: None,
        })
    }

    /// Queues a launch, unless its grid is empty.
    pub fn launch(&mut self, launch: Launch, arguments: Arguments) {
        if launch.geometry.grid.contains(&0) {
            return;
        }
        if let Some(launched) = &mut self.launched {
            launched.push(launch.kernel);
        }
        self.queue.push((launch, arguments));
    }

    pub fn begin_pass(&mut self, rows: usize) {
        self.discard();
        self.pass = Pass { number: self.pass.number + 1, rows };
    }

    /// Drops any launches that are still queued from a pass that failed midway.
    pub fn discard(&mut self) {
        self.queue.clear();
        self.is_opening = true;
    }

    /// Sends the first launches of a pass once `OPENING_LAUNCHES` of them are queued.
    pub fn flush_opening(&mut self) -> Result<()> {
        if self.is_opening && self.queue.len() >= OPENING_LAUNCHES { self.flush() } else { Ok(()) }
    }

    /// Sends the queue to the device, without waiting for it.
    pub fn flush(&mut self) -> Result<()> {
        if self.queue.is_empty() {
            return Ok(());
        }
        let Self { gpu, target, functions, queue, is_opening, graphs, traffic, idle_timer, pass, .. } = self;
        *is_opening = false;
        let resumed = idle_timer.resume();
        let queue = queue.drain(..);
        let send = |(launch, arguments): &(Launch, Arguments), overlaps| {
            gpu.launch(functions[launch.kernel], launch.geometry, overlaps, arguments.words())
        };
        let record_start = |is_captured| resumed.map_or(Ok(()), |event| event.record(is_captured));
        if kernel_times::are_wanted() {
            record_start(false)?;
            return kernel_times::log(gpu, *pass, queue.as_slice(), |queued| send(queued, false));
        }
        let launch_all = |is_captured| {
            record_start(is_captured)?;
            queue.as_slice().iter().try_for_each(|queued| send(queued, target.overlaps))
        };
        if queue.len() < LEAST_GRAPH_LAUNCHES {
            return launch_all(false);
        }
        let key = digest(queue.as_slice(), resumed.is_some());
        let Some(known) = graphs.get_mut(&key) else {
            if graphs.len() == MAX_GRAPHS {
                graphs.clear();
            }
            graphs.insert(key, None);
            return launch_all(false);
        };
        traffic.graph_replays += 1;
        match known {
            Some(graph) => graph.launch(),
            None => known.insert(gpu.capture(|| launch_all(true))?).launch(),
        }
    }

    /// Waits for all the work that has been sent.
    pub fn wait(&mut self) -> Result<()> {
        self.traffic.idle += self.idle_timer.finish(&self.gpu, || self.gpu.wait())?;
        Ok(())
    }

    pub fn take_traffic(&mut self) -> DeviceTraffic {
        std::mem::take(&mut self.traffic)
    }

    pub fn discard_traffic(&mut self) {
        self.take_traffic();
        self.idle_timer.skip_wait();
    }

    /// Makes `buffer` hold at least `words` words, and returns its address. Its contents are lost if it has to grow.
    pub fn reserve(&mut self, buffer: &mut Buffer, words: usize) -> Result<DeviceAddress> {
        if buffer.0.as_ref().is_none_or(|allocation| allocation.words < words) {
            // Queued launches may use the old memory.
            self.flush()?;
            buffer.0 = None;
            let what = "a step's buffers (lower --max-batch-tokens or --kv-cache-tokens)";
            buffer.0 = Some(self.gpu.allocate(words.next_power_of_two(), what)?);
        }
        Ok(buffer.address())
    }
}

fn digest(launches: &[(Launch, Arguments)], records_start: bool) -> u128 {
    let mut hasher = Xxh3::new();
    hasher.update(&[records_start.into()]);
    for (launch, arguments) in launches {
        let Geometry { grid: [x, y, z], threads, shared_bytes } = launch.geometry;
        hasher.update(launch.kernel.as_bytes());
        hasher.update(bytemuck::bytes_of(&[x, y, z, threads, shared_bytes]));
        hasher.update(bytemuck::bytes_of(arguments.words()));
    }
    hasher.digest128()
}

/// An upload runs before the launches that are still queued, so none of those may need the buffer's earlier contents.
impl Memory for Stream {
    type Address = DeviceAddress;
    type Buffer = Buffer;

    fn lend(_: &[u32]) -> Option<DeviceAddress> {
        None
    }

    fn view(_: &Buffer) -> Option<&[u32]> {
        None
    }

    fn upload(&mut self, host: &[u32], buffer: &mut Buffer) -> Result<DeviceAddress> {
        let address = self.reserve(buffer, host.len())?;
        self.traffic.bytes_to_device += size_of_val(host);
        if !host.is_empty() {
            buffer.0.as_ref().map_or(Ok(()), |allocation| allocation.write(0, host))?;
        }
        Ok(address)
    }

    fn download(&mut self, buffer: &Buffer, host: &mut [u32]) -> Result<()> {
        self.flush()?;
        self.traffic.bytes_to_host += size_of_val(host);
        if !host.is_empty() {
            let allocation = buffer.0.as_ref().expect("a kernel has written it");
            self.traffic.idle += self.idle_timer.finish(&self.gpu, || allocation.read(host))?;
        }
        Ok(())
    }
}
