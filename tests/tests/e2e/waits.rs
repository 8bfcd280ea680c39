//! The census behind `--preset waits`.

use std::time::{Duration, Instant};

use cgperf_tests::languages::Language;
use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, assert_within, eventually, number, shipped_config,
    skip, sum_where,
};
use serde_json::Value;

use crate::{await_sleep, list, sleep_ms, total, unix_ms, with_and_without_bpf};

fn top_row(report: &Value) -> [&str; 2] {
    ["function", "wait_kind"].map(|key| report["rows"][0][key].as_str().unwrap_or_default())
}

/// The nanoseconds of the rows with that function and kind.
fn time_in(report: &Value, event: &str, function: &str, kind: &str) -> u64 {
    let rows = list(&report["rows"]).iter();
    let rows = rows.filter(|row| row["function"] == function && row["wait_kind"] == kind);
    rows.map(|row| number(&row["values"][event])).sum()
}

#[test]
fn each_wait_counts_in_full_under_its_function_and_kind_and_a_pool_is_hidden() {
    for rig in with_and_without_bpf() {
        let cgroup = Scratch::create();
        let _workload = Workload::named(&cgroup, "waiting", "kinds");
        await_sleep(&cgroup);
        for (preset, event) in [("waits", "wait"), ("off-cpu", "off-cpu")] {
            rig.run(&format!("start {cgroup} --name {preset} --preset {preset}"));
            let report = || rig.json(&format!("report {preset}"));
            eventually("a census", || {
                (time_in(&report(), event, "in_poll", "poll") > 0).then_some(())
            });
            let (asked, first, answered) = (Instant::now(), report(), Instant::now());
            sleep_ms(1000);
            let (least, last, most) = (answered.elapsed(), report(), asked.elapsed());
            let rise = |function, kind| {
                time_in(&last, event, function, kind) - time_in(&first, event, function, kind)
            };
            let one = rise("in_poll", "poll");
            assert!(
                (least..most).contains(&Duration::from_nanos(one)),
                "{least:?} {most:?} {last}"
            );
            for (function, kind, threads) in [
                ("in_condition", "condition", 1),
                ("in_pipe", "pipe", 1),
                ("in_network", "network", 1),
                ("in_sleep", "sleep", 1),
                ("in_lock", "lock", 3),
            ] {
                assert_within(1.0, rise(function, kind), threads * one);
            }
            assert_eq!(sum_where(&last, "wait_kind", "idle", "/samples"), 0);
            let with_idle = rig.json(&format!("report {preset} --idle"));
            assert_eq!(top_row(&with_idle), ["await_work", "idle"]);
        }
        let by_holder = rig.json("report waits --by comm,holder");
        let is_pair = |row: &Value| row["comm"] == "wanter" && row["holder"] == "holder";
        assert!(list(&by_holder["rows"]).iter().any(is_pair), "{by_holder}");
    }
}

#[test]
fn with_thousands_of_threads_it_slows_down_and_times_stay_true() {
    for start in [Rig::with_config, Rig::without_bpf] {
        let cgroup = Scratch::create();
        let _workload = Workload::named(&cgroup, "waiting", "crowd 4000");
        let config =
            format!("sessions:\n  s: {{cgroup: {cgroup}, preset: waits, frequency: 100}}\n");
        let Some(rig) = start(&config) else { return };
        let reading = || {
            let report = rig.json("report s");
            let notes = report["notes"].to_string();
            (time_in(&report, "wait", "in_sleep", "sleep"), number(&report["elapsed_ns"]), notes)
        };
        eventually("a slower census", || reading().2.contains("taken less often").then_some(()));
        eventually("all to be known", || {
            let (before, (), after) = (reading(), sleep_ms(1000), reading());
            let threads = (after.0 - before.0) as f64 / (after.1 - before.1) as f64;
            (3900.0..4100.0).contains(&threads).then_some(())
        });
    }
}

