//! Each Redis feature through the proxy, with a real failover in the middle.
//!
//! A failover costs seconds, so one serves many clients: each protocol, and each form of a feature.

/// Makes the tests `NAME::planned` and `NAME::crash` from `fn NAME(Failover)`.
macro_rules! in_both_failovers {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn planned() {
                super::$name(super::Failover::Planned);
            }

            #[test]
            fn crash() {
                super::$name(super::Failover::Crash);
            }
        }
    )+};
}

mod blocking;
mod client_ids;
mod client_settings;
mod coordinated;
mod cursors;
mod pubsub;
mod scripts;
pub mod stage;
mod tracking;
mod transactions;
mod unknown;
mod wait;
mod wire;
