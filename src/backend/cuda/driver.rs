//! A wrapper around the CUDA driver, which is loaded on first use. Only this file can create a [`DeviceAddress`].
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};
use parking_lot::Mutex;

use crate::backend::{BackendError, Result};

/// A kernel's arguments take at most this many words.
pub const ARGUMENT_WORDS: usize = 32;

/// Waiting for a stream while it is being captured spoils the capture, even from another thread. Any thread may free
/// memory, which waits for the memory's stream, so capturing and freeing both hold this lock.
static CAPTURE: Mutex<()> = Mutex::new(());

#[derive(Clone, Copy, Default)]
pub struct DeviceAddress(sys::CUdeviceptr);

impl DeviceAddress {
    pub const NULL: Self = Self(0);

    pub fn after_words(self, words: usize) -> Self {
        Self(self.0 + 4 * words as u64)
    }

    pub fn words(self) -> [u32; 2] {
        bytemuck::cast(self.0)
    }
}

/// The first visible GPU, with one stream.
pub struct Gpu {
    context: sys::CUcontext,
    stream: sys::CUstream,
    pub name: String,
    /// The compute capability, such as 90 for sm_90.
    pub capability: i32,
    pub multiprocessors: usize,
    /// The most shared memory that a block can have, which is nearly all of a multiprocessor's.
    pub shared_bytes: usize,
}

/// A launch's grid size, block size and dynamic shared memory.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
}

// SAFETY: the driver's handles may be used from any thread that has made their context current, as `call` does.
unsafe impl Send for Gpu {}
// SAFETY: `call` makes the context current on each thread, and the driver does its own locking.
unsafe impl Sync for Gpu {}

fn check(doing: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        error => Err(BackendError::Device(format!("CUDA could not {doing}: {error:?}"))),
    }
}

impl Gpu {
    /// Returns the newest major version of CUDA that the driver supports, or `None` if there is no driver.
    pub fn driver_major_version() -> Option<i32> {
        let mut version = 0;
        // SAFETY: the second call is made only once the first has loaded the library, and its pointer is to a local.
        let is_known = unsafe { sys::is_culib_present() && sys::cuDriverGetVersion(&mut version).result().is_ok() };
        is_known.then_some(version / 1000)
    }

    /// Opens the first visible GPU. Call it only if there is a driver.
    pub fn open() -> Result<Arc<Self>> {
        let mut device = 0;
        let mut name = [0_u8; 256];
        let mut numbers = [0; 4];
        let mut context = null_mut();
        let attributes = [
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        ];
        // SAFETY: each pointer is to a local of the type and size that the call writes.
        unsafe {
            check("find a GPU", sys::cuInit(0))?;
            check("find a GPU", sys::cuDeviceGet(&mut device, 0))?;
            check("name the GPU", sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            for (number, attribute) in numbers.iter_mut().zip(attributes) {
                check("describe the GPU", sys::cuDeviceGetAttribute(number, attribute, device))?;
            }
            check("open the GPU", sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let capability = 10 * numbers[0] + numbers[1];
        let multiprocessors = numbers[2] as usize;
        let shared_bytes = numbers[3] as usize;
        Self { context, stream: null_mut(), name, capability, multiprocessors, shared_bytes }.with_new_stream()
    }

    pub fn with_new_stream(&self) -> Result<Arc<Self>> {
        let mut stream = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        self.call("make a stream", || unsafe { sys::cuStreamCreate(&mut stream, flags) })?;
        Ok(Arc::new(Self { stream, name: self.name.clone(), ..*self }))
    }

    /// Makes the context current before each driver call, because a model is loaded on one thread and run on another.
    fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        // SAFETY: the context is retained for as long as the process lives.
        check("use the GPU", unsafe { sys::cuCtxSetCurrent(self.context) })?;
        check(doing, call())
    }

    pub fn free_bytes(&self) -> Result<usize> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to locals.
        self.call("measure its memory", || unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }).map(|()| free)
    }

