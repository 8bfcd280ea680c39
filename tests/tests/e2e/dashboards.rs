//! The dashboards' queries, against a Prometheus that scrapes a daemon.

use std::process::Stdio;

use cgperf_tests::{Owned, Rig, Scratch, captures, eventually, output_of, repository, tool, words};
use serde_json::Value;

use crate::{list, start_in};

#[test]
fn every_query_runs_and_has_data_where_the_host_has_the_feature() {
    let (Some(rig), Some(mut prometheus), Some(_), Some(captures)) =
        (Rig::start(), tool("prometheus"), tool("curl"), captures())
    else {
        return;
    };
    let top = Scratch::create();
    let service = top.child("web.service");
    // Software events stand in for a PMU's, under their names.
    let counters = "['minor-faults/name=cycles/', 'page-faults/name=instructions/', 'minor-faults/name=cache-misses/', 'context-switches/name=branch-misses/']";
    assert!(rig.reload(&format!(
        "sessions:\n  always-on: {{cgroup: {top}, events: cpu-clock, frequency: 999, history: true}}\n  waits: {{cgroup: {top}, preset: waits, history: true}}\n  counters: {{cgroup: {top}, events: {counters}, counting: true, history: true}}\npush: {{nowhere: {{protocol: otlp, url: 'http://{}'}}}}",
        rig.http
    )));
    rig.run(&format!("import {} --name spe", captures.join("testpmu-spe-context.data").display()));
    let _busy = start_in(&rig, &service, "while sleep 0.01; do :; done");
    let config =
        std::fs::read_to_string(repository().join("deploy/prometheus/prometheus.yml")).unwrap();
    std::fs::write(
        rig.file("prometheus.yml"),
        config.replace("cgperfd:7471", &rig.http).replace("15s", "1s"),
    )
    .unwrap();
    let address =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    std::fs::copy(repository().join("deploy/prometheus/alerts.yml"), rig.file("alerts.yml"))
        .unwrap();
    prometheus
        .args(words("--config.file prometheus.yml --storage.tsdb.path tsdb --web.listen-address"))
        .arg(&address);
    let _server = Owned::spawn(prometheus.current_dir(rig.file("")).stderr(Stdio::null()));
    eventually("Prometheus", || {
        Rig::fetch(&address, "/-/ready").filter(|(status, _)| *status == 200)
    });

    let has_data = |expression: &str| {
        let variables = [
            ("$__rate_interval", "30s"),
            ("$__range", "5m"),
            ("$instance", ".*"),
            ("$session", "always-on"),
            ("$service", "web"),
        ];
        let expression = variables
            .iter()
            .fold(expression.to_owned(), |text, (name, value)| text.replace(name, value));
        let answer = output_of(tool("curl").unwrap().args([
            "-s",
            "--data-urlencode",
            &format!("query={expression}"),
            &format!("http://{address}/api/v1/query"),
        ]));
        let answer: Value = serde_json::from_str(&answer).unwrap();
        assert_eq!(answer["status"], "success", "{expression}: {answer}");
        !list(&answer["data"]["result"]).is_empty()
    };
    let mut queries = 0;
    for file in std::fs::read_dir(repository().join("deploy/grafana/dashboards")).unwrap() {
        let dashboard: Value =
            serde_json::from_slice(&std::fs::read(file.unwrap().path()).unwrap()).unwrap();
        for panel in list(&dashboard["panels"]) {
            let needs_trouble =
                panel["description"].as_str().is_some_and(|text| text.contains("Empty while"));
            for expression in
                list(&panel["targets"]).iter().filter_map(|target| target["expr"].as_str())
            {
                eventually(expression, || (has_data(expression) || needs_trouble).then_some(()));
                queries += 1;
            }
        }
        for query in list(&dashboard["templating"]["list"])
            .iter()
            .filter_map(|variable| variable["query"].as_str()?.strip_prefix("label_values("))
        {
            let (metric, label) = query.trim_end_matches(')').rsplit_once(", ").unwrap();
            let labelled = format!("{metric} unless on ({label}) vector(0)");
            eventually(query, || has_data(&labelled).then_some(()));
        }
    }
    assert!(queries > 20);
}
