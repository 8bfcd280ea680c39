//! One client, and three daemons on a network of their own.

use std::process::{Command, Stdio};

use cgperf_tests::{
    Owned, Pod, Rig, Scratch, Workload, assert_mentions, binary, eventually, has_root, number,
    output_of, sum_where, tool, words,
};
use serde_json::Value;

use crate::{lines_of, list, outcome, total};

struct Network(Workload);

impl Network {
    fn create() -> Self {
        Self(
            Workload::spawn(Command::new("unshare").args([
                "-n",
                "sh",
                "-ec",
                "ip link set lo up; echo paused; exec cat",
            ]))
            .paused(),
        )
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["-n", "-t", &self.0.pid().to_string()]).arg(program);
        command
    }

    fn shell(&self, line: &str) {
        output_of(self.command("sh").args(["-ec", line]));
    }
}

/// Host N is 10.0.N.2, and its preset `p` samples one fault in 2^N.
struct Fleet {
    hosts: Vec<(Rig, Network)>,
    home: Rig,
    network: Network,
}

impl Fleet {
    fn create() -> Option<Self> {
        tool("ip").filter(|_| has_root())?;
        let (home, network) = (Rig::start()?, Network::create());
        home.run("certs pki --host 10.0.0.2,all.test --host 10.0.1.2,all.test --host 10.0.2.2,all.test --user ops");
        home.shell("echo 'groups: {prod: [10.0.0.2, 10.0.1.2, 10.0.2.2]}' >> pki/ops.yaml");
        let host = |n: usize| {
            let (own, pki) = (Network::create(), home.file("pki").display().to_string());
            network.shell(&format!("ip link add to{n} type veth peer eth0 netns {}; ip address add 10.0.{n}.1/24 dev to{n}; ip link set to{n} up", own.0.pid()));
            own.shell(&format!("ip address add 10.0.{n}.2/24 dev eth0; ip link set eth0 up"));
            let mut daemon = own.command(binary("cgperfd"));
            // The first two have one name, and so go by their addresses.
            let name = if n == 2 { "web" } else { "localhost" };
            daemon.args(["--listen", &format!("10.0.{n}.2"), "--host-name", name]);
            let tls = format!(
                "tls: {{certificate: {pki}/10.0.{n}.2.pem, key: {pki}/10.0.{n}.2.key, client_ca: {pki}/ca.pem}}"
            );
            let rest = format!(
                "access: [{{certificate: ops, role: operator}}]\ndiscovery: {{log_dir: logs}}\npresets: {{p: {{events: page-faults, period: {}}}}}",
                1 << n
            );
            (Rig::launch(daemon, &format!("{tls}\n{rest}")), own)
        };
        Some(Self { hosts: (0..3).map(host).collect(), home, network })
    }

    fn perfctl(&self, line: &str) -> Command {
        let mut command = self.network.command(binary("perfctl"));
        command
            .env("PERFCTL_CONFIG", self.home.file("pki/ops.yaml"))
            .env("PERFCTL_ADDR", "@prod")
            .args(words(line));
        command
    }

    fn json(&self, line: &str) -> Value {
        lines_of(&output_of(self.perfctl(line).arg("--json"))).remove(0)
    }

    fn stream(&self) -> Owned {
        let file = |name| std::fs::File::create(self.home.file(name)).unwrap();
        let reader =
            Owned::spawn(self.perfctl("stream s --json").stdout(file("out")).stderr(file("err")));
        eventually("every stream", || {
            self.hosts
                .iter()
                .all(|(rig, _)| rig.accounting("s")["streams"][0].is_object())
                .then_some(())
        });
        reader
    }
}

