//! These tests cover canaries, approvals, soaks, staggers, windows and restores. Time starts on a Thursday at 00:00.

use sluice_api::admin::RolloutState;
use sluice_api::pacing::Pacing;

use super::*;

fn failed(reason: &str) -> StepState {
    StepState::Failed { reason: reason.into() }
}

fn start_staggered(fleet: &mut Fleet) {
    let pacing = Pacing { stagger: Some(MINUTE), ..Pacing::default() };
    fleet.send(Event::Start(Proposal { pacing, ..proposal(&fleet.gate, move_only(), "node") }));
}

fn with_window(window: &str) -> Pool {
    Pool { windows: vec![window.parse().unwrap()], ..pool("a", 1, 0, false) }
}

#[test]
fn canaries_go_alone_and_only_in_the_paced_phase() {
    let mut fleet =
        Fleet::with_pool(&["a1", "a2", "a3", "a4"], Pool { canaries: 2, ..pool("a", 9, 0, false) });
    fleet.start(full_plan());
    fleet.finish(&["a1", "a2", "a3", "a4"]);
    assert_eq!(fleet.in_flight(), "a1 move, a2 move");
    fleet.finish(&["a1"]);
    fleet.restart();
    assert_eq!(fleet.in_flight(), "a2 move");
    assert!(fleet.waits().contains("waits for its canaries"));
    fleet.finish(&["a2"]);
    assert_eq!(fleet.in_flight(), "a3 move, a4 move");
}

#[test]
fn a_failed_canary_halts_whatever_the_budget_and_a_skipped_one_is_replaced() {
    let mut fleet = Fleet::with_pool(&["a1", "a2", "a3"], Pool { canaries: 1, ..pool("a", 9, 9, false) });
    fleet.start(move_only());
    fleet.answer("a1", failed("no"));
    assert_eq!((fleet.view().state, fleet.in_flight().as_str()), (RolloutState::Halted, ""));
    assert!(fleet.waits().contains("no budget covers a canary"));
    fleet.send(Event::Skip(1, id("a1")));
    assert_eq!(fleet.in_flight(), "a2 move");
}

#[test]
fn the_coordinators_own_node_is_no_canary() {
    let mut fleet = Fleet::with_pool(&["a1", "a2"], Pool { canaries: 1, ..pool("a", 9, 0, false) });
    fleet.send(Event::Host(Some(id("a1"))));
    fleet.start(vec![phase(&["prepare", "move"], false, &[])]);
    assert_eq!(fleet.in_flight(), "a2 prepare");
    fleet.finish(&["a2", "a2", "a1"]);
    assert_eq!(fleet.in_flight(), "a1 move");
}

#[test]
fn a_share_of_failures_is_a_share_of_the_pools_nodes_in_the_rollout() {
    let half = Pool { max_failures: Limit::Percent(50), ..pool("a", 1, 0, false) };
    let mut fleet = Fleet::with_pool(&["a1", "a2", "a3", "a4", "a5"], half);
    fleet.start(move_only());
    ["a1", "a2"].into_iter().for_each(|node| fleet.answer(node, failed("no")));
    assert_eq!(fleet.view().state, RolloutState::Running);
    fleet.answer("a3", failed("no"));
    assert_eq!(fleet.view().state, RolloutState::Halted);
}

#[test]
fn a_pool_that_needs_approval_prepares_and_then_waits_for_it() {
    let mut fleet =
        Fleet::with_pool(&["a1", "b1"], Pool { require_approval: true, ..pool("b", 1, 0, false) });
    fleet.start(full_plan());
    fleet.finish(&["a1", "b1"]);
    assert!(fleet.try_send(Event::Approve(1, Vec::new())).unwrap_err().error.contains("no pool"));
    fleet.finish(&["a1", "a1"]);
    assert_eq!(fleet.in_flight(), "");
    assert!(fleet.waits().contains("sluice rollout approve 1 b"));
    fleet.send(Event::Approve(1, Vec::new()));
    assert_eq!(fleet.in_flight(), "b1 move");
}

#[test]
fn a_soak_holds_the_next_pool_even_with_a_stagger_and_outlasts_a_restart() {
    let mut fleet = Fleet::with_pool(&["a1", "b1"], Pool { soak: 60 * MINUTE, ..pool("a", 1, 0, false) });
    start_staggered(&mut fleet);
    fleet.wait(2 * MINUTE);
    fleet.finish(&["a1"]);
    fleet.wait(30 * MINUTE);
    fleet.restart();
    assert_eq!(fleet.in_flight(), "");
    fleet.wait_for_alarm();
    fleet.hear_from("a1");
    assert_eq!((fleet.clock().as_str(), fleet.in_flight().as_str()), ("Thu 01:02:00", "b1 move"));
}

