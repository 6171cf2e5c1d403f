//! The hold, the swap and the release.

use super::servers::{Health, sentinel_address};
use super::world::World;
use crate::discovery::{Cause, FailoverState, Input, Role};
use crate::status::{Kind, State};
use crate::topology::{Gate, Signal};

#[test]
fn writes_are_held_at_the_election_and_released_at_the_first_switch() {
    let mut world = World::serving();
    world.emit(2, "+elected-leader", None);
    world.sentinels[2].progress = FailoverState::Leading;
    world.run(1);
    assert_eq!(world.topology.gate, Gate::ReadsOnly { since: world.now() });

    world.sentinels[2].selected = Some(1);
    world.promote(1);
    world.commit(2);
    world.run(900);
    assert_eq!(world.open_to(), None, "only the leader knows");

    world.switch(1, 2);
    world.run(1);
    assert_eq!((world.open_to(), world.generation()), (Some(1), 2));
    world.run(3000);
    assert_eq!(world.open_to(), Some(1), "the leader is only tidying up");
    assert_eq!(world.losses, [0]);
    assert_eq!(world.warnings, [""; 0]);
}

#[test]
fn an_announcement_withholds_the_leases_though_the_last_poll_of_its_sentinel_failed() {
    let mut world = World::serving();
    world.sentinels[2].health = Health::Frozen;
    world.run(3000);
    assert!(world.grants_a_lease());
    world.sentinels[2].health = Health::Up;
    world.emit(2, "+promoted-slave", Some(1));
    world.sentinels[2].health = Health::Frozen;
    world.run(2);
    assert!(!world.grants_a_lease());
    world.run(3000);
    assert!(world.grants_a_lease(), "a later poll has failed too");
}

#[test]
fn polling_alone_holds_writes_before_the_promotion() {
    let mut world = World::new(3, 3);
    world.events = false;
    let mut world = world.started();
    world.failover(1, 2);
    assert_eq!((world.open_to(), &world.losses[..]), (Some(2), &[0][..]));
    assert_eq!(world.warnings.len(), 1, "{:?}", world.warnings);
}

#[test]
fn a_report_that_is_older_than_the_event_releases_nothing() {
    for seed in 0..20 {
        let mut world = World::serving();
        (world.latency, world.random) = (40, fastrand::Rng::with_seed(seed));
        world.run(seed * 10 + 200);
        world.failover(1, 1);
        assert_eq!(world.kinds(), [Kind::Planned], "seed {seed}");
    }
}

#[test]
fn a_lone_leader_is_followed_after_a_second_and_a_sole_sentinel_at_once() {
    for (sentinels, wait) in [(3, 1100), (1, 1)] {
        let mut world = World::new(3, sentinels).started();
        world.begin_failover(0, 1);
        world.promote(1);
        world.commit(0);
        world.run(wait);
        assert_eq!(world.open_to(), Some(1));
    }
}

#[test]
fn a_promotion_that_dies_with_its_leader_is_waited_out() {
    let mut world = World::serving();
    world.begin_failover(1, 1);
    world.promote(1);
    world.commit(1);
    world.run(20);
    world.sentinels[1].health = Health::Dead;
    world.run(10_000);
    assert_eq!((world.open_to(), world.generation()), (None, 1));

    world.nodes[1].replica_of = Some(0);
    world.run(300);
    assert_eq!((world.open_to(), world.guarded_by()), (Some(0), Some(2)));
    world.run(11_000);
    assert_eq!(world.guarded_by(), None);
    assert_eq!(world.kinds(), [Kind::Aborted]);
}

#[test]
fn a_stuck_promotion_releases_under_the_guard_and_holds_again_if_it_comes() {
    let mut world = World::serving();
    world.begin_failover(1, 1);
    world.run(2800);
    assert_eq!(world.open_to(), None);
    world.run(200);
    assert_eq!((world.open_to(), world.guarded_by()), (Some(0), Some(2)));
    world.promote(1);
    world.run(250);
    assert_eq!(world.open_to(), None);
}

#[test]
fn an_abort_or_a_leader_that_stops_showing_releases_to_the_same_master() {
    for event in [true, false] {
        let mut world = World::serving();
        world.begin_failover(1, 1);
        world.emit(2, "-failover-abort-not-elected", None);
        world.run(100);
        assert_eq!(world.open_to(), None, "another sentinel's word");
        world.end_attempt(1);
        if event {
            world.emit(1, "-failover-abort-slave-timeout", None);
        }
        world.run(if event { 1 } else { 31 });
        assert_eq!((world.open_to(), world.generation()), (Some(0), 1));
        assert_eq!(world.kinds(), [Kind::Aborted]);
    }
}