#[test]
fn three_hosts_merge_into_the_sum_of_their_parts_and_a_dead_one_is_named() {
    let Some(mut fleet) = Fleet::create() else { return };
    let cgroup = Scratch::create();
    fleet.json(&format!("start {cgroup} --name s --preset p"));
    let reader = fleet.stream();
    Workload::run(&cgroup, "pin=0 faults=4000");
    assert_eq!(list(&fleet.json("top s -n 1 -I 100ms --by host")["rows"]).len(), 3);
    assert_eq!(fleet.json("stop s")["state"], "stopped");
    assert_eq!(reader.finish().1, Some(0));

    let parts: Vec<_> =
        fleet.hosts.iter().map(|(rig, _)| total(&rig.json("report s"), "/samples")).collect();
    let (merged, by_host, streamed) = (
        fleet.json("report s"),
        fleet.json("report s --by host,function"),
        lines_of(&fleet.home.shell("cat out")),
    );
    assert_eq!(
        (total(&merged, "/samples"), number(&merged["accounting"]["samples"])),
        (parts.iter().sum(), parts.iter().sum())
    );
    assert_eq!(sum_where(&merged, "function", "touch", "/samples"), 4000 + 2000 + 1000);
    for (n, &part) in parts.iter().enumerate() {
        let host = ["10.0.0.2", "10.0.1.2", "web"][n];
        assert_eq!(
            [
                sum_where(&by_host, "host", host, "/samples"),
                streamed.iter().filter(|sample| sample["host"] == host).count() as u64
            ],
            [part; 2]
        );
    }
    assert_eq!(fleet.json("diff s s")["after"]["samples"], total(&merged, "/samples"));
    assert_eq!(
        total(&fleet.json("--addr 10.0.0.2 --addr 10.0.0.2:7470 report s"), "/samples"),
        parts[0]
    );

    let mut by_name = fleet.network.command("unshare");
    let line = "printf '10.0.%s.2 all.test\\n' 0 1 2 > hosts; echo 'multi on' > host.conf; mount --bind hosts /etc/hosts; RESOLV_HOST_CONF=$PWD/host.conf \"$0\" --config pki/ops.yaml --addr all.test list --json";
    let listed = lines_of(&output_of(
        by_name
            .args(["-m", "sh", "-ec", line])
            .arg(binary("perfctl"))
            .current_dir(fleet.home.file("")),
    ))
    .remove(0);
    assert_eq!(
        list(&listed["sessions"]).iter().map(|session| &session["host"]).collect::<Vec<_>>(),
        ["10.0.0.2:7470", "10.0.1.2:7470", "web"]
    );

    let pod = Pod::create(&cgroup, &fleet.hosts[1].0.file("logs"), ["prod", "checkout-7d9", "app"]);
    fleet.json("start pod=prod/checkout-7d9 --name found");
    assert_eq!(
        (&fleet.json("show found")["hosts"][0]["host"], &fleet.json("show found")["cgroup"]),
        (&"10.0.1.2".into(), &pod.cgroup.path.as_str().into())
    );

    fleet.hosts.remove(1);
    let output = fleet.perfctl("report s --json").stderr(Stdio::piped()).output().unwrap();
    assert_eq!(
        (output.status.code(), total(&serde_json::from_slice(&output.stdout).unwrap(), "/samples")),
        (Some(3), parts[0] + parts[2])
    );
    assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["\"host\":\"10.0.1.2\""]);
    assert_eq!(outcome(&mut fleet.perfctl("--addr 10.0.1.2 list")).0, 1);
}

#[test]
fn a_partition_is_reported_and_the_stream_recovers_with_its_gap_counted() {
    let Some(fleet) = Fleet::create() else { return };
    let cgroup = Scratch::create();
    fleet.json(&format!("start {cgroup} --name s --preset p"));
    let (reader, has_said) =
        (fleet.stream(), |word: &str| fleet.home.shell("cat err").contains(word).then_some(()));
    fleet.hosts[0].1.shell("ip link set eth0 down");
    Workload::run(&cgroup, "pin=0 faults=1000");
    eventually("the loss to be told", || has_said(r#"{"host":"10.0.0.2","connection":"lost"}"#));
    fleet.hosts[0].1.shell("ip link set eth0 up");
    eventually("the recovery", || has_said("restored"));
    Workload::run(&cgroup, "pin=0 faults=200");
    fleet.json("stop s");
    assert_eq!(reader.finish().1, Some(0));

    let lines = lines_of(&fleet.home.shell("cat out"));
    let of = |host: &'static str| lines.iter().filter(move |line| line["host"] == host);
    let touches = |host| of(host).filter(|line| line["stack"][0]["function"] == "touch").count();
    assert_eq!(["10.0.0.2", "10.0.1.2"].map(touches), [200, 600]);
    assert_eq!(
        of("10.0.0.2").map(|line| line["dropped"].as_u64().unwrap_or(1)).sum::<u64>(),
        number(&fleet.hosts[0].0.accounting("s")["samples"])
    );
}
