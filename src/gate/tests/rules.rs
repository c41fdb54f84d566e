//! These tests give one example of each rule.

use sluice_api::admin::RolloutState;

use super::*;
use crate::ORDER_LIFETIME;

fn failed() -> StepState {
    StepState::Failed { reason: "no".into() }
}

fn abort() -> Event {
    Event::Abort { rollout: 1, by: "admin".into(), now: false }
}

#[test]
fn paused_pool_gets_no_orders_and_status_says_how_to_resume() {
    let mut fleet = Fleet::new(&["a1", "b1"]);
    fleet.send(Event::SetPool(pool("b", 1, 0, true)));
    fleet.start(full_plan());
    fleet.finish(&["a1"]);
    assert_eq!(fleet.in_flight(), "");
    let wait = &fleet.view().waiting_for[0];
    assert_eq!(wait.reason, "pool \"b\" is paused by admin: night one");
    assert_eq!(wait.command.as_deref(), Some("sluice pool resume b"));
    fleet.send(Event::SetPool(pool("b", 1, 0, false)));
    assert_eq!(fleet.in_flight(), "b1 prepare");
}

#[test]
fn a_paused_rollout_gets_no_orders_but_its_undo_does() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(full_plan());
    fleet.send(Event::PauseRollout(1, Some("MtuChange/jumbo".into())));
    fleet.finish(&["a1"]);
    fleet.restart();
    fleet.hear_from("a1");
    assert_eq!(fleet.in_flight(), "");
    assert_eq!(fleet.view().waiting_for[0].reason, "MtuChange/jumbo is paused");
    fleet.send(abort());
    assert_eq!(fleet.in_flight(), "a1 tidy");
}

#[test]
fn a_rollout_stops_only_between_steps_and_only_if_it_has_no_barrier() {
    let stop = || Event::Stop(1, "deleted".into());
    let mut fleet = Fleet::new(&["a1", "a2"]);
    fleet.start(move_only());
    fleet.send(Event::PauseRollout(1, Some("ImageUpgrade/start".into())));
    assert!(fleet.try_send(stop()).unwrap_err().error.contains("in flight on x/a1"));
    fleet.finish(&["a1"]);
    fleet.send(stop());
    fleet.restart();
    let view = fleet.view();
    assert_eq!((view.state, &view.progress.pools[0].finished[..]), (RolloutState::Aborted, &[1][..]));
    assert_eq!(fleet.in_flight(), "");

    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(full_plan());
    assert!(fleet.gate.is_abort_harmless(fleet.gate.rollout(1).unwrap()));
    fleet.finish(&["a1"]);
    assert!(!fleet.gate.is_abort_harmless(fleet.gate.rollout(1).unwrap()));
    assert!(fleet.try_send(stop()).unwrap_err().error.contains("cannot stop half way"));
}

#[test]
fn a_pool_verifies_together_before_the_next_pool_moves() {
    let mut fleet = Fleet::new(&["a1", "a2", "b1"]);
    fleet.start(full_plan());
    fleet.finish(&["a1", "a2", "b1", "a1"]);
    assert_eq!(fleet.in_flight(), "a2 move");
    fleet.finish(&["a2"]);
    assert_eq!(fleet.in_flight(), "a1 verify, a2 verify");
    fleet.finish(&["a1", "a2"]);
    assert_eq!(fleet.in_flight(), "b1 move");
}

#[test]
fn the_next_node_starts_as_soon_as_one_finishes() {
    let mut fleet = Fleet::new(&["a1", "a2", "a3", "a4"]);
    fleet.send(Event::SetPool(pool("a", 2, 0, false)));
    fleet.start(move_only());
    fleet.finish(&["a2"]);
    assert_eq!(fleet.in_flight(), "a1 move, a3 move");
}

#[test]
fn an_offline_node_takes_a_slot_until_it_is_skipped() {
    let mut fleet = Fleet::new(&["a1", "a2"]);
    fleet.send(Event::Offline(id("a1")));
    fleet.start(move_only());
    assert_eq!(fleet.in_flight(), "");
    fleet.send(Event::Skip(1, id("a1")));
    assert_eq!(fleet.in_flight(), "a2 move");
}

