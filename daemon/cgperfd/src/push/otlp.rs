//! OTLP's profiles: a resource for each series, and one dictionary for the request.

use std::hash::Hash;
use std::sync::Arc;

use cgperf_profile::export::sample_types;
use cgperf_profile::{Frame, Row, Table, Value};
use hashbrown::HashMap;
use indexmap::IndexSet;
use prost::Message;

use super::messages::otlp::*;
use super::series::{Origin, Part};
use crate::query::PROCESS_CPU;

/// Its first entry is the zero value, as OTLP wants of every table.
struct Interned<T>(IndexSet<T, foldhash::fast::RandomState>);

impl<T: Default + Hash + Eq> Default for Interned<T> {
    fn default() -> Self {
        Self([T::default()].into_iter().collect())
    }
}

impl<T: Hash + Eq> Interned<T> {
    fn index(&mut self, item: impl Into<T>) -> i32 {
        self.0.insert_full(item.into()).0 as i32
    }
}

#[derive(Default)]
struct Tables {
    strings: Interned<String>,
    attributes: Interned<Attribute>,
    mappings: Interned<Mapping>,
    functions: Interned<Function>,
    /// Each with its mapping, address and function.
    locations: Interned<(i32, u64, i32)>,
    stacks: Interned<Stack>,
    location_of_frame: HashMap<Arc<Frame>, i32>,
}

fn text(value: &str) -> Option<AnyValue> {
    Some(AnyValue { string_value: Some(value.into()) })
}

/// A period of which every row's time is a whole number. That is `mean`, unless the rate changed
/// within the window.
fn common_period(table: &Table, mean: u64) -> u64 {
    let mut divisor = mean;
    for row in &table.rows {
        let mut rest = row.own.weight(Some(0));
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
    }
    divisor.max(1)
}

impl Tables {
    fn location(&mut self, frame: &Arc<Frame>) -> i32 {
        if let Some(&known) = self.location_of_frame.get(frame) {
            return known;
        }
        let build_id = frame.dso.build_id.iter().map(|id| {
            self.attributes.index(Attribute {
                key_strindex: self.strings.index("process.executable.build_id.gnu"),
                value: text(id),
            })
        });
        let mapping = Mapping {
            attribute_indices: build_id.collect(),
            filename_strindex: self.strings.index(&*frame.dso.path),
        };
        let function =
            self.functions.index(Function { name_strindex: self.strings.index(&*frame.name) });
        let location = self.locations.index((self.mappings.index(mapping), frame.offset, function));
        self.location_of_frame.insert(frame.clone(), location);
        location
    }

    fn stack(&mut self, row: &Row) -> i32 {
        let frames = if let [Value::Stack(stack)] = &row.cells[..] { stack.frames() } else { &[] };
        let location_indices = frames.iter().map(|frame| self.location(frame)).collect();
        self.stacks.index(Stack { location_indices })
    }

    fn value_type(&mut self, name: &str, unit: &str) -> Option<ValueType> {
        Some(ValueType {
            type_strindex: self.strings.index(name),
            unit_strindex: self.strings.index(unit),
        })
    }

    /// One for each event, since a profile has one sample type.
    fn profiles(
        &mut self,
        origin: &Origin<'_>,
        Part { table, start, .. }: &Part<'_>,
    ) -> Vec<Profile> {
        let (sum, mut profiles) = (table.sum(), Vec::new());
        for (event, (name, unit)) in sample_types(&table.events).into_iter().enumerate() {
            let total = sum.weight(Some(event));
            if total == 0 {
                continue;
            }
            let period_type = self.value_type(&name, unit);
            let mean_period = total.checked_div(sum.samples).unwrap_or(1);
            // Pyroscope files only this under process_cpu, and multiplies it by the period.
            let (sample_type, period, divisor) = if event == 0 && origin.name == PROCESS_CPU {
                let period = common_period(table, mean_period);
                (self.value_type("samples", "count"), period, period)
            } else {
                (period_type, mean_period, 1)
            };
            let mut samples = Vec::new();
            for row in table.rows.iter().filter(|row| row.own.weight(Some(event)) > 0) {
                let value = row.own.weight(Some(event)) / divisor;
                samples.push(Sample { stack_index: self.stack(row), values: vec![value as i64] });
            }
            profiles.push(Profile {
                samples,
                sample_type,
                period_type,
                period: period as i64,
                time_unix_nano: start.nanoseconds(),
                duration_nano: origin.window.span.length().as_nanos() as u64,
            });
        }
        profiles
    }

    fn into_dictionary(self) -> Dictionary {
        let location = |(mapping_index, address, function_index)| Location {
            mapping_index,
            address,
            lines: (function_index > 0).then_some(Line { function_index }).into_iter().collect(),
        };
        Dictionary {
            mapping_table: self.mappings.0.into_iter().collect(),
            location_table: self.locations.0.into_iter().map(location).collect(),
            function_table: self.functions.0.into_iter().collect(),
            link_table: vec![Link { trace_id: vec![0; 16], span_id: vec![0; 8] }],
            string_table: self.strings.0.into_iter().collect(),
            attribute_table: self.attributes.0.into_iter().collect(),
            stack_table: self.stacks.0.into_iter().collect(),
        }
    }
}

fn attribute((label, value): (&String, &String)) -> KeyValue {
    let key = match label.as_str() {
        "service_name" => "service.name",
        "host" => "host.name",
        "container" => "container.name",
        "image" => "container.image.name",
        "pod" => "k8s.pod.name",
        "namespace" => "k8s.namespace.name",
        other => other,
    };
    KeyValue { key: key.into(), value: text(value) }
}

pub fn encode(origin: &Origin<'_>, series: &[Part<'_>]) -> Vec<u8> {
    let mut tables = Tables::default();
    let session = KeyValue { key: "cgperf.session".into(), value: text(origin.session) };
    // The dashboards select by it, whatever the protocol.
    let host = KeyValue { key: "host".into(), value: text(origin.host) };
    let resource = |part: &Part<'_>| ResourceProfiles {
        resource: Some(Resource {
            attributes: part
                .labels
                .iter()
                .map(attribute)
                .chain([session.clone(), host.clone()])
                .collect(),
        }),
        scope_profiles: vec![ScopeProfiles {
            scope: Some(Scope { name: "cgperf".into(), version: env!("CARGO_PKG_VERSION").into() }),
            profiles: tables.profiles(origin, part),
        }],
    };
    ExportRequest {
        resource_profiles: series.iter().map(resource).collect(),
        dictionary: Some(tables.into_dictionary()),
    }
    .encode_to_vec()
}
