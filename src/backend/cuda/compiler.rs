//! Compiles the kernels with NVRTC, for the GPU that is installed.
#![allow(unsafe_code)]

use std::ffi::CString;

use cudarc::nvrtc::{result, sys};

use crate::backend::{BackendError, Result};

macro_rules! joined {
    ($($file:literal),*) => { concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("kernels/", $file))),*) };
}

/// The kernels' source includes no header, so NVRTC's library is the only part of the CUDA toolkit that is needed.
const SOURCE: &str = joined!(
    "primitives.cuh",
    "common.cuh",
    "matmul.cu",
    "rows.cu",
    "attention.cu",
    "selection.cuh",
    "pick.cu",
    "report.cu"
);

pub fn is_present() -> bool {
    // SAFETY: the call only tries to load NVRTC's library.
    unsafe { sys::is_culib_present() }
}

/// Returns NVRTC's version. Call it only if [`is_present`] is true.
pub fn version() -> String {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to locals.
    _ = unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
    format!("{major}.{minor}")
}

/// Compiles the kernels to machine code and not to PTX, so that the driver's own compiler can't affect the results.
pub fn cubin(capability: i32) -> Result<Vec<u8>> {
    let failure = |cause: String| {
        BackendError::Device(format!("NVRTC {} could not compile for sm_{capability}: {cause}", version()))
    };
    let source = CString::new(SOURCE).expect("the source has no NUL");
    let program = result::create_program(&source, Some(c"kernels.cu")).map_err(|error| failure(error.to_string()))?;
    let options = [&format!("--gpu-architecture=sm_{capability}"), "--std=c++17", "--fmad=false"];
    let (mut size, mut cubin) = (0, Vec::new());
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
        compiled.map(|()| cubin).map_err(|error| failure(format!("{error} {}", log.trim())))
    }
}