#[test]
fn control_plane_nodes_go_one_at_a_time_and_a_skipped_one_still_counts() {
    let mut fleet = Fleet::new(&["m1", "m2", "m3"]);
    fleet.send(Event::SetPool(pool("m", 3, 0, false)));
    fleet.start(move_only());
    assert_eq!(fleet.in_flight(), "m1 move");
    fleet.send(Event::Offline(id("m3")));
    fleet.send(Event::Skip(1, id("m3")));
    fleet.finish(&["m1"]);
    assert_eq!(fleet.in_flight(), "");
}

#[test]
fn a_failure_within_budget_gives_its_slot_back_and_the_next_one_halts() {
    let mut fleet = Fleet::new(&["a1", "a2", "a3"]);
    fleet.send(Event::SetPool(pool("a", 1, 1, false)));
    fleet.start(move_only());
    fleet.answer("a1", failed());
    fleet.answer("a2", failed());
    assert_eq!((fleet.view().state, fleet.in_flight().as_str()), (RolloutState::Halted, ""));
    fleet.send(Event::Retry(1));
    assert_eq!(fleet.in_flight(), "a2 move", "it kept its slot, and needs no other");
}

#[test]
fn silence_halts_and_a_late_result_still_counts() {
    let mut fleet = Fleet::new(&["a1", "a2"]);
    fleet.start(move_only());
    fleet.wait(DEADLINE);
    assert_eq!(fleet.view().state, RolloutState::Halted);
    fleet.finish(&["a1"]);
    assert_eq!(fleet.in_flight(), "a2 move");
}

#[test]
fn deadlines_restart_when_a_coordinator_takes_over() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(move_only());
    let later = after(fleet.now, DEADLINE * 10);
    assert_eq!(fleet.store.open(later).0.next_tick(), Some(after(later, DEADLINE)));
}

#[test]
fn an_armed_step_is_not_finished_and_its_node_cannot_be_skipped_before_the_deadline() {
    let mut fleet = Fleet::new(&["a1", "b1"]);
    fleet.start(move_only());
    fleet.answer("a1", StepState::Armed);
    assert_eq!(fleet.in_flight(), "a1 move");
    assert!(fleet.try_send(Event::Skip(1, id("a1"))).is_err());
    fleet.wait(DEADLINE);
    fleet.send(Event::Skip(1, id("a1")));
    assert_eq!(fleet.in_flight(), "b1 move");
}

#[test]
fn each_cluster_has_its_own_barrier_and_it_stays_shut_while_it_settles() {
    let mut fleet = Fleet::new(&["x/a1", "x/a2", "y/a3"]);
    let settle = Duration::from_secs(1);
    let first = Phase { barrier: Some(Barrier { settle }), ..phase(&["prepare"], true, &[]) };
    fleet.start(vec![first, phase(&["finish"], false, &[])]);
    fleet.finish(&["x/a1", "y/a3"]);
    assert_eq!(fleet.in_flight(), "a2 prepare");
    assert_eq!(fleet.gate.next_tick(), Some(after(fleet.now, settle)));
    fleet.wait(settle);
    assert_eq!(fleet.in_flight(), "a2 prepare, a3 finish");
}

#[test]
fn with_no_barrier_an_offline_node_is_deferred() {
    let mut fleet = Fleet::new(&["a1", "b1"]);
    fleet.send(Event::Offline(id("a1")));
    fleet.start(move_only());
    fleet.finish(&["b1"]);
    assert_eq!(fleet.view().state, RolloutState::Running);
    fleet.send(Event::Report(id("a1"), report(0, None)));
    fleet.finish(&["a1"]);
    assert_eq!(fleet.view().state, RolloutState::Succeeded);
}

#[test]
fn a_node_that_joins_runs_from_the_first_phase_and_shuts_the_barrier() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(full_plan());
    fleet.finish(&["a1", "a1"]);
    fleet.join("b1");
    fleet.finish(&["a1"]);
    assert_eq!(fleet.in_flight(), "b1 prepare");
}

#[test]
fn an_order_that_was_not_started_in_time_is_replaced_by_a_newer_one() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(move_only());
    fleet.wait(ORDER_LIFETIME);
    assert!(fleet.gate.order_to_send(fleet.gate.node(&id("a1")).unwrap(), fleet.now).is_none());
    fleet.send(Event::Report(id("a1"), report(0, None)));
    assert_eq!(fleet.order("a1").unwrap().generation, 2);
}

