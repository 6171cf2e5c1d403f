//! Random conversations whose replies depend on nothing but the conversation itself.
//!
//! Each client has its own keys, channels and scripts, so that clients can talk at once. No request
//! has a reply that depends on time, chance or the connection's address.

use fastrand::Rng;
use testkit::server_version;

/// Templates. A word that starts with `%` is filled in by [`Author::word`].
const DATA: &[&str] = &[
    "SET %key %value",
    "SET %key %number",
    "SET %key %value NX",
    "GET %key",
    "GET %key",
    "MGET %key %key %key",
    "MSET %key %value %key %value",
    "APPEND %key %value",
    "INCRBY %key %number",
    "INCRBYFLOAT %key 0.5",
    "DEL %key %key",
    "EXISTS %key",
    "TYPE %key",
    "RPUSH %key %value %value",
    "LPOP %key",
    "LRANGE %key 0 -1",
    "HSET %key %number %number",
    "HGETALL %key",
    "HSCAN %key 0",
    "SADD %key %number %number",
    "SMEMBERS %key",
    "SSCAN %key %number",
    "ZADD %key %number %number",
    "ZRANGE %key 0 -1 WITHSCORES",
    "ZSCORE %key %number",
    "XADD %key %number-1 field %value",
    "XRANGE %key - +",
    "XREAD STREAMS %key 0",
    "PING",
    "PING %value",
    "ECHO %value",
    "PUBLISH %channel %value",
    "DEBUG PROTOCOL %kind",
];
const BLOCKING: &[&str] = &[
    "BLPOP %key %key 0.002",
    "BRPOPLPUSH %key %key 0.002",
    "BLMOVE %key %key LEFT RIGHT 0.002",
    "BLMPOP 0.002 1 %key LEFT",
    "BZPOPMIN %key 0.002",
    "XREAD BLOCK 2 STREAMS %key 0",
    "XREAD COUNT 1 BLOCK 2 STREAMS %key $",
    "XREADGROUP GROUP none me BLOCK 2 STREAMS %key >",
    "WAIT 0 0",
    "WAIT 1 2",
];
const SCRIPTS: &[&str] = &[
    "EVAL %script 1 %key %value",
    "EVALSHA %sha 1 %key %value",
    "SCRIPT LOAD %script",
    "SCRIPT EXISTS %sha %sha",
    "EVAL syntax( 0",
    "FCALL missing 0",
];
const SUBSCRIBE: &[&str] = &[
    "SUBSCRIBE %channel",
    "SUBSCRIBE %channel %channel %channel",
    "PSUBSCRIBE %channel*",
    "SSUBSCRIBE %channel",
];
const SUBSCRIBED: &[&str] = &[
    "UNSUBSCRIBE %channel %channel",
    "PUNSUBSCRIBE %channel*",
    "SUNSUBSCRIBE %channel",
    "PUBLISH %channel %value",
    "SPUBLISH %channel %value",
    "PUBSUB NUMSUB %channel",
    "PING",
    "PING %value",
];
const IDENTITY: &[&str] = &[
    "HELLO",
    "HELLO 2",
    "HELLO 3",
    "HELLO 3",
    "HELLO 4",
    "HELLO 3 AUTH reader secret SETNAME greeted",
    "HELLO 2 AUTH reader wrong",
    "AUTH reader secret",
    "AUTH reader wrong",
    "AUTH default any",
    "AUTH default any",
    "AUTH any",
    "ACL WHOAMI",
    "SELECT 0",
    "SELECT 1",
    "SELECT 2",
    "SELECT 99",
    "RESET",
    "CLIENT SETNAME %number",
    "CLIENT SETNAME %value",
    "CLIENT GETNAME",
    "CLIENT SETINFO LIB-NAME differential",
    "CLIENT NO-EVICT on",
    "CLIENT NO-TOUCH on",
    "CLIENT REPLY SKIP",
    "CLIENT REPLY ON",
    "CLIENT TRACKING on",
    "CLIENT TRACKING on OPTIN",
    "CLIENT TRACKING off",
    "CLIENT CACHING yes",
    "CLIENT GETREDIR",
];
const MISTAKES: &[&str] = &[
    "NOSUCH %value",
    "GET",
    "SET %key",
    "SELECT",
    "SELECT one",
    "AUTH",
    "HELLO three",
    "CLIENT",
    "CLIENT NOSUCH",
    "CLIENT REPLY maybe",
    "CLIENT KILL ID nobody",
    "CLIENT UNBLOCK nobody",
    "SUBSCRIBE",
    "BLPOP %key",
    "BLPOP %key soon",
    "BLPOP %key -1",
    "XREAD BLOCK soon STREAMS %key $",
    "XREAD BLOCK 2 STREAMS %key",
    "HSCAN %key start",
    "WAIT some 0",
    "WATCH",
    "MULTI now",
    "EXEC now",
    "EXEC",
    "DISCARD",
    "UNWATCH",
    "RESET now",
];
/// Sent as they stand.
const ODDITIES: &[&str] = &[
    "\r\n",
    "\n",
    "  \t \r\n",
    "*0\r\n",
    "*-1\r\n",
    "*1\r\n$0\r\n\r\n",
    "ping\n",
    "  ECHO   spaced  \r\n",
    "ECHO \"a\\x41\\n\\\"b\"\r\n",
    "ECHO 'it\\'s \\n'\r\n",
    "ECHO \"\"\r\n",
    "+PING\r\n",
];
/// Each makes Redis close the connection, and stops at the byte that does so.
const ENDINGS: &[&str] = &[
    "*x\r\n",
    "*01\r\n",
    "*3000000000\r\n",
    "*1\r\n:1\r\n",
    "*2\r\n$3\r\nGET\r\n$-1\r\n",
    "*1\r\n$x\r\n",
    "*1\r\n$600000000\r\n",
    "ECHO \"open\r\n",
    "ECHO 'open\r\n",
];
const KINDS: &[&str] = &[
    "string", "integer", "double", "bignum", "null", "array", "set", "map", "attrib", "verbatim",
    "true",
];
const BODIES: &[&str] = &[
    "return redis.call('SET', KEYS[1], ARGV[1])",
    "return {1, {ARGV[1], false}, redis.call('TYPE', KEYS[1])}",
    "return redis.call('INCR', KEYS[1])",
    "return redis.error_reply('READONLY You can\\'t write against a read only replica.')",
    "return redis.error_reply('LOADING Redis is loading the dataset in memory')",
];