#[test]
fn the_shipped_config_keeps_waits_and_memory_and_cuts_a_wait_at_any_time() {
    let top = Scratch::create();
    let service = top.child("shop.service");
    let workload = Workload::named(&service, "waiting", "kinds");
    let Some(rig) = Rig::with_config(&shipped_config(&top)) else { return };
    let series = r#"cgperf_service_wait_seconds_total{service_name="shop",session="waits",wait_kind="lock"}"#;
    eventually("the metric", || rig.metric(series).filter(|&seconds| seconds > 0.0));
    let since = unix_ms().next_multiple_of(100);
    sleep_ms(1000);
    let seconds = |ms: u64| format!("{}.{:03}", ms / 1000, ms % 1000);
    let range = format!("--since {} --until {}", seconds(since), seconds(since + 700));
    let report = rig.json(&format!("report waits:unit=shop.service {range}"));
    assert_eq!(top_row(&report), ["in_lock", "lock"]);
    assert_within(2.0, time_in(&report, "wait", "in_lock", "lock"), 3 * 700_000_000);

    let request = "/querier.v1.QuerierService/ProfileTypes";
    let types = format!(
        "curl -s -H 'Authorization: Bearer {}' --json {{}} http://{}{request}",
        rig.token(),
        rig.http
    );
    assert_mentions(&rig.shell(&types), &["waits:wait:nanoseconds:wait:nanoseconds"]);

    let memory = rig.json("report unit=shop.service --since 1m")["memory"].take();
    let status = std::fs::read_to_string(format!("/proc/{}/status", workload.pid())).unwrap();
    let kib: u64 = status
        .split_once("RssAnon:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert_within(50.0, number(&memory["last"]["anon_bytes"]), kib << 10);
}

#[test]
fn the_real_wait_of_a_service_with_idle_pools_is_at_the_top() {
    let Some(rig) = Rig::start() else { return };
    for (language, function, kind) in [
        (Language::Python, "fetch_price", "network"),
        (Language::Java, "Pooled.updateStock", "lock"),
        (Language::JavaScript, "readOrder", "pipe"),
    ] {
        for runtime in language.installed() {
            let (cgroup, line) = (Scratch::create(), runtime.prepare(&rig, "pooled"));
            let mut command = cgroup.shell(&format!("exec {line}"));
            let _workload = Workload::spawn(command.current_dir(rig.file(""))).paused();
            await_sleep(&cgroup);
            let report = rig.json(&format!("record {cgroup} --preset waits --duration 1s"));
            assert_eq!(top_row(&report), [function, kind], "{runtime:?}: {report}");
        }
    }
}

#[test]
fn postgres_with_row_contention_waits_for_locks_above_all() {
    let Some(rig) = Rig::start() else { return };
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let programs = versions.map(|it| it.path().join("bin")).find(|it| it.join("initdb").exists());
    let Some(programs) = programs.or_else(|| skip("it needs PostgreSQL")) else { return };
    let (cgroup, home) = (Scratch::create(), tempfile::tempdir().unwrap());
    std::os::unix::fs::chown(home.path(), Some(65534), None).unwrap();
    let run = |cgroup: &Scratch, line: &str| {
        let user = "setpriv --reuid 65534 --regid 65534 --clear-groups";
        let mut command = cgroup.shell(&format!("exec {user} {}/{line}", programs.display()));
        command
            .current_dir(home.path())
            .env("PGHOST", home.path())
            .env("PGDATABASE", "postgres")
            .env("LC_ALL", "C");
        command
    };
    let (server, clients) = (cgroup.child("server"), cgroup.child("clients"));
    cgperf_tests::output_of(&mut run(&clients, "initdb --no-sync -A trust data"));
    let quiet = std::process::Stdio::null;
    let line = "postgres -D data -k $PGHOST -c listen_addresses= -c fsync=off";
    let postgres = cgperf_tests::Owned::spawn(run(&server, line).stderr(quiet()));
    eventually("PostgreSQL", || {
        run(&clients, "pgbench -i -q").output().unwrap().status.success().then_some(())
    });
    let script =
        "BEGIN;\nUPDATE pgbench_branches SET bbalance = bbalance + 1;\n\\sleep 5 ms\nEND;\n";
    std::fs::write(home.path().join("contend.sql"), script).unwrap();

    rig.run(&format!("start {server} --name s --preset waits"));
    cgperf_tests::output_of(&mut run(&clients, "pgbench -n -c 12 -T 4 -f contend.sql"));
    let report = rig.json("report s");
    postgres.signal(rustix::process::Signal::INT);
    postgres.finish();
    // One waits for the transaction, and the others for their turn at the row.
    let [function, kind] = top_row(&report);
    assert!(["XactLockTableWait", "heap_update"].contains(&function) && kind == "lock", "{report}");
    assert!(time_in(&report, "wait", "XactLockTableWait", "lock") > 0, "{report}");
    assert!(
        2 * sum_where(&report, "wait_kind", "lock", "/values/wait")
            > total(&report, "/values/wait")
    );
}

#[test]
fn what_means_nothing_to_a_census_is_refused() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    for (options, remedy) in [
        ("-e wait,cpu-clock", "start another session"),
        ("--preset waits -F 999", "-F 100 or less"),
        ("--preset waits --keep-samples", "leave them out"),
    ] {
        assert_mentions(&rig.refusal(&format!("start {cgroup} {options}")), &[remedy]);
    }
}
