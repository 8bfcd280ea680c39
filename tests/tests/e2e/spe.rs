//! SPE recordings, and memory reports.

use std::path::Path;

use cgperf_tests::{
    Rig, Scratch, SpeAccess, address_of, assert_mentions, binary, captures, number, output_of,
    spe_recording, sum_where, tool,
};
use serde_json::{Value, json};

use crate::captures::tally;
use crate::{list, total};

fn in_perfs_words(event: &str) -> String {
    let renamed = [
        ("tlb_walk", "tlb_refill"),
        ("mispredicted", "mispred"),
        ("llc_miss", "llc_refill"),
        ("partial_predicate", "sve_partial_pred"),
        ("empty_predicate", "sve_empty_pred"),
    ];
    renamed
        .iter()
        .find(|(ours, _)| *ours == event)
        .map_or(event, |(_, theirs)| theirs)
        .to_uppercase()
        .replace('_', "-")
}

/// As perf's dump words an operation.
fn operation(spe: &Value) -> Option<String> {
    let has = |name: &str| list(&spe["subclass"]).contains(&name.into());
    let class = match spe["operation"].as_str()? {
        "load" => "LD",
        "store" => "ST",
        "branch" => "B",
        _ if has("sve") => "SVE-OTHER",
        _ => {
            return Some(
                if has("conditional") { "OTHER COND-SELECT" } else { "OTHER INSN-OTHER" }.into(),
            );
        }
    };
    let vector = format!(
        "{}EVLEN {}",
        if class.len() == 2 { "SVE-SME-REG " } else { "" },
        spe["vector_bits"]
    );
    let words = [
        ("conditional", "COND"),
        ("indirect", "IND"),
        ("general", "GP-REG"),
        ("simd", "SIMD-FP"),
        ("unspecified", "UNSPEC-REG"),
        ("atomic", "AT"),
        ("exclusive", "EXCL"),
        ("acquire_release", "AR"),
        ("sve", &vector),
        ("fp", "FP"),
        ("predicated", "PRED"),
        ("gather_scatter", "SG"),
    ];
    Some(
        [class]
            .into_iter()
            .chain(words.iter().filter(|(name, _)| has(name)).map(|(_, word)| *word))
            .collect::<Vec<_>>()
            .join(" "),
    )
}

fn check(rig: &Rig, name: &str, expected: &Value, samples: &[Value]) {
    let (spe, by) = (
        || samples.iter().map(|sample| &sample["spe"]),
        |keys| rig.json(&format!("report {name} --by {keys}")),
    );
    let sum = |part: &str| spe().filter_map(|spe| spe["latency"][part].as_u64()).sum::<u64>();
    let of_level = |sample: &Value| match sample["data_src"]["lvl"].as_str().unwrap() {
        "remote na" => "N/A".to_owned(),
        level => format!("{} hit", level.to_uppercase()),
    };
    let histogram = by("spe_event");
    let with_events = list(&histogram["rows"]).iter().filter(|row| row["spe_event"] != "none");
    let found = json!({
        "record_count": samples.len(),
        "event_bits": with_events.map(|row| (in_perfs_words(row["spe_event"].as_str().unwrap()), row["samples"].clone())).collect::<serde_json::Map<_, _>>(),
        "ops": tally(spe().filter_map(operation)),
        "op_classes": tally(spe().filter_map(|spe| Some(operation(spe)?.split(' ').next()?.to_owned()))),
        "data_sources": tally(spe().filter_map(|spe| spe["source"].as_u64())),
        "total_latency_sum": sum("total"),
        "issue_latency_sum": sum("issue"),
        "translation_latency_sum": sum("translation"),
        "by_tid": tally(samples.iter().filter_map(|sample| sample["tid"].as_u64())),
        "loads_by_level": tally(samples.iter().filter(|sample| sample["spe"]["operation"] == "load").map(of_level)),
    });
    for (key, value) in
        found.as_object().unwrap().iter().filter(|(key, _)| expected.get(key).is_some())
    {
        assert_eq!(*value, expected[key], "{name}: {key}");
    }
    assert_eq!(
        json!(tally(
            spe()
                .flat_map(|spe| list(&spe["events"]))
                .map(|event| in_perfs_words(event.as_str().unwrap()))
        )),
        expected["event_bits"]
    );
    assert_eq!(total(&by("spe_op"), "/values/latency"), sum("total"));
    let packets = |kind: &str| expected["packets"][kind].as_u64().unwrap_or(0);
    let cut_short = !list(&expected["unterminated_packets"]).is_empty();
    assert_eq!(
        [&histogram["accounting"]["aux_unknown_packets"], &histogram["accounting"]["aux_partial"]],
        [packets("Bad"), cut_short.into()]
    );
    if !cut_short {
        let with =
            |pointer| samples.iter().filter_map(|sample| sample.pointer(pointer)).count() as u64;
        assert_eq!(
            ["/ip", "/addr", "/phys_addr", "/spe/target"].map(with),
            ["PC", "VA", "PA", "TGT"].map(packets)
        );
    }
    let accesses = samples.iter().filter(|sample| !sample["data_src"].is_null());
    for (ours, theirs) in accesses.zip(list(&expected["first_memory_samples"])) {
        ["tid", "time", "ip", "addr", "phys_addr", "weight"]
            .iter()
            .for_each(|key| assert_eq!(ours[key], theirs[key], "{key} of {theirs}"));
        assert_eq!(ours["data_src"]["raw"], theirs["data_src"]);
    }
}

