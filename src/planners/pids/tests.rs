//! Tests the PID planner against a real gate.

use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_api::cluster::{Observation, ObservedNode};
use sluice_api::kinds::Action;
use sluice_api::kinds::pids::{PidsFacts, PidsMax, PidsStep, PodUsage};
use sluice_api::node::NodeRecord;
use sluice_api::pool::Pool;
use sluice_api::protocol::{Report, StepState};
use sluice_api::trust::Fingerprint;

use super::*;

const TIMING: Timing = Timing { step_deadline: Duration::from_mins(5), revert_after: Duration::from_mins(1) };
const NOW: Timestamp = Timestamp::UNIX_EPOCH;

/// A fleet joins a gate and a planner as the coordinator does. It has the pools `a` and `b`.
struct Fleet {
    gate: Gate,
    planner: PidsPlanner,
    /// This lists the kind of each record that the planner has written, and whether it was a deletion.
    written: Vec<(String, bool)>,
}

fn limit(value: u32) -> Option<PidLimit> {
    Some(value.try_into().unwrap())
}

fn id(name: &str) -> NodeId {
    name.parse().unwrap()
}

/// A request creates a config of 8192 PIDs for the cluster `lab`, except where `fields` say otherwise.
fn request(fields: Value) -> KubeletConfigRequest {
    let mut request = json!({"verb": "create", "cluster": "lab", "pod_pids_limit": 8192});
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    serde_json::from_value(request).unwrap()
}

impl Fleet {
    /// Each node is given by its name and its labels, and is online with the platform's limit.
    fn of(nodes: &[(&str, &str)]) -> Self {
        let pool = |name: &str| Pool {
            selector: format!("pool={name}").parse().unwrap(),
            ..Pool::new(name.parse().unwrap())
        };
        let (gate, _) = Gate::take_over(Vec::new(), vec![pool("a"), pool("b")], Vec::new(), 10, NOW);
        let planner = PidsPlanner::load(&mut Snapshot::default(), TIMING).unwrap();
        let mut fleet = Self { gate, planner, written: Vec::new() };
        nodes.iter().for_each(|(name, labels)| fleet.join(name, labels));
        fleet
    }

    fn join(&mut self, name: &str, labels: &str) {
        let key = Fingerprint::of(name.as_bytes());
        self.decide(Event::Join(NodeRecord::new(id(name), key, labels.parse().unwrap(), NOW)));
        self.report(name, None, |facts| facts.pids.platform = Some(PidsMax::At(4096)));
    }

    fn node(&self, name: &str) -> &Node {
        self.gate.node(&id(name)).unwrap()
    }

    fn facts(&self, name: &str) -> Facts {
        self.node(name).record.facts.as_deref().cloned().unwrap_or_default()
    }

    fn decide(&mut self, event: Event) {
        for write in self.gate.decide(event, NOW).unwrap() {
            if let sluice_gate::Write::Rollout(rollout) = write
                && let sluice_api::kinds::Change::Pids(change) = &rollout.change
            {
                let writes = self.planner.leave_settings(&rollout, change);
                self.carry_out(writes.into_iter().map(Update::Store).collect());
            }
        }
    }

    fn carry_out(&mut self, updates: Vec<Update>) {
        for update in updates {
            match update {
                Update::Store(write) | Update::StoreWithRollout(write) => {
                    self.written.push((write.kind, write.value.is_none()));
                }
                Update::Decide(event) => self.decide(*event),
            }
        }
    }

    fn report(&mut self, name: &str, step: Option<StepState>, edit: impl FnOnce(&mut Facts)) {
        let (mut facts, generation) = (self.facts(name), self.node(name).record.generation);
        edit(&mut facts);
        self.decide(Event::Report(id(name), Report { generation, step, note: None, facts: facts.into() }));
    }

    fn plan(&self, fields: Value) -> Result<Planned<PidsPlanner>, Refusal> {
        self.planner.plan(&self.gate, &request(fields), &[], &(), "admin")
    }

    fn proposal(&self, fields: Value) -> Proposal {
        self.plan(fields).unwrap().proposal.unwrap()
    }

    #[track_caller]
    fn assert_refuses(&self, fields: Value, words: &str) {
        let error = self.plan(fields).map(drop).unwrap_err().error;
        assert!(error.contains(words), "{error}");
    }

    fn start(&mut self, fields: Value) {
        let planned = self.plan(fields).unwrap();
        planned.proposal.into_iter().for_each(|proposal| self.decide(Event::Start(proposal)));
        let updates = self.planner.accept(&self.gate, planned.edit);
        self.carry_out(updates);
    }

