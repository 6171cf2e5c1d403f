//! Which links a client has to do with. All of its unanswered requests are on one link, so that
//! their replies come in order.

use crate::relay::key::LinkKey;

#[derive(Debug, Default)]
pub(in crate::relay) struct Route {
    own: Option<LinkKey>,
    in_flight: Option<InFlight>,
}

#[derive(Debug)]
struct InFlight {
    link: LinkKey,
    count: u32,
    bytes: usize,
    /// One of them asks whether a script's error was the node's own.
    testing_refusal: bool,
}

impl Route {
    /// The client's private link.
    #[inline]
    pub fn own(&self) -> Option<LinkKey> {
        self.own
    }

    /// Only the pool calls this, as it changes the link's use.
    pub fn set_own(&mut self, own: Option<LinkKey>) {
        self.own = own;
    }

    /// The link that owes it replies.
    #[inline]
    pub fn busy(&self) -> Option<LinkKey> {
        self.in_flight.as_ref().map(|in_flight| in_flight.link)
    }

    /// The links that may have something for it to read.
    #[inline]
    pub fn links(&self) -> impl Iterator<Item = LinkKey> + use<> {
        self.own
            .into_iter()
            .chain(self.busy().filter(|&busy| Some(busy) != self.own))
    }

    /// How many requests are unanswered, and their bytes.
    #[inline]
    pub fn in_flight(&self) -> (u32, usize) {
        (self.in_flight.as_ref()).map_or((0, 0), |in_flight| (in_flight.count, in_flight.bytes))
    }

    #[inline]
    pub fn add(&mut self, link: LinkKey, count: u32, bytes: usize) {
        let in_flight = self.in_flight.get_or_insert(InFlight {
            link,
            count: 0,
            bytes: 0,
            testing_refusal: false,
        });
        debug_assert_eq!(in_flight.link, link, "a client has requests on two links");
        in_flight.count += count;
        in_flight.bytes += bytes;
    }

    #[inline]
    pub fn remove(&mut self, count: u32, bytes: usize) {
        self.in_flight.take_if(|in_flight| {
            in_flight.count -= count;
            in_flight.bytes -= bytes;
            in_flight.count == 0
        });
    }

    pub fn is_testing_refusal(&self) -> bool {
        self.in_flight
            .as_ref()
            .is_some_and(|in_flight| in_flight.testing_refusal)
    }

    pub fn set_testing_refusal(&mut self, testing: bool) {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.testing_refusal = testing;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::link_keys;

    #[test]
    fn a_link_is_named_only_while_it_is_owned_or_owes_a_reply() {
        let ([own, shared], mut route) = (link_keys(), Route::default());
        route.set_own(Some(own));
        route.add(shared, 2, 50);
        route.remove(1, 20);
        assert!(route.links().eq([own, shared]) && route.in_flight() == (1, 30));
        route.remove(1, 30);
        route.add(own, 1, 20);
        assert!(route.links().eq([own]));
    }
}
