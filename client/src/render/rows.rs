//! A table's rows, as text and as JSON.

use cgperf_profile::{Counts, Event, Frame, Key, Row, Table, Value};
use cgperf_proto as api;
use serde_json::{Map, Value as Json, json};

use super::{Grid, count, seconds};

/// As perf marks them.
const IN_KERNEL: &str = "[k] ";
const INLINED: &str = " (inlined)";

/// Its rows count executions of branches or blocks, not samples.
pub fn is_of_branches(table: &Table) -> bool {
    table.keys.contains(&Key::BRANCH) || table.keys.contains(&Key::BLOCK)
}

/// As in perf, rows are ranked by the first event, since samples differ in what they stand for.
/// Cache lines are ranked by contention, where there is any.
pub fn default_weight(table: &Table) -> Option<usize> {
    let contended =
        table.events.iter().position(|event| *event.name == *"contended" && !event.is_secondary);
    contended
        .filter(|&event| table.sum().weight(Some(event)) > 0)
        .or((!is_of_branches(table)).then_some(0))
}

pub fn cell_text(key: &Key, value: &Value) -> String {
    let ends = |stack: &cgperf_profile::Stack| {
        stack.frames().iter().map(|frame| frame.place()).collect::<Vec<_>>()
    };
    match value {
        Value::Stack(stack) if *key == Key::BRANCH => ends(stack).join(" -> "),
        Value::Stack(stack) if *key == Key::BLOCK => ends(stack).join(" .. "),
        Value::Stack(stack) if *key == Key::LEAF => ends(stack).join(" in "),
        Value::Number(ms) if *key == Key::TIME => super::exact_time(*ms),
        other => other.to_string(),
    }
}

/// For a table by function and file: puts the file's name first, and marks the function with its kind.
pub fn mark_frames(table: &mut Table) {
    let place_of = |key: Key| table.keys.iter().position(|known| *known == key);
    let (Some(function), Some(file), kind) =
        (place_of(Key::FUNCTION), place_of(Key::DSO), place_of(Key::FRAME_KIND))
    else {
        return;
    };
    let others = (0..table.keys.len()).filter(|&place| place != file && Some(place) != kind);
    let places: Vec<_> = [file].into_iter().chain(others).collect();
    let keys = places.iter().map(|&place| table.keys[place].clone()).collect();
    table.regroup(keys, |mut cells| {
        let (name, path) = (cells[function].to_string(), cells[file].to_string());
        cells[function] = match kind.map(|place| cells[place].to_string()).as_deref() {
            Some("inlined") => format!("{name}{INLINED}"),
            kind if kind == Some("kernel") || path == "[kernel]" => format!("{IN_KERNEL}{name}"),
            _ => name,
        }
        .as_str()
        .into();
        cells[file] = path.rsplit('/').next().unwrap_or_default().into();
        Some(places.iter().map(|&place| cells[place].clone()).collect())
    });
}

/// The name that [`mark_frames`] was given.
pub fn unmarked(function: &str) -> &str {
    let function = function.strip_prefix(IN_KERNEL).unwrap_or(function);
    function.strip_suffix(INLINED).unwrap_or(function)
}

/// With only its first rows, and the number of the others.
pub fn limited(mut report: Json, limit: Option<usize>) -> Json {
    if let (Some(limit), Some(rows)) = (limit, report["rows"].as_array_mut()) {
        let omitted = rows.len().saturating_sub(limit);
        rows.truncate(limit);
        report["omitted_rows"] = omitted.into();
    }
    report
}

