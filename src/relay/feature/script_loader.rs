//! Loads the remembered scripts on a master that may lack them, before any script is run there.
//!
//! Each is loaded as a user that sent it, so that nobody's script gets in on another's rights. A
//! few users are served at a time, and a body that is already loaded is not sent again.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use super::script_library::{Script, hash};
use crate::relay::context::Context;
use crate::relay::errors;
use crate::relay::pool::{Lane, Pool, Service};
use crate::relay::schedule::{Stall, WaitFor};
use crate::relay::shared::Shared;
use crate::relay::upstream::Upstream;
use crate::resp::{reply, write};
use crate::session::{Login, Profile};

/// How many users' links are opened at once.
const USERS_AT_ONCE: usize = 32;

pub(in crate::relay) struct ScriptLoader {
    shared: Arc<Shared>,
    /// The master may lack the scripts, and loading has not begun.
    stale: bool,
    /// The scripts that have yet to be sent, in one list for each user.
    due: VecDeque<Vec<Arc<Script>>>,
    /// The library's count of flushes when they were taken from it.
    flushes: u64,
    /// The digests that the master has confirmed.
    loaded: HashSet<u64, foldhash::fast::FixedState>,
    /// SCRIPT LOADs that are on a link.
    unanswered: usize,
    /// No descriptor is left for any of the links that the next scripts need.
    starved: bool,
}

impl ScriptLoader {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            stale: false,
            due: VecDeque::new(),
            flushes: 0,
            loaded: HashSet::default(),
            unanswered: 0,
            starved: false,
        }
    }

    pub fn mark_stale(&mut self, cx: &mut Context) {
        self.stale = true;
        self.wake_if_done(cx);
    }

    /// Starts on whatever the master may lack, and says whether it has all.
    #[inline]
    pub fn await_loaded(&mut self, upstream: &Upstream) -> Result<(), Stall> {
        if std::mem::take(&mut self.stale) {
            self.flushes = self.shared.scripts().flushes();
            self.due = self.shared.scripts().by_user();
            self.loaded.clear();
            self.starved = false;
        }
        if self.starved && self.is_loading() {
            return Err(Stall::Held(WaitFor::Descriptor));
        }
        if self.is_loading() {
            Err(upstream.stall(WaitFor::Scripts))
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn is_loading(&self) -> bool {
        !self.due.is_empty() || self.unanswered > 0
    }

    /// Sends the scripts of the users whose links are ready, and opens links for the next.
    pub fn advance(&mut self, pool: &mut Pool, upstream: &Upstream, cx: &mut Context) {
        if self.flushes != self.shared.scripts().flushes() {
            self.due.clear();
        }
        let (mut waiting, mut starved) = (Vec::new(), 0);
        while waiting.len() < USERS_AT_ONCE
            && let Some(mut scripts) = self.due.pop_front()
        {
            while scripts
                .pop_if(|script| self.loaded.contains(&script.digest()))
                .is_some()
            {}
            let Some(login) = scripts
                .last()
                .and_then(|script| self.shared.scripts().login_of(script))
            else {
                continue;
            };
            let profile = pool.profiles_mut().intern(Profile {
                login,
                ..Profile::default()
            });
            let link = pool.shared_link(profile, Lane::General, upstream, cx);
            starved += usize::from(link.is_err_and(|it| errors::shortage(it).is_some()));
            let Ok(link) = link else {
                waiting.push(scripts);
                continue;
            };
            for script in scripts
                .iter()
                .filter(|script| !self.loaded.contains(&script.digest()))
            {
                let request = write::request(&[b"SCRIPT".as_slice(), b"LOAD", script.body()]);
                pool[link].send_internal(Service::ScriptLoad, &request, cx);
                self.unanswered += 1;
            }
        }
        // Links that are loading are closed afterwards, which frees their descriptors.
        let lingering = || pool.has_unneeded_shared_link();
        self.starved =
            starved > 0 && starved == waiting.len() && self.unanswered == 0 && !lingering();
        if self.starved {
            cx.schedule.wake_waiting(WaitFor::Scripts);
        }
        waiting
            .into_iter()
            .rev()
            .for_each(|scripts| self.due.push_front(scripts));
        self.wake_if_done(cx);
    }

    pub fn handle_reply(&mut self, answer: &[u8], cx: &mut Context) {
        self.unanswered -= 1;
        self.loaded.extend(reply::text(answer).map(hash));
        self.wake_if_done(cx);
    }

    /// This many SCRIPT LOADs were on a link that is gone.
    pub fn handle_loss(&mut self, count: usize, cx: &mut Context) {
        self.unanswered -= count;
        self.mark_stale(cx);
    }

    /// The master refuses these credentials, so their scripts cannot be loaded.
    pub fn give_up(&mut self, login: &Login, cx: &mut Context) {
        let library = self.shared.scripts();
        let refused = |scripts: &Vec<Arc<Script>>| {
            scripts.last().and_then(|it| library.login_of(it)).as_ref() == Some(login)
        };
        if let Some(at) = self.due.iter().take(USERS_AT_ONCE).position(refused) {
            self.due.remove(at);
            self.wake_if_done(cx);
        }
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered
    }

    fn wake_if_done(&self, cx: &mut Context) {
        if !self.is_loading() {
            cx.schedule.wake_waiting(WaitFor::Scripts);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Class;
    use crate::relay::fixture::Bench;
    use crate::relay::pool::Phase;
    use crate::resp::request::Request;

    #[test]
    fn a_crowd_of_users_with_one_script_needs_a_few_links_and_one_load() {
        let Bench {
            shared,
            mut pool,
            upstream,
            mut cx,
            ..
        } = Bench::new();
        for user in 0..1000 {
            let auth = write::words(&format!("AUTH user{user} secret"));
            let login = Profile::default()
                .after(Class::Auth, Request(&auth))
                .unwrap()
                .profile
                .login;
            shared.scripts().insert(
                Script::new(login.user(), b"return 1"),
                &login,
                true,
                usize::MAX,
            );
        }
        let mut loader = ScriptLoader::new(shared);
        loader.mark_stale(&mut cx);
        assert!(loader.await_loaded(&upstream).is_err());
        loader.advance(&mut pool, &upstream, &mut cx);
        pool.set_phase(pool.open_where(|_| true)[0], Phase::Ready, &mut cx);
        loader.advance(&mut pool, &upstream, &mut cx);
        loader.handle_reply(
            b"$40\r\ne0e1f9fabfc9d4800c877a703b823ac0578ff8db\r\n",
            &mut cx,
        );
        loader.advance(&mut pool, &upstream, &mut cx);
        assert_eq!(
            (loader.await_loaded(&upstream), pool.links().count()),
            (Ok(()), USERS_AT_ONCE + 1)
        );
    }
}
