//! Identities, roles and confinement.

use std::process::Command;

use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, binary, eventually, output_of, tool, words,
};
use serde_json::json;

use crate::{always_on, lines_of, list, outcome, sleep_ms, total};

/// With certificates for `viewer`, `operator`, `admin`, `nobody`, and `tenant`, an admin of one cgroup.
fn remote(scope: &Scratch, more: &str) -> Option<Rig> {
    let mut rig = Rig::start()?;
    rig.run("certs pki --host 127.0.0.1 --user viewer --user operator --user admin --user nobody --user tenant");
    rig.shell("echo 0123456789abcdef0123 > token");
    let config = format!(
        "listeners: {{grpc: '127.0.0.1:0', http_tls: true}}
tls: {{certificate: pki/127.0.0.1.pem, key: pki/127.0.0.1.key, client_ca: pki/ca.pem}}
access: [{{certificate: viewer, role: viewer}}, {{certificate: operator, role: operator}}, {{certificate: admin, role: admin}},
  {{certificate: tenant, role: admin, cgroups: ['{scope}']}}, {{token_file: token, role: operator}}, {{user: '4321', role: viewer}}]\n{more}"
    );
    std::fs::write(rig.file("config.yaml"), config).unwrap();
    rig.restart(rustix::process::Signal::TERM);
    Some(rig)
}

