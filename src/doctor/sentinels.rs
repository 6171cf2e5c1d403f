//! Checks of the sentinels: whether they can be used, could hold an election, and would in time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use humantime::format_duration;

use super::counted;
use super::finding::{Code, Findings};
use crate::address::Address;
use crate::config::Route;
use crate::resp::error::ServerError;
use crate::sentinel::query::QueryError;
use crate::survey::{MasterView, NoView, Survey};

/// The default of redis-py, go-redis and StackExchange.Redis. Several others are lower.
const COMMON_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

pub fn check(route: &Route, survey: &Survey, findings: &mut Findings) {
    for (address, answer) in &survey.sentinels {
        match answer {
            Ok(view) if view.forbidden.is_empty() => {}
            Ok(view) => {
                let detail = format!("{address} refuses {}", view.forbidden.join(", "));
                findings.warning(Code::SentinelAcl, detail);
            }
            Err(unheard) => unusable(route, survey, address, unheard, findings),
        }
    }
    let Some(latest) = survey.latest() else {
        return;
    };
    numbers(survey, findings);
    agreement(survey, findings);
    hosts(survey, findings);
    loopback(route, survey, latest, findings);
    timing(route, survey, findings);
}

fn unusable(route: &Route, survey: &Survey, at: &Address, why: &NoView, findings: &mut Findings) {
    // The proxy can do without some sentinels, and the quorum has a check of its own.
    let fatal = survey.latest().is_none();
    let error = match why {
        NoView::Query(error) => error,
        NoView::Name(monitored) => {
            let wanted = match &route.master {
                Some(name) => format!("knows no master named {name:?}"),
                None => "does not have the one master that is assumed without a name".to_owned(),
            };
            let known = (monitored.as_ref()).map(|names| format!("; it monitors {names:?}"));
            let detail = format!("{at} {wanted}{}", known.unwrap_or_default());
            return findings.add(Code::UnknownMaster, fatal, detail);
        }
    };
    let code = match error {
        QueryError::Password => Code::SentinelLogin,
        QueryError::Refused(refusal) if refusal.kind() == ServerError::NoAuth => {
            Code::SentinelLogin
        }
        QueryError::Refused(refusal) if refusal.kind() == ServerError::NoPermission => {
            Code::SentinelAcl
        }
        _ => Code::SentinelUnreachable,
    };
    findings.add(code, fatal, format!("{at}: {error}"));
}

/// A leader needs the votes of the quorum, and of a majority of all that it knows, dead or alive.
fn numbers(survey: &Survey, findings: &mut Findings) {
    let known = survey.views().map(|(_, view)| view.known).max();
    if let Some(known @ ..3) = known {
        let detail = format!("the deployment has {}", counted(known, "sentinel"));
        findings.warning(Code::FewSentinels, detail);
    }
    let mut stranded = Vec::new();
    for (address, view) in survey.views() {
        let (votes, needed) = (voters(survey, view), view.votes_needed());
        if votes < needed {
            let (known, quorum) = (view.known, view.quorum);
            stranded.push(format!(
                "{address} can count on {votes} of {known} sentinels, and needs {needed} \
                 (a majority, and the quorum of {quorum})"
            ));
        }
    }
    let fatal = stranded.len() == survey.views().count();
    for detail in stranded {
        findings.add(Code::NoQuorum, fatal, detail);
    }
}

fn voters(survey: &Survey, view: &MasterView) -> usize {
    // A sentinel that no longer monitors the master still answers its peers' pings.
    let monitors = |at| !matches!(survey.sentinels.get(at), Some(Err(NoView::Name(_))));
    view.peers.as_ref().map_or(view.known, |peers| {
        let voting = peers
            .iter()
            .filter(|peer| peer.up && monitors(&peer.address));
        1 + voting.count()
    })
}

fn agreement(survey: &Survey, findings: &mut Findings) {
    if differ(survey, |view| (survey.host(&view.master), view.master.port)) {
        for (address, MasterView { master, epoch, .. }) in survey.views() {
            let detail = format!("{address} names {master}, at epoch {epoch}");
            findings.error(Code::SentinelsDisagree, detail);
        }
    }
    if differ(survey, |view| (view.quorum, view.down_after)) {
        for (address, view) in survey.views() {
            let (quorum, down_after) = (view.quorum, format_duration(view.down_after));
            let detail = format!("{address} has quorum {quorum} and down-after {down_after}");
            findings.warning(Code::SettingsDiffer, detail);
        }
    }
}

fn differ<T: Ord>(survey: &Survey, aspect: impl Fn(&MasterView) -> T) -> bool {
    let aspects: BTreeSet<_> = survey.views().map(|(_, view)| aspect(view)).collect();
    aspects.len() > 1
}

/// Goes by what the sentinels announce: a configured address may be that of a load balancer.
fn hosts(survey: &Survey, findings: &mut Findings) {
    let mut by_host = BTreeMap::<_, BTreeSet<_>>::new();
    for (_, view) in survey.views() {
        for peer in view.peers.iter().flatten() {
            let host = by_host.entry(survey.host(&peer.address));
            host.or_default().insert(&peer.run_id);
        }
    }
    for (host, sentinels) in by_host {
        if sentinels.len() > 1 {
            let detail = format!("{} sentinels run on {host}", sentinels.len());
            findings.warning(Code::SharedHost, detail);
        }
    }
}

/// Loopback addresses are fine while everything has one.
fn loopback(route: &Route, survey: &Survey, latest: &MasterView, findings: &mut Findings) {
    let peers = survey
        .views()
        .flat_map(|(_, view)| view.peers.iter().flatten());
    let announced = latest.nodes().chain(peers.map(|peer| &peer.address));
    let (local, remote): (Vec<_>, Vec<_>) = announced.partition(|at| survey.is_loopback(at));
    let heard = |at: &&Address| matches!(survey.sentinels.get(at), Some(Ok(_)));
    let mut seeds = route.sentinels.iter().filter(heard);
    let elsewhere = seeds.find(|at| !survey.is_loopback(at));
    if let Some(elsewhere) = remote.first().copied().or(elsewhere) {
        for address in local {
            let detail =
                format!("Sentinel announces {address}, a loopback address, beside {elsewhere}");
            findings.error(Code::LoopbackAddress, detail);
        }
    }
}

fn timing(route: &Route, survey: &Survey, findings: &mut Findings) {
    let slowest = survey.views().map(|(_, view)| view.down_after).max();
    let slowest = slowest.unwrap_or_default();
    let crash = format!("a crash is noticed after {}", format_duration(slowest));
    if let Some(hold) = route.hold_timeout.filter(|hold| *hold <= slowest) {
        let detail = format!(
            "{crash}, and held requests fail after {}",
            format_duration(hold)
        );
        findings.warning(Code::HoldTooShort, detail);
    }
    if slowest > COMMON_CLIENT_TIMEOUT {
        let timeout = format_duration(COMMON_CLIENT_TIMEOUT);
        let detail = format!("{crash}, and many clients give up after {timeout} or less");
        findings.warning(Code::SlowDetection, detail);
    }
}
