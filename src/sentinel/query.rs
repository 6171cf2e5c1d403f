//! A connection on which the proxy asks a sentinel or a node its own questions.
//!
//! Every wait has a deadline. After a question fails with any error but [`QueryError::Refused`],
//! the connection is out of step and must be dropped.

use std::collections::HashMap;
use std::io;
use std::str::FromStr;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use redis_protocol::resp2::types::OwnedFrame;
use tokio::time::timeout;
use tokio_util::codec::Framed;

use super::codec::Codec;
use crate::address::Address;
use crate::config::{Credentials, Leg};
use crate::net::{DialError, Dialer, Stream, TlsError, explain_tls};
use crate::resp::error::ServerError;

const DEADLINE: Duration = Duration::from_secs(2);
const MAX_ERROR_CHARS: usize = 200;

/// How to reach and log in to the peers of one leg.
#[derive(Clone, Debug)]
pub struct Access {
    pub dialer: Dialer,
    pub credentials: Option<Credentials>,
}

pub struct Connection {
    framed: Framed<Stream, Codec>,
    /// AUTH has been queued, and its reply comes first.
    logging_in: bool,
}

/// A reply that is not an error.
#[derive(Clone, Debug)]
pub struct Reply(OwnedFrame);

/// Names and values, from a flat list or from INFO.
#[derive(Clone, Debug, Default)]
pub struct Fields(HashMap<String, String>);

