//! In tests, `--device cuda` runs on the host shim. If `VERIROW_TEST_GPU` names a value of `--cuda-kernels`, it runs on
//! the machine's own GPU with those kernels.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::waiting::output_of;

const GPU_VARIABLE: &str = "VERIROW_TEST_GPU";

pub fn is_shim() -> bool {
    std::env::var_os(GPU_VARIABLE).is_none()
}

/// The folder that holds the stand-ins for the driver and NVRTC, which are built on first use.
pub static SHIM_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-shim");
    let build = output_of(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/shim/build")).arg(&folder));
    assert!(build.status.success(), "the CUDA shim needs a C++ compiler: {}", String::from_utf8_lossy(&build.stderr));
    folder
});

/// If `flags` ask for a GPU, points the command at the shim, or at the set of kernels that `VERIROW_TEST_GPU` names.
pub fn choose_gpu(command: &mut Command, flags: &str) {
    if !flags.contains("--device cuda") {
        return;
    }
    match std::env::var_os(GPU_VARIABLE) {
        Some(kernels) => command.env("VERIROW_CUDA_KERNELS", kernels),
        None => command.env("LD_LIBRARY_PATH", &*SHIM_FOLDER),
    };
}
