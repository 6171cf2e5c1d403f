//! Redis's error replies, by what they mean to the proxy. No other module knows their texts.

use super::reply;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerError {
    Loading,
    ReadOnly,
    /// Redis 6's wrapping of a READONLY that a script met.
    ReadOnlyInScript,
    MasterDown,
    /// Valkey's READONLY, for a client that has announced `CLIENT CAPA redirect`.
    Redirect,
    /// `min-replicas-to-write`. Redis checks it before a script's first write.
    NoReplicas,
    /// A blocked command was ended because the node became a replica.
    Demoted,
    /// A script is running.
    Busy,
    /// Protected mode.
    Denied,
    TryAgain,
    MaxClients,
    /// `maxmemory`. From Redis 8 on, it refuses SUBSCRIBE too.
    OutOfMemory,
    NoAuth,
    WrongPassword,
    NoPermission,
    /// AUTH was sent to a server that has no password.
    NoPassword,
    /// A sentinel does not monitor the master that was named.
    NoSuchMaster,
    /// CLIENT TRACKING names a connection that the server does not have.
    NoRedirectTarget,
    NoScript,
    /// The command or subcommand does not exist, or is renamed.
    Unknown,
    WrongArity,
    /// MULTI or WATCH inside MULTI.
    Nested,
    /// Redis closes the connection after it.
    Protocol,
    ExecAbort,
    /// EVAL was turned down for its arguments, its syntax or its shebang.
    NotCompiled,
    Other,
}

/// The first that an error's text starts with counts. A code is followed by a blank.
const PREFIXES: &[(&str, ServerError)] = {
    use ServerError::*;
    &[
        ("LOADING ", Loading),
        ("READONLY ", ReadOnly),
        ("MASTERDOWN ", MasterDown),
        ("REDIRECT ", Redirect),
        ("NOREPLICAS Not enough good", NoReplicas),
        ("ERR WAIT cannot be used with replica", ReadOnly),
        ("ERR WAITAOF cannot be used with replica", ReadOnly),
        ("UNBLOCKED force", Demoted),
        ("BUSY ", Busy),
        ("DENIED ", Denied),
        ("TRYAGAIN ", TryAgain),
        ("OOM ", OutOfMemory),
        ("NOAUTH ", NoAuth),
        ("WRONGPASS ", WrongPassword),
        ("NOPERM ", NoPermission),
        ("NOSCRIPT ", NoScript),
        ("EXECABORT ", ExecAbort),
        (
            "ERR AUTH <password> called without any password",
            NoPassword,
        ),
        ("ERR No such master", NoSuchMaster),
        ("ERR The client ID you want redirect", NoRedirectTarget),
        ("ERR max number of clients", MaxClients),
        ("ERR Unknown lua shebang", NotCompiled),
        ("ERR unknown", Unknown),
        ("ERR Unknown", Unknown),
        ("ERR wrong number of arguments", WrongArity),
        ("ERR MULTI calls", Nested),
        ("ERR WATCH inside", Nested),
        ("ERR Protocol error", Protocol),
        ("ERR Can't execute", NotCompiled),
        ("ERR value is not an integer", NotCompiled),
        ("ERR Number of keys", NotCompiled),
        ("ERR Error compiling script", NotCompiled),
        ("ERR Invalid script shebang", NotCompiled),
        ("ERR Unexpected engine", NotCompiled),
        ("ERR Unexpected flag", NotCompiled),
    ]
};

impl ServerError {
    /// `None` if the reply is no error.
    pub fn classify(reply: &[u8]) -> Option<Self> {
        reply::is_error(reply).then(|| Self::from_text(reply[1..].trim_ascii_end()))
    }

    /// Classifies an error without its `-` and line end.
    pub fn from_text(text: &[u8]) -> Self {
        let starts_with = |prefix: &str| {
            text.starts_with(prefix.as_bytes()) || text == prefix.trim_end().as_bytes()
        };
        if starts_with("ERR Error running script")
            && memchr::memmem::find(text, b"-READONLY ").is_some()
        {
            return Self::ReadOnlyInScript;
        }
        let found = PREFIXES.iter().find(|(prefix, _)| starts_with(prefix));
        found.map_or(Self::Other, |&(_, error)| error)
    }