/// An error reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the connection failed: {}", explain_tls(.0))]
    Io(#[from] io::Error),
    #[error("the connection was closed")]
    Closed,
    #[error("no reply within {DEADLINE:?}")]
    Timeout,
    #[error("the reply is not what Redis or Sentinel would send")]
    Malformed,
    #[error("the reply is too large")]
    TooLarge,
    /// The server's text is left out, since it may quote the password.
    #[error("the user name or password is wrong")]
    Password,
    /// The server is at `maxclients`, or in protected mode.
    #[error("the connection was turned away: {0}")]
    TurnedAway(Refusal),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Access {
    pub fn new(leg: &Leg) -> Result<Self, TlsError> {
        Ok(Self {
            dialer: Dialer::new(leg.tls.as_ref())?,
            credentials: leg.credentials.clone(),
        })
    }
}

impl Connection {
    /// AUTH leaves together with the first commands, so a wrong password shows only then.
    pub async fn open(access: &Access, address: &Address) -> Result<Self, QueryError> {
        let mut framed = Framed::new(access.dialer.dial(address).await?, Codec::default());
        if let Some(credentials) = &access.credentials {
            let mut auth = vec!["AUTH"];
            auth.extend(credentials.username.as_deref());
            auth.push(credentials.password.expose());
            framed.feed(auth.as_slice()).await?;
        }
        Ok(Self {
            framed,
            logging_in: access.credentials.is_some(),
        })
    }

    /// The names of the masters that a sentinel monitors, sorted.
    pub async fn monitored(&mut self) -> Result<Vec<String>, QueryError> {
        let [masters] = self.pipeline([&["SENTINEL", "MASTERS"]]).await?;
        let mut names: Vec<String> = masters?.records().filter_map(|m| m.parse("name")).collect();
        names.sort();
        Ok(names)
    }

    /// Runs the commands in one round trip.
    pub async fn pipeline<const N: usize>(
        &mut self,
        commands: [&[&str]; N],
    ) -> Result<[Result<Reply, Refusal>; N], QueryError> {
        self.send(&commands).await?;
        let mut replies = Vec::with_capacity(N);
        for _ in 0..N {
            replies.push(self.receive().await?);
        }
        replies.try_into().map_err(|_| QueryError::Malformed)
    }

    pub(super) fn is_logged_in(&self) -> bool {
        !self.logging_in
    }

    pub async fn send(&mut self, commands: &[&[&str]]) -> Result<(), QueryError> {
        let write = async {
            for command in commands {
                self.framed.feed(*command).await?;
            }
            self.framed.flush().await
        };
        let written = timeout(DEADLINE, write).await;
        written.map_err(|_| QueryError::Timeout)?
    }

    /// The next reply or message. It may be called again after [`QueryError::Timeout`].
    pub async fn receive(&mut self) -> Result<Result<Reply, Refusal>, QueryError> {
        if self.logging_in {
            let reply = self.read().await?;
            // A server that needs no password yet says so with an error, and lets us in.
            if reply.is_err_and(|refusal| refusal.kind() != ServerError::NoPassword) {
                return Err(QueryError::Password);
            }
            self.logging_in = false;
        }
        self.read().await
    }

    async fn read(&mut self) -> Result<Result<Reply, Refusal>, QueryError> {
        let frame = timeout(DEADLINE, self.framed.next()).await;
        let frame = frame.map_err(|_| QueryError::Timeout)?;
        let refusal = match frame.ok_or(QueryError::Closed)?? {
            OwnedFrame::Error(text) => Refusal(text.chars().take(MAX_ERROR_CHARS).collect()),
            frame => return Ok(Ok(Reply(frame))),
        };
        if matches!(
            refusal.kind(),
            ServerError::Denied | ServerError::MaxClients
        ) {
            return Err(QueryError::TurnedAway(refusal));
        }
        Ok(Err(refusal))
    }
}

impl Reply {
    /// The text of a string or a number.
    pub fn text(&self) -> Option<String> {
        match &self.0 {
            OwnedFrame::SimpleString(bytes) | OwnedFrame::BulkString(bytes) => {
                Some(String::from_utf8_lossy(bytes).into_owned())
            }
            OwnedFrame::Integer(number) => Some(number.to_string()),
            _ => None,
        }
    }

    /// The elements of a list, and none of anything else.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let items = match self.0 {
            OwnedFrame::Array(items) => items,
            _ => Vec::new(),
        };
        items.into_iter().map(Self)
    }

    /// A list of names and values in turn, as from SENTINEL MASTER or CONFIG GET.
    pub fn fields(self) -> Fields {
        let mut texts = self.items().map(|item| item.text().unwrap_or_default());
        Fields(std::iter::from_fn(|| texts.next().zip(texts.next())).collect())
    }

    /// A list of such lists, as from SENTINEL REPLICAS.
    pub fn records(self) -> impl Iterator<Item = Fields> {
        self.items().map(Self::fields)
    }

    /// The lines of INFO.
    pub fn info(self) -> Fields {
        let text = self.text().unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once(':'));
        Fields(pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).collect())
    }

    /// A host and a port, as from SENTINEL GET-MASTER-ADDR-BY-NAME.
    pub fn address(self) -> Option<Address> {
        let mut items = self.items();
        Some(Address {
            host: items.next()?.text()?,
            port: items.next()?.text()?.parse().ok()?,
        })
    }
}

impl Fields {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn parse<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    /// Whether Sentinel's `flags` field has this flag.
    pub fn has_flag(&self, flag: &str) -> bool {
        (self.get("flags")).is_some_and(|flags| flags.split(',').any(|each| each == flag))
    }

    /// Sentinel's `ip` and `port` fields.
    pub fn address(&self) -> Option<Address> {
        Some(Address {
            host: self.get("ip")?.to_owned(),
            port: self.parse("port")?,
        })
    }

    /// Whether the sentinel reaches the process that this record describes.
    pub fn is_up(&self) -> bool {
        !self.has_flag("s_down") && !self.has_flag("disconnected")
    }

    /// The address and run id in a record of SENTINEL SENTINELS.
    pub fn peer(&self) -> Option<(Address, String)> {
        // Port zero marks a sentinel whose address another has taken.
        let address = self.address().filter(|address| address.port != 0)?;
        Some((address, self.parse("runid")?))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Refusal {
    pub fn kind(&self) -> ServerError {
        ServerError::from_text(self.0.as_bytes())
    }

    /// A sentinel does not monitor the master that was named.
    pub fn is_unknown_master(&self) -> bool {
        self.kind() == ServerError::NoSuchMaster
    }
}