#[test]
fn a_master_that_stalls_is_busy_or_is_full_keeps_an_open_gate() {
    for (health, answer) in [
        (Health::Frozen, None),
        (Health::Up, Some(Err(Cause::Busy))),
        (Health::Up, Some(Err(Cause::Full))),
    ] {
        let mut world = World::serving();
        (world.nodes[0].health, world.nodes[0].answer) = (health, answer);
        world.run(5000);
        assert_eq!((world.open_to(), world.generation()), (Some(0), 1));
    }
}

#[test]
fn a_master_that_loads_or_says_replica_shuts_the_gate_at_a_workers_word() {
    let replica = Role::Replica {
        linked: true,
        ready: true,
    };
    for role in [Role::Loading, replica] {
        let mut world = World::serving();
        world.nodes[0].answer = Some(Ok(role));
        world.send(0, Input::Signal(Signal::Suspect));
        world.run(1);
        assert_eq!(world.topology.gate, Gate::Shut { since: world.now() });
        assert_eq!(world.status().state, State::NoMaster);
        world.nodes[0].answer = None;
        world.run(30);
        assert_eq!((world.open_to(), world.generation()), (Some(0), 1));
        assert_eq!(world.kinds(), [Kind::Outage]);
    }
}

#[test]
fn reads_stop_when_the_master_falls_silent_and_the_hold_keeps_its_start() {
    let mut world = World::serving();
    world.begin_failover(1, 1);
    let Gate::ReadsOnly { since } = world.topology.gate else {
        panic!("{:?}", world.topology.gate)
    };
    world.nodes[0].health = Health::Frozen;
    world.run(310);
    assert_eq!(world.topology.gate, Gate::Shut { since });
}

#[test]
fn a_master_that_restarts_while_the_sentinels_vote_gets_nothing() {
    let mut world = World::serving();
    world.nodes[0].health = Health::Dead;
    for sentinel in &mut world.sentinels {
        sentinel.master_down = true;
    }
    world.run(1000);
    world.restart_empty(0);
    world.nodes[1].lagging = true;
    world.run(200);
    world.failover(1, 1);
    assert_eq!((world.open_to(), world.generation()), (Some(1), 2));
    assert_eq!(world.kinds(), [Kind::Unplanned]);
}

#[test]
fn an_elected_node_gets_nothing_until_it_confirms() {
    let mut world = World::serving();
    world.nodes[1].answer = Some(Ok(Role::Loading));
    world.failover(1, 1);
    assert!(matches!(world.topology.gate, Gate::Shut { .. }));
    let reason = world.status().reason.unwrap();
    assert_eq!(reason, "master node:2 is loading its data");
    for sentinel in &mut world.sentinels {
        sentinel.health = Health::Dead;
    }
    world.run(1000);
    assert_eq!(world.open_to(), None, "the election outlives the sentinels");
    world.nodes[1].answer = None;
    world.run(200);
    assert_eq!(world.open_to(), Some(1));
}

#[test]
fn a_follower_that_keeps_the_old_address_under_the_new_epoch_is_outvoted() {
    let mut world = World::serving();
    world.begin_failover(1, 1);
    world.promote(1);
    world.commit(1);
    world.run(60);
    world.sentinels[0].epoch = 1;
    world.run(100);
    world.switch(2, 1);
    world.run(3000);
    assert_eq!((world.open_to(), &world.losses[..]), (Some(1), &[0][..]));
}

#[test]
fn a_reload_keeps_the_topology() {
    let mut world = World::serving();
    let before = world.topology.clone();
    assert_eq!(before.hold_timeout.as_secs(), 11);
    world.settings.seeds = vec![sentinel_address(2)];
    world.settings.hold_timeout = Some(std::time::Duration::from_secs(3));
    world.reload();
    for _ in 0..150 {
        world.run(100);
        assert_eq!(
            (&world.topology.master, world.open_to()),
            (&before.master, Some(0))
        );
    }
    assert_eq!(world.topology.hold_timeout.as_secs(), 3);
    assert_eq!(world.status().sentinels.len(), 3);
}

#[test]
fn a_leader_that_is_heard_and_cannot_be_polled_begins_and_ends_a_hold() {
    for from_the_start in [true, false] {
        let mut world = World::new(3, 3);
        world.sentinels[1].refuses_polls = from_the_start;
        let mut world = world.started();
        world.sentinels[1].refuses_polls = true;
        world.run(25_000);
        world.failover(1, 1);
        assert_eq!((world.open_to(), &world.losses[..]), (Some(1), &[0][..]));
    }
}

#[test]
fn without_credentials_the_other_sentinels_tell_when_a_promotion_is_undone() {
    let mut world = World::serving();
    world.nodes[1].answer = Some(Ok(Role::Undisclosed));
    world.begin_failover(1, 1);
    world.promote(1);
    world.commit(1);
    world.run(20);
    world.sentinels[1].health = Health::Dead;
    world.run(15_000);
    assert_eq!(world.open_to(), None);
    world.nodes[1].replica_of = Some(0);
    world.run(1300);
    assert_eq!(world.open_to(), Some(0));
}
