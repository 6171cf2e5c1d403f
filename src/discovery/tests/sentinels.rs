//! Finding the sentinels, and choosing among their claims.

use super::servers::{Health, Sentinel, sentinel_address};
use super::world::World;
use crate::discovery::{Cause, Input};
use crate::status::State;
use crate::topology::Signal;

/// Node 1 is the master at epoch 1, and node 0 still says master too.
fn after_a_failover() -> World {
    let mut world = World::new(3, 3);
    world.promote(1);
    for sentinel in &mut world.sentinels {
        (sentinel.epoch, sentinel.master) = (1, 1);
    }
    world
}

#[test]
fn a_stale_seed_and_a_hung_peer_delay_nothing() {
    let mut world = after_a_failover();
    (world.sentinels[0].epoch, world.sentinels[0].master) = (0, 0);
    world.sentinels[1].health = Health::Frozen;
    world.run(1);
    assert_eq!((world.open_to(), world.generation()), (Some(1), 1));
    world.run(20_000);
    assert_eq!((world.open_to(), world.generation()), (Some(1), 1));
}

#[test]
fn a_lone_sentinel_is_believed_once_its_peers_have_had_their_chance() {
    for (health, wait) in [(Health::Dead, 1), (Health::Frozen, 560)] {
        let mut world = World::new(3, 3);
        (world.sentinels[1].health, world.sentinels[2].health) = (health, health);
        world.run(wait);
        assert_eq!(world.open_to(), Some(0));
    }
}

#[test]
fn it_says_once_why_it_waits() {
    let mut world = World::new(3, 3);
    world.settings.seeds = (0..3).map(sentinel_address).collect();
    world.reload();
    for sentinel in &mut world.sentinels {
        sentinel.health = Health::Dead;
    }
    world.run(60_000);
    let status = world.status();
    assert_eq!(status.state, State::Starting);
    assert_eq!(status.reason.unwrap(), "sentinel sentinel:1 is down");
    assert_eq!(
        world.warnings,
        ["waiting for a master: sentinel sentinel:1 is down"]
    );
}

#[test]
fn a_lasting_majority_at_a_lower_epoch_wins() {
    let mut world = after_a_failover();
    world.run(1000);
    for sentinel in &mut world.sentinels[..2] {
        (sentinel.epoch, sentinel.master) = (0, 0);
    }
    world.run(4900);
    assert_eq!(world.open_to(), Some(1));
    world.run(20_000);
    assert_eq!((world.open_to(), world.generation()), (Some(0), 2));
}

#[test]
fn a_failover_right_after_the_epochs_were_reset_is_followed() {
    let mut world = World::new(3, 3);
    for epoch in [7, 0] {
        for sentinel in &mut world.sentinels {
            sentinel.epoch = epoch;
        }
        world.run(250);
    }
    assert_eq!(world.generation(), 1);
    world.failover(1, 2);
    assert_eq!((world.open_to(), &world.losses[..]), (Some(2), &[0][..]));
}

#[test]
fn a_stranger_at_a_known_address_is_ignored() {
    for at in [0, 2] {
        let mut world = World::serving();
        world.promote(1);
        world.sentinels[at].health = Health::Dead;
        world.run(300);
        world.sentinels[at] = Sentinel {
            run_id: "stranger".into(),
            epoch: 99,
            master: 1,
            ..Sentinel::new(0, 1)
        };
        world.run(300);
        world.emit(at, "+elected-leader", None);
        world.run(1);
        assert_eq!(world.open_to(), Some(0));
        world.run(20_000);
        assert_eq!((world.open_to(), world.generation()), (Some(0), 1));
    }
}

#[test]
fn a_sentinel_that_no_peer_lists_is_forgotten_but_a_reset_forgets_none() {
    let mut world = World::serving();
    for sentinel in &mut world.sentinels {
        sentinel.peers.clear();
    }
    world.run(4000);
    assert_eq!(world.status().sentinels.len(), 3);
    (world.sentinels[0].peers, world.sentinels[1].peers) = (vec![1], vec![0]);
    world.run(8000);
    assert_eq!(world.status().sentinels.len(), 2);
}

#[test]
fn no_sentinel_is_forgotten_while_all_are_away() {
    let mut world = World::serving();
    for sentinel in &mut world.sentinels {
        sentinel.health = Health::Dead;
    }
    world.run(60_000);
    assert_eq!(
        (world.open_to(), world.status().sentinels.len()),
        (Some(0), 3)
    );
}

#[test]
fn a_seed_under_another_name_counts_once() {
    let mut world = World::new(3, 3);
    world.settings.seeds = vec!["alias:1".parse().unwrap()];
    world.reload();
    assert_eq!(world.started().status().sentinels.len(), 3);
}

#[test]
fn questions_are_few_when_idle_and_bounded_under_a_storm_of_suspicions() {
    let mut world = World::serving();
    world.questions = 0;
    world.run(10_000);
    assert!(world.questions <= 200, "{}", world.questions);
    world.questions = 0;
    for _ in 0..1000 {
        world.send(0, Input::Signal(Signal::Suspect));
        world.run(1);
    }
    assert!(world.questions <= 6 * 52, "{}", world.questions);
}

#[test]
fn a_node_that_fails_the_handshake_is_tried_once_a_second() {
    let questions = |cause| {
        let mut world = World::new(1, 1);
        world.nodes[0].answer = Some(Err(cause));
        world.run(9900);
        world.questions
    };
    assert_eq!(questions(Cause::Gone) - questions(Cause::Tls), 50 - 10);
}

#[test]
fn proxies_agree_on_a_masters_fingerprint_and_the_next_has_another() {
    let fingerprint = |world: &World| world.topology.master.as_ref().unwrap().fingerprint;
    let (mut early, mut late) = (World::serving(), after_a_failover());
    let first = fingerprint(&early);
    early.failover(0, 1);
    late.run(1);
    assert_eq!(fingerprint(&early), fingerprint(&late));
    assert_ne!(fingerprint(&early), first);
}

#[test]
fn new_seeds_in_another_deployment_move_the_route_there() {
    let mut world = World::new(2, 4);
    world.promote(1);
    for (at, sentinel) in world.sentinels.iter_mut().enumerate() {
        sentinel.peers = vec![at ^ 1];
        (sentinel.epoch, sentinel.master) = if at < 2 { (5, 0) } else { (0, 1) };
    }
    let mut world = world.started();
    world.settings.seeds = vec![sentinel_address(2)];
    world.reload();
    world.run(16_000);
    assert_eq!(
        (world.open_to(), world.status().sentinels.len()),
        (Some(1), 2)
    );
}

#[test]
fn a_sole_sentinel_with_two_names_may_be_replaced() {
    let mut world = World::new(1, 1);
    world.settings.seeds.push("alias:1".parse().unwrap());
    world.reload();
    let mut world = world.started();
    world.sentinels[0].run_id = "another".into();
    world.run(2000);
    assert_eq!(
        (world.warnings.len(), world.status().sentinels.len()),
        (0, 1)
    );
}

#[test]
fn a_seed_that_was_down_from_the_start_is_pinned_by_its_peers() {
    let mut world = World::new(3, 3);
    world.settings.seeds.push(sentinel_address(2));
    world.reload();
    world.sentinels[2].health = Health::Dead;
    let mut world = world.started();
    world.promote(1);
    world.sentinels[2] = Sentinel {
        run_id: "stranger".into(),
        epoch: 99,
        master: 1,
        ..Sentinel::new(0, 1)
    };
    world.run(1000);
    assert_eq!((world.open_to(), world.generation()), (Some(0), 1));
}
