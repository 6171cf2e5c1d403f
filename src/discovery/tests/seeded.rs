//! Random histories of faults and failovers, each checked against what really happened.

use super::servers::Health;
use super::world::World;
use crate::status::Verdict;

const SEEDS: u64 = 60;
const STEPS: usize = 8;

#[test]
fn verdicts_are_true_and_the_route_recovers_from_any_history() {
    let (mut lossless, mut bounded) = (0, 0);
    for seed in 0..SEEDS {
        let mut world = world(seed);
        for _ in 0..STEPS {
            disturb(&mut world);
            let pause = world.random.u64(50..800);
            world.run(pause);
        }
        heal(&mut world);
        let master = world.sentinels[0].master;
        world.run(6000);
        assert_eq!(world.open_to(), Some(master), "seed {seed}");
        assert_eq!(world.guarded_by(), None, "seed {seed}");

        let verdicts: Vec<_> = world.incidents.iter().flat_map(|i| i.verdict).collect();
        assert_eq!(verdicts.len(), world.losses.len(), "seed {seed}");
        for (verdict, lost) in verdicts.into_iter().zip(&world.losses) {
            let (bound, count) = match verdict {
                Verdict::Lossless => (0, &mut lossless),
                Verdict::AtMost { bytes } => (bytes, &mut bounded),
                Verdict::Unknown => continue,
            };
            assert!(*lost <= bound, "seed {seed}: {lost} lost, yet {verdict}");
            *count += 1;
        }
    }
    assert!(lossless > 10 && bounded > 10, "{lossless} and {bounded}");
}

#[test]
fn planned_failovers_lose_nothing_whatever_the_followers_do() {
    for seed in 0..SEEDS {
        let mut world = world(seed);
        for round in 1..=3 {
            let leader = world.random.usize(..3);
            let follower = (leader + world.random.usize(1..3)) % 3;
            world.sentinels[follower].health = any_health(&mut world);
            world.failover(leader, round % 3);
            heal(&mut world);
            world.run(2300);
        }
        assert_eq!(world.losses, [0; 3], "seed {seed}");
        let lossless = world.incidents.iter().map(|incident| incident.verdict);
        assert!(lossless.eq([Some(Verdict::Lossless); 3]), "seed {seed}");
    }
}

fn world(seed: u64) -> World {
    let mut world = World::new(3, 3);
    world.random = fastrand::Rng::with_seed(seed);
    world.latency = world.random.u64(..20);
    world.events = world.random.u8(..4) > 0;
    world.started()
}

fn any_health(world: &mut World) -> Health {
    [Health::Up, Health::Frozen, Health::Dead][world.random.usize(..3)]
}

fn disturb(world: &mut World) {
    let (node, sentinel) = (world.random.usize(..3), world.random.usize(..3));
    let can_lead = world.sentinels[sentinel].master != node;
    match world.random.u8(..10) {
        0 => world.nodes[node].health = any_health(world),
        1 => world.sentinels[sentinel].health = any_health(world),
        2 => world.nodes[node].lagging = true,
        3 => world.restart_empty(node),
        4 if can_lead => {
            world.begin_failover(sentinel, node);
            world.promote(node);
            world.end_attempt(sentinel);
        }
        5 => world.sentinels[sentinel].master_down ^= true,
        6.. if can_lead => world.failover(sentinel, node),
        _ => heal(world),
    }
}

/// Everything runs, and every node follows the elected one.
fn heal(world: &mut World) {
    let master = world.sentinels[0].master;
    for sentinel in &mut world.sentinels {
        (sentinel.health, sentinel.master_down) = (Health::Up, false);
    }
    for (at, node) in world.nodes.iter_mut().enumerate() {
        (node.health, node.lagging) = (Health::Up, false);
        node.replica_of = (at != master).then_some(master);
    }
}