    /// What an EXECABORT names as its cause. `None` if a command was refused as it was queued.
    pub fn cause_of_abort(reply: &[u8]) -> Option<Self> {
        let cause = reply.strip_prefix(b"-EXECABORT Transaction discarded because of: ")?;
        Some(Self::from_text(cause.trim_ascii_end()))
    }

    /// Whether the error is about the node's condition, and may be gone at the next try.
    pub fn is_transient(self) -> bool {
        use ServerError::*;
        matches!(
            self,
            Loading
                | ReadOnly
                | MasterDown
                | Redirect
                | NoReplicas
                | Busy
                | Denied
                | TryAgain
                | MaxClients
        )
    }

    /// Whether this user cannot have the command at all.
    pub fn is_forbidden(self) -> bool {
        matches!(self, Self::NoPermission | Self::Unknown)
    }

    /// Whether Redis turned the command down before a module or the script engine saw it.
    pub fn is_rejected_unseen(self) -> bool {
        self.is_forbidden() || matches!(self, Self::WrongArity | Self::NoAuth)
    }
}

/// Whether the reply is an error that may be gone at the next try.
pub fn is_transient(reply: &[u8]) -> bool {
    ServerError::classify(reply).is_some_and(ServerError::is_transient)
}

/// Whether Redis has compiled the script that this reply answers. It keeps one that fails as it runs.
pub fn has_compiled(reply: &[u8]) -> bool {
    use ServerError::{Busy, Loading, NoScript, NotCompiled};
    let early = |error: ServerError| {
        error.is_rejected_unseen() || matches!(error, NoScript | Busy | Loading | NotCompiled)
    };
    // A command that the script ran can give the same errors, followed by where that was.
    let ran = || {
        let place = reply.rsplit(|&byte| byte == b' ').next();
        place.is_some_and(|place| place.starts_with(b"@user_script:"))
    };
    !ServerError::classify(reply).is_some_and(early) || ran()
}

/// The part of an error that may be logged. The rest may quote an argument, and so a password.
pub fn loggable(reply: &[u8]) -> String {
    let shown = match ServerError::classify(reply) {
        Some(ServerError::MaxClients) => reply.trim_ascii(),
        _ => reply::error_code(reply).unwrap_or_default(),
    };
    String::from_utf8_lossy(shown).into_owned()
}

#[cfg(test)]
mod tests {
    use super::ServerError::*;
    use super::*;

    #[test]
    fn errors_are_told_apart_by_whole_words() {
        for (reply, error) in [
            ("+LOADING\r\n", None),
            ("-LOADING\r\n", Some(Loading)),
            ("-BUSY Redis is busy running a script\r\n", Some(Busy)),
            ("-BUSYKEY Target key name already exists.\r\n", Some(Other)),
            ("-ERR Unknown subcommand or wrong number\r\n", Some(Unknown)),
            (
                "-ERR Error running script (f_1): @user_script:1: -READONLY You\r\n",
                Some(ReadOnlyInScript),
            ),
            (
                "-UNBLOCKED client unblocked via CLIENT UNBLOCK\r\n",
                Some(Other),
            ),
            ("!3\r\nerr\r\n", Some(Other)),
        ] {
            assert_eq!(ServerError::classify(reply.as_bytes()), error, "{reply}");
        }
        let abort = b"-EXECABORT Transaction discarded because of: READONLY You can't\r\n";
        assert_eq!(ServerError::cause_of_abort(abort), Some(ReadOnly));
    }

    #[test]
    fn a_script_that_fails_as_it_runs_has_been_compiled() {
        assert!(has_compiled(
            b"-NOPERM no rights script: 1f, on @user_script:1.\r\n"
        ));
        assert!(!has_compiled(b"-NOPERM no rights to run 'eval'\r\n"));
        assert!(has_compiled(b":1\r\n"));
    }

    #[test]
    fn an_error_that_quotes_an_argument_is_logged_by_its_code() {
        assert_eq!(
            loggable(b"-ERR unknown command 'AUTH', with args 'secret'\r\n"),
            "ERR"
        );
    }
}