/// At most `limit` rows, and a last one that sums the rest.
pub fn grid(table: &Table, weight: Option<usize>, limit: usize) -> Grid {
    let (sum, of_branches) = (table.sum(), is_of_branches(table));
    let has_totals = table.rows.iter().any(|row| row.total.is_some());
    let has_samples = sum.samples > 0 || table.rows.is_empty();
    let is_shown = |&event: &usize| !table.events[event].is_secondary || weight == Some(event);
    let events: Vec<_> = (0..table.events.len()).filter(is_shown).collect();
    let share = |counts: &Counts| {
        format!("{:.2}%", 100.0 * counts.weight(weight) as f64 / sum.weight(weight).max(1) as f64)
    };
    let numbers = |own: &Counts, total: Option<&Counts>| {
        let shares = [
            Some(share(own)),
            has_totals.then(|| total.map_or(String::new(), share)),
            has_samples.then(|| count(own.samples)),
        ];
        let value = |&event: &usize| match (&table.events[event], own.weight(Some(event))) {
            (Event { is_time: true, .. }, ns) => seconds(ns),
            (Event { name, .. }, size) if **name == *Event::RETAINED => super::bytes(size),
            (_, number) => count(number),
        };
        let ratios = table.ratios.iter().map(|ratio| super::ratio(ratio, own));
        shares
            .into_iter()
            .flatten()
            .chain(events.iter().map(value))
            .chain(ratios)
            .collect::<Vec<_>>()
    };
    let line = |row: &Row| {
        let cells = table.keys.iter().zip(&row.cells).map(|(key, value)| cell_text(key, value));
        numbers(&row.own, row.total.as_ref()).into_iter().chain(cells).collect()
    };
    let mut rows: Vec<Vec<_>> = table.rows.iter().take(limit).map(line).collect();
    if let Some(rest @ [_, ..]) = table.rows.get(limit..) {
        let mut others = Counts::default();
        rest.iter().for_each(|row| others.add(row.own.samples, &row.own.values));
        rows.push(
            [numbers(&others, None), vec![format!("({} more rows)", count(rest.len() as u64))]]
                .concat(),
        );
    }
    let shares = [
        Some("self"),
        has_totals.then_some("total"),
        has_samples.then_some(if of_branches { "count" } else { "samples" }),
    ];
    let names = events
        .iter()
        .map(|&event| &*table.events[event].name)
        .chain(table.ratios.iter().map(|ratio| &*ratio.name));
    let heading: Vec<_> = shares
        .into_iter()
        .flatten()
        .chain(names)
        .chain(table.keys.iter().map(Key::as_ref))
        .map(String::from)
        .collect();
    Grid { right_aligned: heading.len() - table.keys.len(), heading, rows }
}

pub fn frame_json(frame: &Frame) -> Json {
    let mut json = json!({"function": *frame.name, "dso": *frame.dso.path, "offset": format!("{:#x}", frame.offset), "kernel": frame.is_kernel(), "kind": frame.kind.name()});
    frame.dso.build_id.iter().for_each(|id| json["build_id"] = (**id).into());
    if let Some(source) = frame.source.as_ref().filter(|source| source.line > 0) {
        (json["file"], json["line"]) = ((*source.file).into(), source.line.into());
    }
    if frame.inlined {
        json["inlined"] = true.into();
    }
    json
}

pub fn value_json(value: &Value) -> Option<Json> {
    Some(match value {
        Value::Absent => return None,
        Value::Number(number) => json!(number),
        Value::Signed(number) => json!(number),
        Value::Stack(stack) => stack.frames().iter().map(|frame| frame_json(frame)).collect(),
        Value::Text(_) | Value::Address(_) => value.to_string().into(),
    })
}

pub fn sums_json(table: &Table, counts: &Counts) -> Map<String, Json> {
    let values = table
        .events
        .iter()
        .zip(&counts.values)
        .map(|(event, value)| (event.name.to_string(), json!(value)));
    let ratios: Map<_, _> = table
        .ratios
        .iter()
        .filter_map(|ratio| Some((ratio.name.to_string(), json!(ratio.of(counts)?))))
        .collect();
    let mut sums = Map::from_iter([
        ("samples".into(), json!(counts.samples)),
        ("values".into(), Json::Object(values.collect())),
    ]);
    sums.extend((!ratios.is_empty()).then(|| ("ratios".into(), ratios.into())));
    sums
}

fn row_json(table: &Table, row: &Row) -> Json {
    let mut json = Map::new();
    for (key, value) in table.keys.iter().zip(&row.cells) {
        match value {
            Value::Stack(ends) if [Key::BRANCH, Key::BLOCK].contains(key) => {
                json.insert(key.to_string(), cell_text(key, value).into());
                json.extend(
                    ["from", "to"]
                        .map(String::from)
                        .into_iter()
                        .zip(ends.frames().iter().map(|frame| frame_json(frame))),
                );
                json.insert("count".into(), row.own.samples.into());
            }
            _ => json.extend(value_json(value).map(|value| (key.to_string(), value))),
        }
    }
    json.extend(sums_json(table, &row.own));
    json.extend(row.total.as_ref().map(|total| ("total".into(), sums_json(table, total).into())));
    json.into()
}

pub fn rows_json(table: &Table) -> Json {
    table.rows.iter().map(|row| row_json(table, row)).collect()
}

pub fn report_json(table: &Table, session: &api::Session) -> Json {
    let mut json = json!({"rows": rows_json(table), "accounting": session.accounting, "elapsed_ns": session.elapsed_ns, "notes": session.notes});
    if !session.units.is_empty() {
        json["units"] = json!(session.units);
    }
    session.cpu.iter().for_each(|cpu| json["cpu"] = json!(cpu));
    session.memory.iter().for_each(|memory| json["memory"] = json!(memory));
    (json["start_unix_ns"], json["gaps"]) = (session.start_unix_ns.into(), json!(session.gaps));
    json
}
