//! In tests, `--device cuda` runs on the host shim, or with `VERIROW_TEST_GPU=1` on the machine's own GPU.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::waiting::output_of;

pub fn is_shim() -> bool {
    std::env::var_os("VERIROW_TEST_GPU").is_none()
}

/// The folder that holds the stand-ins for the driver and NVRTC, which are built on first use.
pub static SHIM_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-shim");
    let build = output_of(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/shim/build")).arg(&folder));
    assert!(build.status.success(), "the CUDA shim needs a C++ compiler: {}", String::from_utf8_lossy(&build.stderr));
    folder
});