#[test]
fn an_unknown_generation_halts_whatever_the_budget() {
    let mut fleet = Fleet::new(&["a1", "a2"]);
    fleet.send(Event::SetPool(pool("a", 1, 5, false)));
    fleet.start(move_only());
    fleet.send(Event::Report(id("a2"), report(40, Some(StepState::Done))));
    fleet.finish(&["a1"]);
    assert_eq!(fleet.view().state, RolloutState::Halted);
    fleet.send(Event::Retry(1));
    assert_eq!(fleet.order("a2").unwrap().generation, 41);
}

#[test]
fn abort_ignores_a_halt_obeys_a_pause_and_undoes_only_what_was_reached() {
    let mut fleet = Fleet::new(&["a1", "a2", "b1"]);
    fleet.start(full_plan());
    fleet.finish(&["a1", "a2", "b1"]);
    fleet.answer("a1", failed());
    fleet.send(Event::SetPool(pool("b", 1, 0, true)));
    fleet.send(abort());
    assert_eq!(fleet.in_flight(), "a1 move back");
    fleet.finish(&["a1", "a1", "a2"]);
    assert_eq!((fleet.view().state, fleet.in_flight().as_str()), (RolloutState::Undoing, ""));
    fleet.send(Event::SetPool(pool("b", 1, 0, false)));
    fleet.finish(&["b1"]);
    assert_eq!(fleet.view().state, RolloutState::Aborted);
}

#[test]
fn a_rejection_undoes_the_rollout_and_names_the_node() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(full_plan());
    fleet.answer("a1", StepState::Rejected { reason: "too large".into() });
    fleet.finish(&["a1"]);
    assert_eq!(fleet.view().state, RolloutState::RolledBack);
    assert_eq!(fleet.view().undo.unwrap().reason, "x/a1: too large");
}

#[test]
fn a_conflicting_claim_is_refused_and_another_shares_the_slots() {
    let mut fleet = Fleet::new(&["a1", "a2"]);
    fleet.start(move_only());
    assert!(fleet.try_send(Event::Start(proposal(&fleet.gate, move_only(), "node"))).is_err());
    fleet.send(Event::Start(proposal(&fleet.gate, move_only(), "other")));
    assert_eq!(fleet.in_flight(), "a1 move");
}

#[test]
fn a_node_in_two_pools_gets_no_orders_and_status_says_why() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(full_plan());
    fleet.send(Event::SetPool(Pool { selector: "pool=a".parse().unwrap(), ..pool("c", 1, 0, false) }));
    fleet.finish(&["a1"]);
    assert_eq!(fleet.in_flight(), "");
    assert!(fleet.view().waiting_for[0].reason.contains("more than one pool"));
}

#[test]
fn an_undo_does_not_deadlock_on_a_control_plane_that_spans_pools() {
    let mut fleet = Fleet::new(&["a1", "m1"]);
    fleet.send(Event::Relabel(id("a1"), format!("pool=a,{CONTROL_PLANE}").parse().unwrap()));
    fleet.start(full_plan());
    fleet.finish(&["a1", "m1", "a1", "a1"]);
    fleet.answer("m1", failed());
    fleet.send(abort());
    fleet.finish(&["m1", "a1", "a1", "m1"]);
    assert_eq!(fleet.view().state, RolloutState::Aborted);
}

#[test]
fn a_rejection_from_a_late_node_halts_and_undoes_nothing() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(full_plan());
    fleet.join("a2");
    fleet.answer("a2", StepState::Rejected { reason: "no overlay yet".into() });
    assert_eq!((fleet.view().state, fleet.view().undo), (RolloutState::Halted, None));
}

#[test]
fn a_last_rollout_counts_only_in_the_boot_in_which_the_node_finished() {
    let mut fleet = Fleet::new(&["a1", "b1"]);
    fleet.send(Event::SetPool(pool("b", 1, 1, false)));
    fleet.start(move_only());
    fleet.finish(&["a1"]);
    let facts = sluice_api::kinds::Facts { boot_id: "second".into(), ..Default::default() };
    fleet.send(Event::Report(id("a1"), Report { facts: facts.into(), ..report(1, Some(StepState::Done)) }));
    fleet.answer("b1", failed());
    assert_eq!(fleet.store.nodes[&id("a1")].last_rollouts["node"].boot_id, "");
    assert!(fleet.store.nodes[&id("b1")].last_rollouts.is_empty());
}

