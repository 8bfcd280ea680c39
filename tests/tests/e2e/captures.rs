//! Recordings from real hardware, against what perf makes of them.

use std::collections::BTreeMap;

use cgperf_tests::{Rig, captures, number, sum_where};
use serde_json::{Value, json};

use crate::{list, total};

/// perf's versions differ in the modifiers that they show.
fn stem(event: &str) -> &str {
    event.split(':').next().unwrap()
}

pub fn tally<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, u64> {
    keys.fold(BTreeMap::new(), |mut counts, key| {
        *counts.entry(key).or_default() += 1;
        counts
    })
}

fn check_events(expected: &Value, report: &Value, session: &Value) {
    let lost = ["LOST", "LOST_SAMPLES"].map(|kind| expected["lost"][kind].as_u64().unwrap_or(0));
    assert_eq!(
        ["samples", "lost", "malformed"].map(|key| number(&session["accounting"][key])),
        [number(&expected["records"]["SAMPLE"]), lost[0] + lost[1], 0]
    );
    for (name, sums) in expected["events"].as_object().unwrap() {
        let ours = list(&session["events"])
            .iter()
            .map(|event| event.as_str().unwrap())
            .find(|event| stem(event) == stem(name))
            .unwrap();
        assert_eq!(
            total(report, &format!("/values/{}", ours.replace('/', "~1"))),
            number(&sums["period_sum"]),
            "{name}"
        );
        // perf counts a sample again for each member that rides on it.
        if expected["group_read"].is_null() {
            assert_eq!(
                sum_where(report, "event", ours, "/samples"),
                number(&sums["samples"]),
                "{name}"
            );
        }
    }
}

fn check_branches(expected: &Value, samples: &[Value], report: &Value) {
    let entries = || samples.iter().flat_map(|sample| list(&sample["branches"]));
    let count = |test: &dyn Fn(&&Value) -> bool| entries().filter(test).count() as u64;
    let pairs = tally(entries().map(|entry| (number(&entry["from"]), number(&entry["to"]))));
    let found = [
        ("entry_count", count(&|_| true)),
        ("zero_entry_count", pairs.get(&(0, 0)).copied().unwrap_or(0)),
        ("mispredicted_count", count(&|entry| entry["mispredicted"] == true)),
        ("predicted_count", count(&|entry| entry["mispredicted"] == false)),
        ("cycles_sum", entries().filter_map(|entry| entry["cycles"].as_u64()).sum()),
        ("distinct_pairs", pairs.len() as u64),
    ];
    found.iter().for_each(|(key, value)| assert_eq!(*value, number(&expected[key]), "{key}"));
    list(&expected["top_pairs"]).iter().for_each(|pair| {
        assert_eq!(pairs[&(number(&pair["from"]), number(&pair["to"]))], number(&pair["count"]))
    });
    assert_eq!(
        json!(tally(entries().filter_map(|entry| Some(entry["type"].as_str()?.to_uppercase())))),
        expected["types"]
    );
    let spelt = |kind| {
        if kind == "non_speculative" {
            "NON_SPEC_CORRECT_PATH".into()
        } else {
            format!("SPEC_{}", str::to_uppercase(kind))
        }
    };
    assert_eq!(
        json!(tally(entries().filter_map(|entry| entry["speculation"].as_str().map(spelt)))),
        expected["speculation"]
    );
    // perf makes rows of branches on the wrong path too, which never ran.
    let on_wrong_path = expected["speculation"]["SPEC_WRONG_PATH"].as_u64().unwrap_or(0);
    let wrongly_missed =
        count(&|entry| entry["speculation"] == "wrong_path" && entry["mispredicted"] == true);
    assert_eq!(total(report, "/count"), found[0].1 - found[1].1 - on_wrong_path);
    assert_eq!(total(report, "/values/mispredicted"), found[2].1 - wrongly_missed);
    if !expected["counter_words"].is_null() {
        let word = |entry: &Value| {
            entry["counters"]
                .as_object()
                .unwrap()
                .values()
                .zip(0..)
                .map(|(count, slot)| number(count) << (2 * slot))
                .sum::<u64>()
        };
        assert_eq!(
            json!(tally(entries().map(|entry| format!("{:#x}", word(entry))))),
            expected["counter_words"]
        );
    }
}

