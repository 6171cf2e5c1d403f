//! Markdown tables, and the medians that go in them.

use std::time::Duration;

/// Prints a heading and a table's header. The first `labels` columns are text, the rest figures.
pub fn begin(title: &str, labels: usize, columns: &[impl AsRef<str>]) {
    println!("\n## {title}\n");
    row(columns);
    println!(
        "|{}{}",
        "---|".repeat(labels),
        "--:|".repeat(columns.len() - labels)
    );
}

pub fn row(cells: &[impl AsRef<str>]) {
    let cells: Vec<_> = cells.iter().map(AsRef::as_ref).collect();
    println!("| {} |", cells.join(" | "));
}

/// About three significant digits, and no decimals on a whole number.
pub fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        _ if value.fract() == 0.0 => 0,
        100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    if value.is_finite() {
        format!("{value:.decimals$}")
    } else {
        "–".into()
    }
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(&mut values.into_iter().collect::<Vec<_>>(), 0.5)
}

/// Not a number if there are no values.
pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values
        .get((values.len() as f64 * share) as usize)
        .copied()
        .unwrap_or(f64::NAN)
}
