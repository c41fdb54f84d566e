//! This module runs a command to its end, and turns its result into the exit status.

use std::process::ExitCode;

use anyhow::Result;

use crate::output::{note, with_way_out};

/// A command that ran ends in one of these ways. One that could not run returns an error, which is exit status 2.
pub enum Exit {
    Done,
    Failed,
}

impl Exit {
    pub fn done_if(has_succeeded: bool) -> Self {
        if has_succeeded { Self::Done } else { Self::Failed }
    }
}

pub fn exit_code(result: Result<Exit>) -> ExitCode {
    match result {
        Ok(Exit::Done) => ExitCode::SUCCESS,
        Ok(Exit::Failed) => ExitCode::from(1),
        Err(error) => {
            note(format_args!("error: {}", with_way_out(&error)));
            ExitCode::from(2)
        }
    }
}

pub fn block_on(command: impl Future<Output = Result<Exit>>) -> Result<Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(Box::pin(command));
    // A probe that is still waiting for an answer must not delay the exit.
    runtime.shutdown_background();
    outcome
}
