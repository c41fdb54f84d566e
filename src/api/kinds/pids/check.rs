//! Checks whether a node can take a limit. The coordinator asks before it starts, and the node again before it acts.

use super::{PidLimit, PidsFacts, PidsMax};
use crate::name::NodeId;
use crate::refusal::{Refusal, some_of};

/// With no `limit`, the node is to return to the platform's value.
pub fn fits(node: &NodeId, facts: &PidsFacts, limit: Option<PidLimit>, force: bool) -> Result<(), Refusal> {
    if let Some(problem) = &facts.problem {
        return Err(Refusal::invalid(
            format!("the pod PID limit of node {node} cannot be changed: {problem}"),
            "Correct that on the node, or name other pools with --pools.",
        ));
    }
    if let Some((limit, most)) =
        limit.zip(facts.usage.allocatable).filter(|(limit, most)| PidsMax::from(*limit) > *most)
    {
        return Err(Refusal::invalid(
            format!(
                "a pod PID limit of {limit} is above the {most} that node {node} can allocate to all pods together"
            ),
            format!("Use {most} or less, or raise kernel.pid_max and kernel.threads-max there."),
        ));
    }
    let Some(target) = limit.map(PidsMax::from).or(facts.platform).filter(|_| !force) else { return Ok(()) };
    let over = pods_over(facts, target);
    if over.is_empty() {
        return Ok(());
    }
    Err(Refusal::conflict(
        format!("pods on node {node} already use more than {target} PIDs: {}", some_of(over)),
        "They would keep running, but could start no process or thread. Choose a higher limit, or add --force.",
    ))
}

/// Names the pods that use more than `limit`, each with the number of PIDs that it uses.
pub fn pods_over(facts: &PidsFacts, limit: PidsMax) -> Vec<String> {
    let over = facts.usage.busiest.iter().filter(|pod| PidsMax::At(pod.current) > limit);
    over.map(|pod| format!("{} ({})", pod.pod, pod.current)).collect()
}
