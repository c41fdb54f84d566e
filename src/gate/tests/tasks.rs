//! Tasks obey the same rules as nodes' steps.

use sluice_api::cluster::Unavailable;
use sluice_api::kinds::Job;
use sluice_api::kinds::mtu::operator::MtuJob;
use sluice_api::task::{Task, TaskStatus};

use super::*;
use crate::task_order;

/// A task with a name of one letter disrupts the pool of that name.
fn tasks(names: &[&str]) -> Vec<Task> {
    let task = |name: &&str| Task {
        name: name.to_string(),
        job: Job::Mtu(MtuJob::Tidy),
        pool: name.parse().ok().filter(|_| name.len() == 1),
        deadline: Duration::from_hours(9),
        needs: Duration::from_mins(20),
        undoes: None,
    };
    names.iter().map(task).collect()
}

fn only(names: &[&str], undo: &[Phase]) -> Phase {
    Phase { tasks: tasks(names), ..phase(&[], false, undo) }
}

impl Fleet {
    fn task(&self) -> &str {
        let rollout = &self.store.rollouts[&1];
        rollout.tasks.running_since.and(rollout.next_task()).map_or("", |(task, ..)| &task.name)
    }

    fn tell(&mut self, news: TaskStatus) {
        self.send(Event::Task(task_order(&self.store.rollouts[&1]).unwrap().into(), news));
    }
}

#[test]
fn a_task_comes_after_the_phase_before_and_ahead_of_its_own_steps() {
    let mut fleet = Fleet::new(&["a1", "b1"]);
    fleet.start(vec![
        phase(&["prepare"], true, &[]),
        Phase { tasks: tasks(&["patch"]), ..move_only().remove(0) },
    ]);
    fleet.finish(&["a1"]);
    assert_eq!(fleet.task(), "");
    fleet.finish(&["b1"]);
    fleet.restart();
    assert_eq!((fleet.task(), fleet.in_flight().as_str()), ("patch", ""));
    fleet.tell(TaskStatus::Done(None));
    assert_eq!(fleet.in_flight(), "a1 move");
}

#[test]
fn an_objects_pause_of_the_first_pool_holds_a_task_on_the_whole_cluster() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.send(Event::SetPool(Pool { paused_by_object: Some("Pool/a".into()), ..pool("a", 1, 0, false) }));
    fleet.start(vec![only(&["cluster"], &[])]);
    assert_eq!((fleet.task(), fleet.view().waiting_for[0].reason.as_str()), ("", "Pool/a is paused"));
}

#[test]
fn a_pause_or_a_closing_window_stands_a_pools_task_down() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(vec![only(&["a", "b"], &[])]);
    let overtaken = task_order(&fleet.store.rollouts[&1]).unwrap();
    fleet.send(Event::SetPool(pool("a", 1, 0, true)));
    fleet.send(Event::Task(overtaken.into(), TaskStatus::Done(None)));
    assert_eq!(fleet.task(), "");

    let windows = vec!["00:00-01:00".parse().unwrap()];
    fleet.send(Event::SetPool(Pool { windows, ..pool("a", 1, 0, false) }));
    assert_eq!(fleet.task(), "a");
    fleet.wait_for_alarm();
    assert_eq!((fleet.task(), &fleet.clock()[..8]), ("", "Thu 00:4"));
    fleet.wait(Duration::from_hours(10));
    fleet.wait_for_alarm();
    assert_eq!((fleet.task(), fleet.clock().as_str()), ("a", "Fri 00:00:00"));
}

#[test]
fn a_silent_task_halts_with_its_last_obstacle_until_it_is_retried_or_skipped() {
    let mut fleet = Fleet::new(&["a1"]);
    fleet.start(vec![only(&["patch", "a"], &[])]);
    fleet.tell(TaskStatus::Waiting("forbidden".into()));
    fleet.wait_for_alarm();
    assert!(fleet.view().waiting_for.iter().any(|wait| wait.reason.contains("deadline: forbidden")));
    fleet.send(Event::Retry(1));
    assert_eq!(fleet.task(), "patch");
    fleet.tell(TaskStatus::Failed("no".into()));
    fleet.send(Event::SkipTask(1));
    assert_eq!(fleet.task(), "a");
}

#[test]
fn an_abort_passes_by_pools_never_reached_and_is_refused_in_a_final_phase() {
    let abort = || Event::Abort { rollout: 1, by: "admin".into(), now: false };
    let mut back = only(&["a", "b", "tidy"], &[]);
    (back.tasks[0].undoes, back.tasks[1].undoes) = (Some(0), Some(1));
    let plan = vec![only(&["a", "b"], &[back]), Phase { is_final: true, ..only(&["last"], &[]) }];
    let [mut early, mut late] = [(); 2].map(|()| Fleet::new(&["a1"]));
    early.start(plan.clone());
    early.send(abort());
    for name in ["a", "tidy"] {
        assert_eq!(early.task(), name);
        early.tell(TaskStatus::Done(None));
    }
    assert!(early.view().ended_at.is_some());

    late.start(plan);
    (0..2).for_each(|_| late.tell(TaskStatus::Done(None)));
    assert!(late.try_send(abort()).is_err());
}

#[test]
fn a_pools_soak_holds_the_next_phase_and_fails_it_if_a_node_is_not_ready() {
    let mut fleet = Fleet::with_pool(&["a1"], Pool { soak: 60 * MINUTE, ..pool("a", 1, 0, false) });
    fleet.start(vec![Phase { paced: true, ..only(&["a"], &[]) }, only(&["last"], &[])]);
    fleet.tell(TaskStatus::Done(None));
    let ready = ObservedNode { pools: vec!["a".parse().unwrap()], ..Default::default() };
    fleet.observe(&[("a9", ObservedNode { unavailable: Some(Unavailable::NotReady), ..ready.clone() })]);
    assert!(fleet.waits().contains("x/a9 is NotReady in the soak"));
    fleet.observe(&[("a9", ready)]);
    fleet.send(Event::Retry(1));
    fleet.wait_for_alarm();
    assert_eq!((fleet.task(), fleet.clock().as_str()), ("last", "Thu 01:00:00"));
}
