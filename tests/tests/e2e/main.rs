//! Tests that drive the two real binaries. One program, so that a VM needs only one file.

mod accounting;
mod bad_input;
mod captures;
mod clients;
mod commands;
mod counting;
mod fields;
mod filters;
mod groups;
mod hardware;
mod lifecycle;
mod optimizers;
mod recordings;
mod sampling;
mod spe;
mod test_pmu;
mod test_spe;

use serde_json::Value;

fn lines_of(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn list(json: &Value) -> &[Value] {
    json.as_array().map_or(&[], Vec::as_slice)
}

/// Sums the field at `pointer` over every row of a report.
fn total(report: &Value, pointer: &str) -> u64 {
    cgperf_tests::sum_where(report, "no such key", Value::Null, pointer)
}
