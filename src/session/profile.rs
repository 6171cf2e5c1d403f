//! Credentials, database and protocol: what clients must agree on to share a link.

use std::fmt;
use std::sync::Arc;

use crate::address::Address;
use crate::command::Class;
use crate::resp::request::{LONGEST_UNAUTHENTICATED, Request};
use crate::resp::{integer, is_word, write};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    pub login: Login,
    pub database: i64,
    pub resp3: bool,
    /// `None` is the master.
    pub replica: Option<Arc<Address>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Login {
    /// Redis has not let it in.
    #[default]
    Owed,
    /// Redis let it in without a password.
    Anonymous,
    Password(Arc<Credentials>),
}

/// Kept as the client sent them, for its links only.
#[derive(PartialEq, Eq, Hash)]
pub struct Credentials {
    user: Option<Vec<u8>>,
    password: Vec<u8>,
}

/// What an AUTH, HELLO or SELECT asks for.
#[derive(Debug)]
pub struct Change<'a> {
    pub profile: Profile,
    pub name: Option<&'a [u8]>,
    /// The request carries credentials.
    pub logs_in: bool,
    /// The request does one thing, so a server that rejects it has changed nothing. Some apply the options
    /// of a HELLO up to the one that they reject.
    pub atomic: bool,
}

impl Profile {
    #[inline]
    pub fn owes_login(&self) -> bool {
        matches!(self.login, Login::Owed)
    }

    /// `None` if the request is malformed, so that Redis will reject it.
    pub fn after<'a>(&self, class: Class, request: Request<'a>) -> Option<Change<'a>> {
        let (mut profile, mut name) = (self.clone(), None);
        let mut logs_in = class == Class::Auth;
        let mut arguments = request.arguments().skip(1);
        match (class, request.count()) {
            (Class::Auth, 2) => profile.login = Login::new(None, arguments.next()?),
            (Class::Auth, 3) => profile.login = Login::new(arguments.next(), arguments.next()?),
            (Class::Select, 2) => profile.database = integer(arguments.next()?)?,
            (Class::Hello, 1) => {}
            (Class::Hello, _) => {
                profile.resp3 = integer(arguments.next()?).filter(|v| matches!(v, 2 | 3))? == 3;
                while let Some(option) = arguments.next() {
                    if is_word(option, "auth") {
                        profile.login = Login::new(arguments.next(), arguments.next()?);
                        logs_in = true;
                    } else {
                        name = Some(arguments.next().filter(|_| is_word(option, "setname"))?);
                    }
                }
            }
            _ => return None,
        }
        Some(Change {
            profile,
            name,
            logs_in,
            atomic: name.is_none() && request.count() <= 5,
        })
    }

    /// Needs no ACL right, and its reply names the node's role.
    pub fn hello(&self) -> &'static [u8] {
        match self.resp3 {
            true => b"*2\r\n$5\r\nHELLO\r\n$1\r\n3\r\n",
            false => b"*2\r\n$5\r\nHELLO\r\n$1\r\n2\r\n",
        }
    }

    pub fn select(&self) -> Option<Vec<u8>> {
        (self.database != 0).then(|| write::request(&["SELECT", &self.database.to_string()]))
    }
}

impl Login {
    /// Whether Redis would refuse these credentials for their size, as a new link's first request.
    pub fn is_oversized(&self) -> bool {
        let longest = |known: &Credentials| known.password.len().max(self.user().len());
        matches!(self, Self::Password(known) if longest(known) > LONGEST_UNAUTHENTICATED)
    }

    pub fn auth(&self) -> Option<Vec<u8>> {
        let Self::Password(credentials) = self else {
            return None;
        };
        let Credentials { user, password } = &**credentials;
        Some(match user {
            Some(user) => write::request(&[b"AUTH".as_slice(), user, password]),
            None => write::request(&[b"AUTH".as_slice(), password]),
        })
    }

    pub fn user(&self) -> &[u8] {
        match self {
            Self::Password(credentials) => credentials.user.as_deref().unwrap_or(b"default"),
            _ => b"default",
        }
    }

    fn new(user: Option<&[u8]>, password: &[u8]) -> Self {
        Self::Password(Arc::new(Credentials {
            user: user.map(<[u8]>::to_vec),
            password: password.to_vec(),
        }))
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}
