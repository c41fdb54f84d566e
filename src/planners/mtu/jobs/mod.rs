//! The coordinator's part of an MTU change. A job is looked at again and again, and each time does whatever is
//! next by the cluster's own state, so it resumes after any crash.

mod machines;
mod migration;
mod pods;
mod pools;

use anyhow::Result;
use sluice_api::operator::{Job, Migration, Shield};
use sluice_api::task::{Duty, TaskNews};
use sluice_openshift::objects::Objects;

const DONE: Result<TaskNews> = Ok(TaskNews::Done(None));

fn waiting(obstacle: impl Into<String>) -> Result<TaskNews> {
    Ok(TaskNews::Waiting(obstacle.into()))
}

/// An error of the API is only something to wait out, until the task's deadline.
pub async fn advance(api: &Objects, duty: &Duty) -> TaskNews {
    let found = &duty.findings;
    let news = match &duty.job {
        Job::UpdatePool { .. } if duty.running_since.is_none() => pools::hold(api).await,
        _ if duty.running_since.is_none() => waiting("it is held"),
        Job::Shield { by: Shield::Pause } => pools::hold(api).await,
        Job::Shield { by: Shield::Policy } => pools::add_policy(api).await,
        Job::Unshield { by: Shield::Pause } => pools::give_back(api).await,
        Job::Unshield { by: Shield::Policy } => pools::remove_policy(api).await,
        Job::Migrate(wanted) => {
            migration::set(api, Migration { machine: wanted.machine.or(Some(found.machine)), ..*wanted })
                .await
        }
        Job::Settle { overlay, machine } => {
            migration::settle(api, *overlay, machine.unwrap_or(found.machine)).await
        }
        Job::Inspect { machine, least, force } => {
            machines::inspect(api, duty, *machine, *least, *force).await
        }
        Job::Configure { machine } => machines::configure(api, found, *machine).await,
        Job::UpdatePool { name } => pools::update(api, name, duty.undoing).await,
        Job::ExpectUpdated => pools::expect_updated(api).await,
        Job::Probe { size, outside } => {
            machines::probe(api, duty, size.unwrap_or(found.machine), outside).await
        }
        Job::Tidy => pods::remove_all(api).await.and(DONE),
        Job::Unknown(job) => {
            Ok(TaskNews::Failed(format!("this coordinator cannot read a task of kind {:?}", job.kind)))
        }
    };
    news.unwrap_or_else(|error| TaskNews::Waiting(format!("{error:#}")))
}
