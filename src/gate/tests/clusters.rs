//! These tests cover the rules that rest on a cluster's API.

use sluice_api::admin::RolloutState;
use sluice_api::cluster::Unavailable;
use sluice_api::node::DrainStage;

use super::*;

/// m1 has begun to drain.
fn draining() -> Fleet {
    let mut fleet = Fleet::new(&["m1", "m2"]);
    fleet.send(Event::SetPool(Pool { drain: true, ..pool("m", 1, 0, false) }));
    observe(&mut fleet, Default::default());
    fleet.start(move_only());
    assert_eq!(stage(&fleet), DrainStage::Evicting);
    fleet
}

fn observe(fleet: &mut Fleet, nodes: [ObservedNode; 2]) {
    fleet.observe(&Vec::from_iter(["m1", "m2"].into_iter().zip(nodes)));
}

fn note_api_unreachable(fleet: &mut Fleet) {
    fleet.send(Event::ClusterUnreachable(id("m1").cluster, "refused".into()));
}

fn finish_drain(fleet: &mut Fleet) {
    fleet.send(Event::Drain(id("m1"), DrainStage::Evicting, None));
}

fn stage(fleet: &Fleet) -> DrainStage {
    fleet.store.nodes[&id("m1")].drain.as_ref().unwrap().stage
}

#[test]
fn what_goes_wrong_during_a_drain_holds_the_step() {
    fn seen(why: Unavailable) -> ObservedNode {
        ObservedNode { unavailable: Some(why), ..Default::default() }
    }
    let troubles: [(fn(&mut Fleet), _); 3] = [
        (note_api_unreachable, "cannot be read"),
        (
            |fleet| observe(fleet, [ObservedNode::default(), seen(Unavailable::NotReady)]),
            "control-plane node x/m2",
        ),
        (|fleet| observe(fleet, [seen(Unavailable::Updating), ObservedNode::default()]), "is updating"),
    ];
    for (trouble, words) in troubles {
        let mut fleet = draining();
        trouble(&mut fleet);
        finish_drain(&mut fleet);
        assert_eq!(fleet.in_flight(), "");
        assert!(fleet.view().waiting_for.iter().any(|wait| wait.reason.contains(words)), "{words}");
        observe(&mut fleet, Default::default());
        assert_eq!(fleet.in_flight(), "m1 move");
    }
}

#[test]
fn a_retry_waits_for_the_api() {
    let mut fleet = draining();
    finish_drain(&mut fleet);
    fleet.answer("m1", StepState::Failed { reason: "no".into() });
    note_api_unreachable(&mut fleet);
    fleet.send(Event::Retry(1));
    assert_eq!(fleet.in_flight(), "");
    observe(&mut fleet, Default::default());
    assert_eq!(fleet.in_flight(), "m1 move");
}

#[test]
fn a_node_that_was_uncordoned_while_it_waited_is_drained_again() {
    let mut fleet = draining();
    fleet.send(Event::SetPool(Pool { drain: true, ..pool("m", 1, 0, true) }));
    finish_drain(&mut fleet);
    observe(&mut fleet, [ObservedNode { schedulable: true, ..Default::default() }, ObservedNode::default()]);
    fleet.send(Event::SetPool(Pool { drain: true, ..pool("m", 1, 0, false) }));
    assert_eq!((fleet.in_flight().as_str(), stage(&fleet)), ("", DrainStage::Evicting));
}

#[test]
fn a_drain_is_lifted_when_the_window_no_longer_fits_the_step() {
    let mut fleet = draining();
    let windows = vec!["00:00-01:00".parse().unwrap()];
    fleet.send(Event::SetPool(Pool { drain: true, windows, ..pool("m", 1, 0, false) }));
    assert_eq!(stage(&fleet), DrainStage::Evicting);
    fleet.wait_for_alarm();
    assert_eq!((stage(&fleet), fleet.clock().as_str()), (DrainStage::Uncordoning, "Thu 00:54:30"));
    fleet.send(Event::Drain(id("m1"), DrainStage::Uncordoning, None));
    fleet.wait_for_alarm();
    assert_eq!((stage(&fleet), fleet.clock().as_str()), (DrainStage::Evicting, "Fri 00:00:00"));
}

#[test]
fn a_node_whose_nic_resets_is_drained_though_its_pool_is_not() {
    let mut fleet = Fleet::new(&["m1", "m2"]);
    observe(&mut fleet, Default::default());
    let mut plan = move_only();
    plan[0].steps[0].drain_if_network_lost = true;
    fleet.send(Event::Start(Proposal {
        losing_network: [id("m1")].into(),
        ..proposal(&fleet.gate, plan, "node")
    }));
    assert_eq!((fleet.in_flight().as_str(), stage(&fleet)), ("", DrainStage::Evicting));
    finish_drain(&mut fleet);
    fleet.answer("m1", StepState::Armed);
    fleet.finish(&["m1"]);
    fleet.send(Event::Drain(id("m1"), DrainStage::Uncordoning, None));
    assert_eq!(fleet.in_flight(), "m2 move");
}

#[test]
fn a_deleted_worker_is_skipped_and_takes_no_slot_once_its_agent_is_gone_too() {
    let mut fleet = Fleet::new(&["a1", "a2"]);
    fleet.observe(&[("a1", ObservedNode::default()), ("a2", ObservedNode::default())]);
    fleet.send(Event::Offline(id("a1")));
    fleet.start(full_plan());
    fleet.finish(&["a2"]);
    assert_eq!(fleet.in_flight(), "");
    fleet.observe(&[("a2", ObservedNode::default())]);
    fleet.finish(&["a2", "a2", "a2"]);
    assert_eq!(
        (fleet.view().state, fleet.view().progress.skipped),
        (RolloutState::Succeeded, vec![id("a1")])
    );
    fleet.start(move_only());
    assert_eq!(fleet.in_flight(), "a2 move");
}

#[test]
fn a_node_that_is_deleted_in_its_disruptive_step_still_fails() {
    let mut fleet = Fleet::new(&["a1", "a2"]);
    fleet.start(move_only());
    fleet.send(Event::Offline(id("a1")));
    fleet.observe(&[("a2", ObservedNode::default())]);
    fleet.wait(DEADLINE);
    assert_eq!((fleet.view().state, fleet.in_flight().as_str()), (RolloutState::Halted, "a1 move"));
}

#[test]
fn a_deleted_control_plane_node_still_holds_its_peers() {
    let mut fleet = Fleet::with_pool(&["m1", "m2"], pool("m", 2, 0, false));
    fleet.send(Event::Offline(id("m1")));
    fleet.observe(&[("m2", ObservedNode::default())]);
    fleet.start(move_only());
    assert!(fleet.in_flight().is_empty() && fleet.waits().contains("sluice node remove x/m1"));
}
