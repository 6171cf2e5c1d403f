//! Where a client's writes went, which decides how its next WAIT can be made true.

use crate::relay::key::LinkKey;

#[derive(Debug, Default)]
pub(in crate::relay) struct WriteTrail {
    last: LastWrite,
    unwaited: Unwaited,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum LastWrite {
    #[default]
    None,
    On(LinkKey),
    FormerMaster,
}

/// The writes since the client's last WAIT.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Unwaited {
    #[default]
    None,
    /// There are none, but that WAIT may have fallen short, so the next must cover its writes too.
    Unmet,
    OnOneLink,
    /// The last may have changed nothing, and so raised no offset.
    OnSeveralLinks,
    /// No WAIT can show that the replicas have them.
    Unprovable,
}

impl WriteTrail {
    #[inline]
    pub fn handle_write(&mut self, link: LinkKey) {
        let moved = matches!(self.last, LastWrite::On(last) if last != link);
        self.unwaited = self.unwaited.max(match self.unwaited {
            Unwaited::Unmet | Unwaited::OnOneLink if moved => Unwaited::OnSeveralLinks,
            _ => Unwaited::OnOneLink,
        });
        self.last = LastWrite::On(link);
    }

    /// `survived` says that the new master has every acknowledged write.
    pub fn handle_switch(&mut self, survived: bool) {
        if self.unwaited > Unwaited::Unmet && !survived {
            self.unwaited = Unwaited::Unprovable;
        }
        if self.has_written() {
            self.last = LastWrite::FormerMaster;
        }
    }

    /// Takes the outcome of the no-op that was to lift this link's offset past the client's writes.
    pub fn handle_fence(&mut self, link: LinkKey, accepted: bool) {
        match accepted {
            true => self.last = LastWrite::On(link),
            false => self.unwaited = Unwaited::Unprovable,
        }
    }

    /// Inside MULTI nothing can be sent ahead of a WAIT to make it cover writes on another link.
    pub fn handle_queued_wait(&mut self, link: LinkKey) {
        if self.has_written() && self.covering_link() != Some(link) {
            self.unwaited = Unwaited::Unprovable;
        }
    }

    /// Ends a WAIT, which is `met` if it is known to have counted the replicas that it asked for.
    /// Returns whether the server's count covered the client's writes.
    pub fn end_wait(&mut self, met: bool) -> bool {
        let next = if met { Unwaited::None } else { Unwaited::Unmet };
        std::mem::replace(&mut self.unwaited, next) != Unwaited::Unprovable
    }

    pub fn has_written(&self) -> bool {
        self.last != LastWrite::None
    }

    pub fn ends_on(&self, link: LinkKey) -> bool {
        self.last == LastWrite::On(link)
    }

    /// Whether the only true answer to a WAIT is that no replica is known to have the writes.
    pub fn is_unprovable(&self) -> bool {
        self.unwaited == Unwaited::Unprovable || self.last == LastWrite::FormerMaster
    }

    /// The link on which a WAIT is true as it is.
    pub fn covering_link(&self) -> Option<LinkKey> {
        match self.last {
            LastWrite::On(link) if self.unwaited <= Unwaited::OnOneLink => Some(link),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::link_keys;

    #[test]
    fn one_link_covers_the_writes_only_if_it_carried_all_since_the_last_wait() {
        let ([a, b], mut trail) = (link_keys(), WriteTrail::default());
        trail.handle_write(a);
        assert_eq!(trail.covering_link(), Some(a));
        trail.handle_write(b);
        assert_eq!(trail.covering_link(), None);
        assert!(trail.end_wait(true));
        trail.handle_write(a);
        assert_eq!(trail.covering_link(), Some(a));
    }

    #[test]
    fn a_write_that_may_be_lost_in_a_switch_spoils_the_next_wait() {
        for survived in [true, false] {
            let ([a, b], mut trail) = (link_keys(), WriteTrail::default());
            trail.handle_write(a);
            trail.handle_switch(survived);
            assert!(trail.is_unprovable());
            trail.handle_write(b);
            assert_eq!(trail.end_wait(true), survived);
        }
    }

    #[test]
    fn a_wait_that_fell_short_leaves_its_writes_to_the_next() {
        for met in [true, false] {
            let (mut trail, [first, second]) = (WriteTrail::default(), link_keys());
            trail.handle_write(first);
            trail.end_wait(met);
            trail.handle_write(second);
            assert_eq!(trail.covering_link(), met.then_some(second));
        }
    }
}
