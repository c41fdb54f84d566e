//! This module holds the two answers that most jobs give.

use anyhow::Result;
use sluice_api::task::TaskStatus;

pub const DONE: Result<TaskStatus> = Ok(TaskStatus::Done(None));

pub fn waiting(obstacle: impl Into<String>) -> Result<TaskStatus> {
    Ok(TaskStatus::Waiting(obstacle.into()))
}
