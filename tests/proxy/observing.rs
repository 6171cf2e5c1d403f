//! What an operator sees: the admin port, the metrics, `status`, `doctor`, and the files for
//! Prometheus and Grafana. Checks that need those programs or a browser are in `tests/monitoring`.

mod admin;
mod artifacts;
mod doctor;
mod metrics;
mod status;