#[test]
fn staggered_pools_overlap_and_one_that_finishes_early_is_not_waited_for() {
    let mut fleet = Fleet::new(&["a1", "b1", "m1"]);
    start_staggered(&mut fleet);
    fleet.wait_for_alarm();
    assert_eq!((fleet.clock().as_str(), fleet.in_flight().as_str()), ("Thu 00:01:00", "a1 move, b1 move"));
    fleet.finish(&["b1"]);
    assert_eq!(fleet.in_flight(), "a1 move, m1 move");
}

#[test]
fn a_stagger_does_not_overtake_canaries() {
    let mut fleet = Fleet::with_pool(&["a1", "a2", "b1"], Pool { canaries: 1, ..pool("a", 9, 0, false) });
    start_staggered(&mut fleet);
    fleet.wait(2 * MINUTE);
    assert_eq!(fleet.in_flight(), "a1 move");
    fleet.finish(&["a1"]);
    assert_eq!(fleet.in_flight(), "a2 move, b1 move");
}

#[test]
fn only_disruptive_steps_wait_for_a_window_and_none_starts_as_it_closes() {
    let mut fleet = Fleet::with_pool(&["a1", "a2"], with_window("Sat 02:00-02:08"));
    fleet.start(full_plan());
    fleet.finish(&["a1", "a2"]);
    assert!(fleet.waits().contains("at 1970-01-03T02:00:00Z"));
    fleet.wait_for_alarm();
    assert_eq!((fleet.clock().as_str(), fleet.in_flight().as_str()), ("Sat 02:00:00", "a1 move"));
    fleet.wait(3 * MINUTE);
    fleet.finish(&["a1"]);
    assert_eq!(fleet.in_flight(), "");
    assert!(fleet.waits().contains("at 1970-01-10T02:00:00Z"));
}

#[test]
fn a_window_that_is_always_too_short_is_named() {
    let mut fleet = Fleet::with_pool(&["a1"], with_window("00:00-00:05"));
    fleet.start(move_only());
    assert!(fleet.waits().contains("as long as the 5m 30s"));
}

#[test]
fn an_abort_waits_for_the_window_unless_it_is_wanted_now() {
    let mut fleet = Fleet::with_pool(&["a1", "a2"], with_window("Thu 00:00-00:08"));
    fleet.start(full_plan());
    fleet.finish(&["a1", "a2"]);
    fleet.wait(4 * MINUTE);
    fleet.finish(&["a1"]);
    fleet.send(Event::Abort { rollout: 1, by: "admin".into(), now: false });
    assert!(fleet.in_flight().is_empty() && fleet.waits().contains("sluice rollout abort 1 --now"));
    fleet.send(Event::Abort { rollout: 1, by: "admin".into(), now: true });
    assert_eq!(fleet.in_flight(), "a1 move back");
}

#[test]
fn a_resting_node_takes_no_slot_and_gets_its_order_when_it_returns() {
    let mut fleet = Fleet::new(&["a1", "a2", "b1"]);
    fleet.send(Event::Rest(id("a1")));
    fleet.start(move_only());
    fleet.finish(&["a2"]);
    assert!(fleet.in_flight().is_empty() && fleet.waits().contains("resting"));
    let in_line = |name| fleet.gate.expects_order(fleet.gate.node(&id(name)).unwrap());
    assert_eq!(["a1", "a2", "b1"].map(in_line), [true, false, false]);
    fleet.send(Event::Report(id("a1"), report(0, None)));
    assert_eq!(fleet.in_flight(), "a1 move");
}

#[test]
fn after_a_restore_nothing_starts_until_every_node_is_known_and_an_unknown_step_takes_a_slot() {
    let mut fleet = Fleet::with_pool(&["a1", "a2", "a3", "b1"], pool("a", 2, 0, false));
    fleet.store.nodes.values_mut().for_each(|record| record.unconfirmed = true);
    fleet.gate = fleet.store.open(fleet.now).0;
    fleet.send(Event::Report(id("a1"), report(7, Some(StepState::Running))));
    ["a2", "a3"].into_iter().for_each(|node| fleet.send(Event::Report(id(node), report(0, None))));
    fleet.send(Event::Start(Proposal {
        nodes: vec![id("a2"), id("a3")],
        ..proposal(&fleet.gate, move_only(), "node")
    }));
    assert!(fleet.in_flight().is_empty() && fleet.waits().contains("since the restore: x/b1"));
    fleet.send(Event::Confirm(vec![id("b1")]));
    assert_eq!(fleet.in_flight(), "a2 move");
    fleet.send(Event::Report(id("a1"), report(7, Some(StepState::Done))));
    assert_eq!(fleet.in_flight(), "a2 move, a3 move");
}

