//! Counts what must reach a client exactly once: list elements, messages and invalidations.

use super::{Apps, Ledger, Listener, Tag};
use crate::clock::Time;
use crate::nodes::{Change, Message, Node};
use crate::scenario::Feature;
use crate::session::User;

#[derive(Default)]
pub struct Deliveries {
    elements: Vec<Element>,
    readers: Vec<Reader>,
}

#[derive(Default)]
struct Element {
    /// Each request that popped it, when, and on which link.
    pops: Vec<(Tag, Time, usize)>,
    delivered_to: Vec<Tag>,
}

/// One client as a receiver of pushes.
#[derive(Default)]
struct Reader {
    /// Its subscriptions that are confirmed, and that it has not asked to end.
    channels: [u8; 3],
    /// Messages, by kind of channel, that it is owed and that it has had.
    owed: Vec<(usize, Tag)>,
    received: Vec<(usize, Tag)>,
    /// The clients that have ever sent it their invalidations.
    trackers: Apps,
    /// It has been at either end of a redirect.
    paired: bool,
    /// Since when it has been able to get invalidations without a break.
    attentive_since: Option<Time>,
    /// When it last read a tracked key, and who is to hear when that key changes.
    cached: Option<(Time, usize)>,
    /// When its cache was last invalidated.
    invalidated_at: Time,
}

impl Deliveries {
    pub fn new_element(&mut self) -> usize {
        self.elements.push(Element::default());
        self.elements.len() - 1
    }

    pub fn note_pop(&mut self, element: usize, tag: Tag, now: Time, link: usize) {
        self.elements[element].pops.push((tag, now, link));
    }

    /// With `forgive`, messages that are still on their way are no longer owed.
    pub fn set_channels(&mut self, app: usize, channels: [u8; 3], forgive: bool) {
        let reader = self.reader(app);
        reader.channels = channels;
        if forgive {
            reader.owed.clear();
        }
    }

    pub fn note_publish(&mut self, message: Message) {
        for reader in &mut self.readers {
            for &kind in if message.sharded { &[2][..] } else { &[0, 1] } {
                if reader.channels[kind] & 1 << message.channel != 0 {
                    reader.owed.push((kind, message.tag));
                }
            }
        }
    }

    pub fn receive_message(&mut self, app: usize, kind: usize, tag: Tag) {
        let reader = self.reader(app);
        reader.owed.retain(|owed| *owed != (kind, tag));
        assert!(
            !reader.received.contains(&(kind, tag)),
            "app {app} got message {tag} twice"
        );
        reader.received.push((kind, tag));
    }

    pub fn note_tracker(&mut self, tracker: usize, target: usize) {
        self.reader(target).trackers |= 1 << tracker;
        for app in [tracker, target] {
            self.reader(app).paired |= tracker != target;
        }
    }

    pub fn set_attentive(&mut self, app: usize, attentive: bool, now: Time) {
        let since = &mut self.reader(app).attentive_since;
        *since = attentive.then(|| since.unwrap_or(now));
    }

    pub fn set_cached(&mut self, app: usize, cached: Option<(Time, usize)>) {
        self.reader(app).cached = cached;
    }

    /// A client hears that one tracker's key has changed, or that every key has.
    pub fn receive_invalidation(&mut self, app: usize, tracker: Option<usize>, now: Time) {
        let trackers = self.reader(app).trackers;
        let meant = trackers & tracker.map_or(Apps::MAX, |tracker| 1 << tracker);
        assert!(meant != 0, "app {app} got another's invalidation");
        for tracker in (0..Apps::BITS as usize).filter(|at| meant & 1 << at != 0) {
            self.reader(tracker).invalidated_at = now;
        }
    }

    fn reader(&mut self, app: usize) -> &mut Reader {
        let count = self.readers.len().max(app + 1);
        self.readers.resize_with(count, Reader::default);
        &mut self.readers[app]
    }
}

impl Ledger {
    pub fn receive_element(&mut self, index: usize, tag: Tag) {
        let element = &self.deliveries.elements[index];
        let popped_at = |tag: Tag| {
            let pop = element.pops.iter().rfind(|pop| pop.0 == tag);
            pop.unwrap_or_else(|| panic!("{tag} never popped {index}"))
                .1
        };
        let undone = |tag: Tag| self.may_pop_be_undone(tag, popped_at(tag));
        let mut others = element.delivered_to.iter();
        assert!(
            undone(tag) || others.all(|other| undone(*other)),
            "element {index} went to {:?} and to {tag}",
            element.delivered_to
        );
        self.deliveries.elements[index].delivered_to.push(tag);
    }

    /// Checks, at the end, that each element that has left the list has reached a client.
    pub fn audit_elements(&self, master: &Node) {
        for (index, element) in self.deliveries.elements.iter().enumerate() {
            let gone =
                master.log().contains(&Change::Push(index)) && !master.list().contains(&index);
            let excused = |&(tag, at, link): &(Tag, Time, usize)| {
                self.excused.get(link).is_some_and(|apps| *apps != 0)
                    || self.accounts[tag.app].left
                    || self.accounts[tag.app].kill_sent && self.accounts[tag.app].closed
                    || self.accounts[tag.app].closed && !self.facts.draining
                    || self.troubles.upset(Listener::Write, at)
            };
            assert!(
                !gone || !element.delivered_to.is_empty() || element.pops.iter().any(excused),
                "element {index} was popped by {:?} and reached nobody",
                element.pops
            );
        }
    }

    /// A message or an invalidation that a connected client is owed.
    pub fn missing_push(&self) -> Option<String> {
        let readers = self.deliveries.readers.iter().enumerate();
        let mut connected = readers.filter(|(app, _)| !self.accounts[*app].closed);
        connected.find_map(|(app, reader)| {
            let listener = self.accounts[app].listener;
            // A tracker and its target are brought to one replica, and miss what is published meanwhile.
            let moved = listener == Listener::Read && reader.paired;
            let is_due =
                |tag: &Tag| !moved && !self.troubles.upset(listener, self[*tag].ran_at.unwrap());
            if let Some(tag) = reader.owed.iter().map(|owed| owed.1).find(is_due) {
                return Some(format!("message {tag} to reach app {app}"));
            }
            let (read_at, target) = reader.cached?;
            let since = self.deliveries.readers[target].attentive_since;
            let deaf = self.accounts[target].closed || since.is_none_or(|since| since >= read_at);
            let stale = !deaf && reader.invalidated_at < read_at;
            stale.then(|| format!("the invalidation of app {app}'s cache"))
        })
    }

    /// Whether a pop may be delivered although the next master does not know of it.
    fn may_pop_be_undone(&self, tag: Tag, ran_at: Time) -> bool {
        let troubles = &self.troubles;
        let unconfirmed = !self.has(Feature::Replicated)
            || self[tag].session.user == Some(User::NoPublish)
            || self.facts.draining
            || troubles.outlasted_hold(ran_at, self.now);
        unconfirmed && troubles.left_unconfirmed(ran_at)
    }
}
