//! Requests, read by the rules of Pyroscope's ingestion.

use std::collections::BTreeMap;

use cgperf_history::{Column, Entry, Span, UnixMs, Window};
use cgperf_profile::export::pprof_messages::Profile;
use cgperf_profile::{Counts, Event, Key, Stack};
use prost::Message;

use super::messages::otlp::ExportRequest;
use super::messages::push::PushRequest;
use super::series::{Origin, requests};
use super::{otlp, pyroscope};

const PERIOD: u64 = 10_101_010;

/// One service, with a stack for each of these pairs of samples and nanoseconds.
fn window(stacks: impl IntoIterator<Item = (u64, u64)>) -> Window {
    let entry = |(number, (samples, time))| Entry {
        task: [(Key::SERVICE, "web".into())].into_iter().collect(),
        event: 0,
        stack: Stack::placeholder(&format!("f{number}")),
        leaf: Default::default(),
        slot: None,
        further_slots: 0,
        counts: Counts { samples, values: vec![time] },
    };
    Window {
        span: Span { start: UnixMs(1_800_000_000_000), end: UnixMs(1_800_000_010_000) },
        columns: vec![Column {
            event: Event { is_time: true, ..Event::counting("cpu-clock") },
            generic_name: "cpu-clock".into(),
        }],
        entries: stacks.into_iter().enumerate().map(entry).collect(),
        ..Window::default()
    }
}

fn origin<'a>(name: &str, window: &'a Window) -> Origin<'a> {
    Origin { host: "h", session: "s", name: name.into(), window }
}

/// The nanoseconds that Pyroscope files under `process_cpu`, by millisecond. The first profile wins.
fn process_cpu_over_otlp(origin: &Origin<'_>) -> BTreeMap<u64, Vec<i64>> {
    let mut kept = BTreeMap::new();
    for request in requests(origin, otlp::encode) {
        let request = ExportRequest::decode(&request[..]).unwrap();
        let strings = request.dictionary.unwrap().string_table;
        for profile in &request.resource_profiles[0].scope_profiles[0].profiles {
            let types = [profile.sample_type, profile.period_type].map(|it| {
                [it.unwrap().type_strindex, it.unwrap().unit_strindex]
                    .map(|at| &*strings[at as usize])
            });
            if types == [["samples", "count"], ["cpu", "nanoseconds"]] {
                let times = profile.samples.iter().map(|sample| sample.values[0] * profile.period);
                kept.entry(profile.time_unix_nano / 1_000_000).or_insert(times.collect());
            }
        }
    }
    kept
}

#[test]
fn a_window_too_large_for_one_request_is_kept_whole() {
    let window = window(vec![(1, PERIOD); 20_000]);
    let origin = origin("process_cpu", &window);
    let mut kept = BTreeMap::new();
    for request in requests(&origin, pyroscope::encode) {
        let series = PushRequest::decode(&request[..]).unwrap().series;
        let profile = Profile::decode(&series[0].samples[0].raw_profile[..]).unwrap();
        let time: i64 = profile.sample.iter().map(|sample| sample.value[1]).sum();
        kept.entry(profile.time_nanos / 1_000_000).or_insert(time);
    }
    assert_eq!((kept.len(), kept.values().sum::<i64>()), (4, 20_000 * PERIOD as i64));
    let kept = process_cpu_over_otlp(&origin);
    assert_eq!((kept.len(), kept.values().flatten().sum::<i64>()), (4, 20_000 * PERIOD as i64));
}

#[test]
fn only_the_always_on_session_is_process_cpu_and_its_time_is_exact_at_any_rate() {
    for stacks in [[(2, 2 * PERIOD), (4, 4 * PERIOD)], [(1, PERIOD), (3, 60_000_000)]] {
        let window = window(stacks);
        let kept: Vec<_> =
            process_cpu_over_otlp(&origin("process_cpu", &window)).into_values().collect();
        assert_eq!(kept, [stacks.map(|(_, time)| time as i64)]);
        assert!(process_cpu_over_otlp(&origin("another", &window)).is_empty());
    }
}
