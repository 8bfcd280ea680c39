//! `perfctl annotate`.

use std::collections::BTreeMap;

use cgperf_tests::{
    Rig, Scratch, SpeAccess, Workload, address_of, assert_mentions, binary, branch_recording,
    branches_in, number, output_of, spe_recording, tool, words,
};
use serde_json::{Value, json};

use crate::{always_on, list, make_calls};

const ANY_BRANCH: u64 = 8;

fn at_address(annotation: &Value, address: u64) -> &Value {
    list(&annotation["instructions"]).iter().find(|it| number(&it["address"]) == address).unwrap()
}

#[test]
fn it_agrees_with_perf_on_an_exported_recording() {
    let (Some(rig), Some(mut perf)) = (Rig::start(), tool("perf")) else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e cpu-clock -F 999 --keep-samples"));
    Workload::run(&cgroup, "compute=500");
    rig.run("stop s");
    rig.run("report s -o s.data");
    perf.args(words("annotate -i s.data --stdio --show-nr-samples --no-source -s only_computes"));
    let printed = output_of(
        perf.current_dir(rig.file(""))
            .env("PERF_BUILDID_DIR", rig.file("ids"))
            .env("DEBUGINFOD_URLS", ""),
    );
    // As in `  12 :   1234:   mov    %rax,-0x8(%rbp)`.
    let parse = |line: &str| {
        let [samples, address, text] = line.splitn(3, ':').map(str::trim).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some((
            u64::from_str_radix(address, 16).ok()?,
            (samples.parse::<u64>().ok()?, text[..1].to_owned()),
        ))
    };
    let theirs: BTreeMap<_, _> = printed.lines().filter_map(parse).collect();
    assert!(theirs.values().any(|(samples, _)| *samples > 10), "{printed}");

    for subject in ["s", "s.data", "-i s.data"] {
        let annotation = rig.json(&format!("annotate {subject} only_computes"));
        // Spellings differ, as in `je` and `jz`, but not in their first letters.
        let describe = |it: &Value| {
            (
                number(&it["address"]),
                (number(&it["samples"]), it["instruction"].as_str().unwrap()[..1].to_owned()),
            )
        };
        assert_eq!(
            list(&annotation["instructions"]).iter().map(describe).collect::<BTreeMap<_, _>>(),
            theirs
        );
    }
    assert_eq!(list(&rig.json("list")["sessions"]).len(), 1);
}

#[test]
fn lines_have_their_source_and_a_column_for_each_event_in_a_session_and_in_the_history() {
    let cgroup = Scratch::create();
    let config = always_on(&cgroup).replace("history: true", "history: true, symbols_only: true");
    let Some(rig) = Rig::with_config(&config) else { return };
    rig.run(&format!(
        "start {cgroup} --name s -e '{{page-faults,minor-faults}}:S' --attach cgroup"
    ));
    make_calls(&cgroup, "few");
    rig.shell("mkdir -p elsewhere/workload; sed 's/The one line/Our own copy/' $W/calls.c > elsewhere/workload/calls.c");
    for subject in ["s", &cgroup.path] {
        let annotation = rig.json(&format!("annotate {subject} FAULT"));
        let hottest = |part: &str| {
            let found = list(&annotation[part]).iter().find(|it| it["samples"] == 450);
            found.unwrap_or_else(|| panic!("{subject}: {annotation}"))
        };
        assert_eq!(hottest("lines")["line"], 16);
        assert_mentions(&hottest("lines")["source"].to_string(), &["*page = 1; // The one line"]);
        assert_eq!(hottest("lines")["values"].get("minor-faults").is_some(), subject == "s");
        assert!(hottest("instructions")["instruction"].is_string(), "{annotation}");
        let text = rig.run(&format!("annotate {subject} fault --source-path elsewhere"));
        assert_mentions(
            &text,
            &["100.00%", "calls.c:16", "Our own copy", &binary("calls").display().to_string()],
        );
    }
    assert_mentions(&rig.refusal("annotate s faul"), &["these have some: fault"]);
}

#[test]
fn branches_and_latencies_stand_beside_their_instructions() {
    let (Some(rig), Some(branches)) = (Rig::start(), branches_in("sixty")) else { return };
    let (from, to) = branches.into_iter().find(|(from, to)| to < from).unwrap();
    std::fs::write(
        rig.file("lbr.data"),
        branch_recording(ANY_BRANCH, to, &[(from, to); 16]).unwrap(),
    )
    .unwrap();
    let annotation = rig.json("annotate lbr.data sixty");
    let branch = &at_address(&annotation, from)["branch"];
    assert_eq!(
        json!([branch["taken"], branch["taken_share"], branch["ratios"]["mispredict_rate"]]),
        json!([1600, 1.0, 0.0])
    );
    assert_eq!(at_address(&annotation, to)["samples"], 100);
    assert_mentions(&rig.run("annotate lbr.data sixty"), &["taken", "1,600", "mispredict_rate"]);

    let address = address_of("known_table").unwrap();
    let accesses = [(to, 10), (to, 30), (from, 500)].map(|(ip, latency)| SpeAccess {
        tid: 1,
        ip,
        address,
        source: Some(0),
        latency,
    });
    std::fs::write(rig.file("spe.data"), spe_recording(&accesses).unwrap()).unwrap();
    let annotation = rig.json("annotate spe.data sixty");
    assert_eq!(
        [to, from].map(|at| at_address(&annotation, at)["ratios"]["avg_latency"].as_f64()),
        [Some(20.0), Some(500.0)]
    );
}