    /// Has the node carry out its order, with the limit that the planner fills in.
    fn obey(&mut self, name: &str) {
        let order = self.node(name).record.order.clone().unwrap();
        let Action::Pids(mut action) = order.action.clone() else { panic!("{order:?}") };
        self.planner.fill_in_order(&self.gate, self.node(name), &order, &mut action);
        self.report(name, Some(StepState::Done), |facts| facts.pids.wanted = action.limit);
    }

    fn finish(&mut self) {
        let busy = |gate: &Gate| {
            gate.nodes().find(|it| it.record.order.is_some()).map(|it| it.record.id.to_string())
        };
        while let Some(name) = busy(&self.gate) {
            self.obey(&name);
        }
    }

    fn change(&mut self, fields: Value) {
        self.start(fields);
        self.finish();
    }

    /// Lists the limits that the nodes report, in the order of their names.
    fn limits(&self) -> Vec<Option<PidLimit>> {
        self.gate.nodes().map(reported_limit).collect()
    }

    fn catch_up(&self, name: &str) -> Option<Proposal> {
        self.planner.catch_up(&self.gate, self.node(name))
    }

    /// Adds the cluster `lab`, whose API shows these Nodes.
    fn add_lab(&mut self, names: &[&str]) {
        let nodes = names.iter().map(|name| (name.parse().unwrap(), ObservedNode::default())).collect();
        self.decide(Event::Observe("lab".parse().unwrap(), Observation { nodes, ..Observation::default() }));
    }
}

fn two_nodes() -> Fleet {
    Fleet::of(&[("lab/n1", "pool=a"), ("lab/n2", "pool=b")])
}

#[test]
fn a_config_with_no_pools_covers_only_the_workers_of_its_cluster() {
    let control_plane = "node-role.kubernetes.io/master=";
    let mut fleet = Fleet::of(&[("edge/n1", "pool=a"), ("lab/m1", control_plane), ("lab/n1", "pool=a")]);
    fleet.change(json!({}));
    assert_eq!(fleet.limits(), [None, None, limit(8192)]);
    fleet.change(json!({"pools": ["default"], "pod_pids_limit": 5000}));
    assert_eq!(fleet.limits(), [None, limit(5000), limit(8192)]);
}

#[test]
fn the_most_specific_config_wins_and_deleting_it_uncovers_the_next() {
    let mut fleet = Fleet::of(&[("edge/n1", "pool=a"), ("lab/n1", "pool=a"), ("lab/n2", "pool=b")]);
    fleet.change(json!({"pod_pids_limit": 5000}));
    fleet.change(json!({"cluster": null, "pools": ["a"], "pod_pids_limit": 6000}));
    assert_eq!(fleet.limits(), [limit(6000), limit(6000), limit(5000)]);
    fleet.change(json!({"pools": ["a"], "pod_pids_limit": 7000}));
    assert_eq!(fleet.limits(), [limit(6000), limit(7000), limit(5000)]);

    fleet.change(json!({"verb": "delete", "name": "pool-a"}));
    assert_eq!(fleet.limits(), [limit(6000), limit(6000), limit(5000)]);
    fleet.change(json!({"verb": "delete", "cluster": null, "name": "pool-a"}));
    assert_eq!(fleet.limits(), [None, limit(5000), limit(5000)]);
}

#[test]
fn a_pool_or_a_cluster_may_have_only_one_config() {
    let mut fleet = two_nodes();
    fleet.change(json!({}));
    fleet.change(json!({"pools": ["a"]}));
    fleet.assert_refuses(json!({}), "already has the config \"workers\"");
    fleet.assert_refuses(json!({"name": "other"}), "cluster \"lab\" already has the config");
    fleet.assert_refuses(json!({"pools": ["b", "a"]}), "pool \"a\" already has the config \"pool-a\"");
    fleet
        .assert_refuses(json!({"verb": "edit", "name": "workers", "pools": ["a"]}), "pool \"a\" already has");
}

#[test]
fn an_incomplete_or_ambiguous_request_is_refused() {
    let mut fleet = two_nodes();
    fleet.assert_refuses(json!({"pod_pids_limit": null}), "no limit was given");
    fleet.assert_refuses(json!({"cluster": null}), "no nodes were chosen");
    fleet.assert_refuses(json!({"pools": ["c"]}), "there is no pool");
    fleet.assert_refuses(json!({"verb": "edit"}), "has no kubelet config");
    fleet.assert_refuses(json!({"verb": "delete", "cluster": null}), "no config was chosen");
    fleet.change(json!({"pools": ["a"]}));
    fleet.change(json!({"pools": ["b"]}));
    fleet.assert_refuses(json!({"verb": "delete"}), "several configs");
}

