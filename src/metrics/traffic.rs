//! What all workers together have counted on one listener, and its series.

use std::mem::take;

use serde::{Deserialize, Serialize};
use strum::{EnumCount, IntoEnumIterator};

use super::commands::{self, LABELS};
use super::exposition::Scope;
use super::histogram::Histogram;
use crate::command::Command;
use crate::stats::{CloseReason, Gauges, Stats};
use crate::topology::Cost;

const LATENCY_BOUNDS: &[f64] = &[
    0.000_025, 0.000_05, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05, 0.1,
    0.25, 1.0, 5.0,
];

/// The few figures that `/status` shows. Requests and errors are counted from the route's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub clients: usize,
    pub held_clients: usize,
    #[serde(skip)]
    pub guard_stuck: bool,
    pub links: usize,
    pub requests: u64,
    pub errors: u64,
}

#[derive(Clone, Debug)]
pub struct Totals {
    commands: [CommandTotals; LABELS.len()],
    read_latency: Histogram,
    write_latency: Histogram,
    bytes_from_clients: u64,
    bytes_to_clients: u64,
    accepted: u64,
    closed: [u64; CloseReason::COUNT],
    cost: Cost,
    links_opened: u64,
    links_failed: u64,
    waits_refused: u64,
    scripts_evicted: u64,
    gauges: Gauges,
}

#[derive(Clone, Copy, Debug, Default)]
struct CommandTotals {
    requests: u64,
    errors: u64,
    samples: u64,
    sampled_seconds: f64,
}

impl Traffic {
    pub(super) fn add(&mut self, totals: &Totals) {
        self.clients += totals.gauges.clients;
        self.held_clients += totals.gauges.held_clients;
        self.guard_stuck |= totals.gauges.guard_stuck > 0;
        self.links += totals.gauges.shared_links + totals.gauges.private_links;
        for command in &totals.commands {
            self.requests += command.requests;
            self.errors += command.errors;
        }
    }
}

impl Totals {
    pub fn take_counts(&mut self, stats: &mut Stats) {
        // Named one by one, so that a new count cannot be left out.
        let Stats {
            requests,
            errors,
            latencies,
            bytes_from_clients,
            bytes_to_clients,
            accepted,
            closed,
            cost,
            links_opened,
            links_failed,
            waits_refused,
            scripts_evicted,
            gauges: _,
        } = stats;
        for command in Command::all() {
            let totals = &mut self.commands[commands::label(command)];
            totals.requests += take(&mut requests[command.index()]);
            totals.errors += take(&mut errors[command.index()]);
        }
        for (command, latency) in latencies.drain(..) {
            self.sample(command, latency.as_secs_f64());
        }
        for (total, count) in self.closed.iter_mut().zip(closed) {
            *total += take(count);
        }
        self.bytes_from_clients += take(bytes_from_clients);
        self.bytes_to_clients += take(bytes_to_clients);
        self.accepted += take(accepted);
        self.cost += take(cost);
        self.links_opened += take(links_opened);
        self.links_failed += take(links_failed);
        self.waits_refused += take(waits_refused);
        self.scripts_evicted += take(scripts_evicted);
    }

    /// `old` must be what the same worker last passed as `new`.
    pub fn replace_gauges(&mut self, old: Gauges, new: Gauges) {
        let moved = |gauge: fn(&Gauges) -> usize| gauge(&self.gauges) - gauge(&old) + gauge(&new);
        self.gauges = Gauges {
            clients: moved(|gauges| gauges.clients),
            shared_links: moved(|gauges| gauges.shared_links),
            private_links: moved(|gauges| gauges.private_links),
            held_clients: moved(|gauges| gauges.held_clients),
            held_bytes: moved(|gauges| gauges.held_bytes),
            backlog_bytes: moved(|gauges| gauges.backlog_bytes),
            guard_stuck: moved(|gauges| gauges.guard_stuck),
        };
    }

    pub fn export(&self, out: &mut Scope) {
        self.export_requests(out);
        self.export_holds(out);
        self.export_clients(out);
        self.export_links(out);
    }