fn check_memory(expected: &Value, samples: &[Value], report: &Value) {
    let weights = samples.iter().map(|sample| sample["weight"].as_u64());
    assert_eq!(weights.sum::<Option<u64>>(), expected["weight_sum"].as_u64());
    for (raw, facts) in expected["data_src"].as_object().unwrap() {
        let matching: Vec<_> = samples
            .iter()
            .map(|sample| &sample["data_src"])
            .filter(|source| source["raw"] == **raw)
            .collect();
        assert_eq!(matching.len() as u64, number(&facts["count"]));
        let word =
            |key: &str| matching[0][key].as_str().unwrap().to_uppercase().replace("NA", "N/A");
        cgperf_tests::assert_mentions(
            facts["decoded"].as_str().unwrap(),
            &[&format!("|OP {}|LVL {}", word("op"), word("lvl"))],
        );
        assert!(
            sum_where(report, "mem_lvl", matching[0]["lvl"].clone(), "/samples")
                >= matching.len() as u64
        );
    }
}

/// The stream is in time order, and these are in the file's.
fn check_first_sample(expected: &Value, samples: &[Value]) {
    let agrees = |sample: &&Value| {
        let same = |key: &str| sample[key].is_null() || sample[key] == expected[key];
        let ends = list(&sample["branches"]).iter().map(|entry| [&entry["from"], &entry["to"]]);
        ["time", "ip", "pid", "tid", "cpu", "addr", "period"].into_iter().all(same)
            && ends.eq(list(&expected["branches"]).iter().map(|entry| [&entry[0], &entry[1]]))
    };
    assert!(
        samples.iter().any(|sample| agrees(&sample) && sample["ip"] == expected["ip"]),
        "no sample is {expected}"
    );
}

#[test]
fn every_capture_without_spe_gives_perfs_answers() {
    let (Some(rig), Some(directory)) = (Rig::with_config("symbol_roots: []"), captures()) else {
        return;
    };
    let names = std::fs::read_dir(&directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> = names
        .filter_map(|name| Some(name.strip_suffix(".data")?.to_owned()))
        .filter(|name| !name.contains("spe-"))
        .collect();
    assert!(names.len() >= 27);
    for name in names {
        println!("{name}");
        let expected: Value = serde_json::from_slice(
            &std::fs::read(directory.join(format!("{name}.expected.json"))).unwrap(),
        )
        .unwrap();
        let session =
            rig.json(&format!("import {}/{name}.data --name {name}", directory.display()));
        let (samples, by) = (rig.json_lines(&format!("stream {name}")), |key| {
            rig.json(&format!("report {name} --by {key}"))
        });
        assert_eq!(
            (samples.len() as u64, &session["reason"]),
            (number(&expected["records"]["SAMPLE"]), &"it was imported".into())
        );
        check_events(&expected, &by("event"), &session);
        list(&expected["first_samples"])
            .iter()
            .for_each(|first| check_first_sample(first, &samples));
        expected.get("branch").inspect(|branch| check_branches(branch, &samples, &by("branch")));
        expected.get("memory").inspect(|memory| check_memory(memory, &samples, &by("mem_lvl")));
        if let Some(stacks) = expected.get("user_stack") {
            let copied = samples
                .iter()
                .map(|sample| sample["user_stack"].as_str().unwrap().len() as u64 / 2);
            assert_eq!(copied.sum::<u64>(), number(&stacks["size_sum"]));
        }
        // What we write, we must read back the same.
        rig.run(&format!("report {name} -o again.data"));
        assert_eq!(rig.json_lines(&format!("stream {}", rig.run("import again.data"))), samples);
    }
}
