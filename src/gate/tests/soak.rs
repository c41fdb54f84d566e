//! These tests show what becomes of a rollout when nodes turn unhealthy after they have taken its change.

use sluice_api::admin::RolloutState::{Failed, Halted, Running, Succeeded};
use sluice_api::cluster::Unavailable;

use super::*;

/// a1 has taken the change, and its pool soaks for an hour.
fn soaking(nodes: &[&str], max_failures: usize) -> Fleet {
    let mut fleet = Fleet::with_pool(nodes, Pool { soak: 60 * MINUTE, ..pool("a", 1, max_failures, false) });
    fleet.start(move_only());
    fleet.finish(&["a1"]);
    fleet
}

fn kubelet(boot_id: &str, is_ready: bool) -> [(&'static str, ObservedNode); 1] {
    let unavailable = (!is_ready).then_some(Unavailable::NotReady);
    [("a1", ObservedNode { unavailable, boot_id: boot_id.into(), ..Default::default() })]
}

#[test]
fn a_node_that_goes_dark_in_its_own_soak_step_fails_and_is_not_deferred() {
    let mut fleet = Fleet::new(&["a1", "b1"]);
    fleet.start(vec![phase(&["move", "soak"], false, &[])]);
    fleet.finish(&["a1"]);
    fleet.send(Event::Offline(id("a1")));
    assert_eq!((fleet.view().state, fleet.in_flight().as_str()), (Halted, "a1 soak"));
    fleet.finish(&["a1"]);
    assert_eq!((fleet.view().state, fleet.in_flight().as_str()), (Halted, ""));
    fleet.send(Event::Retry(1));
    fleet.hear_from("a1");
    assert_eq!(fleet.in_flight(), "b1 move");
}

#[test]
fn silence_in_a_harmless_step_that_workloads_can_feel_holds_later_pools() {
    let mut fleet = Fleet::new(&["a1", "b1"]);
    fleet.start(vec![Phase { paced: true, ..phase(&["apply"], false, &[]) }]);
    fleet.send(Event::Offline(id("a1")));
    fleet.wait(DEADLINE);
    assert_eq!((fleet.view().state, fleet.in_flight().as_str()), (Halted, "a1 apply"));
}

#[test]
fn offline_not_ready_and_drifted_nodes_halt_a_soak_and_are_named() {
    let troubles: [(fn(&mut Fleet), _); 3] = [
        (|fleet| fleet.send(Event::Offline(id("a1"))), "x/a1: it went offline"),
        (|fleet| fleet.observe(&kubelet("1", false)), "x/a1: it is NotReady"),
        (
            |fleet| {
                fleet.send(Event::Drift(id("a1"), 1, Some("eth0 is at 1500".into())));
                fleet.hear_from("a1");
            },
            "x/a1: it drifted after the change: eth0 is at 1500",
        ),
    ];
    for (trouble, words) in troubles {
        let mut fleet = soaking(&["a1", "b1"], 0);
        fleet.observe(&kubelet("1", true));
        trouble(&mut fleet);
        fleet.send(Event::Retry(1));
        assert!(fleet.view().state == Halted && fleet.waits().contains(words), "{}", fleet.waits());
        assert_eq!(fleet.gate.summary(&fleet.store.rollouts[&1]).unwrap().stages[0].failed, 1);

        fleet.wait(90 * MINUTE);
        fleet.restart();
        assert_eq!(
            (fleet.view().state, fleet.in_flight().as_str()),
            (Halted, ""),
            "being well again is not enough"
        );
        fleet.send(Event::Retry(1));
        fleet.hear_from("a1");
        assert_eq!(fleet.in_flight(), "b1 move");
    }
}

#[test]
fn a_budget_covers_an_unhealthy_node_unless_it_was_a_canary() {
    for (dies, state) in [("a2", Running), ("a1", Halted)] {
        let mut fleet = Fleet::with_pool(&["a1", "a2", "a3"], Pool { canaries: 1, ..pool("a", 3, 1, false) });
        fleet.start(move_only());
        fleet.finish(&["a1", "a2"]);
        fleet.send(Event::Offline(id(dies)));
        assert_eq!((fleet.view().state, fleet.view().progress.failures.len()), (state, 1));
    }
}

#[test]
fn a_soak_ends_only_with_a_fresh_report_even_across_a_takeover() {
    for takes_over in [false, true] {
        let mut fleet = soaking(&["a1", "b1"], 0);
        fleet.now = after(fleet.now, 90 * MINUTE);
        if takes_over {
            fleet.gate = fleet.store.open(fleet.now).0;
        }
        fleet.hear_from("b1");
        assert_eq!((fleet.gate.take_report_requests(), fleet.in_flight().as_str()), (vec![id("a1")], ""));
        assert!(fleet.waits().contains("x/a1 (it has yet to report)"));
        fleet.send(Event::Offline(id("a1")));
        assert_eq!(fleet.view().state, Halted);
    }
}

#[test]
fn the_last_pool_soaks_too() {
    for (dies, state) in [(false, Succeeded), (true, Failed)] {
        let mut fleet = soaking(&["a1"], 1);
        assert!(fleet.waits().contains("is soaking until"));
        fleet.wait_for_alarm();
        if dies {
            fleet.send(Event::Offline(id("a1")))
        } else {
            fleet.hear_from("a1")
        }
        assert_eq!(fleet.view().state, state);
    }
}

#[test]
fn a_node_that_has_rebooted_has_until_the_end_of_the_soak_to_be_ready() {
    let mut fleet = soaking(&["a1", "b1"], 0);
    fleet.observe(&kubelet("old", true));
    fleet.observe(&kubelet("new", false));
    fleet.hear_from("a1");
    assert_eq!(fleet.view().state, Running);
    fleet.wait_for_alarm();
    fleet.hear_from("a1");
    assert_eq!(fleet.view().state, Halted);
}

#[test]
fn after_its_soak_a_dark_node_has_not_failed_but_no_further_pool_begins() {
    let mut fleet = Fleet::new(&["a1", "b1", "m1"]);
    fleet.start(move_only());
    fleet.finish(&["a1"]);
    fleet.send(Event::Offline(id("a1")));
    fleet.finish(&["b1"]);
    assert_eq!((fleet.view().state, fleet.in_flight().as_str()), (Running, ""));
    assert!(fleet.waits().contains("x/a1 (it went offline"));
    fleet.hear_from("a1");
    assert_eq!(fleet.in_flight(), "m1 move");
}

#[test]
fn neither_an_unanswered_request_nor_another_rollouts_reboot_is_a_failure() {
    let mut fleet = soaking(&["a1"], 0);
    fleet.send(Event::Unanswered(id("a1")));
    fleet.hear_from("a1");
    fleet.send(Event::Start(proposal(&fleet.gate, move_only(), "other")));
    fleet.send(Event::Offline(id("a1")));
    assert_eq!(fleet.gate.state_of(&fleet.store.rollouts[&1]), Running);
}

#[test]
fn the_way_back_is_given_up_only_after_the_pools_soak() {
    let mut fleet = Fleet::with_pool(&["a1", "a2"], Pool { soak: 60 * MINUTE, ..pool("a", 1, 0, false) });
    let mut plan = vec![phase(&["move"], false, &[]), phase(&["finalize"], false, &[])];
    plan[1].steps[0].after_soak = true;
    fleet.start(plan);
    fleet.finish(&["a1", "a2"]);
    fleet.wait(60 * MINUTE);
    fleet.hear_from("a1");
    assert_eq!(fleet.in_flight(), "");
    fleet.hear_from("a2");
    assert_eq!(fleet.in_flight(), "a1 finalize, a2 finalize");
}

#[test]
fn a_soak_that_is_over_stays_over_and_a_deleted_node_still_counts_against_the_next_pool() {
    let mut fleet = soaking(&["a1", "b1"], 0);
    fleet.send(Event::SetPool(pool("b", 1, 0, true)));
    fleet.wait_for_alarm();
    fleet.hear_from("a1");
    fleet.gate = fleet.store.open(fleet.now).0;
    fleet.send(Event::Offline(id("a1")));
    assert_eq!(fleet.view().state, Running);
    fleet.observe(&[("b1", ObservedNode::default())]);
    assert!(fleet.view().state == Halted && fleet.waits().contains("x/a1: its Node was deleted"));
}
