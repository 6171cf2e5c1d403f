//! The status as text for a terminal. Outside text is escaped, so that it cannot drive one.

use std::fmt::{self, Display, Formatter};
use std::time::{Duration, UNIX_EPOCH};

use crate::logging::one_line;
use crate::metrics::{Readiness, RouteSnapshot, Snapshot};
use crate::status::{Incident, Replica, RouteStatus, Sentinel, State};

const INCIDENTS_SHOWN: usize = 5;
const BAR_WIDTH: f64 = 40.0;

pub struct Screen<'a>(pub &'a Snapshot);

/// Writes one formatted line, escaped.
macro_rules! say {
    ($f:expr, $($arguments:tt)*) => {
        writeln!($f, "{}", one_line(&format!($($arguments)*)))
    };
}

impl Display for Screen<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self(snapshot) = self;
        let readiness = match snapshot.readiness {
            Readiness::Starting => "starting",
            Readiness::Ready => "ready",
            Readiness::Draining => "draining",
        };
        let uptime = Duration::from_secs((snapshot.now - snapshot.started) as u64);
        let uptime = humantime::format_duration(uptime);
        say!(
            f,
            "Masterline {}: {readiness}, up {uptime}",
            snapshot.version
        )?;
        if snapshot.reload_failed {
            writeln!(f, "The last reload was refused; the log says why.")?;
        }
        (snapshot.routes.iter()).try_for_each(|route| write_route(f, route))
    }
}

fn write_route(f: &mut Formatter<'_>, route: &RouteSnapshot) -> fmt::Result {
    let RouteSnapshot { status, traffic } = route;
    let state = match status.state {
        State::Starting => "starting",
        State::Serving => "serving",
        State::HoldingWrites => "holding writes",
        State::NoMaster => "no master",
    };
    writeln!(f)?;
    match &status.reason {
        Some(reason) => say!(f, "{}: {state} ({reason})", route.name())?,
        None => say!(f, "{}: {state}", route.name())?,
    }
    write_nodes(f, status)?;
    if let Some(guard) = status.guard {
        let (count, reason) = (guard.replicas, guard.reason);
        say!(
            f,
            "  guard     replicas to confirm a write: {count}, as {reason}"
        )?;
    }
    writeln!(
        f,
        "  traffic   clients {}, links {}, requests {}, errors {}",
        traffic.clients, traffic.links, traffic.requests, traffic.errors
    )?;
    let mut latest = status.incidents.iter().rev().take(INCIDENTS_SHOWN);
    latest.try_for_each(|incident| write_incident(f, incident))?;
    match status.incidents.len().saturating_sub(INCIDENTS_SHOWN) {
        0 => Ok(()),
        more => writeln!(f, "\n  {more} earlier, and Sentinel's events: add --json"),
    }
}

fn write_nodes(f: &mut Formatter<'_>, status: &RouteStatus) -> fmt::Result {
    let master = status.master.iter().map(|master| {
        let detail = format!("epoch {}, since {}", master.epoch, time(master.since));
        ("master", &master.address, detail)
    });
    let replicas = (status.replicas.iter())
        .map(|replica| ("replica", &replica.address, describe_replica(replica)));
    let sentinels = (status.sentinels.iter())
        .map(|sentinel| ("sentinel", &sentinel.address, describe_sentinel(sentinel)));
    let rows: Vec<_> = master.chain(replicas).chain(sentinels).collect();
    let width = rows.iter().map(|(_, address, _)| address.len()).max();
    // The formatter panics on a width beyond 16 bits, and a name comes from the network.
    let width = width.unwrap_or(0).min(60);
    for (role, address, detail) in rows {
        say!(f, "  {role:<9} {address:<width$}  {detail}")?;
    }
    match (status.quorum, status.down_after_seconds) {
        (Some(quorum), Some(down_after)) => writeln!(
            f,
            "  settings  quorum {quorum}, down after {}, hold for up to {}",
            span(down_after),
            span(status.hold_timeout_seconds)
        ),
        _ => Ok(()),
    }
}

fn describe_replica(replica: &Replica) -> String {
    let health = if replica.healthy {
        "healthy"
    } else {
        "NOT REPLICATING"
    };
    let lag = match replica.lag_bytes {
        Some(bytes) => format!("{bytes} bytes behind"),
        None => "lag unknown".into(),
    };
    format!("{health}, {lag}, priority {}", replica.priority)
}

fn describe_sentinel(sentinel: &Sentinel) -> String {
    if !sentinel.reachable {
        let problem = sentinel.problem.as_deref().unwrap_or("no answer yet");
        return format!("UNREACHABLE: {problem}");
    }
    let mut text = match (&sentinel.master, sentinel.epoch) {
        _ if sentinel.agrees => "agrees".into(),
        (Some(master), Some(epoch)) => format!("names {master} at epoch {epoch}"),
        _ => "names no master".into(),
    };
    for (applies, note) in [
        (sentinel.master_down, ", finds the master down"),
        (sentinel.leading, ", leads a failover"),
        (!sentinel.subscribed, ", polled only"),
    ] {
        if applies {
            text += note;
        }
    }
    text
}

fn write_incident(f: &mut Formatter<'_>, incident: &Incident) -> fmt::Result {
    let Incident { number, kind, .. } = incident;
    let (started, pause) = (time(incident.started), span(incident.duration_seconds));
    writeln!(f, "\n  #{number} {started}  {kind}, paused {pause}")?;
    if kind.is_failover() {
        let Incident {
            from, to, epoch, ..
        } = incident;
        say!(f, "     {from} -> {to}, epoch {epoch}")?;
    }
    write_phases(f, incident)?;
    if let Some(cost) = incident.cost {
        writeln!(f, "     requests: {cost}")?;
    }
    match incident.verdict {
        Some(verdict) => writeln!(f, "     verdict: {verdict}"),
        None => Ok(()),
    }
}

fn write_phases(f: &mut Formatter<'_>, incident: &Incident) -> fmt::Result {
    let offsets = incident.phases.iter().map(|time| time.offset_seconds);
    let start = offsets.fold(0.0, f64::min);
    let columns = |seconds: f64| {
        let share = seconds / (incident.duration_seconds - start);
        (share.clamp(0.0, 1.0) * BAR_WIDTH).round() as usize
    };
    for time in &incident.phases {
        let name: &str = time.phase.into();
        let indent = " ".repeat(columns(time.offset_seconds - start));
        let bar = "#".repeat(columns(time.duration_seconds).max(1));
        let length = span(time.duration_seconds);
        writeln!(f, "     {name:<12} {length:>8}  {indent}{bar}")?;
    }
    Ok(())
}

fn span(seconds: f64) -> String {
    match seconds {
        ..0.01 => format!("{:.1} ms", seconds * 1000.0),
        0.01..1.0 => format!("{:.0} ms", seconds * 1000.0),
        _ => format!("{seconds:.2} s"),
    }
}

fn time(timestamp: f64) -> impl Display {
    /// The formatter fails beyond the year 9999.
    const LATEST: f64 = 253_402_300_799.0;
    let since = Duration::from_secs(timestamp.min(LATEST) as u64);
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since)
}
