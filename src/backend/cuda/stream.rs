//! Queues a pass's launches, and replays them as one graph when the same pass comes again.
//!
//! What changes from step to step (tokens, positions, page tables) is in buffers, so that two steps with as many rows
//! have the same launches. A graph is found by all its launches' bytes, and so can't be replayed for any others.

use std::collections::HashMap;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use super::driver::{ARGUMENT_WORDS, Allocation, DeviceAddress, Function, Gpu, Graph};
use crate::backend::staging::Memory;
use crate::backend::{DeviceTraffic, Result};

pub const KERNELS: [&str; 19] = [
    "embed",
    "rms_norm",
    "add_rows",
    "move_states",
    "join_splits",
    "pick",
    "report",
    "store_heads_f16",
    "store_heads_f32",
    "attend_split_f16",
    "attend_split_f32",
    "matmul_bf16_1x1",
    "matmul_bf16_2x4",
    "matmul_bf16_2x8",
    "matmul_bf16_4x8",
    "matmul_f16_1x1",
    "matmul_f16_2x4",
    "matmul_f16_2x8",
    "matmul_f16_4x8",
];
/// A queue with fewer launches than this gains nothing from a graph.
const LEAST_GRAPH_LAUNCHES: usize = 8;
const MAX_GRAPHS: usize = 512;
/// A queued launch begins with this many words: the kernel's number, the three grid sizes and the thread count.
const HEAD_WORDS: usize = 5;

/// A kernel's argument struct, written field by field. Its pointers come first, so that none needs padding.
#[derive(Default)]
pub struct Arguments {
    words: [u32; ARGUMENT_WORDS],
    used: usize,
}

impl Arguments {
    pub fn new(pointers: &[DeviceAddress], counts: &[usize]) -> Self {
        let words = pointers.iter().flat_map(|pointer| pointer.words());
        let counts = counts.iter().map(|&count| u32::try_from(count).unwrap_or(u32::MAX));
        words.chain(counts).fold(Self::default(), Self::word)
    }

    pub fn float(self, value: f32) -> Self {
        self.word(value.to_bits())
    }

    fn word(mut self, word: u32) -> Self {
        self.words[self.used] = word;
        Self { used: self.used + 1, ..self }
    }
}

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
    functions: Vec<Function>,
    queue: Vec<[u32; HEAD_WORDS + ARGUMENT_WORDS]>,
    /// The graphs by the hash of their launches. A pass seen only once has `None`, and is captured the next time.
    graphs: HashMap<u128, Option<Graph>>,
    pub traffic: DeviceTraffic,
}

impl Stream {
    pub fn new(gpu: Arc<Gpu>, cubin: &[u8]) -> Result<Self> {
        let functions = gpu.load_kernels(cubin, &KERNELS)?;
        Ok(Self { gpu, functions, queue: Vec::new(), graphs: HashMap::new(), traffic: DeviceTraffic::default() })
    }

    /// Queues a launch, unless its grid is empty.
    pub fn launch(&mut self, kernel: &str, grid: [usize; 3], threads: usize, arguments: &Arguments) {
        let number = KERNELS.iter().position(|known| *known == kernel).expect("a known kernel");
        let mut launch = [0; _];
        launch[..HEAD_WORDS].copy_from_slice(&[number, grid[0], grid[1], grid[2], threads].map(|count| count as u32));
        launch[HEAD_WORDS..].copy_from_slice(&arguments.words);
        self.queue.extend(Some(launch).filter(|_| !grid.contains(&0)));
    }

    /// Drops the queued launches of a pass that failed midway.
    pub fn discard(&mut self) {
        self.queue.clear();
    }

    /// Sends the queue to the device, without waiting for it.
    pub fn flush(&mut self) -> Result<()> {
        let Self { gpu, functions, queue, graphs, traffic } = self;
        let queue = queue.drain(..);
        let launch_all = || {
            queue.as_slice().iter().try_for_each(|&[number, x, y, z, threads, ref arguments @ ..]| {
                gpu.launch(functions[number as usize], [x, y, z], threads, arguments)
            })
        };
        if queue.len() < LEAST_GRAPH_LAUNCHES {
            return launch_all();
        }
        let key = xxh3_128(bytemuck::cast_slice(queue.as_slice().as_flattened()));
        let Some(known) = graphs.get_mut(&key) else {
            if graphs.len() == MAX_GRAPHS {
                graphs.clear();
            }
            graphs.insert(key, None);
            return launch_all();
        };
        traffic.graph_replays += 1;
        match known {
            Some(graph) => graph.launch(),
            None => known.insert(gpu.capture(launch_all)?).launch(),
        }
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
        buffer.0.as_ref().filter(|_| !host.is_empty()).map_or(Ok(()), |allocation| allocation.write(0, host))?;
        Ok(address)
    }

    fn download(&mut self, buffer: &Buffer, host: &mut [u32]) -> Result<()> {
        self.flush()?;
        self.traffic.bytes_to_host += size_of_val(host);
        if host.is_empty() { Ok(()) } else { buffer.0.as_ref().expect("a kernel has written it").read(host) }
    }
}