fn called_by(rig: &Rig, user: &str, line: &str) -> Command {
    rig.perfctl(&format!("--config pki/{user}.yaml --addr {} {line}", rig.grpc_address()))
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Needs {
    Nothing,
    Viewer,
    Operator,
    Admin,
}

fn rule_for(method: &str) -> Needs {
    match method {
        "GetHostInfo"
        | "ListEvents"
        | "ListCgroups"
        | "ListSessions"
        | "GetSession"
        | "WaitSession"
        | "Query"
        | "StreamAggregates"
        | "Check"
        | "Watch"
        | "ServerReflectionInfo" => Needs::Viewer,
        "PlanSession" | "StartSession" | "StopSession" | "DeleteSession" | "StreamSamples"
        | "DumpThreads" => Needs::Operator,
        "ImportRecording" | "ExportRecording" | "ReadCode" => Needs::Admin,
        _ => panic!("{method} has no rule"),
    }
}

#[test]
fn every_rpc_and_route_takes_just_the_roles_that_it_should() {
    let top = Scratch::create();
    let (own, other) = (top.child("own"), top.child("other"));
    let (Some(rig), Some(_), Some(_)) =
        (remote(&own, &always_on(&top)), tool("grpcurl"), tool("curl"))
    else {
        return;
    };
    rig.run("certs foreign --user admin");
    rig.shell("mkdir expired; cp pki/ca.* expired");
    rig.run("certs expired --user admin --valid 1s");
    sleep_ms(2100);
    let socket = format!("unix://{}", rig.file("socket").display());
    let services = rig.shell(&format!("grpcurl -plaintext -protoset-out all.set {socket} describe >/dev/null; grpcurl -protoset all.set list"));
    let methods: String = services
        .lines()
        .map(|service| rig.shell(&format!("grpcurl -protoset all.set list {service}")))
        .collect();
    assert!(methods.lines().count() > 15, "{methods}");
    let routes = ["/", "/metrics", "/healthz", "/readyz"].map(|route| (route, Needs::Nothing));
    let profiles = [
        "/api/sessions",
        "/api/view",
        "/api/function",
        "/api/timeline",
        "/api/heat",
        "/debug/pprof/profile?seconds=0",
        "/pyroscope/render",
        "/pyroscope/render-diff",
        "/querier.v1.QuerierService/Series",
    ];

    let identities = [
        ("", Some(Needs::Nothing)),
        ("pki/nobody", Some(Needs::Nothing)),
        ("pki/viewer", Some(Needs::Viewer)),
        ("pki/operator", Some(Needs::Operator)),
        ("pki/admin", Some(Needs::Admin)),
        ("expired/admin", None),
        ("foreign/admin", None),
    ];
    let call = |identity: &str, method: &str, body: &str| {
        let (mut grpcurl, is_valid) =
            (tool("grpcurl").unwrap(), !identity.contains('/') || identity.starts_with("pki"));
        // It tries again until then, whatever the handshake said.
        grpcurl.args(["-connect-timeout", if is_valid { "30" } else { "1" }]);
        grpcurl
            .args(words("-protoset all.set -cacert pki/ca.pem -allow-unknown-fields"))
            .args(method.ends_with("Watch").then_some(["-max-time", "4"]).into_iter().flatten());
        grpcurl.args(
            (!identity.is_empty())
                .then(|| words(&format!("-cert {identity}.pem -key {identity}.key")))
                .into_iter()
                .flatten(),
        );
        let text = outcome(
            grpcurl.args(["-d", body, &rig.grpc_address(), method]).current_dir(rig.file("")),
        )
        .1;
        (
            ![
                "PermissionDenied",
                "Unauthenticated",
                "Unimplemented",
                "Failed to dial",
                "Unavailable",
            ]
            .iter()
            .any(|refusal| text.contains(refusal)),
            text,
        )
    };
    let try_all = |(identity, has): (&str, Option<Needs>)| {
        for method in methods.lines() {
            let (is_served, text) = call(identity, method, r#"{"name": "absent"}"#);
            assert_eq!(
                is_served,
                has >= Some(rule_for(method.rsplit('.').next().unwrap())),
                "{identity} {method}: {text}"
            );
        }
        for (route, needs) in routes.into_iter().chain(profiles.map(|route| (route, Needs::Viewer)))
        {
            let certificate = if identity.is_empty() {
                String::new()
            } else {
                format!("--cert {identity}.pem --key {identity}.key")
            };
            let status = rig.shell(&format!("curl -s -o /dev/null -w '%{{http_code}}' --cacert pki/ca.pem {certificate} 'https://{}{route}' || true", rig.http));
            assert_eq!(
                !["000", "401", "403", "404"].contains(&&*status),
                has >= Some(needs),
                "{identity} {route}: {status}"
            );
        }
    };
    std::thread::scope(|scope| {
        identities.into_iter().for_each(|identity| drop(scope.spawn(move || try_all(identity))))
    });

    rig.run(&format!("start {other} --name theirs --keep-samples"));
    let elsewhere =
        json!({"name": "theirs", "spec": {"cgroup": other.path}, "cgroup": other.path}).to_string();
    let for_a_dump = json!({"target": {"cgroup": other.path}}).to_string();
    for method in methods.lines().filter(|method| method.starts_with("cgperf.")) {
        let body = if method.ends_with("DumpThreads") { &for_a_dump } else { &elsewhere };
        let (is_served, text) = call("pki/tenant", method, body);
        let is_about_no_cgroup =
            ["GetHostInfo", "ListEvents", "ListSessions"].iter().any(|name| method.ends_with(name));
        assert!(is_served == is_about_no_cgroup && !text.contains(&other.path), "{method}: {text}");
    }
    Workload::run(&other, "name=elsewhere faults=500");
    Workload::run(&own, "name=within faults=500");
    let get = |route: &str| {
        rig.shell(&format!("curl -sg --cacert pki/ca.pem --cert pki/tenant.pem --key pki/tenant.key 'https://{}{route}", rig.http))
    };
    for answer in [get("/api/view'"), get("/querier.v1.QuerierService/Series' --json {}")] {
        assert!(
            answer.contains("within")
                && !answer.contains("elsewhere")
                && !answer.contains("theirs"),
            "{answer}"
        );
    }
    for route in
        ["/api/view?session=theirs'", &format!("/debug/pprof/profile?seconds=1&target={other}'")]
    {
        assert_mentions(&get(route), &["confined"]);
    }
    assert_mentions(
        &rig.log(),
        &[
            "refused by=\"certificate:viewer\"",
            "refused by=\"anonymous\"",
            "started session=\"theirs\" by=\"uid:0\"",
        ],
    );
}

#[test]
fn what_exposes_memory_or_kernel_addresses_is_an_admins() {
    let cgroup = Scratch::create();
    let Some(rig) = remote(&cgroup, "") else { return };
    for options in [
        "--user-regs",
        "--intr-regs",
        "--user-stack 64",
        "--phys-data",
        "--keep-samples",
        "--preset memory",
        "--filter 'ip > 0x1000'",
        "--filter 'phys_addr > 0'",
    ] {
        assert_mentions(
            &outcome(&mut called_by(&rig, "operator", &format!("start {cgroup} {options}"))).1,
            &["needs the role admin"],
        );
    }
    assert_mentions(
        &outcome(&mut called_by(
            &rig,
            "admin",
            &format!("start {cgroup} -e uprobe/config1=0x1000/"),
        ))
        .1,
        &["uprobe"],
    );
    rig.run(&format!("start {cgroup} --name s -e minor-faults,syscalls:sys_enter_mprotect -c 1 -d --phys-data --user-regs"));
    let readers = ["operator", "admin"].map(|user| {
        cgperf_tests::Owned::spawn(
            called_by(&rig, user, "stream s --json")
                .stdout(std::process::Stdio::piped())
                .stderr(std::process::Stdio::null()),
        )
    });
    let readers = readers.map(|reader| std::thread::spawn(|| reader.finish().0));
    eventually("both streams", || (list(&rig.accounting("s")["streams"]).len() == 2).then_some(()));
    output_of(&mut cgroup.shell("exec ls"));
    rig.run("stop s");
    let [masked, whole] = readers.map(|reader| reader.join().unwrap());
    assert_eq!(lines_of(&masked).len(), lines_of(&whole).len());
    for secret in ["phys_addr", "user_regs", "\"fields\"", "\"ip\":\"0xffff"] {
        assert!(whole.contains(secret) && !masked.contains(secret), "{secret}");
    }
    for (key, least) in [("function", 0), ("addr", 1), ("phys_addr", 2), ("prot", 2)] {
        for (rank, user) in ["viewer", "operator", "admin"].into_iter().enumerate() {
            assert_eq!(
                outcome(&mut called_by(&rig, user, &format!("report s --by {key}"))).0,
                i32::from(rank < least),
                "{user} {key}"
            );
        }
    }
}

#[test]
fn a_confined_caller_cannot_reach_beyond_its_cgroups() {
    let top = Scratch::create();
    let (own, other) = (top.child("own"), top.child("own-not.service"));
    let Some(rig) = remote(&own, &always_on(&top)) else { return };
    let outsider = Workload::start(&other, "faults=900 pause").paused();
    Workload::run(&own, "faults=200");
    std::os::unix::fs::symlink(&other.directory, rig.file("link")).unwrap();
    let escapes = [
        format!("{own}/../own-not.service"),
        format!("{own}-not.service"),
        format!("-p {}", outsider.pid()),
        "unit=own-not".into(),
        rig.file("link").display().to_string(),
        format!("{own} --filter 'cgroup == {other}'"),
    ];
    for target in escapes {
        assert_eq!(
            outcome(&mut called_by(&rig, "tenant", &format!("start {target}"))).0,
            1,
            "{target}"
        );
    }
    let json = |line: &str| {
        lines_of(&output_of(&mut called_by(&rig, "tenant", &format!("{line} --json")))).remove(0)
    };
    let report = json("report always-on --by cgroup");
    assert_eq!(
        (
            list(&report["rows"]).len(),
            &report["rows"][0]["cgroup"],
            &report["accounting"]["samples"]
        ),
        (1, &json!(own.path), &json!(total(&report, "/samples")))
    );
    assert_eq!(
        (list(&json("cgroups")["cgroups"]).len(), &json("list")["sessions"]),
        (1, &json!([]))
    );
    let started = json(&format!("start {own}"));
    assert_eq!(
        (&started["spec"]["duration"], &started["owner"]),
        (&json!("1h"), &json!("certificate:tenant"))
    );
}

#[test]
fn tokens_certificates_and_local_users_are_known_and_change_without_a_restart() {
    let cgroup = Scratch::create();
    let Some(rig) = remote(&cgroup, "") else { return };
    let works = |options: &str| {
        outcome(&mut rig.perfctl(&format!("--addr {} {options} list", rig.grpc_address()))).0 == 0
    };
    rig.shell("cp token old");
    assert!(
        works("--ca pki/ca.pem --token-file old")
            && !works("--ca pki/ca.pem")
            && !works("--token-file old")
    );
    rig.shell("echo another-token-of-some-length > token");
    eventually("the token to change", || {
        (works("--ca pki/ca.pem --token-file token") && !works("--ca pki/ca.pem --token-file old"))
            .then_some(())
    });

    rig.run("certs next --host 127.0.0.1 --user admin");
    rig.shell("cp next/ca.pem next/127.0.0.1.* pki/");
    eventually("the certificates to change", || {
        (works("--config next/admin.yaml") && !works("--config pki/admin.yaml")).then_some(())
    });
    assert!(!rig.log().contains("0123456789abcdef") && !rig.log().contains("another-token"));

    std::fs::copy(binary("perfctl"), rig.file("perfctl")).unwrap();
    let local = |uid: u32, line: &str| {
        rig.shell(&format!("chmod 755 .; setpriv --reuid {uid} --regid {uid} --clear-groups ./perfctl --addr unix:socket {line} 2>&1 || true"))
    };
    assert_mentions(&local(4321, "list"), &["NAME"]);
    assert_mentions(&local(4321, &format!("start {cgroup}")), &["needs the role operator"]);
    assert_mentions(&local(4322, "list"), &["uid:4322 has no role"]);
}
