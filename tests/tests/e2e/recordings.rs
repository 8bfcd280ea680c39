use std::collections::BTreeMap;

use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, binary, number, output_of, sum_where, tool, words,
};
use serde_json::Value;

use crate::{list, total};

fn perf(rig: &Rig, line: &str) -> Option<String> {
    Some(output_of(
        tool("perf")?
            .args(words(line))
            .env("PERF_BUILDID_DIR", rig.file("ids"))
            .current_dir(rig.file("")),
    ))
}

/// The rows that have samples, in an order that does not depend on ties.
fn rows(rig: &Rig, line: &str) -> Vec<String> {
    let mut rows: Vec<_> = list(&rig.json(line)["rows"])
        .iter()
        .filter(|row| row["samples"] != 0)
        .map(Value::to_string)
        .collect();
    rows.sort();
    rows
}

#[test]
fn an_export_opens_in_perf_and_imports_back_to_the_same_report() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("perf")) else { return };
    let specs = [
        "-e cpu-clock -F 997 --attach shared",
        "-e minor-faults/period=7/ -e syscalls:sys_enter_madvise -d",
        "--preset faults -F 997",
    ];
    for (spec, keys) in
        specs.into_iter().zip(["stack", "stack,event,data_symbol,data_dso,behavior", "stack"])
    {
        let (cgroup, sibling) = (Scratch::create(), Scratch::create());
        let _secret = Workload::start(&sibling, "name=secret compute=400");
        let workload = Workload::start(&cgroup, "pause faults=5000 table split=300 pause").paused();
        rig.run(&format!("start {cgroup} --name live --keep-samples {spec}"));
        let _workload = workload.resume().paused();
        rig.run("stop live");
        rig.run("report live -o out.data");
        assert!(
            !String::from_utf8_lossy(&std::fs::read(rig.file("out.data")).unwrap())
                .contains("secret")
        );

        let (ours, mut theirs) =
            (rig.json("report live --by function"), BTreeMap::<String, u64>::new());
        let script = perf(&rig, "script -i out.data -G -F event,ip,sym").unwrap();
        // perf shows a group's members as samples of their own.
        let sampled = script
            .lines()
            .filter(|line| !line.contains("page-faults") && !line.contains("major-faults"));
        sampled.for_each(|line| {
            *theirs.entry(line.rsplit(' ').next().unwrap().into()).or_default() += 1
        });
        assert_eq!(theirs.values().sum::<u64>(), total(&ours, "/samples"), "{spec}");
        for function in ["sixty", "thirty", "touch", "do_user_addr_fault"] {
            assert_eq!(
                theirs.get(function).copied().unwrap_or(0),
                sum_where(&ours, "function", function, "/samples"),
                "{spec}: {function}"
            );
        }
        assert_mentions(
            &perf(&rig, "report -i out.data --stdio --no-children -g none").unwrap(),
            &[ours["rows"][0]["function"].as_str().unwrap()],
        );

        rig.run("import out.data --name back");
        let by = format!("--by comm,tid,cpu,cgroup,{keys}");
        assert_eq!(
            rows(&rig, &format!("report back {by}")),
            rows(&rig, &format!("report live {by}")),
            "{spec}"
        );
        assert_eq!(rig.run("stream back --json"), rig.run("stream live --json"));
        drop(["rm live", "rm back"].map(|line| rig.run(line)));
    }
}

#[test]
fn perfs_own_recordings_import_with_their_names() {
    let Some(rig) = Rig::start() else { return };
    for (name, options) in
        [("plain", "-g -o in.data"), ("zstd", "-g -z -o in.data"), ("pipe", "-g -o - >in.data")]
    {
        let Some(mut shell) = tool("perf").and(tool("sh")) else { return };
        let line = format!(
            "perf record -q -N -e page-faults -c 1 {options} -- {} faults=3000",
            binary("workload").display()
        );
        output_of(shell.args(["-c", &line]).current_dir(rig.file("")));
        output_of(
            rig.perfctl(&format!("import - --name {name}"))
                .stdin(std::fs::File::open(rig.file("in.data")).unwrap()),
        );
        let report = rig.json(&format!("report {name}"));
        assert_eq!(
            total(&report, "/samples"),
            perf(&rig, "script -i in.data -G").unwrap().lines().count() as u64
        );
        // perf leaves build ids out of the other two, so nothing vouches for the files on disk.
        let hottest = report["rows"][0]["function"].as_str().unwrap();
        assert!(
            hottest == "touch" || name != "plain" && hottest.starts_with("workload+0x"),
            "{name}: {hottest}"
        );
        assert_eq!(report["rows"][0]["samples"], 3000);
    }
}