/// How many keys, and how many channels, a client has.
const NAMES: u8 = 4;

pub type Request = Vec<u8>;

/// Whether this request meets a fault of the server under test, which the proxy need not copy.
fn meets_a_quirk(template: &str) -> bool {
    let version = server_version();
    if BLOCKING.contains(&template) {
        // These servers parse ahead of a blocked command, and can then overlook what they parsed.
        version.major >= 8
    } else if template.ends_with("wrong") {
        // These leave a failed login unanswered while an earlier reply is unsent.
        version.at_least(7, 2) && !version.valkey
    } else {
        // These silence pushes along with replies.
        template.starts_with("CLIENT REPLY") && !version.at_least(7, 0)
    }
}

/// Writes one client's requests.
pub struct Author {
    rng: Rng,
    name: String,
    /// Bodies with their digests.
    scripts: Vec<(String, String)>,
    requests: Vec<Request>,
}

impl Author {
    pub fn new(seed: u64, name: String, mut digest: impl FnMut(&str) -> String) -> Self {
        let bodies = BODIES.iter().map(|body| format!("{body} -- {name}"));
        let scripts = bodies.map(|body| (body.clone(), digest(&body))).collect();
        Self {
            rng: Rng::with_seed(seed),
            name,
            scripts,
            requests: Vec::new(),
        }
    }

    /// The last request ends the connection.
    pub fn write(mut self) -> Vec<Request> {
        if self.rng.bool() {
            self.say(&["AUTH default any", "HELLO 3 AUTH default any"]);
        }
        for _ in 0..self.rng.usize(1..40) {
            self.scene();
        }
        // Redis closes only after a last reply, so that one must not be skipped.
        self.say(&["PING"]);
        if self.rng.bool() {
            self.say(&["QUIT"]);
        } else {
            self.say_raw(ENDINGS);
        }
        self.requests
    }

