//! Drives discovery with a modelled deployment, in orders that real processes rarely produce.

mod failovers;
mod guard;
mod records;
mod seeded;
mod sentinels;
mod servers;
mod world;
