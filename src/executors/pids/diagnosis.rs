//! Checks what a change of the pod PID limit assumes about this host.

use std::path::Path;

use sluice_api::diagnosis::Check;
use sluice_api::kinds::pids::PidsFacts;
use sluice_api::refusal::some_of;
use sluice_host::cgroups::Hierarchy;

pub fn checks(facts: &PidsFacts, root: &Path) -> Vec<Check> {
    let kubelet = match (&facts.problem, facts.loaded) {
        (Some(problem), _) => Err(problem.as_str()),
        (None, None) => Err("the kubelet is not running"),
        (None, Some(loaded)) => Ok(format!("the kubelet has loaded a limit of {loaded}")),
    };
    let kubelet = Check::of("pids.kubelet", kubelet, "Look at `systemctl status kubelet`.");
    let Some(limit) = facts.effective().filter(|_| facts.loaded.is_some()) else {
        return vec![kubelet, Check::skip("pids.cgroups", "the other checks need a running kubelet")];
    };
    let ceilings = facts.ceilings_below(limit).map(|(source, ceiling)| format!("the {source} of {ceiling}"));
    let ceilings = Some(some_of(ceilings)).filter(|it| !it.is_empty());
    vec![
        kubelet,
        Check::unless(
            "pids.cgroups",
            Hierarchy::of(root).all_pods().limit().is_none().then(|| "kubepods.slice has no pids.max".into()),
            "pods are in kubepods.slice, under the pids controller",
            "The kubelet must use the systemd cgroup driver, with a cgroup for each pod.",
        ),
        Check::unless(
            "pids.ceilings",
            ceilings.map(|ceilings| format!("pods meet {ceilings} before their limit of {limit}")),
            &format!("nothing caps a pod below its limit of {limit}"),
            "Raise that too, or the limit will not be reached.",
        ),
    ]
}
