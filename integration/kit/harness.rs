//! The harness runs tests that need a rig. A test whose rig is missing is listed as ignored, or fails when `CI=true`.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use crate::paths::data;

pub struct Test {
    pub name: String,
    /// These programs must be on the PATH. A name that ends in `/` is instead a folder of the test data, and one
    /// that begins with `$` is a variable that names a program of another project.
    pub needs: &'static [&'static str],
    pub run: Box<dyn FnOnce() + Send>,
}

/// Makes a list of tests from functions of the calling module, all with the same `needs`.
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

/// No script can install the test data, so CI may lack it. Where some of it is present, a missing part fails its tests.
fn is_data_offered() -> bool {
    std::env::var_os("SLUICE_TEST_DATA").is_some() || data("").parent().is_some_and(|shared| shared.is_dir())
}

/// `integration/run` names in this variable the suites that it runs separately. A test's name begins with its suite.
fn is_skipped(test: &Test) -> bool {
    let skipped = std::env::var("SLUICE_SKIP_SUITES").unwrap_or_default();
    skipped.split_whitespace().any(|suite| test.name.starts_with(&format!("{suite}::")))
}

/// Runs the tests. `rig` is an error if something that all of them need is missing.
pub fn run(tests: Vec<Test>, rig: Result<(), String>) -> ExitCode {
    if tests.iter().all(is_skipped) {
        return ExitCode::SUCCESS;
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_installed = |program: &str| std::env::split_paths(&path).any(|dir| dir.join(program).is_file());
    let is_unset = |variable: &&str| std::env::var_os(variable).is_none();
    let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    let trials = tests.into_iter().map(|Test { name, needs, run }| {
        if let Some(folder) = needs.iter().find(|need| need.ends_with('/') && !data(need).is_dir()) {
            let why = format!("the test data has no {folder}");
            return Trial::test(name, || Err(why.into())).with_ignored_flag(!(is_ci && is_data_offered()));
        }
        if let Some(variable) = needs.iter().filter_map(|need| need.strip_prefix('$')).find(is_unset) {
            let why = format!("{variable} is not set");
            return Trial::test(name, || Err(why.into())).with_ignored_flag(true);
        }
        let absent =
            needs.iter().find(|need| !need.ends_with('/') && !need.starts_with('$') && !is_installed(need));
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
