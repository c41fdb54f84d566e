//! This crate holds the parts of `sluice demo`, and the lab that they share with tests and benchmarks.

pub mod fleet;
mod keep;
pub mod lab;
pub mod mtu;
pub mod must_gathers;
mod sites;

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use sluice_os::signal;
use tempfile::TempDir;
use tokio::sync::oneshot;

pub fn temporary_folder() -> Result<TempDir> {
    tempfile::Builder::new().prefix("sluice-demo-").tempdir().context("cannot make a temporary folder")
}

/// A verdict says whether all went as promised. It is given before a kept demo begins to wait.
#[derive(Clone, Default)]
struct Verdict(Arc<OnceLock<bool>>);

impl Verdict {
    fn set(&self, as_promised: bool) {
        self.0.get_or_init(|| as_promised);
    }
}

/// Runs a demo on a thread of its own, so that Ctrl-C returns from here, and the caller's folders are removed.
fn until_interrupted(demo: impl FnOnce(Verdict) -> Result<()> + Send + 'static) -> Result<bool> {
    let (verdict, (finished, outcome)) = (Verdict::default(), oneshot::channel());
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (stop, given) = (signal::stop_requested()?, verdict.clone());
        std::thread::spawn(move || finished.send(demo(given)));
        tokio::select! {
            outcome = outcome => outcome??,
            () = stop => (),
        }
        verdict.0.get().copied().context("the demo was interrupted")
    })
}
