//! The parts of Redis that take more than passing bytes on.

mod admission;
mod client_ids;
mod cursors;
mod directory;
pub(super) mod read_only;
pub(super) mod role;
mod script_library;
mod script_loader;
mod scripts;
pub(super) mod wait;
pub(super) mod watches;

pub(super) use self::admission::{Admission, Judgement, STRANGER_READ_AHEAD, Standing};
pub(super) use self::client_ids::ClientIds;
pub(super) use self::cursors::Cursors;
pub(super) use self::directory::{Directory, RemoteOp};
pub(super) use self::script_library::ScriptLibrary;
pub(super) use self::script_loader::ScriptLoader;
pub(super) use self::scripts::Scripts;
use super::context::Context;
use super::pool::Link;
use super::schedule::Stall;
use crate::command::Class;
use crate::resp::request::Request;
use crate::session::Profile;

/// Puts a request in the form that a link's node must get.
pub(super) struct Rewriter<'a> {
    ids: &'a mut ClientIds,
    cursors: &'a Cursors,
    read_only: bool,
}

impl<'a> Rewriter<'a> {
    pub fn new(ids: &'a mut ClientIds, cursors: &'a Cursors, read_only: bool) -> Self {
        Self {
            ids,
            cursors,
            read_only,
        }
    }

    /// `None` if it goes as it is.
    pub fn rewrite(
        &mut self,
        request: Request<'_>,
        link: &mut Link,
        profile: &Profile,
        cx: &mut Context,
    ) -> Result<Option<Vec<u8>>, Stall> {
        Ok(match request.command().class() {
            Class::Scan { .. } => self.cursors.untag(request, link.node()),
            class if self.read_only && read_only::must_rewrite(class, profile) => {
                Some(read_only::rewrite(request))
            }
            Class::Tracking | Class::Describe | Class::Kill | Class::Unblock
                if !profile.owes_login() =>
            {
                Some(self.ids.translate(request, link, cx)?)
            }
            _ => None,
        })
    }
}
