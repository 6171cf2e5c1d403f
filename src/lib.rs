//! Masterline: a RESP proxy that forwards to the master that Redis Sentinel elected.
//!
//! `cli` and `server` assemble the process. `sentinel` drives `discovery`, which decides who is the
//! master; `worker` turns `pump`, which drives `relay`, which decides what becomes of each request. The two sides meet
//! only in `topology`, which `feed` carries. `docs/architecture.md` has the whole picture.
//!
//! The modules are public for the tests and the fuzzers, and are not a stable interface.

pub mod address;
pub mod admin;
pub mod buffer;
pub mod cli;
pub mod command;
pub mod config;
pub mod descriptors;
pub mod discovery;
pub mod doctor;
pub mod feed;
pub mod fleet;
pub mod logging;
pub mod metrics;
pub mod net;
pub mod os;
pub mod policy;
pub mod pump;
pub mod relay;
pub mod resp;
pub mod sentinel;
pub mod server;
pub mod session;
pub mod stats;
pub mod status;
pub mod survey;
pub mod switchover;
pub mod timing;
pub mod topology;
pub mod worker;
