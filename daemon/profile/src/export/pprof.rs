//! pprof's `perftools.profiles.Profile`.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use indexmap::IndexSet;
use prost::Message;

use self::pprof_messages::{Function, Label, Line, Location, Mapping, Profile, Sample, ValueType};
use crate::{Dso, Frame, Hasher, Table, Value};

pub mod pprof_messages {
    include!(concat!(env!("OUT_DIR"), "/google.v1.rs"));
}

pub struct PprofOptions<'a> {
    /// The event that viewers show first, or without one the samples.
    pub weight: Option<usize>,
    pub start: SystemTime,
    pub duration: Duration,
    pub comments: &'a [String],
}

#[derive(Default)]
struct Strings(IndexSet<String, Hasher>);

impl Strings {
    fn index(&mut self, text: &str) -> i64 {
        self.0.get_index_of(text).unwrap_or_else(|| self.0.insert_full(text.to_owned()).0) as i64
    }
}

/// Ids run 1, 2, 3 in table order, which Parca requires.
fn id_in<T: std::hash::Hash + Eq>(table: &mut IndexSet<T, Hasher>, item: T) -> u64 {
    table.insert_full(item).0 as u64 + 1
}

/// A name and a unit for each. Viewers and compilers know CPU time as `cpu`, and Pyroscope refuses a dash.
pub fn sample_types(events: &[crate::Event]) -> Vec<(String, &'static str)> {
    let first_clock = events.iter().position(|event| event.is_time && !event.is_waiting());
    let name = |index, event: &crate::Event| {
        if Some(index) == first_clock { "cpu".to_owned() } else { event.identifier() }
    };
    events.iter().enumerate().map(|(index, event)| (name(index, event), event.unit())).collect()
}

pub fn pprof(table: &Table, options: &PprofOptions<'_>, out: impl Write) -> io::Result<()> {
    let mut gzip = flate2::write::GzEncoder::new(out, flate2::Compression::default());
    gzip.write_all(&pprof_message(table, options).encode_to_vec())?;
    gzip.finish().map(drop)
}

/// Keys other than `stack` become labels. Addresses are file offsets, in mappings that start at 0.
pub fn pprof_message(table: &Table, options: &PprofOptions<'_>) -> Profile {
    let mut strings = Strings::default();
    strings.index("");
    let mut profile = Profile::default();

    let events = sample_types(&table.events);
    for (name, unit) in [("samples".to_owned(), "count")].into_iter().chain(events) {
        profile
            .sample_type
            .push(ValueType { r#type: strings.index(&name), unit: strings.index(unit) });
    }
    let sum = table.sum();
    profile.period_type = profile.sample_type.get(1).copied();
    profile.period = sum.weight(Some(0)).checked_div(sum.samples).unwrap_or(0) as i64;
    profile.default_sample_type = profile
        .sample_type
        .get(options.weight.map_or(0, |event| event + 1))
        .map_or(0, |shown| shown.r#type);

    let mut frames = IndexSet::<&[Arc<Frame>], Hasher>::default();
    for row in &table.rows {
        let value =
            [row.own.samples].iter().chain(&row.own.values).map(|&value| value as i64).collect();
        let mut sample = Sample { value, ..Sample::default() };
        for (key, cell) in table.keys.iter().zip(&row.cells) {
            match cell {
                Value::Absent => {}
                Value::Stack(stack) => {
                    sample.location_id = stack
                        .frames()
                        .split_inclusive(|frame| !frame.inlined)
                        .map(|place| id_in(&mut frames, place))
                        .collect()
                }
                other => sample.label.push(Label {
                    key: strings.index(key.as_ref()),
                    str: strings.index(&other.to_string()),
                }),
            }
        }
        profile.sample.push(sample);
    }

    // The first mapping is taken for the main program.
    let programs = frames
        .iter()
        .map(|place| &place[0].dso)
        .filter(|dso| dso.path.starts_with('/') && !dso.file_name().contains(".so"));
    let mut dsos: IndexSet<&Dso, Hasher> = programs.take(1).collect();
    let mut names = IndexSet::<(&str, &str, u32), Hasher>::default();
    for (id, place) in (1..).zip(&frames) {
        let lines = place.iter().map(|frame| {
            let (file, start, line) = (frame.source.as_ref())
                .map_or(("", 0, 0), |at| (&at.file, at.function_line, at.line));
            Line { function_id: id_in(&mut names, (&frame.name, file, start)), line: line.into() }
        });
        let (line, frame) = (lines.collect(), &place[0]);
        profile.location.push(Location {
            id,
            mapping_id: id_in(&mut dsos, &frame.dso),
            address: frame.offset,
            line,
        });
    }
    for (id, dso) in (1..).zip(dsos) {
        let (filename, build_id) =
            (strings.index(&dso.path), strings.index(dso.build_id.as_deref().unwrap_or_default()));
        profile.mapping.push(Mapping {
            id,
            memory_limit: 1 << 47,
            filename,
            build_id,
            has_functions: true,
        });
    }
    profile.function = (1..)
        .zip(names)
        .map(|(id, (name, file, start))| {
            let (name, filename) = (strings.index(name), strings.index(file));
            Function { id, name, filename, start_line: start.into() }
        })
        .collect();
    profile.comment = options.comments.iter().map(|comment| strings.index(comment)).collect();
    profile.time_nanos =
        options.start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as i64;
    profile.duration_nanos = options.duration.as_nanos() as i64;
    profile.string_table = strings.0.into_iter().collect();
    profile
}
