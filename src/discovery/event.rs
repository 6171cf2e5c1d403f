//! The Sentinel events that discovery listens for, and their payloads.

use strum::{EnumIter, EnumString, IntoStaticStr};

use crate::address::Address;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, EnumString, IntoStaticStr)]
pub enum Channel {
    #[strum(serialize = "+sdown")]
    SubjectivelyDown,
    #[strum(serialize = "-sdown")]
    SubjectivelyUp,
    #[strum(serialize = "+odown")]
    ObjectivelyDown,
    #[strum(serialize = "-odown")]
    ObjectivelyUp,
    #[strum(serialize = "+try-failover")]
    TryFailover,
    #[strum(serialize = "+elected-leader")]
    ElectedLeader,
    #[strum(serialize = "+selected-slave")]
    SelectedReplica,
    #[strum(serialize = "+failover-state-wait-promotion")]
    PromotionSent,
    #[strum(serialize = "+promoted-slave")]
    PromotedReplica,
    #[strum(serialize = "+switch-master")]
    SwitchMaster,
    #[strum(serialize = "-failover-abort-not-elected")]
    AbortNotElected,
    #[strum(serialize = "-failover-abort-no-good-slave")]
    AbortNoGoodReplica,
    #[strum(serialize = "-failover-abort-slave-timeout")]
    AbortReplicaTimeout,
    #[strum(serialize = "-failover-abort-master-timeout")]
    AbortMasterTimeout,
    #[strum(serialize = "+reset-master")]
    ResetMaster,
    #[strum(serialize = "+reboot")]
    Reboot,
    #[strum(serialize = "+sentinel")]
    NewSentinel,
}

/// An event about our master.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Event {
    pub channel: Channel,
    /// The master as the sender knew it before the event.
    pub master: Address,
    /// The replica or sentinel that the event is about, or the new master of a switch.
    pub subject: Option<Address>,
}

impl Channel {
    /// Without this channel, only fast polling notices a failover in time.
    pub fn is_essential(self) -> bool {
        matches!(self, Self::ElectedLeader | Self::SwitchMaster)
    }

    pub(super) fn is_abort(self) -> bool {
        matches!(
            self,
            Self::AbortNotElected
                | Self::AbortNoGoodReplica
                | Self::AbortReplicaTimeout
                | Self::AbortMasterTimeout
        )
    }
}

impl Event {
    /// `None` unless the payload is about the master called `name`, which may contain spaces.
    pub fn parse(channel: Channel, payload: &str, name: &str) -> Option<Self> {
        let (subject, rest) = if channel == Channel::SwitchMaster {
            (None, payload)
        } else if let Some(rest) = payload.strip_prefix("master ") {
            (None, rest)
        } else {
            let (subject, rest) = payload.split_once(" @ ")?;
            (Some(address(&mut subject.split(' ').skip(2))?), rest)
        };
        let mut words = rest.strip_prefix(name)?.strip_prefix(' ')?.split(' ');
        let master = address(&mut words)?;
        let subject = match channel {
            Channel::SwitchMaster => Some(address(&mut words)?),
            _ => subject,
        };
        let ends = words.next().is_none_or(|word| word.starts_with('#'));
        ends.then_some(Self {
            channel,
            master,
            subject,
        })
    }

    /// The event tells of a replica's or a sentinel's health, and not of the master or a failover.
    pub fn is_about_roster(&self) -> bool {
        use Channel::{NewSentinel, Reboot, SubjectivelyDown, SubjectivelyUp};
        self.subject.is_some()
            && matches!(
                self.channel,
                SubjectivelyDown | SubjectivelyUp | Reboot | NewSentinel
            )
    }
}

fn address<'a>(words: &mut impl Iterator<Item = &'a str>) -> Option<Address> {
    Some(Address {
        host: words.next()?.to_owned(),
        port: words.next()?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(channel: &str, payload: &str, name: &str) -> Option<(String, Option<String>)> {
        let event = Event::parse(channel.parse().unwrap(), payload, name)?;
        let subject = event.subject.map(|subject| subject.to_string());
        Some((event.master.to_string(), subject))
    }

    #[test]
    fn each_form_of_payload_gives_its_addresses() {
        let both = Some(("[::1]:1".to_owned(), Some("[::1]:2".to_owned())));
        for name in ["m", "a b", "x @ y", "master"] {
            let odown = format!("master {name} host 1 #quorum 2/2");
            assert_eq!(parse("+odown", &odown, name), Some(("host:1".into(), None)));
            let selected = format!("slave [::1]:2 ::1 2 @ {name} ::1 1");
            assert_eq!(parse("+selected-slave", &selected, name), both);
            let switch = format!("{name} ::1 1 ::1 2");
            assert_eq!(parse("+switch-master", &switch, name), both);
        }
    }

    #[test]
    fn other_masters_and_broken_payloads_are_not_events() {
        for payload in [
            "master mm host 1",
            "master m 2 host 1",
            "master m h 1 host 1",
            "master m host",
            "master m host 65536",
            "slave @ m host 1",
            "",
        ] {
            assert_eq!(parse("+elected-leader", payload, "m"), None, "{payload}");
        }
    }
}