    /// Allocates device memory. If there is too little, the error quotes `what`, which names the memory's purpose and
    /// the flag that would shrink it.
    ///
    /// The memory is filled with NaN. Otherwise it could hold the results of an earlier run, which would hide from the
    /// start-up check that a kernel wrote nothing.
    pub fn allocate(self: &Arc<Self>, words: usize, what: &'static str) -> Result<Allocation> {
        let mut address = 0;
        let mut result = CUresult::CUDA_SUCCESS;
        let allocated = self.call("allocate memory", || {
            // SAFETY: the pointer is to a local.
            result = unsafe { sys::cuMemAlloc_v2(&mut address, words.max(1).saturating_mul(4)) };
            result
        });
        if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            let cause = format!("the GPU has no {} MiB left", words.div_ceil(1 << 18));
            return Err(BackendError::Allocation { what, source: std::io::Error::other(cause) });
        }
        allocated?;
        let allocation = Allocation { gpu: Arc::clone(self), address: DeviceAddress(address), words };
        // SAFETY: the range is the allocation's own, and the stream is never destroyed.
        self.call("fill memory", || unsafe { sys::cuMemsetD32Async(address, u32::MAX, words, self.stream) })?;
        Ok(allocation)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        self.call("finish its work", || unsafe { sys::cuStreamSynchronize(self.stream) })
    }

    /// Loads `cubin` and returns the named kernels. The module stays loaded for as long as the process lives.
    pub fn load_kernels(&self, cubin: &[u8], names: &[&str]) -> Result<Vec<Function>> {
        let mut module = null_mut();
        let doing = "load the kernels (is NVRTC newer than the driver?)";
        // SAFETY: the image is a complete cubin, exactly as NVRTC produced it.
        self.call(doing, || unsafe { sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()) })?;
        let find = |name: &&str| {
            let mut function = null_mut();
            let name = CString::new(*name).expect("a name has no NUL");
            // SAFETY: the module is loaded, and the name ends in NUL.
            self.call("find a kernel", || unsafe { sys::cuModuleGetFunction(&mut function, module, name.as_ptr()) })?;
            self.allow_all_shared_memory(function).map(|()| Function(function))
        };
        names.iter().map(find).collect()
    }

    /// Lets a kernel use all shared memory. Every kernel gets the same carveout between the L1 cache and shared memory,
    /// because only kernels with equal carveouts can run on one multiprocessor at the same time.
    fn allow_all_shared_memory(&self, function: sys::CUfunction) -> Result<()> {
        use CUfunction_attribute::*;
        let mut fixed = 0;
        let doing = "give a kernel its shared memory";
        // SAFETY: the function is loaded, and the pointer is to a local.
        self.call(doing, || unsafe {
            sys::cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        })?;
        let settings = [
            (CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes as i32 - fixed),
            (CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ];
        for (name, value) in settings {
            // SAFETY: the function is loaded.
            self.call(doing, || unsafe { sys::cuFuncSetAttribute(function, name, value) })?;
        }
        Ok(())
    }

    /// Launches a kernel. `overlaps` enables programmatic dependent launch: the kernel may start before the previous
    /// one ends, and must wait for it itself.
    ///
    /// Kernels trust their arguments, so a wrong one can corrupt or fault the device's memory, but not the host's.
    pub fn launch(
        &self,
        function: Function,
        Geometry { grid, threads, shared_bytes }: Geometry,
        overlaps: bool,
        arguments: &[u32; ARGUMENT_WORDS],
    ) -> Result<()> {
        let mut aligned: [u64; ARGUMENT_WORDS / 2] = bytemuck::cast(*arguments);
        let mut parameters = [aligned.as_mut_ptr().cast::<c_void>()];
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes,
            hStream: self.stream,
            attrs: &mut overlap,
            numAttrs: overlaps.into(),
        };
        // SAFETY: each kernel takes one struct no larger than `aligned`, which the driver copies before it returns.
        self.call("launch a kernel", || unsafe {
            sys::cuLaunchKernelEx(&config, function.0, parameters.as_mut_ptr(), null_mut())
        })
    }

    /// Records an event after all the work that has been sent so far.
    pub fn mark(self: &Arc<Self>) -> Result<Event> {
        let mut event = null_mut();
        // SAFETY: the pointer is to a local.
        self.call("make an event", || unsafe { sys::cuEventCreate(&mut event, 0) })?;
        let event = Event { gpu: Arc::clone(self), event };
        event.record(false).map(|()| event)
    }

    /// Captures the launches of `launch_all` in a CUDA graph, without running them.
    pub fn capture(self: &Arc<Self>, launch_all: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut graph = null_mut();
        let mut runnable = null_mut();
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let capturing = CAPTURE.lock();
        // SAFETY: the stream is never destroyed.
        self.call("record a graph", || unsafe { sys::cuStreamBeginCapture_v2(self.stream, mode) })?;
        let launched = launch_all();
        // SAFETY: the pointer is to a local.
        self.call("record a graph", || unsafe { sys::cuStreamEndCapture(self.stream, &mut graph) })?;
        drop(capturing);
        // SAFETY: the graph was just created, and the executable graph doesn't refer to it after instantiation.
        self.call("prepare a graph", || unsafe {
            let result = sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0);
            _ = sys::cuGraphDestroy(graph);
            result
        })?;
        let graph = Graph { gpu: Arc::clone(self), runnable };
        launched.map(|()| graph)
    }
}

