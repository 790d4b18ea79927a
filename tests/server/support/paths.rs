//! Where the tests find the server and their files: in the project, or in the folder of `tests/cuda/bundle`.

use std::path::PathBuf;

fn bundle() -> Option<PathBuf> {
    std::env::var_os("VERIROW_TEST_BUNDLE").map(PathBuf::from)
}

pub fn binary() -> PathBuf {
    bundle().map_or(env!("CARGO_BIN_EXE_verirow").into(), |bundle| bundle.join("verirow"))
}

pub fn fixtures() -> PathBuf {
    bundle().unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/tests").into()).join("fixtures")
}
