//! Finds NVRTC's library where a CUDA toolkit or a Python wheel put it, so that a user needs to set no path.
#![allow(unsafe_code)]

use std::env;
use std::path::{Path, PathBuf};

use cudarc::nvrtc::sys;
use libloading::Library;

/// The major versions that can compile the kernels, newest first.
const MAJOR_VERSIONS: [i32; 2] = [13, 12];
const PREFIX_VARIABLES: [&str; 4] = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
const SYSTEM_TOOLKITS: [&str; 3] = ["/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda"];
/// The wheels for CUDA 13 and for CUDA 12 use these folders of a Python environment's packages.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];

/// Loads NVRTC, and returns false if there is none. The dynamic loader's own choice comes first. Our search skips any
/// version above `driver_major`, since the driver could not load its output.
pub fn load(driver_major: i32) -> bool {
    if is_loadable() {
        return true;
    }
    let folders = folders();
    for major in MAJOR_VERSIONS.into_iter().filter(|&major| major <= driver_major) {
        if let Some(folder) = folders.iter().find(|folder| load_from(folder, major)) {
            tracing::debug!("found NVRTC {major} in {}", folder.display());
            return is_loadable();
        }
    }
    false
}

fn is_loadable() -> bool {
    // SAFETY: the call only tries to load NVRTC's library.
    unsafe { sys::is_culib_present() }
}

/// Loads NVRTC and its library of built-in functions by their paths. Later requests for them give only the file name,
/// and the dynamic loader answers those with the library that it has already loaded.
fn load_from(folder: &Path, major: i32) -> bool {
    let builtins = matches_in(folder, &format!("libnvrtc-builtins.so.{major}.*")).next();
    let Some(builtins) = builtins else { return false };
    [builtins, folder.join(format!("libnvrtc.so.{major}"))].iter().all(|path| {
        // SAFETY: these are NVIDIA's libraries, which the user installed. They are never unloaded.
        unsafe { Library::new(path) }.map(std::mem::forget).is_ok()
    })
}

/// Returns the folders that may hold NVRTC, in order of preference.
fn folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    let mut package_folders = paths_in("PYTHONPATH");
    for prefix in prefixes() {
        folders.extend([prefix.join("lib64"), prefix.join("lib")]);
        package_folders.extend(matches_in(&prefix, "lib/python3*/*-packages"));
    }
    for packages in package_folders {
        folders.extend(WHEEL_FOLDERS.map(|folder| packages.join(folder)));
    }
    // A relative entry would load code from whatever folder the server was started in.
    folders.retain(|folder| folder.is_absolute());
    folders
}

/// Returns the roots of the toolkits and Python environments that this process can know of.
fn prefixes() -> Vec<PathBuf> {
    let mut prefixes = Vec::from_iter(PREFIX_VARIABLES.iter().filter_map(env::var_os).map(PathBuf::from));
    // In Python, the program is the interpreter, whose environment need not have been activated.
    let program = env::args_os().next().and_then(|program| Path::new(&program).parent()?.canonicalize().ok());
    for programs in program.into_iter().chain(paths_in("PATH")) {
        prefixes.extend(programs.parent().map(Path::to_path_buf));
    }
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    prefixes.extend(SYSTEM_TOOLKITS.into_iter().flat_map(matches));
    prefixes
}

fn paths_in(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map_or(Vec::new(), |list| env::split_paths(&list).collect())
}

fn matches_in(folder: &Path, pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    matches(&format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy())))
}

fn matches(pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    glob::glob(pattern).expect("the pattern is well formed").flatten()
}
