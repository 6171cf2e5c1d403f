//! Starts real Redis, Sentinel and Masterline processes for tests, benchmarks and the demo.
