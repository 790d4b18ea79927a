//! Compiles the kernels with NVRTC, for the GPU that is there.
#![allow(unsafe_code)]

use std::ffi::CString;

use cudarc::nvrtc::{result, sys};

use crate::backend::{BackendError, Result};

macro_rules! joined {
    ($($file:literal),*) => { concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("kernels/", $file))),*) };
}

/// It includes no header, so that NVRTC's library is all that it takes of a toolkit.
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
    // SAFETY: it only tries to load NVRTC's library.
    unsafe { sys::is_culib_present() }
}

/// NVRTC must be present.
pub fn version() -> String {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to locals.
    _ = unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
    format!("{major}.{minor}")
}

/// Machine code, so that the driver's own compiler has no part in the bits.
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
