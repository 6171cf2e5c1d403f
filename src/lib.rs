//! Masterline: a RESP proxy that forwards to the master that Redis Sentinel elected.

pub mod address;
pub mod policy;
pub mod topology;
