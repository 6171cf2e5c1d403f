//! `masterline doctor`: finds what would spoil a failover, before one happens.
//!
//! The doctor asks with the proxy's own credentials and from where the proxy runs, and changes nothing.
//! [`Survey`] gathers the facts; the checks only read them.

mod finding;
mod nodes;
mod sentinels;

use std::fmt;

use futures_util::future::try_join_all;

use crate::config::{Config, Route};
use crate::logging::one_line;
use crate::net::TlsError;
use crate::survey::Survey;
use finding::{Findings, Severity};

pub struct Report {
    routes: Vec<RouteReport>,
}

struct RouteReport {
    heading: String,
    findings: Findings,
}

pub async fn examine(config: &Config) -> Result<Report, TlsError> {
    let routes = try_join_all(config.routes.iter().map(examine_route)).await?;
    Ok(Report { routes })
}

impl Report {
    /// Whether a failover would go wrong, or the proxy could not follow it.
    pub fn is_broken(&self) -> bool {
        self.count(Severity::Error) > 0
    }

    fn count(&self, severity: Severity) -> usize {
        let findings = self.routes.iter().map(|route| &route.findings);
        findings.map(|findings| findings.count(severity)).sum()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for route in &self.routes {
            write!(f, "{}\n\n{}", one_line(&route.heading), route.findings)?;
        }
        match (self.count(Severity::Error), self.count(Severity::Warning)) {
            (0, 0) => f.write_str("No findings."),
            (errors, warnings) => {
                let (errors, warnings) = (counted(errors, "error"), counted(warnings, "warning"));
                write!(f, "{errors}, {warnings}.")
            }
        }
    }
}

async fn examine_route(route: &Route) -> Result<RouteReport, TlsError> {
    let survey = Survey::take(route).await?;
    let mut findings = Findings::default();
    sentinels::check(route, &survey, &mut findings);
    let heading = match survey.latest() {
        None => route.name().to_owned(),
        Some(view) => {
            nodes::check(&survey, view, &mut findings);
            let replicas = counted(view.replicas.iter().flatten().count(), "replica");
            let sentinels = counted(view.known, "sentinel");
            let (name, master) = (&view.name, &view.master);
            format!("{name}: master {master}, {replicas}, {sentinels}")
        }
    };
    Ok(RouteReport { heading, findings })
}

/// A number and its noun, in the plural where that takes an `s`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
