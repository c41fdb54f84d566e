//! These tests have one cluster that cannot go on, among others that can.

use super::*;

#[test]
fn a_cluster_that_waits_at_a_barrier_for_an_offline_node_holds_no_other() {
    let mut fleet = Fleet::new(&["x/a1", "x/b1", "y/a2", "y/b2"]);
    fleet.send(Event::SetPool(pool("b", 2, 0, false)));
    fleet.start_on_many_sites(full_plan());
    fleet.finish(&["x/a1", "y/a2", "y/b2"]);
    fleet.send(Event::Offline(id("x/b1")));
    fleet.finish(&["y/a2", "y/a2", "y/b2", "y/b2", "y/a2", "y/b2"]);
    assert_eq!(fleet.in_flight(), "b1 prepare");
    fleet.finish(&["x/b1"]);
    assert_eq!(fleet.in_flight(), "a1 move");
}

#[test]
fn a_cluster_whose_api_stays_away_holds_no_other_and_keeps_its_own_order() {
    let mut fleet = Fleet::new(&["x/a1", "x/b1", "y/a2", "y/b2"]);
    fleet.send(Event::ClusterUnreachable(id("a1").cluster, "refused".into()));
    let mut plan = vec![phase(&["prepare", "move"], false, &[])];
    plan[0].paced = false;
    fleet.start_on_many_sites(plan);
    fleet.finish(&["x/a1", "y/a2", "y/a2"]);
    assert_eq!(fleet.in_flight(), "", "a hiccup must not upset the order of pools");
    fleet.wait_for_alarm();
    assert_eq!((fleet.clock().as_str(), fleet.in_flight().as_str()), ("Thu 00:00:30", "b2 prepare"));
}

#[test]
fn a_drain_that_stays_blocked_holds_no_other_cluster() {
    let mut fleet = Fleet::with_pool(&["x/a1", "y/b1"], Pool { drain: true, ..pool("a", 1, 0, false) });
    fleet.observe(&[("a1", ObservedNode::default()), ("a9", ObservedNode::default())]);
    fleet.start_on_many_sites(move_only());
    fleet.send(Event::Drain(id("a1"), sluice_api::node::DrainStage::Evicting, Some("a budget".into())));
    fleet.wait_for_alarm();
    assert_eq!((fleet.clock().as_str(), fleet.in_flight().as_str()), ("Thu 00:10:00", "b1 move"));
    assert!(fleet.waits().contains("nothing can move: x"));
}

#[test]
fn no_trouble_in_a_cluster_lets_another_pass_a_pool_that_waits_for_approval() {
    let troubles: [fn(&mut Fleet); 2] = [
        |fleet| fleet.send(Event::ClusterUnreachable(id("a1").cluster, "refused".into())),
        |fleet| {
            fleet.send(Event::SetPool(Pool { selector: "pool=m".parse().unwrap(), ..pool("c", 1, 0, false) }))
        },
    ];
    for trouble in troubles {
        let guarded = Pool { require_approval: true, ..pool("a", 1, 0, false) };
        let mut fleet = Fleet::with_pool(&["x/a1", "y/b1", "x/m1"], guarded);
        fleet.start_on_many_sites(move_only());
        trouble(&mut fleet);
        fleet.wait(60 * MINUTE);
        assert_eq!(fleet.in_flight(), "");
    }
}
