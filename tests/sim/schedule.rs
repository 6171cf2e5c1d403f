//! Draws what happens to a deployment, and when: incidents, and flurries of clients around them.

use fastrand::Rng;

use crate::clock::{MS, Time, any_scale};
use crate::nodes::Health::{self, Dead, Frozen, Loading, Up};
use crate::scenario::{Family, Feature, Scenario};

/// One step of an incident. Its subject is the node that was master when the incident began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Begin,
    Become(Health),
    Restart,
    /// It reaches no other node, or does so again.
    Isolate(bool),
    /// The proxy reaches no sentinel, or does so again.
    CutOffSentinels(bool),
    /// Without replicated durability, what it acknowledges until this many milliseconds from now
    /// may be lost.
    Expose(Time),
    /// The replica that is to be promoted gets all that the master has.
    CatchUp,
    /// The master's own FAILOVER, which Sentinel knows nothing of.
    HandOver,
    DeclareDown,
    Elect,
    Select,
    Promote,
    Commit,
    Switch,
    Abort,
    /// Sentinel makes it a replica, and kills its connections.
    Demote,
    /// A switchover asks the proxies to hold, or calls that off.
    Notify(bool),
    /// It runs no write, or does so again.
    Pause(bool),
    /// A switchover makes it a replica, and ends its pause.
    Repoint,
    /// Every node is at `maxmemory` and refuses SUBSCRIBE, or no longer.
    Exhaust(bool),
    StallControl(bool),
    StallWorker(bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    Incident(Step),
    /// Some client connects or sends.
    Client,
    BreakLink,
    /// A producer that does not use the proxy adds to the list and the stream, and changes keys.
    Produce,
    Revoke,
    Reload,
    Drain,
}

/// Each step follows the one before it by one to two times its number of milliseconds.
type Script = Vec<(Time, Step)>;

/// The acts in the order of their times.
pub fn draw(scenario: &Scenario, random: &mut Rng) -> Vec<(Time, Act)> {
    let mut acts = Vec::new();
    let mut now = random.u64(5 * MS..40 * MS);
    let incidents = [0, 0, 0, 1, 1, 1, 1, 1, 1, 2][random.usize(..10)];
    for count in 0..incidents {
        now += count * 300 * MS;
        acts.push((now, Act::Incident(Step::Begin)));
        for (delay, step) in incident(scenario, count == 0, random) {
            now += random.u64(delay * MS..=2 * delay * MS);
            acts.push((now, Act::Incident(step)));
        }
    }
    let (steps, end) = (acts.len(), now + 20 * MS);
    let produces = [
        Family::Pop,
        Family::Stream,
        Family::Tracking,
        Family::Transaction,
    ];
    let produces = produces.iter().any(|one| scenario.families.contains(one));
    for flurry in 0..random.usize(4..12) {
        let mut now = match random.u8(..3) {
            _ if flurry == 0 => any_scale(random, 4 * MS),
            0 | 1 if steps > 0 => {
                let step = acts[random.usize(..steps)].0;
                (step + any_scale(random, 8 * MS)).saturating_sub(any_scale(random, 8 * MS))
            }
            _ => random.u64(..end),
        };
        // In a rush, several clients act within one round trip.
        let spread = [scenario.latency / 4, 2 * scenario.latency][random.usize(..2)];
        for _ in 0..random.usize(1..8) {
            now += any_scale(random, spread);
            acts.push(match random.u8(..24) {
                0 if scenario.has(Feature::BrokenLinks) => (now, Act::BreakLink),
                1..6 if produces => (now, Act::Produce),
                _ => (now, Act::Client),
            });
        }
    }
    let changes = [
        (Feature::Revocation, Act::Revoke),
        (Feature::Reload, Act::Reload),
        (Feature::Drain, Act::Drain),
    ];
    for (_, act) in changes.into_iter().filter(|(one, _)| scenario.has(*one)) {
        let near = acts[random.usize(..acts.len())].0;
        acts.push((near + any_scale(random, MS), act));
    }
    acts.sort_by_key(|(time, _)| *time);
    acts
}