#[test]
fn a_rejection_at_one_site_of_many_is_only_a_failure() {
    let mut fleet = Fleet::with_pool(&["x/a1", "y/a2"], pool("a", 1, 1, false));
    fleet.start_on_many_sites(full_plan());
    fleet.finish(&["x/a1", "y/a2"]);
    fleet.answer("x/a1", StepState::Rejected { reason: "no".into() });
    fleet.finish(&["y/a2", "y/a2"]);
    assert_eq!((fleet.view().state, fleet.in_flight().as_str()), (RolloutState::Running, "a2 finish"));
}

#[test]
fn the_summary_times_successes_and_groups_failures_that_differ_in_names_and_numbers() {
    let mut fleet = Fleet::with_pool(&["a1", "a2", "a3", "a4", "b1"], pool("a", 9, 9, false));
    fleet.start(move_only());
    fleet.wait(MINUTE);
    fleet.answer("a1", failed("a1: no route to 192.0.2.1"));
    fleet.send(Event::Retry(1));
    fleet.answer("a2", failed("a2: no route to 192.0.2.77"));
    fleet.answer("a3", failed("the disk is full"));
    fleet.wait(MINUTE);
    fleet.finish(&["a1", "a4", "b1"]);
    let summary = fleet.gate.summary(&fleet.store.rollouts[&1]).unwrap();
    let rows = summary
        .stages
        .iter()
        .map(|it| (it.nodes, it.succeeded, it.failed, it.recovered, it.seconds.unwrap().avg));
    assert_eq!(rows.collect::<Vec<_>>(), [(5, 3, 2, 1, 60.0), (4, 2, 2, 1, 90.0), (1, 1, 0, 0, 0.0)]);
    let causes = summary.causes.iter().map(|it| (it.reason.as_str(), it.failed, it.recovered));
    assert_eq!(causes.collect::<Vec<_>>(), [("a1: no route to 192.0.2.1", 1, 1), ("the disk is full", 1, 0)]);
}

#[test]
fn forgetting_rollouts_never_reuses_an_id() {
    let mut fleet = Fleet::new(&["a1"]);
    for _ in 0..2 {
        fleet.start(move_only());
        fleet.finish(&["a1"]);
    }
    for id in [1, 2] {
        fleet.gate.take_ended(id).map(|rollout| fleet.store.rollouts.remove(&rollout.id));
    }
    fleet.restart();
    assert_eq!((fleet.store.rollouts.len(), fleet.gate.next_rollout_id()), (1, 3));
}

#[test]
fn a_node_that_is_still_at_work_past_its_deadline_keeps_counting() {
    let mut fleet = Fleet::with_pool(&["a1", "a2"], pool("a", 1, 1, false));
    fleet.start(move_only());
    fleet.answer("a1", StepState::Running);
    fleet.wait(DEADLINE);
    assert_eq!((fleet.view().progress.failures.len(), fleet.in_flight().as_str()), (1, "a1 move"));
    fleet.finish(&["a1"]);
    assert_eq!(fleet.in_flight(), "a2 move");
}

#[test]
fn an_offline_site_among_many_holds_no_later_pool() {
    let mut fleet = Fleet::new(&["x/a1", "y/b1"]);
    fleet.send(Event::Offline(id("x/a1")));
    fleet.start_on_many_sites(full_plan());
    fleet.finish(&["y/b1"]);
    assert_eq!(fleet.in_flight(), "b1 move");
}

#[test]
fn the_estimate_follows_slots_pools_and_soaks() {
    let mut fleet = Fleet::with_pool(
        &["a1", "a2", "a3", "b1", "b2"],
        Pool { soak: 10 * MINUTE, ..pool("a", 1, 0, false) },
    );
    fleet.send(Event::SetPool(pool("b", 2, 0, false)));
    fleet.start(move_only());
    let left = |fleet: &Fleet| {
        let estimate = fleet.gate.estimate(fleet.gate.rollout(1).unwrap(), fleet.now)?;
        Some(fleet.now.duration_until(estimate.ends_at).as_mins())
    };
    assert_eq!(left(&fleet), None);
    for (node, minutes) in [("a1", 13), ("a2", 12), ("a3", 11)] {
        fleet.wait(MINUTE);
        fleet.finish(&[node]);
        assert_eq!(left(&fleet), Some(minutes));
    }
    fleet.wait(4 * MINUTE);
    assert_eq!(left(&fleet), Some(7));
}
