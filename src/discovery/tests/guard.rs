//! The split-brain guard, and the replicas that serve reads.

use super::servers::{Health, node_address};
use super::world::World;
use crate::config::Durability;
use crate::discovery::Role;

fn replicated(mut world: World) -> World {
    world.settings.durability = Durability::Replicated;
    world.reload();
    world.started()
}

#[test]
fn a_silent_majority_arms_the_guard_in_time_and_a_minority_does_not() {
    for health in [Health::Frozen, Health::Dead] {
        for phase in (0..200).step_by(20) {
            let mut world = World::serving();
            world.sentinels[0].health = health;
            world.run(1000 + phase);
            assert_eq!(world.guarded_by(), None);
            world.sentinels[1].health = health;
            world.run(610);
            assert_eq!((world.open_to(), world.guarded_by()), (Some(0), Some(2)));
            world.sentinels[1].health = Health::Up;
            world.run(2300);
            assert_eq!(world.guarded_by(), None);
        }
    }
}

#[test]
fn a_quorum_that_misses_the_master_arms_it_and_the_silent_may_complete_that_quorum() {
    let mut world = World::serving();
    world.sentinels[0].master_down = true;
    world.run(1000);
    assert_eq!(world.guarded_by(), None);
    world.sentinels[1].health = Health::Frozen;
    world.run(600);
    assert_eq!(world.guarded_by(), Some(2));
}

#[test]
fn a_replica_that_vanishes_just_before_the_master_stays_counted() {
    let mut world = World::serving();
    world.nodes[1].health = Health::Frozen;
    world.run(1700);
    for sentinel in &mut world.sentinels {
        sentinel.master_down = true;
    }
    world.run(90_000);
    assert_eq!(world.guarded_by(), Some(2));
}

#[test]
fn there_is_no_guard_without_a_promotable_replica_or_when_it_is_turned_off() {
    let (mut unpromotable, mut off) = (World::new(2, 3), World::new(3, 3));
    unpromotable.nodes[1].priority = 0;
    off.settings.split_brain_guard = false;
    off.reload();
    for world in [World::new(1, 3), unpromotable, off] {
        let mut world = world.started();
        for sentinel in &mut world.sentinels {
            sentinel.health = Health::Dead;
        }
        world.run(2000);
        assert_eq!((world.open_to(), world.guarded_by()), (Some(0), None));
    }
}

#[test]
fn replicated_counts_the_living_replicas_and_at_least_one() {
    let mut world = replicated(World::new(3, 3));
    assert!(world.topology.guard.unwrap().strict);
    assert_eq!(world.guarded_by(), Some(2));
    for at in [1, 2] {
        world.nodes[at].health = Health::Dead;
        world.run(3500);
        assert_eq!(world.guarded_by(), Some(1));
    }
}

#[test]
fn replicated_waits_for_the_old_master_only_if_sentinel_would_prefer_it() {
    for (priority, replicas) in [(100, 1), (1, 2)] {
        let mut world = replicated(World::new(3, 3));
        world.nodes[0].priority = priority;
        world.failover(1, 1);
        world.run(3000);
        assert_eq!(world.guarded_by(), Some(replicas));
    }
}

#[test]
fn a_replica_serves_reads_until_it_lags_fails_or_is_promoted() {
    let mut world = World::new(4, 3).started();
    assert_eq!(world.topology.replicas, [1, 2, 3].map(node_address));
    world.nodes[1].lagging = true;
    world.run(4000);
    assert_eq!(world.topology.replicas.len(), 3);
    world.nodes[3].health = Health::Dead;
    world.run(3000);
    assert_eq!(world.topology.replicas, [node_address(2)]);
    let lagging = &world.status().replicas[0];
    assert!(lagging.healthy && lagging.lag_bytes > Some(1000) && lagging.lag_seconds > Some(5.0));

    world.nodes[1].lagging = false;
    world.failover(0, 2);
    world.run(1100);
    assert_eq!(world.topology.replicas, [node_address(1)]);
}

#[test]
fn replicas_serve_reads_within_the_lag_limit_while_the_master_is_dead() {
    let mut world = World::serving();
    world.nodes[0].health = Health::Dead;
    world.run(3000);
    assert_eq!(world.topology.replicas.len(), 2);
    world.run(4000);
    assert_eq!(world.topology.replicas.len(), 0);
}

#[test]
fn without_credentials_sentinels_word_on_the_replicas_is_taken() {
    let mut world = World::new(3, 3);
    for node in &mut world.nodes {
        node.answer = Some(Ok(Role::Undisclosed));
    }
    assert_eq!(world.started().topology.replicas.len(), 2);
}

#[test]
fn a_sentinel_that_is_reset_during_a_partition_does_not_disarm_the_guard() {
    let mut world = World::serving();
    (world.sentinels[1].health, world.sentinels[2].health) = (Health::Frozen, Health::Frozen);
    world.sentinels[0].peers.clear();
    world.run(30_000);
    assert_eq!(world.guarded_by(), Some(2));
}
