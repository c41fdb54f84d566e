//! Runs tests that need a rig. One whose rig is missing is listed as ignored, or fails when `CI=true`.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use crate::paths::data;

pub struct Test {
    pub name: String,
    /// Programs that must be on the PATH. A name that ends in `/` is a folder of the test data.
    pub needs: &'static [&'static str],
    pub run: Box<dyn FnOnce() + Send>,
}

/// A list of tests from the functions of the calling module.
#[macro_export]
macro_rules! tests {
    ($needs:expr; $($test:ident),* $(,)?) => {
        vec![$($crate::harness::Test {
            name: format!("{}::{}", module_path!(), stringify!($test)),
            needs: $needs,
            run: Box::new($test),
        }),*]
    };
}

/// No script can install the data. But where some is offered, a part that is missing is a fault.
fn is_data_offered() -> bool {
    std::env::var_os("SLUICE_TEST_DATA").is_some() || data("").parent().is_some_and(|shared| shared.is_dir())
}

/// `rig` says whether what all of the tests need is there.
pub fn run(tests: Vec<Test>, rig: Result<(), String>) -> ExitCode {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_installed = |program: &str| std::env::split_paths(&path).any(|dir| dir.join(program).is_file());
    let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    let trials = tests.into_iter().map(|Test { name, needs, run }| {
        if let Some(folder) = needs.iter().find(|need| need.ends_with('/') && !data(need).is_dir()) {
            let why = format!("the test data has no {folder}");
            return Trial::test(name, || Err(why.into())).with_ignored_flag(!(is_ci && is_data_offered()));
        }
        let absent = needs.iter().find(|need| !need.ends_with('/') && !is_installed(need));
        match rig.clone().err().or(absent.map(|program| format!("{program} is missing"))) {
            Some(why) => Trial::test(name, || Err(why.into())).with_ignored_flag(!is_ci),
            None => Trial::test(name, || {
                run();
                Ok(())
            }),
        }
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
