//! Reads how many PIDs the running pods use, and sets their limit.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use sluice_api::kinds::pids::{PidsMax, PidsUsage, PodUsage};
use sluice_api::refusal::some_of;
use sluice_host::cgroups::{Cgroup, Hierarchy};
use sluice_host::systemd::Systemd;
use sluice_os::document;
use tokio::time::{Instant, sleep};

const BUSIEST: usize = 10;
/// At most this many calls are in flight, since the bus allows a connection only 128.
const AT_ONCE: usize = 64;
/// systemd answers first, and writes the cgroup a moment later.
const READ_BACK: Duration = Duration::from_secs(5);

/// The limit is set through systemd, which would undo a direct write to `pids.max` at its next reload.
pub async fn set_limit(root: &Path, limit: PidsMax) -> Result<()> {
    let differs = |pod: &Cgroup| pod.limit().is_some_and(|found| found != limit);
    let mut pods = Hierarchy::of(root).pods();
    pods.retain(differs);
    if pods.is_empty() {
        return Ok(());
    }
    let systemd = Systemd::connect(root).await?;
    let tasks_max = if let PidsMax::At(limit) = limit { limit } else { u64::MAX };
    // Setting a slice that has just gone would bring it back, so each is looked at once more.
    let calls = stream::iter(&pods).filter(|pod| std::future::ready(differs(pod)));
    let results: Vec<Result<()>> = calls
        .map(|pod| systemd.set_tasks_max(pod.unit(), tasks_max))
        .buffer_unordered(AT_ONCE)
        .collect()
        .await;

    let give_up_at = Instant::now() + READ_BACK;
    loop {
        pods.retain(differs);
        if pods.is_empty() {
            return Ok(());
        }
        if Instant::now() > give_up_at {
            results.into_iter().collect::<Result<()>>()?;
            bail!("the limit does not read back as {limit} on {}", some_of(pods.iter().map(Cgroup::unit)));
        }
        sleep(Duration::from_millis(2)).await;
        // The kubelet may have set a new pod's limit after Sluice did.
        if let Some(pod) = pods.first().filter(|pod| differs(pod)) {
            systemd.set_tasks_max(pod.unit(), tasks_max).await?;
        }
    }
}

pub fn usage(root: &Path) -> PidsUsage {
    let (hierarchy, names) = (Hierarchy::of(root), pod_names(root));
    let mut usage = PidsUsage {
        allocatable: hierarchy.all_pods().limit(),
        crio_ceiling: crio_limit(root),
        ..Default::default()
    };
    for pod in hierarchy.pods() {
        let Some(((current, limit), uid)) = pod.current().zip(pod.limit()).zip(pod.pod_uid()) else {
            continue;
        };
        let mut in_containers = 0;
        for container in pod.descendants() {
            in_containers += container.refused_forks().unwrap_or(0);
            usage.container_ceiling = usage.container_ceiling.into_iter().chain(container.limit()).min();
        }
        // Older kernels count a refusal where the fork was made, and newer ones in the pod.
        let refused_forks = pod.refused_forks().filter(|count| *count > 0).unwrap_or(in_containers);
        let pod = PodUsage { pod: names.get(&uid).cloned().unwrap_or(uid), current, limit, refused_forks };
        usage.pods += 1;
        usage.pod_limits.insert(limit);
        usage.pods_near_limit += usize::from(pod.is_near_limit());
        usage.refused_forks += refused_forks;
        usage.busiest.push(pod);
    }
    usage.busiest.sort_by_key(|pod| std::cmp::Reverse(pod.current));
    usage.busiest.truncate(BUSIEST);
    usage
}

/// Maps pods' UIDs to their names, using the kubelet's log folders, which are called NAMESPACE_NAME_UID.
fn pod_names(root: &Path) -> BTreeMap<String, String> {
    let folders = std::fs::read_dir(root.join("var/log/pods")).into_iter().flatten().flatten();
    let named = folders.filter_map(|folder| {
        let folder = folder.file_name().into_string().ok()?;
        let (name, uid) = folder.rsplit_once('_')?;
        Some((uid.to_owned(), name.replacen('_', "/", 1)))
    });
    named.collect()
}

/// The last file that sets `pids_limit` wins. Files that CRI-O could not read either are skipped.
fn crio_limit(root: &Path) -> Option<PidsMax> {
    let drop_ins =
        walkdir::WalkDir::new(root.join("etc/crio/crio.conf.d")).sort_by_file_name().into_iter().flatten();
    let files =
        [root.join("etc/crio/crio.conf")].into_iter().chain(drop_ins.map(walkdir::DirEntry::into_path));
    let limits = files.filter_map(|path| {
        document::read_toml::<toml::Table>(&path)
            .ok()?
            .get("crio")?
            .get("runtime")?
            .get("pids_limit")?
            .as_integer()
    });
    limits.last().map(PidsMax::from)
}
