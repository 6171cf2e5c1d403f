//! Drives one route's discovery: the only writer of its topology.

mod feed;

pub use feed::{Feed, Publisher};
