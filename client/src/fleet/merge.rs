//! Several hosts' answers as one.

use std::collections::BTreeMap;

use cgperf_profile::{Detail, Key, Table, files_that_differ};
use cgperf_proto::{self as api, State};

use tonic::Code;

use crate::failure::Failure;

/// Where `host` was among the keys, which only the client knows.
#[derive(Clone, Copy)]
pub struct HostKey {
    place: Option<usize>,
    is_alone: bool,
}

impl HostKey {
    /// With the keys to ask the daemons for.
    pub fn take_from(by: &[String]) -> (Self, Vec<String>) {
        let mut keys: Vec<_> = by
            .iter()
            .flat_map(|list| list.split(','))
            .map(str::trim)
            .filter(|key| !key.is_empty())
            .map(String::from)
            .collect();
        let place = keys.iter().position(|key| key.eq_ignore_ascii_case(Key::HOST.as_ref()));
        keys.retain(|key| !key.eq_ignore_ascii_case(Key::HOST.as_ref()));
        let is_alone = place.is_some() && keys.is_empty();
        keys.extend(is_alone.then(|| Key::EVENT.to_string()));
        (Self { place, is_alone }, keys)
    }

    /// Percentiles and the like follow the keys that were asked for, and cannot be added up.
    pub fn for_tables(self, asked: &[String], tables: usize, keys: usize) -> Self {
        let is_described = tables > 1 && !asked.is_empty() && keys > asked.len();
        Self { place: self.place.or(is_described.then_some(0)), ..self }
    }

    pub fn add_to(self, mut table: Table, host: &str) -> Table {
        if self.is_alone {
            table.regroup(Vec::new(), |_| Some(Vec::new()));
        }
        if let Some(place) = self.place.map(|place| place.min(table.keys.len())) {
            table.keys.insert(place, Key::HOST);
            table.rows.iter_mut().for_each(|row| row.cells.insert(place, host.into()));
        }
        table
    }
}

/// A session's first window starts when it does, which differs from host to host.
fn align_times(table: &mut Table) {
    const WINDOW_MS: u64 = 10_000;
    let Some(place) = table.keys.iter().position(|key| *key == Key::TIME) else { return };
    for cell in table.rows.iter_mut().filter_map(|row| row.cells.get_mut(place)) {
        if let cgperf_profile::Value::Number(time) = cell {
            *time -= *time % WINDOW_MS;
        }
    }
}

/// Inlined calls can be left out on every side, but missing names cannot be made up.
pub fn notes_on_detail<'a>(
    tables: impl IntoIterator<Item = &'a Table>,
    without_inlines: &[String],
) -> Vec<String> {
    let stripped = files_that_differ(tables, Detail::Stripped);
    let note = |files: &[String], text: &str| {
        (!files.is_empty()).then(|| text.replace("FILES", &files.join(", ")))
    };
    let notes = [
        note(
            without_inlines,
            "Inlined calls count as their callers in FILES, since only some of the samples had \
             them.",
        ),
        note(
            &stripped,
            "Only some of the samples in FILES had symbols, so the same function can be in two \
             rows; compare those with --by dso.",
        ),
    ];
    notes.into_iter().flatten().collect()
}

/// Each session comes with what to call it.
pub fn note_on_unlike_cpus<'a>(
    sessions: impl IntoIterator<Item = (&'a str, &'a api::Session)>,
) -> Option<String> {
    let mut examples = BTreeMap::new();
    for (name, session) in sessions.into_iter().filter(|(_, it)| !it.cpu_model.is_empty()) {
        examples.entry(&session.cpu_model).or_insert(name);
    }
    let models: Vec<_> =
        examples.iter().map(|(model, name)| format!("{model} in {name}")).collect();
    (models.len() > 1).then(|| {
        format!(
            "These counts are from unlike CPUs ({}), where one name can be different events: `cache-misses` is of the \
             last level on Intel, L2 on AMD and L1 on Arm. Ratios that they work out differently are left out. Ask each kind by itself.",
            models.join("; ")
        )
    })
}

pub fn merge_tables(mut tables: Vec<Table>) -> Result<Table, Failure> {
    if tables.len() > 1 {
        tables.iter_mut().for_each(align_times);
    }
    if tables.windows(2).any(|pair| pair[0].keys != pair[1].keys) {
        return Err(Failure::new(
            Code::FailedPrecondition,
            "the hosts' sessions have different keys; choose some with --by",
        ));
    }
    let merge = |mut sum: Table, table| {
        sum.merge(table);
        sum.sort(None);
        sum
    };
    Ok(tables.into_iter().reduce(merge).unwrap_or_default())
}

