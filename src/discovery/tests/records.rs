//! Incidents: their kind, phases and verdict.

use super::servers::Health;
use super::world::World;
use crate::discovery::{Input, Role};
use crate::status::{Incident, Kind, Phase, Verdict};
use crate::topology::Signal;

fn phases(incident: &Incident) -> Vec<(Phase, u64)> {
    let millis = |seconds: f64| (seconds * 100.0).round() as u64 * 10;
    let phases = incident.phases.iter();
    phases
        .map(|p| (p.phase, millis(p.duration_seconds)))
        .collect()
}

fn crash(world: &mut World, at: usize) {
    world.nodes[at].health = Health::Dead;
    world.send(0, Input::Signal(Signal::Suspect));
    world.run(1000);
    for (sentinel, channel, wait) in [(0, "+sdown", 30), (1, "+sdown", 50), (1, "+odown", 0)] {
        world.sentinels[sentinel].master_down = true;
        world.emit(sentinel, channel, None);
        world.run(wait);
    }
}

#[test]
fn each_planned_failover_counts_once_with_its_own_phases() {
    let mut world = World::serving();
    world.failover(1, 1);
    world.failover(2, 2);
    assert_eq!(world.kinds(), [Kind::Planned; 2]);
    for incident in &world.incidents {
        let expected = [
            (Phase::Election, 50),
            (Phase::Promotion, 1010),
            (Phase::Announcement, 60),
            (Phase::Swap, 0),
        ];
        assert_eq!(phases(incident), expected);
        assert_eq!(incident.events[0].name, "+try-failover");
        assert!((incident.duration_seconds - 1.07).abs() < 0.005);
        assert_eq!(incident.cost.unwrap().held, 3);
        assert_eq!(incident.verdict, Some(Verdict::Lossless));
    }
}

#[test]
fn a_crash_has_every_phase_and_no_verdict() {
    let mut world = World::serving();
    world.run(100);
    crash(&mut world, 0);
    world.failover(1, 1);
    assert_eq!(world.kinds(), [Kind::Unplanned]);
    let first = [
        (Phase::Detection, 1000),
        (Phase::Agreement, 80),
        (Phase::Election, 50),
    ];
    assert_eq!(phases(&world.incidents[0])[..3], first);
    assert_eq!(world.incidents[0].phases.len(), 6);
    assert_eq!(world.incidents[0].verdict, Some(Verdict::Unknown));
}

#[test]
fn phases_that_were_not_heard_are_absent() {
    let mut world = World::serving();
    world.events = false;
    crash(&mut world, 0);
    world.failover(1, 1);
    assert_eq!(world.kinds(), [Kind::Unplanned]);
    assert_eq!(phases(&world.incidents[0]), [(Phase::Swap, 0)]);
}

#[test]
fn an_abort_within_an_outage_counts_apart_from_it() {
    let mut world = World::serving();
    crash(&mut world, 0);
    world.begin_failover(1, 1);
    world.end_attempt(1);
    world.run(500);
    assert_eq!(world.kinds(), [Kind::Aborted]);
    world.nodes[0].health = Health::Up;
    world.run(500);
    assert_eq!(world.kinds(), [Kind::Aborted, Kind::Outage]);
}

#[test]
fn a_master_that_restarts_empty_is_reported() {
    let mut world = World::serving();
    world.restart_empty(0);
    world.run(1000);
    assert_eq!((world.open_to(), world.generation()), (Some(0), 2));
    assert_eq!(world.kinds(), [Kind::EmptyRestart]);
    assert_eq!(world.incidents[0].verdict, Some(Verdict::Unknown));
}

#[test]
fn a_lagging_replica_gives_the_size_of_the_loss() {
    let mut world = World::serving();
    world.nodes[1].lagging = true;
    world.run(400);
    world.failover(1, 1);
    let bytes = world.losses[0];
    assert!(bytes > 100);
    assert_eq!(world.incidents[0].verdict, Some(Verdict::AtMost { bytes }));
}

#[test]
fn promoting_the_old_master_before_its_demotion_loses_everything_between() {
    let mut world = World::new(2, 3).started();
    world.failover(1, 1);
    world.failover(2, 0);
    let bytes = world.losses[1];
    assert!(bytes > 100);
    let verdicts: Vec<_> = world.incidents.iter().flat_map(|i| i.verdict).collect();
    assert_eq!(verdicts, [Verdict::Lossless, Verdict::AtMost { bytes }]);
}

#[test]
fn without_credentials_the_verdict_is_unknown() {
    let mut world = World::new(3, 3);
    for node in &mut world.nodes {
        node.answer = Some(Ok(Role::Undisclosed));
    }
    let mut world = world.started();
    world.failover(1, 1);
    assert_eq!(world.incidents[0].verdict, Some(Verdict::Unknown));
    assert_eq!(world.topology.master.unwrap().survived_until, None);
}

#[test]
fn a_worker_that_never_reports_delays_the_record_and_voids_the_verdict() {
    let mut world = World::serving();
    world.reporting = false;
    world.failover(1, 1);
    assert_eq!(world.kinds(), []);
    world.run(4000);
    assert_eq!(world.incidents[0].verdict, Some(Verdict::Unknown));
}