/// The same file, with each AUXTRACE record made into many that are cut anywhere.
fn cut_at_random(file: &[u8], mut seed: u64) -> Vec<u8> {
    let word = |at: usize| u64::from_le_bytes(file[at..at + 8].try_into().unwrap()) as usize;
    let (start, end) = (word(40), word(40) + word(48));
    let (mut at, mut out) = (start, file[..start].to_vec());
    while at < end {
        let (record, is_trace) = (&file[at..][..word(at) >> 48], word(at) as u32 == 71);
        let (mut trace, mut position) = if is_trace {
            (&file[at + record.len()..][..word(at + 8)], word(at + 16))
        } else {
            (&[][..], 0)
        };
        at += record.len() + trace.len();
        out.extend(record.iter().filter(|_| !is_trace));
        while !trace.is_empty() {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let part = trace.split_off(..trace.len().min(1 + (seed >> 58) as usize)).unwrap();
            out.extend(
                [
                    &record[..8],
                    &part.len().to_le_bytes(),
                    &position.to_le_bytes(),
                    &record[24..],
                    part,
                ]
                .concat(),
            );
            position += part.len();
        }
    }
    // The features' table says where each of them is.
    let (growth, features) = (
        out.len() - end,
        (72..104).step_by(8).map(|at| word(at).count_ones() as usize).sum::<usize>(),
    );
    out[48..56].copy_from_slice(&(word(48) + growth).to_le_bytes());
    (end..).step_by(16).take(features).for_each(|at| {
        out.extend([word(at) + growth, word(at + 8)].map(usize::to_le_bytes).concat())
    });
    [&out, &file[end + 16 * features..]].concat()
}

fn expected(directory: &Path, name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(directory.join(format!("{name}.expected.json"))).unwrap())
        .unwrap()
}

#[test]
fn every_spe_capture_gives_perfs_answers_however_it_is_cut() {
    let (Some(rig), Some(directory)) = (Rig::with_config("symbol_roots: []"), captures()) else {
        return;
    };
    for (name, seed) in
        ["spe-end-packet", "spe-load-pa", "spe-mixed", "testpmu-spe-context", "testpmu-spe-switch"]
            .into_iter()
            .zip(1..)
    {
        let file = std::fs::read(directory.join(format!("{name}.data"))).unwrap();
        for bytes in [cut_at_random(&file, seed), file] {
            std::fs::write(rig.file("in.data"), bytes).unwrap();
            rig.run("import in.data --name s");
            let samples = rig.json_lines("stream s");
            check(&rig, "s", &expected(&directory, name)["spe"], &samples);
            rig.run("report s -o again.data");
            assert!(rig.json_lines(&format!("stream {}", rig.run("import again.data"))) == samples);
            rig.run("rm s");
        }
    }
}

#[test]
fn events_filter_and_weight_reports_and_reach_the_metrics() {
    let (Some(rig), Some(directory), Some(mut promtool)) =
        (Rig::start(), captures(), tool("promtool"))
    else {
        return;
    };
    let (file, spe) = (
        directory.join("testpmu-spe-switch.data"),
        expected(&directory, "testpmu-spe-switch")["spe"].take(),
    );
    rig.run(&format!("import {} --name s", file.display()));
    let filters = [
        ("spe_event == Alignment", "/event_bits/ALIGNMENT"),
        ("spe_op == load, spe_op == atomic", "/ops/LD AT"),
        ("mem_lvl == ram", "/loads_by_level/RAM hit"),
    ];
    for (filter, answer) in filters {
        assert_eq!(
            rig.json_lines(&format!("stream s --filter '{filter}'")).len() as u64,
            number(spe.pointer(answer).unwrap())
        );
    }
    let folded = rig.run("report s --format folded --weight-by not_taken");
    assert_eq!(
        folded
            .lines()
            .map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap())
            .sum::<u64>(),
        number(&spe["event_bits"]["NOT-TAKEN"])
    );
    // 8,197 of 8,628 records retired, and 2,875 were loads.
    assert_mentions(
        &rig.run("report s"),
        &["95.00%", "retired", "33.32%", "load", "empty_predicate"],
    );
    assert_eq!(
        sum_where(&rig.json("report s"), "spe_event", "exception_gen", "/samples"),
        number(&spe["event_bits"]["EXCEPTION-GEN"])
    );
    let metrics = rig.get("/metrics").1;
    assert_mentions(
        &metrics,
        &[
            &format!("spe_event=\"tlb_walk\"}} {}\n", spe["event_bits"]["TLB-REFILL"]),
            &format!("session=\"s\"}} {}\n", spe["total_latency_sum"]),
        ],
    );
    std::fs::write(rig.file("metrics"), metrics).unwrap();
    output_of(
        promtool
            .args(["check", "metrics"])
            .stdin(std::fs::File::open(rig.file("metrics")).unwrap()),
    );
}

