//! Compiles the kernels with NVRTC, for the GPU that is installed.
#![allow(unsafe_code)]

use std::ffi::CString;

use cudarc::nvrtc::{result, sys};

use crate::backend::{BackendError, Result};

/// Every module begins with the same headers. None includes a file, so NVRTC's library is the only part of the CUDA
/// toolkit that is needed.
macro_rules! source {
    ($definitions:literal, $($file:literal),*) => {
        source!(@join $definitions, "primitives.cuh", "common.cuh", "operands.cuh", $($file),*)
    };
    (@join $definitions:literal, $($file:literal),*) => {
        concat!($definitions, $("\n#line 1 \"", $file, "\"\n", include_str!(concat!("kernels/", $file))),*)
    };
}

/// The source and the kernel names of each module. The modules compile in parallel.
const MODULES: [(&str, &str); 5] = [
    (
        source!("#define QUANTIZED 0", "matmul.cu"),
        "matmul_1x8 matmul_1x16 matmul_1x32 matmul_1x64 matmul_1x128 matmul_2x128 matmul_2x256",
    ),
    (
        source!("#define QUANTIZED 1", "matmul.cu"),
        "quantized_matmul_1x8 quantized_matmul_1x16 quantized_matmul_1x32 quantized_matmul_1x64 \
         quantized_matmul_1x128 quantized_matmul_2x128",
    ),
    (
        source!("", "weights.cu", "rows.cu", "experts.cu", "recurrence.cu"),
        "pack_weights embed narrow_rows rms_norm rms_norm_runs update_rows gather_rows filter_rows move_states \
         route_rows group_choices narrow_choices mix_choices line_up_inputs keep_inputs prepare_inputs delta_rule",
    ),
    (
        source!("", "heads.cu", "attention.cu", "low_rank.cu"),
        "find_rotations store_heads attend_f16 attend_f32 join_chunks project_down project_up",
    ),
    (source!("", "selection.cuh", "pick.cu", "report.cu"), "pick report"),
];

/// What the kernels are compiled for.
#[derive(Clone, Copy)]
pub struct Target {
    pub capability: i32,
    /// If set, the kernels use instructions that only sm_90 has.
    pub is_hopper: bool,
    /// If set, a kernel may start before the previous one ends (programmatic dependent launch).
    pub overlaps: bool,
    /// The number of f16 parts that represent an activation in a matmul: its rounded value and, if 2, the residual.
    pub parts: usize,
}

pub struct Module {
    pub cubin: Vec<u8>,
    pub kernels: Vec<&'static str>,
}

/// Returns NVRTC's version. Its library must have been loaded.
pub fn version() -> String {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the pointers are to locals.
    _ = unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
    format!("{major}.{minor}")
}

pub fn compile(target: Target) -> Result<Vec<Module>> {
    std::thread::scope(|scope| {
        let compiling = MODULES.map(|(source, kernels)| {
            let kernels = kernels.split_whitespace().collect();
            scope.spawn(move || Ok(Module { cubin: cubin(source, target)?, kernels }))
        });
        compiling.into_iter().map(|thread| thread.join().expect("compiling doesn't panic")).collect()
    })
}

/// Compiles to machine code and not to PTX, so that the driver's own compiler can't affect the results.
fn cubin(source: &str, Target { capability, is_hopper, parts, .. }: Target) -> Result<Vec<u8>> {
    let failure = |cause: String| {
        BackendError::Device(format!("NVRTC {} could not compile for sm_{capability}: {cause}", version()))
    };
    let source = format!("#define HOPPER {}\n#define PARTS {parts}\n{source}", u8::from(is_hopper));
    let source = CString::new(source).expect("the source has no NUL");
    let program = result::create_program(&source, Some(c"kernels.cu")).map_err(|error| failure(error.to_string()))?;
    let architecture = format!("--gpu-architecture=sm_{capability}{}", if is_hopper { "a" } else { "" });
    let options = [&architecture, "--std=c++17", "--fmad=false", "--ptxas-options=--warn-on-spills"];
    let mut size = 0;
    let mut cubin = Vec::new();
    // SAFETY: the program lives until the last line, and the cubin's buffer has the size that NVRTC asked for.
    unsafe {
        let compiled = result::compile_program(program, &options)
            .and_then(|()| sys::nvrtcGetCUBINSize(program, &mut size).result())
            .and_then(|()| {
                cubin.resize(size, 0_u8);
                sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()
            });
        let log = result::get_program_log(program).unwrap_or_default();
        result::destroy_program(program).ok();
        let log = String::from_utf8_lossy(bytemuck::cast_slice(&log)).replace(['\0', '\n'], " ");
        if compiled.is_ok() && !log.trim().is_empty() {
            tracing::debug!("NVRTC remarks: {}", log.trim());
        }
        compiled.map(|()| cubin).map_err(|error| failure(format!("{error} {}", log.trim())))
    }
}
