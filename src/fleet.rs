//! How the proxies in front of one master, and `masterline switchover`, find each other: by
//! subscriptions on that master, which anyone can count with `PUBSUB NUMSUB`.
//!
//! A subscription ends with its process, so nothing here can be left behind.

use std::fmt;
use std::time::Duration;

/// Every proxy listens here, on the master that it uses. It carries each [`Notice`].
pub const PROXIES: &str = "__masterline__:proxies";
/// A proxy is here while it holds writes for a [`Notice::Hold`], and has none in flight.
pub const HOLDING: &str = "__masterline__:holding";
/// A proxy is here while it still has subscribers to bring to this master.
pub const MOVING: &str = "__masterline__:moving";
/// Tries the right to these channels without being counted on one.
pub const SURVEY: &str = "__masterline__:survey";

/// No notice holds writes for longer.
pub const LONGEST_HOLD: Duration = Duration::from_secs(3);

/// A message to the proxies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Hold writes for this long, or until another node is the master.
    Hold(Duration),
    /// The switchover is called off.
    Release,
}

impl Notice {
    pub fn parse(text: &str) -> Option<Self> {
        match text.split_once(' ') {
            Some(("hold", millis)) => {
                let span = Duration::from_millis(millis.parse().ok()?);
                Some(Self::Hold(span.min(LONGEST_HOLD)))
            }
            _ => (text == "release").then_some(Self::Release),
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hold(span) => write!(f, "hold {}", span.as_millis()),
            Self::Release => f.write_str("release"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_reads_back_and_a_hold_is_bounded() {
        for notice in [Notice::Hold(Duration::from_millis(750)), Notice::Release] {
            assert_eq!(Notice::parse(&notice.to_string()), Some(notice));
        }
        let longest = Some(Notice::Hold(LONGEST_HOLD));
        assert_eq!(Notice::parse("hold 99999999999"), longest);
        for text in ["", "hold", "hold -1", "hold 1 2", "release now"] {
            assert_eq!(Notice::parse(text), None, "{text}");
        }
    }
}
