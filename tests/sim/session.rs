//! The state that Redis keeps for a connection, and the commands that only change that state.
//!
//! A node runs this for each link, and a client runs it to know what Redis would have answered.

use std::io::Write;

use masterline::resp::write;

pub const CHANNELS: [&str; 3] = ["a", "b", "c"];
pub const PATTERNS: [&str; 3] = ["a*", "b*", "c*"];
/// What the commands and messages of plain, pattern and sharded channels start with.
pub const KINDS: [&str; 3] = ["", "p", "s"];
pub const PASSWORD: &str = "secret";
pub const WRONG_PASSWORD: &str = "-WRONGPASS invalid username-password pair\r\n";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Session {
    /// `None` while it owes a password.
    pub user: Option<User>,
    pub database: u8,
    pub resp3: bool,
    pub name: Option<usize>,
    pub no_evict: bool,
    /// For each of [`KINDS`], a bit for each channel.
    pub channels: [u8; 3],
    pub tracking: Tracking,
    pub redirects: bool,
    pub caching: bool,
    pub monitor: bool,
    /// It has run HIMPORT.
    pub fieldset: bool,
    password_required: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum User {
    Default,
    NoWait,
    NoPublish,
    /// It may run neither CLIENT KILL, CLIENT LIST nor CONFIG.
    NoAdmin,
    /// Its password may be removed.
    Leaver,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tracking {
    #[default]
    Off,
    On,
    OptIn,
}

impl Session {
    pub fn new(password_required: bool) -> Self {
        Self {
            user: (!password_required).then_some(User::Default),
            password_required,
            ..Self::default()
        }
    }

    pub fn is_subscribed(&self) -> bool {
        self.channels != [0; 3]
    }

    /// It may only subscribe, unsubscribe, ping and reset.
    pub fn is_confined(&self) -> bool {
        self.is_subscribed() && !self.resp3
    }

    /// The error with which Redis refuses a command before it looks at the data.
    pub fn refusal(&self, words: &[&str]) -> Option<&'static str> {
        let forbidden = match (self.user, words) {
            (_, ["RESET" | "QUIT", ..]) => return None,
            (None, ["AUTH", ..] | ["HELLO", _, "AUTH", ..]) => false,
            (None, _) => return Some("-NOAUTH Authentication required.\r\n"),
            (Some(User::NoWait), ["WAIT", ..]) => true,
            (Some(User::NoPublish), ["PUBLISH" | "SPUBLISH", ..]) => true,
            (Some(User::NoAdmin), ["CONFIG", ..] | ["CLIENT", "KILL" | "LIST", ..]) => true,
            _ => false,
        };
        if forbidden {
            return Some("-NOPERM this user has no permissions to run this command\r\n");
        }
        (self.is_confined() && words[0] != "PING" && !words[0].ends_with("SUBSCRIBE"))
            .then_some("-ERR Can't execute this command in this context\r\n")
    }

    /// Runs a command that concerns only the connection, and returns its replies. HELLO succeeds
    /// with none, since its reply is the node's to give.
    pub fn apply(&mut self, words: &[&str]) -> Option<Vec<u8>> {
        match *words {
            ["AUTH", password] => return self.apply(&["AUTH", "default", password]),
            ["AUTH", user, password] => {
                let free = user == "default" && !self.password_required;
                if !free && password != PASSWORD {
                    return Some(WRONG_PASSWORD.into());
                }
                self.user = user.parse().ok();
            }
            ["HELLO", version, ref options @ ..] => {
                if !options.is_empty() && self.apply(options)? != write::OK {
                    return Some(WRONG_PASSWORD.into());
                }
                self.resp3 = version == "3";
                return Some(Vec::new());
            }
            ["SELECT", database] => self.database = database.parse().unwrap(),
            ["RESET"] => {
                *self = Self::new(self.password_required);
                return Some(b"+RESET\r\n".into());
            }
            ["CLIENT", "SETNAME", name] => {
                self.name = name.strip_prefix("app").and_then(|app| app.parse().ok());
                assert!(self.name.is_some() || name.is_empty(), "nobody is {name}");
            }
            ["CLIENT", "NO-EVICT", mode] => self.no_evict = mode == "on",
            ["CLIENT", "TRACKING", mode, ref options @ ..] => {
                self.tracking = match (mode, options.contains(&"OPTIN")) {
                    ("off", _) => Tracking::Off,
                    (_, false) => Tracking::On,
                    (_, true) => Tracking::OptIn,
                };
                self.redirects = options.contains(&"REDIRECT");
            }
            ["CLIENT", "CACHING", _] if self.tracking == Tracking::OptIn => self.caching = true,
            ["CLIENT", "CACHING", _] => return Some(b"-ERR tracking is not OPTIN\r\n".into()),
            ["CLIENT", "SETINFO", _, _] | ["CLIENT", "REPLY", "ON"] => {}
            ["MONITOR"] => self.monitor = true,
            [verb, ref names @ ..] if verb.ends_with("SUBSCRIBE") => {
                return Some(self.subscribe(&verb.to_ascii_lowercase(), names));
            }
            _ => return None,
        }
        Some(write::OK.into())
    }

    /// Ends the flag that lasts for one command.
    pub fn finish(&mut self, words: &[&str]) {
        self.caching &= words[0] == "CLIENT";
    }

    pub fn is_tracked(&self) -> bool {
        self.tracking == Tracking::On || self.caching
    }

    /// How a frame that answers no request begins.
    pub fn push_marker(&self) -> char {
        if self.resp3 { '>' } else { '*' }
    }

    pub fn null(&self) -> &'static str {
        if self.resp3 { "_\r\n" } else { "$-1\r\n" }
    }

    fn subscribe(&mut self, verb: &str, names: &[&str]) -> Vec<u8> {
        let leaving = verb.ends_with("unsubscribe");
        let prefix = verb.trim_end_matches("subscribe").trim_end_matches("un");
        let kind = KINDS.iter().position(|kind| *kind == prefix).unwrap();
        let known = if prefix == "p" { PATTERNS } else { CHANNELS };
        let index = |name: &&str| known.iter().position(|known| known == name).unwrap();
        let mut chosen: Vec<_> = names.iter().map(index).map(Some).collect();
        if names.is_empty() {
            let subscribed = (0..3).filter(|at| self.channels[kind] & 1 << at != 0);
            chosen.extend(subscribed.map(Some));
            chosen.resize(chosen.len().max(1), None);
        }
        let mut out = Vec::new();
        for at in chosen {
            let bit = at.map_or(0, |at| 1 << at);
            self.channels[kind] = self.channels[kind] & !bit | if leaving { 0 } else { bit };
            let [plain, patterns, shards] = self.channels.map(u8::count_ones);
            let count = if prefix == "s" {
                shards
            } else {
                plain + patterns
            };
            let name = at.map_or(self.null().into(), |at| bulk(known[at]));
            let marker = self.push_marker();
            write!(out, "{marker}3\r\n{}{name}:{count}\r\n", bulk(verb)).unwrap();
        }
        out
    }
}

pub fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}