fn record(rig: &Rig, program: &str) {
    rig.run(&format!("run -e page-faults -c 1 -o out.data -- {program} faults=20000"));
}

#[test]
fn names_come_only_from_a_matching_build_under_a_symbol_root() {
    let roots = tempfile::tempdir().unwrap();
    let Some(rig) = Rig::with_config(&format!("symbol_roots: [{}]", roots.path().display())) else {
        return;
    };
    record(&rig, binary("workload").to_str().unwrap());
    let hottest = || {
        rig.json(&format!("report {}", rig.run("import out.data")))["rows"][0]["function"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert!(hottest().starts_with("workload+0x"));
    std::fs::copy(binary("perfctl"), roots.path().join("workload")).unwrap();
    assert!(hottest().starts_with("workload+0x"));
    std::fs::copy(binary("workload"), roots.path().join("workload")).unwrap();
    assert_eq!(hottest(), "touch");
}

#[test]
fn a_truncated_file_yields_what_was_whole_and_others_are_refused() {
    let Some(rig) = Rig::with_config("limits: {upload: 4 MiB}") else { return };
    record(&rig, binary("workload").to_str().unwrap());
    let whole = std::fs::read(rig.file("out.data")).unwrap();
    std::fs::write(rig.file("half.data"), &whole[..whole.len() / 2 + 3]).unwrap();
    let half = rig.json("import half.data");
    assert_mentions(half["reason"].as_str().unwrap(), &["truncated", "ends at byte"]);
    assert!((9000..11_000).contains(&number(&half["accounting"]["samples"])), "{half}");
    let files: [(&[u8], &str); 4] = [
        (b"", "not a perf.data"),
        (b"2ELIFREP", "big-endian"),
        (&whole[..150], "header is damaged"),
        (&[0; 5 << 20], "limits.upload"),
    ];
    for (bytes, cause) in files {
        std::fs::write(rig.file("bad.data"), bytes).unwrap();
        assert_mentions(&rig.refusal("import bad.data"), &[cause]);
    }
    assert_mentions(&rig.refusal("import ."), &["cannot read", "directory"]);
    assert_eq!(list(&rig.json("list")["sessions"]).len(), 1);
}

#[test]
fn import_needs_no_privilege() {
    let (Some(rig), Some(powerless)) =
        (Rig::start(), crate::bad_input::without_capabilities("-all"))
    else {
        return;
    };
    record(&rig, binary("workload").to_str().unwrap());
    powerless.run(&format!(
        "import {} --name s --filter 'ip < 0x8000000000000000'",
        rig.file("out.data").display()
    ));
    assert_eq!(sum_where(&powerless.json("report s"), "function", "touch", "/samples"), 20_000);
}

#[test]
fn a_full_spool_drops_its_oldest_samples_and_says_so() {
    let Some(rig) = Rig::with_config("limits: {spool: 256 KiB}") else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 --keep-samples"));
    Workload::run(&cgroup, "name=early faults=10000 name=late faults=500");
    let accounting = rig.json("stop s")["accounting"].take();
    let (dropped, replayed) = (number(&accounting["spool_dropped"]), rig.json_lines("stream s"));
    assert!(dropped > 5000);
    assert_eq!(
        (number(&replayed[0]["dropped"]), dropped + replayed.len() as u64 - 1),
        (dropped, number(&accounting["samples"]))
    );
    assert_eq!(
        replayed
            .iter()
            .filter(|sample| sample["comm"] == "late" && sample["stack"][0]["function"] == "touch")
            .count(),
        500
    );
    rig.run("report s -o out.data");
    assert!(rig.file("out.data").metadata().unwrap().len() < 300 << 10);
    assert_eq!(rig.json("import out.data")["accounting"]["lost"], dropped);
}

#[test]
fn branch_records_of_calls_become_the_stack() {
    const CALL_STACK: u64 = 1 << 11;
    let (Some(rig), Some(_)) = (Rig::start(), tool("objdump")) else { return };
    let first_in = |function| cgperf_tests::branches_in(function).unwrap()[0];
    let file = cgperf_tests::branch_recording(
        CALL_STACK,
        first_in("sixty").0,
        &["run_for", "split", "main"].map(first_in),
    );
    std::fs::write(rig.file("lbr.data"), file.unwrap()).unwrap();
    rig.run("import lbr.data --name s");
    assert_eq!(
        rig.run("report s --format folded --weight-by samples"),
        ":1;[truncated];main;split;run_for;sixty 100\n"
    );
}
