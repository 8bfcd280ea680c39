//! Pushes, decoded with Pyroscope's and OpenTelemetry's own messages.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use cgperf_tests::{Collector, Pod, Rig, Scratch, Workload, client, eventually, number};
use prost::Message;
use pyroscope::encode::r#gen::google::Profile;
use pyroscope::encode::r#gen::push::PushRequest;
use serde_json::{Value, json};

use crate::lines_of;

fn touches_in(push: &Value) -> i64 {
    let request =
        PushRequest::decode(&hex::decode(push["content"].as_str().unwrap()).unwrap()[..]).unwrap();
    let [series] = &request.series[..] else { panic!("there is one service") };
    let label = |name: &str| {
        series.labels.iter().find(|label| label.name == name).map(|label| &*label.value)
    };
    assert_eq!(
        ["__name__", "service_name", "__delta__", "cgroup"].map(label),
        [Some("s"), Some("web"), Some("false"), None]
    );
    let profile = Profile::decode(&series.samples[0].raw_profile[..]).unwrap();
    let text = |index: i64| &profile.string_table[index as usize];
    assert_eq!(text(profile.sample_type[1].r#type), "page_faults");
    let name_at = |location: u64| {
        text(
            profile.function
                [profile.location[location as usize - 1].line[0].function_id as usize - 1]
                .name,
        )
    };
    profile
        .sample
        .iter()
        .filter(|sample| name_at(sample.location_id[0]) == "touch")
        .map(|sample| sample.value[1])
        .sum()
}

#[test]
fn an_outage_and_a_restart_lose_nothing_and_repeat_nothing() {
    let (Some(mut rig), Some(mut receiver)) = (Rig::start(), client("receiver.py")) else { return };
    rig.run("certs pki --host 127.0.0.1 --user pusher");
    rig.shell("echo s3cret > token; touch down pushes");
    let mut receiver = Workload::spawn(receiver.current_dir(rig.file("")));
    let common = format!(
        "url: 'https://127.0.0.1:{}', ca: pki/ca.pem, certificate: pki/pusher.pem, key: pki/pusher.key, token_file: token, tenant: shop",
        receiver.line()
    );
    assert!(rig.reload(&format!("push: {{p: {{protocol: pyroscope, username: me, {common}}}, o: {{protocol: otlp, {common}}}}}")));
    let top = Scratch::create();
    let service = top.child("web.service");
    let gather = |rig: &Rig, faults: u32| {
        rig.run(&format!("start {top} --name s -e page-faults -c 1 --history"));
        Workload::run(&service, &format!("faults={faults}"));
        rig.run("rm s");
    };
    let pushed = |rig: &Rig| {
        let pushes = lines_of(&rig.shell("cat pushes"));
        let (otlp, pyroscope): (Vec<_>, Vec<_>) =
            pushes.iter().partition(|push| push["path"] == "/v1development/profiles");
        assert!(pushes.iter().all(|push| push["headers"]["x-scope-orgid"] == "shop"));
        assert!(
            otlp.iter().all(|push| push["headers"]["authorization"] == "Bearer s3cret")
                && pyroscope
                    .iter()
                    .all(|push| push["headers"]["authorization"] == "Basic bWU6czNjcmV0")
        );
        [
            otlp.iter()
                .filter_map(|push| push["content"]["web page_faults touch"].as_i64())
                .sum::<i64>(),
            pyroscope.into_iter().map(touches_in).sum(),
        ]
    };
    gather(&rig, 1000);
    eventually("a failure", || {
        (rig.metric("cgperf_push_failures_total{target=\"p\"}") > Some(0.0)).then_some(())
    });
    rig.restart(rustix::process::Signal::KILL);
    rig.shell("rm down");
    eventually("the backlog", || (pushed(&rig) == [1000; 2]).then_some(()));
    eventually("the positions", || {
        (rig.shell("ls state/push 2>/dev/null || true") == "o.json\np.json\n").then_some(())
    });
    crate::sleep_ms(200);
    rig.restart(rustix::process::Signal::TERM);
    gather(&rig, 30);
    assert_eq!(
        eventually("the next window", || Some(pushed(&rig))
            .filter(|sums| sums.iter().all(|sum| sum % 1000 == 30))),
        [1030; 2]
    );
}

/// Its body.
fn read_request(connection: &TcpStream) -> Option<Vec<u8>> {
    let (mut reader, mut head) = (BufReader::new(connection), String::new());
    while reader.read_line(&mut head).ok()? > 2 {}
    let length =
        head.to_lowercase().split_once("content-length: ")?.1.lines().next()?.parse().ok()?;
    let mut body = vec![0; length];
    reader.read_exact(&mut body).ok().map(|()| body)
}

fn answer(mut connection: &TcpStream, status: u16, text: &str) {
    let head =
        format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}", text.len());
    let _ = connection.write_all(format!("{head}\r\n\r\n{text}").as_bytes());
}

/// Answers 500 to a push with the service `bad` while `is_picky` holds, and tells each one that it takes.
fn picky_receiver(is_picky: Arc<AtomicBool>) -> (SocketAddr, mpsc::Receiver<String>) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (taken, told)) = (server.local_addr().unwrap(), mpsc::channel());
    let serve = move |connection: TcpStream| -> Option<()> {
        let body = read_request(&connection)?;
        let labels = PushRequest::decode(&body[..]).unwrap().series.remove(0).labels;
        let service = labels.into_iter().find(|label| label.name == "service_name")?.value;
        let is_refused = service == "bad" && is_picky.load(Ordering::SeqCst);
        answer(&connection, if is_refused { 500 } else { 200 }, "");
        if is_refused { None } else { taken.send(service).ok() }
    };
    std::thread::spawn(move || {
        server.incoming().flatten().for_each(|connection| _ = serve(connection))
    });
    (address, told)
}