    fn scene(&mut self) {
        match self.rng.u8(..12) {
            0 | 1 => {
                if self.rng.bool() {
                    self.say(&["WATCH %key %key"]);
                    self.chatter(2);
                }
                self.say(&["MULTI"]);
                self.chatter(5);
                self.say(&["EXEC", "EXEC", "EXEC", "DISCARD"]);
            }
            2 => {
                self.say(SUBSCRIBE);
                for _ in 0..self.rng.u8(..6) {
                    let topic = self.pick(&[SUBSCRIBE, SUBSCRIBED, SUBSCRIBED, DATA]);
                    self.say(topic);
                }
                self.chatter(1);
                for (leave, suffix) in [
                    ("UNSUBSCRIBE", ""),
                    ("PUNSUBSCRIBE", "*"),
                    ("SUNSUBSCRIBE", ""),
                ] {
                    // Leaving several channels without naming them confirms in no fixed order.
                    let names = (1..NAMES).map(|n| format!(" {}:channel{n}{suffix}", self.name));
                    self.say(&[&format!("{leave}{}", names.collect::<String>())]);
                    self.say(&[leave]);
                }
            }
            3 => {
                self.say(&["CLIENT REPLY OFF", "CLIENT REPLY SKIP"]);
                self.chatter(3);
                self.say(&["CLIENT REPLY ON"]);
            }
            4 => self.say(IDENTITY),
            _ => self.chatter(6),
        }
    }

    /// Up to `most` requests of any kind.
    fn chatter(&mut self, most: u8) {
        for _ in 0..self.rng.u8(..=most) {
            match self.rng.u8(..40) {
                0 => self.say(BLOCKING),
                1..=4 => self.say(SCRIPTS),
                5..=7 => self.say(IDENTITY),
                8..=10 => self.say(MISTAKES),
                11..=13 => {
                    // Whether an empty request uses up a CLIENT REPLY SKIP depends on the server.
                    self.say(DATA);
                    self.say_raw(ODDITIES);
                }
                _ => self.say(DATA),
            }
        }
    }

    fn say_raw(&mut self, choices: &[&str]) {
        let text = self.pick(choices);
        self.requests.push(text.into());
    }

    fn say(&mut self, templates: &[&str]) {
        let template = self.pick(templates);
        if meets_a_quirk(template) {
            return self.say(DATA);
        }
        let mut words: Vec<_> = template.split(' ').map(|word| self.word(word)).collect();
        if self.rng.bool() {
            words[0].make_ascii_lowercase();
        }
        let plain = |word: &Vec<u8>| {
            (1..100).contains(&word.len())
                && word
                    .iter()
                    .all(|b| b.is_ascii_graphic() && !b"\"'".contains(b))
        };
        let request = if words.iter().all(plain) && self.rng.u8(..5) == 0 {
            [words.join(&b' '), self.pick(&["\r\n", "\n"]).into()].concat()
        } else {
            testkit::encode(&words)
        };
        self.requests.push(request);
    }

    fn word(&mut self, template: &str) -> Vec<u8> {
        let Some(placeholder) = template.strip_prefix('%') else {
            return template.into();
        };
        let end = placeholder.find(['-', '*']).unwrap_or(placeholder.len());
        let (kind, suffix) = placeholder.split_at(end);
        let script = self.rng.usize(..self.scripts.len());
        let text = match kind {
            "key" | "channel" => format!("{}:{kind}{}", self.name, self.rng.u8(..NAMES)),
            "number" => self.rng.u8(..20).to_string(),
            "kind" => self.pick(KINDS).into(),
            "script" => self.scripts[script].0.clone(),
            "sha" => self.scripts[script].1.clone(),
            "value" => return self.value(),
            _ => panic!("unknown placeholder {template}"),
        };
        (text + suffix).into()
    }

    fn value(&mut self) -> Vec<u8> {
        let length = match self.rng.u8(..100) {
            // Some releases of Redis 6 lack the size limit that the proxy applies before a login.
            0 if server_version().at_least(7, 0) => self.rng.usize(16_000..150_000),
            1..=20 => {
                return self
                    .pick(&["", "\r\n", "*1\r\n$4\r\nQUIT\r\n", "-LOADING"])
                    .into();
            }
            21..=50 => self.rng.usize(..70),
            _ => return self.rng.alphanumeric().to_string().into(),
        };
        let mut bytes = vec![0; length];
        self.rng.fill(&mut bytes);
        bytes
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}
