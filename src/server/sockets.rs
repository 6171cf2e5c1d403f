//! Finds a socket for a listener among those that the process holds, or binds one.
//!
//! An address that passes from one route to another keeps its socket, and so refuses nobody.

use super::ServerError;
use crate::config::Endpoint;
use crate::net::{ListenOptions, Listener};

pub(super) fn obtain<'a>(
    wanted: &Endpoint,
    held: impl Iterator<Item = &'a Listener>,
    mut options: ListenOptions,
) -> Result<Listener, ServerError> {
    for listener in held {
        match (listener.endpoint(), wanted) {
            (bound, _) if bound == wanted => return Ok(listener.try_clone()?),
            // As from 127.0.0.1 to 0.0.0.0: the socket in the way is our own.
            (Endpoint::Tcp(bound), Endpoint::Tcp(wanted)) if bound.port == wanted.port => {
                options.takeover = true;
            }
            _ => {}
        }
    }
    Ok(Listener::bind(wanted, options)?)
}
