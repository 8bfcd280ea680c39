//! A comparison, as text and as JSON.

use cgperf_profile::{Change, Comparison, Counts, Key, printable};
use cgperf_proto as api;
use serde_json::{Map, Value as Json, json};

use super::rows::{cell_text, sums_json, value_json};
use super::{Grid, count};

pub fn grid(comparison: &Comparison, limit: usize) -> Grid {
    let table = &comparison.heading;
    let line = |counts: &[Counts; 2], shares: [f64; 2], cells: Vec<String>| {
        let ratios = table
            .ratios
            .iter()
            .flat_map(|ratio| counts.each_ref().map(|side| super::ratio(ratio, side)));
        let change = format!("{:+.2}%", 100.0 * (shares[1] - shares[0]));
        shares
            .map(|share| format!("{:.2}%", 100.0 * share))
            .into_iter()
            .chain([change])
            .chain(ratios)
            .chain(cells)
            .collect::<Vec<_>>()
    };
    let row = |change: &Change| {
        line(
            &change.counts,
            change.shares,
            table
                .keys
                .iter()
                .zip(&change.cells)
                .map(|(key, value)| cell_text(key, value))
                .collect(),
        )
    };
    let mut rows: Vec<_> = comparison.changes.iter().take(limit).map(row).collect();
    if let Some(rest @ [_, ..]) = comparison.changes.get(limit..) {
        let shares = [0, 1].map(|side| rest.iter().map(|change| change.shares[side]).sum());
        rows.push(line(
            &Default::default(),
            shares,
            vec![format!("({} more rows)", count(rest.len() as u64))],
        ));
    }
    rows.extend(
        (!table.ratios.is_empty()).then(|| line(&comparison.sums, [1.0; 2], vec!["(all)".into()])),
    );
    let ratios = table
        .ratios
        .iter()
        .flat_map(|ratio| ["A", "B"].map(|side| format!("{} {side}", ratio.name)));
    let heading: Vec<_> = ["A", "B", "change"]
        .map(String::from)
        .into_iter()
        .chain(ratios)
        .chain(table.keys.iter().map(Key::to_string))
        .collect();
    Grid { right_aligned: heading.len() - table.keys.len(), heading, rows }
}

/// Shares hide a change in the whole.
pub fn summary(
    comparison: &Comparison,
    weight: Option<usize>,
    sessions: [&api::Session; 2],
) -> String {
    let event = weight.and_then(|event| comparison.heading.events.get(event));
    let [a, b] = [0, 1].map(|side| {
        let rate =
            comparison.sums[side].weight(weight) as f64 / sessions[side].elapsed_ns.max(1) as f64;
        if event.is_some_and(|event| event.is_time) {
            format!("{rate:.3} s")
        } else {
            count((rate * 1e9) as u64)
        }
    });
    format!(
        "Shares are of {}: {a} a second in A, and {b} in B.",
        printable(event.map_or("samples", |event| &event.name))
    )
}

pub fn json(comparison: &Comparison, sessions: [&api::Session; 2]) -> Json {
    let table = &comparison.heading;
    let row = |change: &Change| {
        let mut row: Map<_, _> = table
            .keys
            .iter()
            .zip(&change.cells)
            .filter_map(|(key, value)| Some((key.to_string(), value_json(value)?)))
            .collect();
        for (side, name) in ["before", "after"].into_iter().enumerate() {
            row.insert(
                name.into(),
                sums_json(table, &change.counts[side])
                    .into_iter()
                    .chain([("share".into(), json!(change.shares[side]))])
                    .collect(),
            );
        }
        row.insert("change".into(), json!(change.rise()));
        row
    };
    let [before, after] = [0, 1].map(|side| {
        let mut whole = Json::from(sums_json(table, &comparison.sums[side]));
        (whole["accounting"], whole["elapsed_ns"], whole["notes"]) = (
            json!(sessions[side].accounting),
            json!(sessions[side].elapsed_ns),
            json!(sessions[side].notes),
        );
        whole
    });
    json!({"rows": comparison.changes.iter().map(row).collect::<Vec<_>>(), "before": before, "after": after})
}
