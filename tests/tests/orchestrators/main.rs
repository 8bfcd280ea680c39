//! The chart on a real Kubernetes, and the image under a real Docker. Each takes a machine's worth
//! of programs, so they are apart from the other tests.

mod docker;
mod kubernetes;

use std::collections::BTreeMap;

use serde_json::Value;

/// A session that counts each fault, in a config.
const FAULTS: &str = "events: page-faults, period: 1, call_graph: none, history: true";

/// The samples of a report's rows, by their values for these keys.
fn samples_by(report: &str, keys: &[&str]) -> BTreeMap<String, u64> {
    let report: Value = serde_json::from_str(report).unwrap();
    let mut sums = BTreeMap::new();
    for row in report["rows"].as_array().into_iter().flatten() {
        let values: Vec<_> = keys.iter().map(|key| row[key].as_str().unwrap_or("-")).collect();
        *sums.entry(values.join(" ")).or_default() += cgperf_tests::number(&row["samples"]);
    }
    sums
}

/// The value of the one series whose line has all these parts.
fn metric(metrics: &str, parts: &[&str]) -> Option<f64> {
    let mut series = metrics.lines().filter(|line| !line.starts_with('#'));
    series
        .find(|line| parts.iter().all(|part| line.contains(part)))?
        .rsplit(' ')
        .next()?
        .parse()
        .ok()
}

/// As `perfctl info` lists them.
fn capabilities(info: &Value) -> BTreeMap<String, bool> {
    let listed = info["capabilities"].as_array().unwrap().iter();
    listed.map(|it| (it["name"].as_str().unwrap().to_owned(), it["available"] == true)).collect()
}
