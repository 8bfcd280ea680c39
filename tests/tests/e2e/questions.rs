//! Questions about stacks, and filters on kept samples, on the known answers of `calls.c`.

use cgperf_tests::{Rig, Scratch, assert_mentions, number, sum_where};
use serde_json::Value;

use crate::{always_on, list, make_calls, total};

/// Each row as `FUNCTION SAMPLES`.
fn rows(report: &Value) -> Vec<String> {
    let text = |row: &Value| format!("{} {}", row["function"].as_str().unwrap(), row["samples"]);
    list(&report["rows"]).iter().map(text).collect()
}

#[test]
fn a_session_and_the_history_answer_alike() {
    let cgroup = Scratch::create();
    let Some(rig) = Rig::with_config(&always_on(&cgroup)) else { return };
    rig.run(&format!("start {cgroup} --name s -e page-faults"));
    make_calls(&cgroup, "few");
    rig.run("stop s");
    for subject in ["s", &cgroup.path] {
        let ask = |options: &str| rig.json(&format!("report {subject} {options}"));
        assert_eq!(rows(&ask("--callers fault")), ["parse 400", "save 50"]);
        assert_eq!(rows(&ask("--callers parse --ignore '^save$'")), ["load 100"]);
        assert_eq!(rows(&ask("--callees save --focus ^fault$")), ["parse 300", "fault 50"]);
        let focused = ask("--focus '^(parse|absent)$' --by line");
        assert_eq!(
            (total(&focused, "/samples"), number(&focused["accounting"]["samples"])),
            (400, 400)
        );
        assert_mentions(&focused["rows"][0]["line"].to_string(), &["calls.c:16"]);
        assert_mentions(&ask("--callers absent")["notes"].to_string(), &["has such a stack"]);

        let ranked = ask("--callees main --focus ^fault$ --cum --limit 3");
        let totals: Vec<_> =
            list(&ranked["rows"]).iter().map(|row| number(&row["total"]["samples"])).collect();
        assert_eq!((totals, &ranked["omitted_rows"]), (vec![450, 400, 350], &1.into()));

        let tree = rig.run(&format!("report {subject} --callers fault --format tree --limit 3"));
        let lines: Vec<_> =
            tree.lines().skip(1).take(3).map(|line| line.replace(' ', ".")).collect();
        assert_eq!(
            lines,
            ["100.00%...0.00%..fault", ".88.89%...0.00%....parse", ".66.67%...0.00%......save"],
            "{tree}"
        );
    }
    let changes = rig.json(&format!("diff s {cgroup} --callers parse"));
    assert_eq!(sum_where(&changes, "function", "save", "/after/samples"), 300);
    assert_mentions(
        &rig.run(&format!("diff s {cgroup} --callees save --focus ^fault$ --format tree")),
        &["85.71%  ", "  parse"],
    );
    assert_eq!(rows(&rig.json("top s --callers fault -n 1")), ["parse 400", "save 50"]);
    let tree = rig.run("top s --callers fault --format tree -n 1");
    assert_mentions(&tree, &[" 88.89%   0.00%    parse"]);
    assert_mentions(&rig.refusal("report s --focus 'operator('"), &["not a regular expression"]);
    assert_mentions(
        &rig.refusal(&format!("report {cgroup} --filter 'cpu == 0'")),
        &["--keep-samples"],
    );
}

#[test]
fn filters_and_weights_take_names_and_a_tracepoints_fields() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let filters = [
        ("count >= 200 && fd == 3", 3200),
        ("comm == writer", 3000),
        (r#"comm == "calls", count > -1 || count < 100, fd > 2"#, 10),
        ("field_count != 200, fd == 3", 3010),
    ];
    let start = |name: &str, options: &str| {
        rig.run(&format!("start {cgroup} --name {name} -e syscalls:sys_enter_write {options}"))
    };
    start("kept", "--keep-samples");
    (0..).zip(filters).for_each(|(index, (filter, _))| {
        _ = start(&format!("s{index}"), &format!("--filter '{filter}'"))
    });
    make_calls(&cgroup, "few");
    rig.run("stop kept");
    for (index, (filter, bytes)) in (0..).zip(filters) {
        for subject in [format!("s{index}"), format!("kept --filter '{filter}'")] {
            let report = rig.json(&format!("report {subject} --by comm --weight-by count"));
            assert_eq!(total(&report, "/values/count"), bytes, "{subject}: {report}");
        }
    }
    assert_eq!(rig.json_lines("stream kept --filter 'comm == writer'").len(), 1);
    assert_mentions(
        &rig.run("report kept --format folded --weight-by count"),
        &["writer;", " 3000\n"],
    );
    for (filter, cause) in [
        ("cuont > 1", "did you mean `count`"),
        ("count == many", "compare it with a number"),
        ("comm > a", "only == and !="),
    ] {
        assert_mentions(&rig.refusal(&format!("report kept --filter '{filter}'")), &[cause]);
    }
    assert_mentions(&rig.refusal("report kept --weight-by buf"), &["no amount"]);
    assert_mentions(
        &rig.refusal(&format!("start {cgroup} --filter 'count > 1'")),
        &["is not a term"],
    );
}
