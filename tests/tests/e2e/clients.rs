//! Other people's programs, against ours.

use std::process::Stdio;

use cgperf_tests::{
    Owned, Rig, Scratch, Workload, assert_mentions, eventually, output_of, tool, words,
};

fn with_samples(rig: &Rig) -> Scratch {
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    Workload::run(&cgroup, "faults=4000");
    rig.run("stop s");
    cgroup
}

#[test]
fn grpcurl_works_through_reflection() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("grpcurl")) else { return };
    let cgroup = with_samples(&rig);
    let call = |body: &str, method: &str| {
        let mut grpcurl = tool("grpcurl").unwrap();
        let output = grpcurl
            .args(["-plaintext", "-d", body])
            .arg(format!("unix://{}", rig.file("socket").display()))
            .arg(method)
            .output()
            .unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_mentions(&call("{}", "list"), &["cgperf.v1.ProfilerService"]);
    assert_mentions(&call("{}", "grpc.health.v1.Health/Check"), &["SERVING"]);
    assert_mentions(
        &call(r#"{"name": "s"}"#, "cgperf.v1.ProfilerService/Query"),
        &["touch", "\"4000\""],
    );
    let start = |spec: &str| {
        call(
            &format!(r#"{{"name": "g", "spec": {{"cgroup": "{cgroup}", {spec}}}}}"#),
            "cgperf.v1.ProfilerService/StartSession",
        )
    };
    assert_mentions(&start(r#""frequency": 0"#), &["InvalidArgument", "spec.frequency"]);
    assert_mentions(&start(r#""frequency": 10"#), &["STATE_RUNNING"]);
    assert_mentions(&start(r#""frequency": 11"#), &["AlreadyExists"]);
}

#[test]
fn go_reads_the_pprof_file() {
    let (Some(rig), Some(mut go)) = (Rig::start(), tool("go")) else { return };
    let _cgroup = with_samples(&rig);
    rig.run("report s -o s.pb.gz");
    let top = output_of(
        go.env("CGO_ENABLED", "0").args(words("tool pprof -top")).arg(rig.file("s.pb.gz")),
    );
    let first = top.lines().skip_while(|line| !line.contains("flat%")).nth(1).unwrap();
    assert!(first.trim().starts_with("4000 ") && first.ends_with(" touch"), "{top}");
}

#[test]
fn prometheus_accepts_and_scrapes_the_metrics() {
    let (Some(rig), Some(mut promtool), Some(mut prometheus)) =
        (Rig::start(), tool("promtool"), tool("prometheus"))
    else {
        return;
    };
    let cgroup = with_samples(&rig);
    rig.run(&format!("start {cgroup} --preset faults"));
    let metrics = rig.get("/metrics").1;
    assert_mentions(
        &metrics,
        &[
            "cgperf_process_cpu_seconds_total",
            "cgperf_process_resident_memory_bytes",
            "cgperf_process_open_fds",
        ],
    );
    std::fs::write(rig.file("metrics"), metrics).unwrap();
    output_of(
        promtool
            .args(["check", "metrics"])
            .stdin(std::fs::File::open(rig.file("metrics")).unwrap()),
    );

    let config = format!(
        "scrape_configs: [{{job_name: cgperf, scrape_interval: 1s, static_configs: [{{targets: ['{}']}}]}}]",
        rig.http
    );
    std::fs::write(rig.file("prometheus.yml"), config).unwrap();
    let address =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    prometheus
        .args(words("--config.file prometheus.yml --storage.tsdb.path tsdb --web.listen-address"))
        .arg(&address);
    let _server = Owned::spawn(prometheus.current_dir(rig.file("")).stderr(Stdio::null()));
    let series = eventually("a scrape", || {
        let answer =
            Rig::fetch(&address, "/api/v1/query?query=cgperf_samples_total%7Bsession=%22s%22%7D")?
                .1;
        serde_json::from_str::<serde_json::Value>(&answer).ok()?.pointer("/data/result/0").cloned()
    });
    assert_eq!(
        (&series["metric"]["cgroup"], &series["value"][1]),
        (&cgroup.path.as_str().into(), &rig.accounting("s")["samples"].to_string().into())
    );
}
