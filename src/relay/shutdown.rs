//! Ends a client that has sent its last request, or whose listener is draining.

use std::time::{Duration, Instant};

use super::client::{Client, Life};
use super::context::Context;
use super::pool::{Entry, Link};
use super::schedule::Stall;
use crate::command::Class;
use crate::session::Watch;
use crate::stats::CloseReason;

/// How long a draining listener waits for a new client's first request.
const FIRST_REQUEST: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Shutdown {
    draining_since: Option<Instant>,
}

impl Shutdown {
    pub fn drain(&mut self, now: Instant) {
        self.draining_since = Some(now);
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.draining_since.is_some()
    }

    /// While draining, takes no request after those received, unless a transaction is open.
    pub fn stop_taking(&self, client: &mut Client, new: bool, cx: &mut Context) {
        let Some(since) = self.draining_since else {
            return;
        };
        if new && client.inbox().is_empty() && !cx.has_passed(since, FIRST_REQUEST) {
            return cx.schedule.set_alarm(client.key(), since + FIRST_REQUEST);
        }
        let half_sent = client.stall() == Stall::Input && !client.inbox().is_empty();
        let opening = client.exclusive().is_some() && client.blocking().is_none();
        let session = client.session();
        if !half_sent
            && !opening
            && session.transaction().is_none()
            && session.watch() == Watch::None
        {
            client.stop();
        }
    }

    /// Closes a client that sends no more once it is answered, and lets Redis end its blocking.
    pub fn wind_down(
        &self,
        client: &mut Client,
        own: Option<&mut Link>,
        guarded: bool,
        cx: &mut Context,
    ) {
        let half_closed = client.life() == Life::HalfClosed;
        if let Some(link) = own {
            // A module's command may block, or be a write that the guard must confirm.
            let blocks = |entry: &Entry| {
                entry.request().is_some_and(|sent| {
                    sent.blocks()
                        || (!guarded && half_closed && sent.command.class() == Class::Unknown)
                })
            };
            if link.is_tunnel() && !half_closed && !self.is_draining() {
                return;
            }
            if link.log().entries().back().is_some_and(blocks)
                || (link.is_tunnel() && client.stall() == Stall::Input)
            {
                return link.half_close(cx);
            }
        }
        if client.stall() == Stall::Input && client.is_settled() {
            client.close(
                if half_closed {
                    CloseReason::Left
                } else {
                    CloseReason::Drain
                },
                cx,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn a_drain_closes_the_idle_and_waits_for_a_half_sent_or_first_request() {
        for (lines, new, life) in [
            (&[][..], false, Life::Closing(CloseReason::Drain)),
            (&["GET k"], false, Life::Open),
            (&[], true, Life::Open),
        ] {
            let (mut bench, mut shutdown) = (Bench::new(), Shutdown::default());
            let key = bench.client(lines);
            let (client, cx) = (&mut bench.clients[key], &mut bench.cx);
            shutdown.drain(cx.now);
            shutdown.stop_taking(client, new, cx);
            if client.life() == Life::Stopped {
                shutdown.wind_down(client, None, false, cx);
            }
            assert_eq!(client.life(), life, "{lines:?}");
        }
    }
}
