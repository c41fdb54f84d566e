//! These modules do the coordinator's part of an MTU change. A job is polled, and each time does whatever the
//! cluster's own state calls for, so it resumes after any crash.

mod configs;
mod machines;
mod migration;
mod pods;
mod pools;
mod status;

use sluice_api::kinds::mtu::operator::{Migration, MtuJob, RebootGuard};
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_openshift::objects::Objects;

use self::status::{DONE, waiting};

/// An error from the API counts as waiting, so the job is tried again until the task's deadline.
pub async fn advance(api: &Objects, task_order: &TaskOrder, job: &MtuJob) -> TaskStatus {
    let found = &task_order.inspection;
    let status = match job {
        MtuJob::UpdatePool { .. } if task_order.running_since.is_none() => pools::hold_all(api).await,
        _ if task_order.running_since.is_none() => waiting("it is held"),
        MtuJob::PreventReboots { by: RebootGuard::Pause } => pools::hold_all(api).await,
        MtuJob::PreventReboots { by: RebootGuard::Policy } => pools::add_policy(api).await,
        MtuJob::AllowReboots { by: RebootGuard::Pause } => pools::release(api).await,
        MtuJob::AllowReboots { by: RebootGuard::Policy } => pools::remove_policy(api).await,
        MtuJob::Migrate(wanted) => {
            migration::set(api, Migration { machine: wanted.machine.or(Some(found.machine)), ..*wanted })
                .await
        }
        MtuJob::Settle { overlay, machine } => {
            migration::settle(api, *overlay, machine.unwrap_or(found.machine)).await
        }
        MtuJob::Inspect { machine, least, force } => {
            machines::inspect(api, task_order, *machine, *least, *force).await
        }
        MtuJob::Configure { machine } => configs::configure(api, found, *machine).await,
        MtuJob::AdaptNmstate { is_migrating } => {
            configs::adapt_nmstate(api, found, *is_migrating, task_order.undoing).await
        }
        MtuJob::UpdatePool { name, confirm } => {
            // No MachineConfig is written if every node had the MTU before.
            let confirm = confirm.filter(|_| !found.links.is_empty());
            match (pools::update(api, name, task_order.undoing).await, confirm) {
                (Ok(TaskStatus::Done(_)), Some(confirm)) => {
                    machines::confirm(api, task_order, name, confirm).await
                }
                (status, _) => status,
            }
        }
        MtuJob::ExpectUpdated => pools::expect_updated(api).await,
        MtuJob::Probe { size, outside } => {
            machines::probe(api, task_order, size.unwrap_or(found.machine), outside).await
        }
        MtuJob::Tidy => pods::remove_all(api).await.and(DONE),
    };
    status.unwrap_or_else(|error| TaskStatus::Waiting(format!("{error:#}")))
}
