//! The daemon's HTTP answers, in the hands of real clients.

use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, assert_within, client, eventually, number, output_of,
    repository, tool, words,
};
use serde_json::{Value, json};

use crate::{always_on, list};

#[test]
fn a_connect_client_gets_each_answer_in_both_encodings_and_grafanas_component_draws_it() {
    let (Some(rig), Some(mut node), Some(mut buf)) =
        (Rig::start(), client("grafana.js"), tool("buf"))
    else {
        return;
    };
    let top = Scratch::create();
    let services = ["web.service", "db.service"].map(|name| top.child(name));
    assert!(rig.reload(&always_on(&top)));
    Workload::run(&services[0], "faults=3000");
    Workload::run(&services[1], "faults=1000");
    let web = crate::total(&rig.json("report unit=web"), "/samples");
    for schema in ["daemon/cgperfd/proto/querier.proto", "daemon/profile/proto/pprof.proto"] {
        let schema = repository().join(schema);
        std::fs::copy(&schema, rig.file("").join(schema.file_name().unwrap())).unwrap();
    }
    output_of(buf.args(words("build -o schema.binpb")).current_dir(rig.file("")));
    let answers: Value = serde_json::from_str(&output_of(
        node.arg(format!("http://{}", rig.http)).arg(rig.token()).arg(rig.file("")),
    ))
    .unwrap();

    let host = rig.json("info")["host"].as_str().unwrap().to_owned();
    for answers in [&answers["proto"], &answers["json"]] {
        assert_eq!(
            answers["types"],
            json!([
                "always_on:page_faults:count:page_faults:count",
                "always_on:samples:count:page_faults:count"
            ])
        );
        assert!(list(&answers["labelNames"]).contains(&json!("service_name")));
        assert_eq!(
            (&answers["labelValues"], &answers["series"]),
            (&json!(["db", "web"]), &json!(4))
        );
        assert_eq!(answers["largest"], json!(["web", web]));
        assert_eq!(
            (&answers["touch"], &answers["diff"], &answers["pprof"]),
            (&json!(3000), &json!([3000, 1000]), &json!([web, web]))
        );
        assert_eq!(answers["errors"], json!(["Unauthenticated", "InvalidArgument"]));
        // As Pyroscope draws nothing.
        assert_eq!(answers["empty"], json!(vec![json!([["total"], [[0, 0, 0, 0]]]); 4]));
        assert_eq!(answers["hosts"], json!([host, [format!("host={host}")], web]));
        assert_eq!(answers["hasData"], true);
    }
    assert_eq!(answers["render"], json!([web, "count", "double"]));
    assert_within(0.1, number(&answers["timeline"]), web);
    assert_eq!(answers["settings"], json!([200, {}]));
    assert_mentions(answers["drawn"].as_str().unwrap(), &["touch", "3 K"]);
}

#[test]
fn go_pulls_a_profile_with_the_token_and_not_without() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("go")) else { return };
    let cgroup = Scratch::create();
    assert!(rig.reload(&always_on(&cgroup)));
    Workload::run(&cgroup, "faults=500");
    let pull = |user: &str| {
        crate::outcome(
            tool("go")
                .unwrap()
                .env("PPROF_TMPDIR", rig.file(""))
                .env("CGO_ENABLED", "0")
                .args(words("tool pprof -top"))
                .arg(format!("http://{user}{}/debug/pprof/profile?seconds=600", rig.http)),
        )
        .1
    };
    assert_mentions(&pull(""), &["401", "needs an identity"]);
    let top = std::thread::scope(|scope| {
        let pulling = scope.spawn(|| pull(&format!("any:{}@", rig.token())));
        eventually("the pull to begin", || {
            // It shows only once it holds rows, and the earlier ones go with their window.
            Workload::run(&cgroup, "faults=0");
            crate::sleep_ms(100);
            (rig.metric("cgperf_stream_bytes")? > 0.0).then_some(())
        });
        Workload::run(&cgroup, "faults=3000");
        // That ends the pull early.
        rig.run("stop always-on");
        pulling.join().unwrap()
    });
    let touched = top.lines().find(|line| line.ends_with(" touch")).expect(&top);
    assert_eq!(touched.split_whitespace().next(), Some("3000"), "{top}");
}