fn incident(scenario: &Scenario, first: bool, random: &mut Rng) -> Script {
    use Step::*;
    let election = [(0, Elect), (50, Select), (50, CatchUp), (0, Promote)];
    let forced = [(200, DeclareDown), (10, Elect), (50, Select), (50, Promote)];
    let switch = [(10, Commit), (5, Switch)];
    let demotion = [(40, Demote)];
    let planned = [&election[..], &switch, &demotion].concat();
    // With neither events nor timely polls, nothing is promised.
    let may_stall = !scenario.has(Feature::NoEvents);
    let span = any_scale(random, 256);
    let fence = [(0, Notify(true)), (3, Pause(true))];
    let switchover = [&fence[..], &election, &[(1, Repoint)]].concat();
    let announcement = [(span, Commit), (5, Switch), (5, Demote)];
    match random.u8(..32) {
        _ if scenario.has(Feature::FullMemory) => [
            &[(0, Exhaust(true))],
            &planned[..],
            &[(8 * span, Exhaust(false))],
        ]
        .concat(),
        24..27 => [&switchover[..], &announcement].concat(),
        27 if may_stall => {
            let stall = [StallControl, StallWorker][random.usize(..2)];
            let mut script = [&switchover[..], &announcement].concat();
            script.insert(
                random.usize(7..=9),
                (8 * any_scale(random, 128), stall(false)),
            );
            script.insert(random.usize(..5), (0, stall(true)));
            script
        }
        // The leader gives up after the promotion, and another failover names the same node.
        28 if may_stall => {
            let again = [(0, Abort), (12 * span, Elect), (50, Select), (50, Promote)];
            [&switchover[..], &[(5, CatchUp)], &again, &switch, &demotion].concat()
        }
        29 => [&fence[..], &[(span, Pause(false)), (0, Notify(false))]].concat(),
        0 | 1 => vec![(0, Elect), (span, Abort)],
        2 | 3 => {
            let crash = [(0, Expose(0)), (0, Become(Dead))];
            let revival = [(20, Restart), (0, Become(Up)), (0, Demote)];
            [&crash[..], &forced, &switch, &revival].concat()
        }
        4 => {
            let freeze = [(0, Expose(0)), (0, Become(Frozen))];
            let mut script = [&freeze[..], &forced, &switch, &demotion].concat();
            script.insert(random.usize(6..=8), (5, Become(Up)));
            script
        }
        5 | 6 => around(planned, Become(Frozen), Become(Up), random),
        // The election is heard just before the promotion, and what is in flight runs just after.
        7 if may_stall => {
            let unheard = [(0, StallControl(true)), (0, Elect), (50, Select)];
            let heard = [(50, Become(Frozen)), (3, StallControl(false))];
            let promotion = [(2, CatchUp), (0, Promote), (2, Become(Up))];
            [&unheard[..], &heard, &promotion, &switch, &demotion].concat()
        }
        8 | 9 if may_stall => around(planned, StallControl(true), StallControl(false), random),
        10 => around(planned, StallWorker(true), StallWorker(false), random),
        11 | 12 => vec![(0, Become(Frozen)), (span, Become(Up))],
        13 => vec![(0, Become(Loading)), (span, Become(Up))],
        14 => vec![(0, Become(Dead)), (span, Restart), (20, Become(Up))],
        15 => [&[(0, CatchUp), (0, HandOver)], &forced[..], &switch].concat(),
        // The guard counts the replicas that discovery has seen, which takes time after a failover.
        16 if first && may_stall => {
            let cut = [(0, Expose(750)), (0, Isolate(true))];
            let unseen = [(0, CutOffSentinels(true)), (500, DeclareDown)];
            let heal = [(100, CutOffSentinels(false)), (0, Isolate(false))];
            [&cut[..], &unseen, &forced[1..], &switch, &heal, &demotion].concat()
        }
        17 if first => {
            let cut = [(0, Expose(2000)), (0, Isolate(true))];
            let heal = [(20, Isolate(false))];
            [&cut[..], &forced, &switch, &heal, &demotion].concat()
        }
        18 => vec![(0, Isolate(true)), (4 * span, Isolate(false))],
        19 => vec![(0, CutOffSentinels(true)), (550, CutOffSentinels(false))],
        _ => planned,
    }
}

/// Puts a stall around some of a failover's steps before the switch.
fn around(mut script: Script, begin: Step, end: Step, random: &mut Rng) -> Script {
    // Nothing may come between catching up and the promotion.
    let last = [2, 4, 4, 5, 6][random.usize(..5)];
    script.insert(last, (any_scale(random, 64), end));
    script.insert(random.usize(..2), (0, begin));
    script[1].0 += any_scale(random, 32);
    script
}