#[test]
fn a_window_that_gets_500_holds_up_no_other_and_is_sent_once_it_is_taken() {
    let is_picky = Arc::new(AtomicBool::new(true));
    let (address, taken) = picky_receiver(is_picky.clone());
    let config = format!("push: {{p: {{protocol: pyroscope, url: 'http://{address}'}}}}");
    let Some(mut rig) = Rig::with_config(&config) else { return };
    let top = Scratch::create();
    for name in ["bad.service", "good.service"] {
        let service = top.child(name);
        rig.run(&format!("start {top} --name s -e page-faults -c 1 --history"));
        Workload::run(&service, "faults=10");
        rig.run("rm s");
    }
    let next = || eventually("a push", || taken.try_recv().ok());
    assert_eq!(next(), "good");
    rig.restart(rustix::process::Signal::TERM);
    is_picky.store(false, Ordering::SeqCst);
    eventually("the refused window", || (next() == "bad").then_some(()));
}

#[test]
fn the_collectors_receiver_gets_each_sample_and_one_series_across_a_containers_restarts() {
    let Some(collector) = Collector::start() else { return };
    let push = format!("{{protocol: otlp, url: 'http://{}'}}", collector.http);
    let Some(rig) = Rig::with_config(&format!("push: {{o: {push}}}\ndiscovery: {{log_dir: logs}}"))
    else {
        return;
    };
    let top = Scratch::create();
    rig.run(&format!("start {top} --name s -e page-faults -c 1 --history"));
    for faults in [700, 300] {
        let pod = Pod::create(&top, &rig.file("logs"), ["prod", "db-0", "postgres"]);
        // It stays, so that its program can be read however late the daemon is.
        let _workload = Workload::start(&pod.container, &format!("faults={faults} pause")).paused();
        rig.run("report s");
    }
    let taken = number(&rig.json("stop s")["accounting"]["samples"]);
    let sum = |samples: &[Value]| samples.iter().map(|it| number(&it["value"])).sum::<u64>();
    let mut samples =
        eventually("all samples", || Some(collector.samples()).filter(|it| sum(it) == taken));
    let host = &rig.json("info")["host"];
    let resource = json!({
        "cgperf.session": "s",
        "container.name": "postgres",
        "host": host,
        "host.name": host,
        "k8s.namespace.name": "prod",
        "k8s.pod.name": "db-0",
        "service.name": "prod/postgres",
    });
    for sample in &samples {
        assert_eq!((&sample["resource"], &sample["type"]), (&resource, &json!("page_faults")));
    }
    samples.retain(|sample| sample["stack"][0] == "touch");
    assert_eq!(sum(&samples), 1000);
}

#[test]
fn an_otlp_window_that_a_starting_pyroscope_fails_is_sent_again_and_other_failures_are_not() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    let Some(rig) = Rig::with_config(&format!("push: {{o: {{protocol: otlp, url: '{url}'}}}}"))
    else {
        return;
    };
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, "pause faults=10 pause").paused();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 --history"));
    let _workload = workload.resume().paused();
    rig.run("rm s");

    // It has a sentence for each series, and so can be long.
    let starting = "push series failed: unknown: rpc error: code = Unavailable; ".repeat(200);
    server.set_nonblocking(true).unwrap();
    let fail_next = |text: &str| {
        let connection = eventually("a push", || server.accept().ok()).0;
        let request = read_request(&connection).unwrap();
        answer(&connection, 500, text);
        request
    };
    let first = fail_next(&starting);
    // The faults may have fallen into two windows.
    while fail_next("a fault of its own") != first {}
    let rejected = r#"cgperf_push_windows_total{outcome="rejected",target="o"}"#;
    eventually("the rejection", || (rig.metric(rejected) >= Some(1.0)).then_some(()));
}