fn add_memory(a: api::MemoryUse, b: api::MemoryUse) -> api::MemoryUse {
    let add = |(a, b): (api::MemoryReading, api::MemoryReading)| api::MemoryReading {
        unix_ns: a.unix_ns.max(b.unix_ns),
        anon_bytes: a.anon_bytes.saturating_add(b.anon_bytes),
        file_bytes: a.file_bytes.saturating_add(b.file_bytes),
    };
    let sum = |a: Option<u64>, b| a.into_iter().chain(b).reduce(u64::saturating_add);
    api::MemoryUse {
        first: a.first.zip(b.first).map(add),
        last: a.last.zip(b.last).map(add),
        pressure_some_ns: sum(a.pressure_some_ns, b.pressure_some_ns),
        pressure_full_ns: sum(a.pressure_full_ns, b.pressure_full_ns),
    }
}

pub fn merge_sessions(all: &[(String, api::Session)]) -> api::Session {
    let [(_, first), _, ..] = all else {
        return all.first().map(|(_, only)| only.clone()).unwrap_or_default();
    };
    let (mut accounting, mut notes, mut gaps) =
        (api::Accounting::default(), Vec::new(), Vec::new());
    for (host, session) in all {
        if let Some(more) = &session.accounting {
            accounting.add(more);
            accounting.streams.extend(&more.streams);
        }
        let is_common = |note: &&String| all.iter().all(|(_, other)| other.notes.contains(note));
        notes.extend(
            session
                .notes
                .iter()
                .filter(|note| std::ptr::eq(session, first) || !is_common(note))
                .map(
                    |note| if is_common(&note) { note.clone() } else { format!("{host}: {note}") },
                ),
        );
        gaps.extend(
            session
                .gaps
                .iter()
                .map(|gap| api::Gap { reason: format!("{host}: {}", gap.reason), ..gap.clone() }),
        );
    }
    notes.extend(note_on_unlike_cpus(all.iter().map(|(host, session)| (host.as_str(), session))));
    let sessions = || all.iter().map(|(_, session)| session);
    let (host, gravest) = all
        .iter()
        .max_by_key(|(_, session)| {
            (session.state() == State::Failed, session.state() == State::Running)
        })
        .unwrap_or(&all[0]);
    api::Session {
        state: gravest.state,
        reason: if gravest.state() == State::Failed {
            format!("{host}: {}", gravest.reason)
        } else {
            gravest.reason.clone()
        },
        start_unix_ns: sessions()
            .map(|it| it.start_unix_ns)
            .filter(|&start| start > 0)
            .min()
            .unwrap_or(0),
        elapsed_ns: sessions().map(|it| it.elapsed_ns).max().unwrap_or(0),
        accounting: Some(accounting),
        cpu: None,
        memory: sessions().filter_map(|it| it.memory).reduce(add_memory),
        builds: sessions().flat_map(|it| it.builds.clone()).collect(),
        notes,
        gaps,
        ..first.clone()
    }
}

#[cfg(test)]
mod tests {
    use cgperf_profile::{Counts, Event, Quotient, Ratio, Row};

    use super::*;

    #[test]
    fn a_merged_report_says_when_its_hardware_counts_are_from_unlike_cpus() {
        let notes = |models: [&str; 3]| {
            let host = |(index, model): (usize, &str)| {
                (
                    format!("web{index}"),
                    api::Session { cpu_model: model.into(), ..Default::default() },
                )
            };
            merge_sessions(&models.into_iter().enumerate().map(host).collect::<Vec<_>>()).notes
        };
        assert_eq!(notes(["Intel", "Intel", ""]), [""; 0]);
        assert!(
            notes(["Intel", "Intel", "AMD"])[0]
                .contains("unlike CPUs (AMD in web2; Intel in web0)")
        );
    }

    #[test]
    fn a_ratio_is_left_out_if_some_host_lacks_one_of_its_events() {
        let table = |events: &[&str]| Table {
            events: events.iter().map(|name| Event::counting(name)).collect(),
            ratios: (1..events.len())
                .map(|numerator| {
                    Ratio::quotient(
                        events[numerator],
                        Quotient { numerator, denominator: 0, scale: 1.0 },
                    )
                })
                .collect(),
            rows: vec![Row {
                cells: Vec::new(),
                own: Counts { samples: 1, values: vec![10; events.len()] },
                total: None,
            }],
            ..Table::default()
        };
        let whole = || table(&["cycles", "branches", "instructions"]);
        let merged = merge_tables(vec![
            Table::default(),
            whole(),
            table(&["cycles", "instructions"]),
            whole(),
        ])
        .unwrap();
        let ratios: Vec<_> =
            merged.ratios.iter().map(|ratio| (&*ratio.name, ratio.of(&merged.sum()))).collect();
        assert_eq!(ratios, [("instructions", Some(1.0))]);

        let unrelated = merge_tables(vec![table(&["cpu-clock"]), whole(), table(&["cpu-clock"])]);
        assert_eq!(unrelated.unwrap().ratios.len(), 2);
    }
}
