//! These functions find the programs under test, the checkout, the outside data and the prebuilt systems.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// Cargo names only the programs of a test's own package. The others are in the folder above the test itself.
pub fn built(name: &str) -> PathBuf {
    let beside = || env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    env::var_os(format!("CARGO_BIN_EXE_{name}")).map_or_else(beside, PathBuf::from)
}

/// `SLUICE_PROGRAMS` names a folder of other builds to run, such as the packaged ones.
fn program(name: &str) -> PathBuf {
    match env::var_os("SLUICE_PROGRAMS") {
        Some(folder) => fs::canonicalize(folder).expect("SLUICE_PROGRAMS is not a folder").join(name),
        None => built(name),
    }
}

/// Returns the program that has every command. It plays the coordinator and the administrator's CLI.
pub fn sluice() -> PathBuf {
    program("sluice")
}

/// Returns the program that has only a node's commands. Rigs install it on their nodes as `sluice`.
pub fn sluice_node() -> PathBuf {
    program("sluice-node")
}

/// Resolves a path that is relative to the top of the repository.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// Reads a file of the repository.
pub fn source(path: &str) -> Vec<u8> {
    fs::read(checkout(path)).unwrap()
}

/// Returns `target/tmp`, the folder that Cargo sets aside for the files of tests.
pub fn target_tmp() -> PathBuf {
    built("sluice").ancestors().nth(2).unwrap().join("tmp")
}

/// Makes a temporary folder on the disk that holds the build, so that every fsync in it is real.
pub fn tempdir_on_disk() -> TempDir {
    tempfile::tempdir_in(target_tmp()).unwrap()
}

/// Finds a real input from another project. `docs/reference/testing.md` says where each comes from.
pub fn data(path: &str) -> PathBuf {
    PathBuf::from(env::var_os("SLUICE_TEST_DATA").unwrap_or("../shared/data".into())).join(path)
}

/// Returns the folder in which `integration/packages.sh` builds the named Debian system.
pub fn cache(system: &str) -> PathBuf {
    let usual = || env::home_dir().unwrap_or_default().join(".cache/sluice-rigs");
    env::var_os("SLUICE_RIGS").map_or_else(usual, PathBuf::from).join(system)
}