    fn sample(&mut self, command: Command, seconds: f64) {
        let totals = &mut self.commands[commands::label(command)];
        totals.samples += 1;
        totals.sampled_seconds += seconds;
        if command.class().writes() {
            self.write_latency.observe(seconds);
        } else {
            self.read_latency.observe(seconds);
        }
    }

    fn export_requests(&self, out: &mut Scope) {
        for (label, totals) in LABELS.iter().zip(&self.commands) {
            let mut out = out.with("command", label);
            out.counter("requests_total", "Requests answered.", totals.requests);
            out.counter(
                "request_errors_total",
                "Error replies, Redis's and Masterline's own.",
                totals.errors,
            );
            out.summary(
                "command_duration_seconds",
                "Sampled time from sending a request to its reply, by command.",
                totals.samples,
                totals.sampled_seconds,
            );
        }
        for (kind, latency) in [("read", &self.read_latency), ("write", &self.write_latency)] {
            out.with("kind", kind).histogram(
                "request_duration_seconds",
                "Sampled time from sending a request to its reply.",
                latency,
            );
        }
    }

    fn export_holds(&self, out: &mut Scope) {
        for (fate, count) in [
            ("held", self.cost.held),
            ("resent", self.cost.resent),
            ("in_doubt", self.cost.in_doubt),
            ("expired", self.cost.expired),
            ("abandoned", self.cost.abandoned),
            ("watch_lost", self.cost.watches_lost),
        ] {
            out.with("fate", fate).counter(
                "disrupted_requests_total",
                "Requests by what the loss of a master or of a link did to them.",
                count,
            );
        }
        out.gauge(
            "held_clients",
            "Clients whose next request waits for a master.",
            self.gauges.held_clients,
        );
        out.gauge(
            "held_bytes",
            "Requests received and not yet sent.",
            self.gauges.held_bytes,
        );
        out.counter(
            "guard_waits_refused_total",
            "Batches of guarded writes whose WAIT an ACL refused.",
            self.waits_refused,
        );
        out.counter(
            "scripts_evicted_total",
            "Script bodies forgotten to stay within the limit.",
            self.scripts_evicted,
        );
    }

    fn export_clients(&self, out: &mut Scope) {
        out.gauge("clients", "Open client connections.", self.gauges.clients);
        out.counter(
            "clients_accepted_total",
            "Client connections accepted.",
            self.accepted,
        );
        for reason in CloseReason::iter() {
            out.with("reason", reason.into()).counter(
                "clients_closed_total",
                "Client connections that ended.",
                self.closed[reason as usize],
            );
        }
        out.counter(
            "received_bytes_total",
            "Read from clients.",
            self.bytes_from_clients,
        );
        out.counter(
            "sent_bytes_total",
            "Written to clients.",
            self.bytes_to_clients,
        );
        out.gauge(
            "backlog_bytes",
            "Replies that clients have not read.",
            self.gauges.backlog_bytes,
        );
    }

    fn export_links(&self, out: &mut Scope) {
        for (kind, count) in [
            ("shared", self.gauges.shared_links),
            ("private", self.gauges.private_links),
        ] {
            out.with("kind", kind).gauge(
                "links",
                "Open connections to Redis that serve clients.",
                count,
            );
        }
        out.counter("links_opened_total", "Links opened.", self.links_opened);
        out.counter(
            "links_failed_total",
            "Links that broke, or that could not be opened.",
            self.links_failed,
        );
    }
}

impl Default for Totals {
    fn default() -> Self {
        Self {
            commands: [CommandTotals::default(); LABELS.len()],
            read_latency: Histogram::new(LATENCY_BOUNDS),
            write_latency: Histogram::new(LATENCY_BOUNDS),
            bytes_from_clients: 0,
            bytes_to_clients: 0,
            accepted: 0,
            closed: Default::default(),
            cost: Cost::default(),
            links_opened: 0,
            links_failed: 0,
            waits_refused: 0,
            scripts_evicted: 0,
            gauges: Gauges::default(),
        }
    }
}
