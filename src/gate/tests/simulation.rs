//! Three waves of sites take a change that kills some of them later. The truth is kept apart from the gate, which
//! learns of a death only as the coordinator would: by a silence.

use sluice_api::admin::RolloutState;

use super::*;

const WAVES: [&str; 3] = ["a", "b", "m"];
const TICK: u64 = 10;
/// The coordinator notices a silence after a whole poll, and then `offline_after`.
const NOTICED_AFTER: u64 = 50;

struct Site {
    name: String,
    wave: usize,
    /// If the change kills the site, it lives this long after its first step.
    lifetime: Option<u64>,
    dies_at: Option<u64>,
    step_ends_at: Option<u64>,
}

impl Site {
    fn has_been_dead(&self, now: u64, span: u64) -> bool {
        self.dies_at.is_some_and(|at| at + span <= now)
    }

    /// Runs one tick of the site's agent, and of the coordinator's watch on its connection.
    fn tick(&mut self, fleet: &mut Fleet, now: u64, random: &mut fastrand::Rng) {
        if self.has_been_dead(now, 0) {
            if self.has_been_dead(now, NOTICED_AFTER) {
                fleet.send(Event::Offline(id(&self.name)));
            }
        } else if self.step_ends_at.take_if(|at| *at <= now).is_some() {
            fleet.finish(&[&self.name]);
            self.dies_at = self.dies_at.or(self.lifetime.map(|lifetime| now + lifetime));
        } else {
            let is_new = self.step_ends_at.is_none() && fleet.order(&self.name).is_some();
            self.step_ends_at = self.step_ends_at.or(is_new.then(|| now + random.u64(10..120)));
            fleet.hear_from(&self.name);
        }
    }
}

/// Gives how many waves began, and how the rollout stands at the end.
fn simulate(seed: u64) -> (usize, RolloutState) {
    let mut random = fastrand::Rng::with_seed(seed);
    let deadliness = random.u8(0..60);
    let mut sites: Vec<Site> = (0..12)
        .map(|at| Site {
            name: format!("site{at}/{}1", WAVES[at / 4]),
            wave: at / 4,
            lifetime: (random.u8(0..100) < deadliness).then(|| random.u64(1..600)),
            dies_at: None,
            step_ends_at: None,
        })
        .collect();
    let mut fleet = Fleet::new(&Vec::from_iter(sites.iter().map(|site| site.name.as_str())));
    let pools = WAVES.map(|name| Pool {
        canaries: random.usize(0..2),
        soak: Duration::from_secs(TICK * random.u64(0..2) * random.u64(1..30)),
        ..pool(name, random.usize(2..5), random.usize(0..3), false)
    });
    pools.iter().for_each(|pool| fleet.send(Event::SetPool(pool.clone())));
    let steps: [&[&str]; 3] = [&["move"], &["move", "soak"], &["apply"]];
    fleet.start_on_many_sites(vec![Phase { paced: true, ..phase(steps[random.usize(0..3)], false, &[]) }]);

    let mut begun = 1;
    for now in (0..2400).step_by(TICK as usize) {
        fleet.wait(Duration::from_secs(TICK));
        if random.u8(0..100) == 0 {
            fleet.gate = fleet.store.open(fleet.now).0;
        }
        for at in 0..sites.len() {
            sites[at].tick(&mut fleet, now, &mut random);
            if !sites.iter().any(|site| site.wave == begun && fleet.order(&site.name).is_some()) {
                continue;
            }
            for (wave, pool) in pools[..begun].iter().enumerate() {
                // The wave that has just soaked has been asked to report, so a death there counts even if it is
                // unnoticed.
                let unnoticed = if wave + 1 == begun && !pool.soak.is_zero() { 0 } else { NOTICED_AFTER };
                let dead =
                    sites.iter().filter(|it| it.wave == wave && it.has_been_dead(now, unnoticed + TICK));
                assert!(dead.count() <= pool.max_failures.of(0), "seed {seed}: wave {begun} began at {now}");
            }
            begun += 1;
        }
    }
    assert!(
        sites.iter().any(|site| site.lifetime.is_some()) || fleet.view().state == RolloutState::Succeeded
    );
    (begun, fleet.view().state)
}

#[test]
fn whenever_nodes_die_after_their_step_no_later_wave_begins_past_the_failure_budget() {
    let ends: Vec<(usize, RolloutState)> = (0..150).map(simulate).collect();
    for end in [
        (1, RolloutState::Halted),
        (2, RolloutState::Halted),
        (3, RolloutState::Failed),
        (3, RolloutState::Succeeded),
    ] {
        assert!(ends.contains(&end), "no run ended as {end:?}");
    }
}
