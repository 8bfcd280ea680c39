//! `perfctl threads`.

use cgperf_tests::languages::Language;
use cgperf_tests::{Scratch, Workload, assert_mentions};
use serde_json::Value;

use crate::{await_sleep, list, with_and_without_bpf};

fn functions(thread: &Value) -> Vec<&str> {
    list(&thread["stack"]).iter().map(|frame| frame["function"].as_str().unwrap()).collect()
}

/// How often its threads have left a CPU, which a signal or a stop would make them do.
fn switches(pid: u32) -> Vec<String> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let status = threads.map(|it| std::fs::read_to_string(it.path().join("status")).unwrap());
    status
        .map(|text| text.lines().filter(|line| line.contains("ctxt_switches")).collect())
        .collect()
}

#[test]
fn a_dump_has_each_threads_wait_with_holders_and_deadlocks_and_wakes_none() {
    for rig in with_and_without_bpf() {
        let cgroup = Scratch::create();
        let workload = Workload::named(&cgroup, "waiting", "kinds");
        await_sleep(&cgroup);
        let before = switches(workload.pid());
        let dump = rig.json(&format!("threads {cgroup}"));
        let threads = list(&dump["threads"]);
        let named = |comm: &str| threads.iter().find(|it| it["comm"] == comm).unwrap();
        assert_eq!(threads.len(), 14);
        for (comm, kind, function, holder) in [
            ("poll", "poll", "in_poll", None),
            ("condition", "condition", "in_condition", None),
            ("pipe", "pipe", "in_pipe", None),
            ("network", "network", "in_network", None),
            ("pool", "idle", "await_work", None),
            ("holder", "sleep", "in_sleep", None),
            ("wanter", "lock", "in_lock", Some("holder")),
            ("left", "lock", "in_lock", Some("right")),
            ("right", "lock", "in_lock", Some("left")),
        ] {
            let thread = named(comm);
            assert_eq!(thread["wait_kind"], kind, "{thread}");
            assert_eq!(thread.get("waits_for"), holder.map(|comm| &named(comm)["tid"]), "{thread}");
            assert_eq!(thread.get("deadlock").is_some(), ["left", "right"].contains(&comm));
            assert!(functions(thread).contains(&function), "{thread}");
            assert!(!functions(thread).contains(&"[truncated]"), "{thread}");
        }
        let text = rig.run(&format!("threads {cgroup}"));
        assert_mentions(
            &text,
            &["A deadlock: ", "5 threads, idle", "1 thread, lock held by", "14 threads"],
        );
        assert_eq!(switches(workload.pid()), before);
    }
}

#[test]
fn sleeping_threads_of_each_runtime_have_their_own_functions_and_whole_stacks() {
    for rig in with_and_without_bpf() {
        for (language, function, count) in [
            (Language::Python, "fetch_price", 3),
            (Language::Java, "updateStock", 3),
            (Language::JavaScript, "readOrder", 1),
        ] {
            for runtime in language.installed() {
                let (cgroup, line) = (Scratch::create(), runtime.prepare(&rig, "pooled"));
                let mut command = cgroup.shell(&format!("exec {line}"));
                let _workload = Workload::spawn(command.current_dir(rig.file(""))).paused();
                // A runtime's own threads wake now and then, and may be caught at it.
                cgperf_tests::eventually(&format!("whole stacks of {runtime:?}"), || {
                    let dump = rig.json(&format!("threads {cgroup}"));
                    let stacks: Vec<_> = list(&dump["threads"]).iter().map(functions).collect();
                    let is_whole = |stack: &Vec<&str>| {
                        !["[truncated]", "[unknown]"].contains(stack.last().unwrap())
                    };
                    let found =
                        stacks.iter().filter(|it| it.iter().any(|name| name.ends_with(function)));
                    (found.count() == count && stacks.iter().all(is_whole)).then_some(())
                });
            }
        }
    }
}

#[test]
fn a_target_that_is_not_there_is_refused() {
    let Some(rig) = cgperf_tests::Rig::start() else { return };
    assert_mentions(&rig.refusal("threads /cgperf-test-absent"), &["cgperf-test-absent"]);
}