#[derive(Clone, Copy)]
pub struct Function(sys::CUfunction);

// SAFETY: a function handle is only used through `Gpu::call`.
unsafe impl Send for Function {}

pub struct Event {
    gpu: Arc<Gpu>,
    event: sys::CUevent,
}

// SAFETY: an event is only used through `Gpu::call`.
unsafe impl Send for Event {}

impl Event {
    /// Moves the event to after all the work that has been sent so far. During a capture `is_captured` must be set,
    /// and each run of the graph then records the event.
    pub fn record(&self, is_captured: bool) -> Result<()> {
        let flags = if is_captured { sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32 } else { 0 };
        // SAFETY: the event lives until it is dropped, and the stream is never destroyed.
        self.gpu.call("record an event", || unsafe { sys::cuEventRecordWithFlags(self.event, self.gpu.stream, flags) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event lives until it is dropped.
        self.gpu.call("finish its work", || unsafe { sys::cuEventSynchronize(self.event) })
    }

    /// Returns the device time between two events, both of which must have completed.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the pointer is to a local.
        self.gpu.call("time a kernel", || unsafe {
            sys::cuEventElapsedTime_v2(&mut milliseconds, earlier.event, self.event)
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` is the event's only owner.
        self.gpu.call("drop an event", || unsafe { sys::cuEventDestroy_v2(self.event) }).ok();
    }
}

pub struct Graph {
    gpu: Arc<Gpu>,
    runnable: sys::CUgraphExec,
}

// SAFETY: a graph may move between threads, but not be used by two at once, so `Graph` isn't `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    pub fn launch(&self) -> Result<()> {
        // SAFETY: the graph lives until it is dropped.
        self.gpu.call("replay a graph", || unsafe { sys::cuGraphLaunch(self.runnable, self.gpu.stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `self` is the graph's only owner, and the driver lets a run that is under way finish.
        self.gpu.call("drop a graph", || unsafe { sys::cuGraphExecDestroy(self.runnable) }).ok();
    }
}

/// A block of device memory, measured in 32-bit words. Copies run in stream order with the kernels.
pub struct Allocation {
    gpu: Arc<Gpu>,
    pub address: DeviceAddress,
    pub words: usize,
}

impl Allocation {
    fn part(&self, first: usize, words: usize) -> sys::CUdeviceptr {
        assert!(first + words <= self.words);
        self.address.after_words(first).0
    }

    pub fn write(&self, first: usize, host: &[u32]) -> Result<()> {
        let to = self.part(first, host.len());
        let bytes = size_of_val(host);
        let stream = self.gpu.stream;
        // SAFETY: both ranges are in bounds, and the driver has read pageable memory by the time that it returns.
        self.gpu
            .call("copy to the GPU", || unsafe { sys::cuMemcpyHtoDAsync_v2(to, host.as_ptr().cast(), bytes, stream) })
    }

    pub fn read(&self, host: &mut [u32]) -> Result<()> {
        let from = self.part(0, host.len());
        let bytes = size_of_val(host);
        let stream = self.gpu.stream;
        // SAFETY: both ranges are in bounds, and `host` stays borrowed until the stream is idle.
        self.gpu.call("copy from the GPU", || unsafe {
            sys::cuMemcpyDtoHAsync_v2(host.as_mut_ptr().cast(), from, bytes, stream)
        })?;
        self.gpu.wait()
    }

    /// Copies `words` words within the allocation. The two ranges must not overlap.
    pub fn copy_within(&self, from: usize, to: usize, words: usize) -> Result<()> {
        let from = self.part(from, words);
        let to = self.part(to, words);
        let stream = self.gpu.stream;
        // SAFETY: both ranges are in bounds.
        self.gpu.call("copy on the GPU", || unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, 4 * words, stream) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _no_capture = CAPTURE.lock();
        self.gpu.wait().ok();
        // SAFETY: `self` is the memory's only owner, and no kernel is running.
        self.gpu.call("free memory", || unsafe { sys::cuMemFree_v2(self.address.0) }).ok();
    }
}