#[test]
fn a_node_that_goes_silent_in_a_disruptive_step_holds_later_pools() {
    let mut fleet = Fleet::new(&["a1", "b1"]);
    fleet.start(move_only());
    fleet.send(Event::Offline(id("a1")));
    assert_eq!(fleet.in_flight(), "a1 move");
    fleet.finish(&["a1"]);
    assert_eq!(fleet.in_flight(), "b1 move");
}

#[test]
fn a_harmless_step_keeps_to_its_own_limit_and_a_failure_frees_its_place() {
    let mut fleet = Fleet::new(&["a1", "a2", "a3", "a4"]);
    fleet.send(Event::SetPool(pool("a", 1, 1, false)));
    let mut plan = vec![phase(&["prepare"], false, &[])];
    plan[0].steps[0].at_once = Some(2);
    fleet.start(plan);
    assert_eq!(fleet.in_flight(), "a1 prepare, a2 prepare");
    fleet.finish(&["a2"]);
    fleet.answer("a1", failed());
    assert_eq!(fleet.in_flight(), "a3 prepare, a4 prepare");
}

fn take_over(fleet: &mut Fleet, names: &[&str]) {
    let whole = proposal(&fleet.gate, move_only(), "node");
    let nodes = names.iter().map(|name| id(name)).collect();
    fleet.send(Event::Start(Proposal { nodes, takes_over: true, ..whole }));
}

#[test]
fn a_node_that_is_taken_over_brings_its_slot() {
    let mut fleet = Fleet::new(&["a1", "a2"]);
    fleet.start(move_only());
    take_over(&mut fleet, &["a1"]);
    assert_eq!((fleet.in_flight().as_str(), fleet.order("a1").unwrap().rollout), ("a1 move", 2));
    fleet.finish(&["a1"]);
    assert_eq!(fleet.in_flight(), "a2 move");
}

#[test]
fn taking_over_a_failed_node_does_not_lift_the_halt() {
    let mut fleet = Fleet::new(&["a1", "a2"]);
    let state = |fleet: &Fleet| fleet.gate.rollout_view(fleet.gate.rollout(1).unwrap()).state;
    fleet.start(move_only());
    fleet.answer("a1", failed());
    take_over(&mut fleet, &["a1"]);
    fleet.finish(&["a1"]);
    assert_eq!((fleet.in_flight().as_str(), state(&fleet)), ("", RolloutState::Halted));
    fleet.send(Event::Retry(1));
    assert_eq!(fleet.in_flight(), "a2 move");
    fleet.answer("a2", failed());
    take_over(&mut fleet, &["a2"]);
    assert_eq!(state(&fleet), RolloutState::Failed);
}

#[test]
fn a_rollout_of_an_unknown_kind_is_kept_whole_halted_by_name_and_holds_no_other() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(full_plan());
    let mut stored = serde_json::json!(fleet.store.rollouts[&1]);
    stored["change"] = serde_json::json!({"kind": "sysctl", "keys": {"vm.swappiness": 10}});
    stored["phases"][1]["steps"][0]["action"] = stored["change"].clone();
    let task = serde_json::json!({"name": "flash", "job": {"kind": "flash", "slot": 1}, "deadline": "1m", "needs": "0s"});
    stored["phases"][2]["tasks"] = vec![task].into();
    sluice_formats::assert_reads::<Rollout>(&stored);
    fleet.store.rollouts.insert(1, serde_json::from_value(stored).unwrap());
    fleet.restart();
    fleet.finish(&["a1"]);
    assert!(fleet.view().state == RolloutState::Halted && fleet.waits().contains("sysctl"));
    assert!(fleet.try_send(abort()).unwrap_err().error.contains("of kind \"sysctl\""));
    fleet.send(Event::Start(proposal(&fleet.gate, move_only(), "other")));
    assert_eq!(fleet.order("a1").unwrap().rollout, 2);
}