#[test]
fn a_high_limit_needs_its_flag_and_must_fit_the_node() {
    let mut fleet = two_nodes();
    let high = json!({"pod_pids_limit": 20_000, "allow_high_limit": true});
    fleet.assert_refuses(json!({"pod_pids_limit": 20_000}), "above the usual maximum");
    assert_eq!(fleet.proposal(high.clone()).nodes.len(), 2);
    fleet.report("lab/n2", None, |facts| facts.pids.usage.allocatable = Some(PidsMax::At(19_000)));
    fleet.assert_refuses(high, "node lab/n2 can allocate");
}

#[test]
fn a_limit_below_what_a_pod_uses_needs_force() {
    let mut fleet = two_nodes();
    let pod = PodUsage { pod: "db".into(), current: 9000, limit: PidsMax::Unlimited, refused_forks: 0 };
    fleet.report("lab/n1", None, |facts| facts.pids.usage.busiest = vec![pod]);
    fleet.assert_refuses(json!({}), "db (9000)");
    assert_eq!(fleet.proposal(json!({"options": {"force": true}})).nodes.len(), 2);
}

#[test]
fn a_second_change_to_a_cluster_is_refused_while_the_first_runs() {
    let mut fleet = two_nodes();
    fleet.start(json!({"pools": ["a"]}));
    let second = json!({"pools": ["b"]});
    fleet.assert_refuses(second.clone(), "rollout 1");
    assert_eq!(fleet.planner.blocking_rollout(&fleet.gate, &request(second.clone())), Ok(Some(1)));
    fleet.finish();
    assert_eq!(fleet.proposal(second).nodes, [id("lab/n2")]);
}

#[test]
fn a_pool_that_a_config_names_cannot_be_removed() {
    let mut fleet = two_nodes();
    fleet.change(json!({"pools": ["a"]}));
    let remove = |name: &str| fleet.planner.check_pool_removal(&|pool| pool.to_string() == name);
    assert!(remove("a").is_err() && remove("b").is_ok());
}

#[test]
fn a_live_change_has_one_harmless_step_and_passes_by_nodes_that_have_the_limit() {
    let mut fleet = two_nodes();
    let phases = fleet.proposal(json!({})).phases;
    let [step] = &phases[0].steps[..] else { panic!("{phases:?}") };
    assert!(phases.len() == 1 && phases[0].paced && !step.disruptive && !step.drain);

    fleet.change(json!({"pools": ["a"]}));
    assert_eq!(fleet.proposal(json!({})).nodes, [id("lab/n2")]);
    assert!(fleet.plan(json!({"verb": "edit"})).unwrap().proposal.is_none());
}

#[test]
fn a_reboot_is_drained_unless_the_node_is_alone_in_its_cluster() {
    let reboot = json!({"options": {"reboot": true}});
    let steps = |fleet: &Fleet| {
        let steps = fleet.proposal(reboot.clone()).phases.remove(0).steps.into_iter();
        steps.map(|step| (step.name, step.disruptive, step.drain)).collect::<Vec<_>>()
    };
    let alone = Fleet::of(&[("lab/n1", "pool=a")]);
    assert_eq!(steps(&alone), [("apply".into(), false, false), ("reboot".into(), true, false)]);
    let lone_worker = Fleet::of(&[("lab/n1", "node-role.kubernetes.io/worker=")]);
    lone_worker.assert_refuses(reboot.clone(), "cannot be drained");

    let mut fleet = two_nodes();
    fleet.assert_refuses(reboot.clone(), "cannot be drained");
    fleet.add_lab(&["n1", "n2"]);
    assert_eq!(steps(&fleet)[1], ("reboot".into(), true, true));
}

#[test]
fn an_undo_puts_the_old_config_back_and_remembers_the_one_that_was_tried() {
    let mut fleet = two_nodes();
    fleet.change(json!({"pod_pids_limit": 5000}));
    fleet.start(json!({"verb": "edit"}));
    let tried = fleet.planner.configs.all().next().unwrap().clone();
    fleet.obey("lab/n1");
    assert_eq!(fleet.limits(), [limit(8192), limit(5000)]);

    fleet.written.clear();
    fleet.decide(Event::Abort { rollout: 2, by: "admin".into(), now: false });
    assert_eq!(fleet.written[..2], [("undone".into(), false), ("kubeletconfig".into(), false)]);
    fleet.finish();
    assert_eq!(fleet.limits(), [limit(5000); 2]);
    assert!(fleet.planner.was_undone(&tried));

    fleet.change(json!({"verb": "edit"}));
    assert!(!fleet.planner.was_undone(&tried));
    assert_eq!(fleet.written.last(), Some(&("undone".into(), true)));
}

