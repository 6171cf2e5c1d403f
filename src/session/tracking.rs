//! The CLIENT TRACKING requests that are in force.

use std::collections::HashSet;
use std::sync::Arc;

use crate::resp::request::Request;
use crate::resp::{integer, is_word, write};

/// What a request costs beyond its bytes.
const OVERHEAD: usize = 64;

/// Each request may add prefixes to those before it. Only the latest one's REDIRECT counts, and an
/// earlier target may have gone, so the others are kept without theirs.
#[derive(Debug, Default)]
pub struct Tracking {
    /// In the order of their first use, since Redis refuses some prefixes after others.
    distinct: Vec<Arc<[u8]>>,
    seen: HashSet<Arc<[u8]>>,
    latest: Vec<u8>,
    footprint: usize,
}

impl Tracking {
    pub(super) fn add(&mut self, request: Request<'_>) {
        let bare: Arc<[u8]> = without_redirect(request).into();
        if self.seen.insert(Arc::clone(&bare)) {
            self.footprint += bare.len() + OVERHEAD;
            self.distinct.push(bare);
        }
        self.latest = request.0.to_vec();
    }

    /// The id that invalidations go to, as the client knows it.
    pub fn redirect(&self) -> Option<i64> {
        redirect_of(self.latest()).map(|(_, target)| target)
    }

    pub fn latest(&self) -> Request<'_> {
        Request(&self.latest)
    }

    pub(super) fn earlier(&self) -> impl Iterator<Item = &[u8]> {
        let latest = without_redirect(self.latest());
        (self.distinct.iter().map(|request| &**request)).filter(move |request| **request != *latest)
    }

    pub(super) fn footprint(&self) -> usize {
        self.footprint + self.latest.len()
    }
}

/// Which argument of a CLIENT TRACKING is the id after REDIRECT, and that id.
pub fn redirect_of(request: Request<'_>) -> Option<(usize, i64)> {
    let mut arguments = request.arguments().enumerate().skip(3);
    loop {
        let (_, option) = arguments.next()?;
        if is_word(option, "prefix") {
            arguments.next();
        } else if is_word(option, "redirect") {
            let (at, id) = arguments.next()?;
            return Some((at, integer(id)?));
        }
    }
}

fn without_redirect(request: Request<'_>) -> Vec<u8> {
    let mut arguments: Vec<_> = request.arguments().collect();
    if let Some((at, _)) = redirect_of(request) {
        arguments.drain(at - 1..=at);
    }
    write::request(&arguments)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::write::words;

    #[test]
    fn earlier_requests_stand_once_and_without_their_redirect() {
        let mut tracking = Tracking::default();
        for options in [
            "PREFIX redirect REDIRECT 1",
            "PREFIX b REDIRECT 2",
            "PREFIX b REDIRECT 3",
        ] {
            tracking.add(Request(&words(&format!("CLIENT TRACKING ON {options}"))));
        }
        assert!(
            tracking
                .earlier()
                .eq([&*words("CLIENT TRACKING ON PREFIX redirect")])
        );
        assert_eq!(tracking.redirect(), Some(3));
    }
}
