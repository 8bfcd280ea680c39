//! A comparison, as text and as JSON.

use cgperf_profile::{Change, Comparison, Counts, Key, printable};
use cgperf_proto as api;
use serde_json::{Map, Value as Json, json};

use super::rows::{cell_text, sums_json, value_json};
use super::{Grid, count};

const NOISE_MARK: &str = "~";

fn is_time(comparison: &Comparison, weight: Option<usize>) -> bool {
    weight.and_then(|event| comparison.heading.events.get(event)).is_some_and(|event| event.is_time)
}

fn rise_text(rise: f64, is_time: bool) -> String {
    match rise.abs() {
        _ if is_time => format!("{:+.2}ms", rise / 1e6),
        size if size < 100.0 => format!("{rise:+.2}"),
        size => format!("{}{}", if rise < 0.0 { '-' } else { '+' }, count(size.round() as u64)),
    }
}

pub fn grid(comparison: &Comparison, weight: Option<usize>, limit: usize) -> Grid {
    let table = &comparison.heading;
    let line = |Change { counts, shares, rates, is_noise, .. }: &Change, cells: Vec<String>| {
        let ratios = table
            .ratios
            .iter()
            .flat_map(|ratio| counts.each_ref().map(|side| super::ratio(ratio, side)));
        let mark = if *is_noise { NOISE_MARK } else { "" };
        let rise = format!("{mark}{}", rise_text(rates[1] - rates[0], is_time(comparison, weight)));
        let change = format!("{:+.2}%", 100.0 * (shares[1] - shares[0]));
        shares
            .map(|share| format!("{:.2}%", 100.0 * share))
            .into_iter()
            .chain([change, rise])
            .chain(ratios)
            .chain(cells)
            .collect::<Vec<_>>()
    };
    let row = |change: &Change| {
        line(
            change,
            table
                .keys
                .iter()
                .zip(&change.cells)
                .map(|(key, value)| cell_text(key, value))
                .collect(),
        )
    };
    let mut rows: Vec<_> = comparison.changes.iter().take(limit).map(row).collect();
    let sum = |counts, shares, rates| Change {
        cells: Vec::new(),
        counts,
        shares,
        rates,
        is_noise: false,
    };
    if let Some(rest @ [_, ..]) = comparison.changes.get(limit..) {
        let shares = [0, 1].map(|side| rest.iter().map(|change| change.shares[side]).sum());
        let rates = [0, 1].map(|side| rest.iter().map(|change| change.rates[side]).sum());
        let label = format!("({} more rows)", count(rest.len() as u64));
        rows.push(line(&sum(<[Counts; 2]>::default(), shares, rates), vec![label]));
    }
    if !table.ratios.is_empty() {
        rows.push(line(
            &sum(comparison.sums.clone(), [1.0; 2], comparison.rates),
            vec!["(all)".into()],
        ));
    }
    let ratios = table
        .ratios
        .iter()
        .flat_map(|ratio| ["A", "B"].map(|side| format!("{} {side}", ratio.name)));
    let heading: Vec<_> = ["A", "B", "change", "a second"]
        .map(String::from)
        .into_iter()
        .chain(ratios)
        .chain(table.keys.iter().map(Key::to_string))
        .collect();
    Grid { right_aligned: heading.len() - table.keys.len(), heading, rows }
}

/// Shares hide a change in the whole.
pub fn summary(comparison: &Comparison, weight: Option<usize>) -> String {
    let event = weight.and_then(|event| comparison.heading.events.get(event));
    let [a, b] = comparison.rates.map(|rate| match is_time(comparison, weight) {
        true => format!("{:.3} s", rate / 1e9),
        false => count(rate as u64),
    });
    let name = printable(event.map_or("samples", |event| &event.name));
    let mut text = format!("Shares are of {name}: {a} a second in A, and {b} in B.");
    if comparison.changes.iter().any(|change| change.is_noise) {
        text += &format!(" {NOISE_MARK} marks a change that is within sampling noise.");
    }
    text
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
                    .chain([
                        ("share".into(), json!(change.shares[side])),
                        ("rate".into(), json!(change.rates[side])),
                    ])
                    .collect(),
            );
        }
        row.insert("change".into(), json!(change.rise()));
        row.insert("rate_change".into(), json!(change.rise_of_rate()));
        row.insert("within_noise".into(), json!(change.is_noise));
        row
    };
    let [before, after] = [0, 1].map(|side| {
        let mut whole = Json::from(sums_json(table, &comparison.sums[side]));
        (whole["accounting"], whole["elapsed_ns"], whole["notes"]) = (
            json!(sessions[side].accounting),
            json!(sessions[side].elapsed_ns),
            json!(sessions[side].notes),
        );
        whole["rate"] = json!(comparison.rates[side]);
        if let [build] = &sessions[side].builds[..] {
            whole["build"] = json!(build);
        }
        whole
    });
    json!({"rows": comparison.changes.iter().map(row).collect::<Vec<_>>(), "before": before, "after": after})
}