#[test]
fn a_config_is_stored_in_one_transaction_with_its_rollout() {
    let mut fleet = two_nodes();
    let edit = fleet.plan(json!({})).unwrap().edit;
    assert_eq!(fleet.planner.configs.all().count(), 0, "a plan changes nothing");
    assert!(matches!(fleet.planner.accept(&fleet.gate, edit)[..], [Update::StoreWithRollout(_)]));
}

#[test]
fn an_offline_node_is_left_out_and_catches_up_when_it_returns() {
    let mut fleet = two_nodes();
    fleet.decide(Event::Offline(id("lab/n2")));
    assert!(fleet.plan(json!({})).unwrap().plan.warnings[0].ends_with("once they can take orders: n2"));
    fleet.change(json!({}));
    fleet.report("lab/n2", None, |_| ());
    assert!(fleet.catch_up("lab/n1").is_none() && fleet.planner.problem(fleet.node("lab/n2")).is_some());

    fleet.decide(Event::Start(fleet.catch_up("lab/n2").unwrap()));
    fleet.finish();
    assert_eq!(fleet.limits(), [limit(8192); 2]);
    assert_eq!(fleet.planner.problem(fleet.node("lab/n2")), None);
}

#[test]
fn a_catch_up_does_not_overtake_the_rollout_of_its_config() {
    let mut fleet = two_nodes();
    fleet.start(json!({}));
    fleet.join("lab/n3", "pool=b");
    assert!(fleet.catch_up("lab/n3").is_none());
    fleet.finish();
    assert!(fleet.catch_up("lab/n3").is_some());
}

#[test]
fn a_node_gets_one_catch_up_for_each_limit_and_boot() {
    let mut fleet = two_nodes();
    fleet.change(json!({}));
    fleet.join("lab/n3", "pool=b");
    fleet.decide(Event::Start(fleet.catch_up("lab/n3").unwrap()));
    fleet.finish();
    fleet.report("lab/n3", None, |facts| facts.pids.wanted = None);
    assert!(fleet.catch_up("lab/n3").is_none());
    fleet.report("lab/n3", None, |facts| facts.boot_id = "next".into());
    assert!(fleet.catch_up("lab/n3").is_some());
}

#[test]
fn a_node_gets_no_catch_up_while_its_cluster_cannot_be_read() {
    let mut fleet = two_nodes();
    fleet.change(json!({}));
    fleet.join("lab/n3", "pool=b");
    fleet.decide(Event::ClusterUnreachable("lab".parse().unwrap(), "timed out".into()));
    assert!(fleet.catch_up("lab/n3").is_none());
    fleet.add_lab(&["n1", "n2", "n3"]);
    assert!(fleet.catch_up("lab/n3").is_some());
}

#[test]
fn losing_the_limit_is_drift_unless_the_node_has_changed_pools() {
    let mut fleet = two_nodes();
    fleet.start(json!({}));
    fleet.obey("lab/n1");
    let drift = |fleet: &Fleet, pids: PidsFacts| {
        let (node, action) =
            (fleet.node("lab/n1"), PidsAction { step: PidsStep::Apply, limit: None, force: false });
        fleet.planner.drift(&action, node, &node.record.runs[&1], &Facts { pids, ..Facts::default() })
    };
    let kept = fleet.facts("lab/n1").pids;
    assert_eq!(drift(&fleet, kept.clone()), None);
    assert!(drift(&fleet, PidsFacts { withdrawn: true, ..kept }).unwrap().contains("would not start"));
    assert!(drift(&fleet, PidsFacts::default()).unwrap().contains("no longer has"));
    fleet.decide(Event::Relabel(id("lab/n1"), "pool=b".parse().unwrap()));
    assert_eq!(drift(&fleet, PidsFacts::default()), None);
}

#[test]
fn after_a_restore_a_config_takes_the_limit_that_all_of_its_nodes_have() {
    let mut fleet = two_nodes();
    fleet.change(json!({}));
    for (name, expected) in [("lab/n1", 8192), ("lab/n2", 9000)] {
        fleet.decide(Event::Diverge(id(name)));
        fleet.report(name, None, |facts| facts.pids.wanted = limit(9000));
        let updates = fleet.planner.reconcile(&fleet.gate, fleet.gate.node(&id(name)).unwrap(), true);
        fleet.carry_out(updates);
        assert_eq!(fleet.planner.configs.limit_for(fleet.node(name)), limit(expected));
        assert!(fleet.catch_up(name).is_none(), "a node that is ahead is not pulled back");
    }
    assert!(!fleet.node("lab/n2").record.is_ahead_in(RESOURCE));
}