#[test]
fn packed_counters_are_flagged_and_padded_ones_are_not() {
    const L1: u64 = 0;
    const PEER: u64 = 9;
    let (Some(rig), Some(table), Some(ip)) =
        (Rig::start(), address_of("known_table"), address_of("touch"))
    else {
        return;
    };
    // Each thread loads and stores a counter of its own: two in one line, and two in a line each.
    let counters = [(1, 0, PEER), (2, 8, PEER), (1, 128, L1), (2, 192, L1)];
    let turn = |latency| {
        counters.into_iter().flat_map(move |(tid, offset, source)| {
            [Some(source), None].map(|source| SpeAccess {
                tid,
                ip,
                address: table + offset,
                source,
                latency,
            })
        })
    };
    std::fs::write(
        rig.file("in.data"),
        spe_recording(&(1..=100).flat_map(turn).collect::<Vec<_>>()).unwrap(),
    )
    .unwrap();
    rig.run("import in.data --name s");

    let report = rig.json("report s --by cacheline,data_symbol");
    let facts = |row: &Value| {
        json!([
            row["data_symbol"],
            row["threads"],
            row["sharing"],
            row["offsets"],
            row["values"]["contended"],
            row["values"]["stores"]
        ])
    };
    let padded = json!(["known_table", 1, "none", "0x0", 0, 100]);
    assert_eq!(
        list(&report["rows"]).iter().map(facts).collect::<Vec<_>>(),
        [json!(["known_table", 2, "false sharing", "0x0 0x8", 200, 200]), padded.clone(), padded]
    );
    let line = output_of(
        tool("addr2line").unwrap().arg("-e").arg(binary("workload")).arg(format!("{ip:#x}")),
    );
    assert_eq!(
        [&report["rows"][0]["code"], &rig.json("report s --by line")["rows"][0]["line"]],
        [line.trim(); 2]
    );

    let levels = rig.json("report s --by mem_lvl");
    let second = list(&levels["rows"]).iter().find(|row| row["mem_lvl"] == "l2").unwrap();
    assert_eq!(
        json!([
            second["p50"],
            second["p90"],
            second["p99"],
            second["max"],
            second["ratios"]["avg_latency"]
        ]),
        json!([50, 90, 99, 100, 50.5])
    );
}

#[test]
fn pebs_gets_the_same_reports() {
    let (Some(rig), Some(directory)) = (Rig::with_config("symbol_roots: []"), captures()) else {
        return;
    };
    rig.run(&format!("import {}/pebs-load-latency.data --name s", directory.display()));
    let (memory, levels) = (
        expected(&directory, "pebs-load-latency")["memory"].take(),
        rig.json("report s --by mem_lvl"),
    );
    assert!(list(&levels["rows"]).iter().all(|row| number(&row["p50"]) <= number(&row["max"])));
    for keys in ["mem_lvl", "instruction", "page", "cacheline"] {
        assert_eq!(
            total(&rig.json(&format!("report s --by {keys}")), "/values/latency"),
            number(&memory["weight_sum"]),
            "{keys}"
        );
    }
}

#[test]
fn spe_works_or_the_refusal_says_what_to_use() {
    let Some(rig) = Rig::start() else { return };
    if !cgperf_tests::has_hardware(
        Path::new("/sys/bus/event_source/devices/arm_spe_0").exists(),
        "Arm SPE",
    ) {
        let cgroup = Scratch::create();
        let message = rig.refusal(&format!("start {cgroup} --preset spe"));
        return assert_mentions(&message, &["no arm_spe PMU", "most cloud VMs", "minor-faults"]);
    }
    let report = rig.json(&format!(
        "run --preset spe --by function,spe_op -- {} compute=1000",
        binary("workload").display()
    ));
    assert!(
        sum_where(&report, "function", "only_computes", "/samples")
            > total(&report, "/samples") / 2
            && sum_where(&report, "spe_op", "load", "/samples") > 10,
        "{report}"
    );
}
