//! What `deploy` makes, put to use.

use std::process::{Command, Stdio};

use cgperf_tests::{
    Container, Owned, Rig, Scratch, Workload, assert_mentions, binary, client, eventually,
    output_of, repository, tool,
};
use serde_json::json;

use crate::privileges::unit_capabilities;
use crate::touches;

fn package(rig: &Rig, kind: &str) -> String {
    let mut script = Command::new(repository().join("deploy/package"));
    output_of(
        script
            .arg(kind)
            .env("BINARIES", binary("cgperfd").parent().unwrap())
            .env("OUTPUT", rig.file("")),
    )
    .trim()
    .to_owned()
}

#[test]
fn the_deb_installs_and_profiles() {
    let (Some(rig), Some(_), Some(_), Some(_)) =
        (Rig::start(), tool("dpkg"), tool("help2man"), tool("systemd-analyze"))
    else {
        return;
    };
    let (deb, cgroup) = (package(&rig, "deb"), Scratch::create());
    // What it installs goes to overlays that only this shell sees.
    let script = format!(
        r#"mkdir layers; mount -t tmpfs none layers; mount -t tmpfs none /run
        for top in etc usr var; do
            mkdir layers/$top layers/$top.work
            mount -t overlay -o lowerdir=/$top,upperdir=layers/$top,workdir=layers/$top.work none /$top
        done
        dpkg --path-include '/usr/share/*' -i {deb} >&2
        systemd-analyze verify --man=no /lib/systemd/system/cgperfd.service 2>&1 | grep cgperf && exit 1
        zcat /usr/share/man/man1/perfctl-start.1.gz | grep -q call.-graph; test -s /usr/share/bash-completion/completions/perfctl
        sed -i 's|cgroup: /$|cgroup: {cgroup}|; s|127.0.0.1:7471|127.0.0.1:0|' /etc/cgperf/cgperfd.yaml
        install -d -o cgperf /run/cgperf /var/lib/cgperf
        setpriv --reuid cgperf --regid cgperf {} $(sed -n 's/^ExecStart=//p' /lib/systemd/system/cgperfd.service) >&2 &
        trap "kill $!" EXIT
        until perfctl show always-on >/dev/null 2>&1; do kill -0 $!; sleep 0.1; done
        {} join={} compute=500
        perfctl report {cgroup}
        dpkg -P cgperf >&2; test ! -e /var/lib/cgperf"#,
        unit_capabilities(),
        binary("workload").display(),
        cgroup.processes().display()
    );
    assert_mentions(
        &output_of(
            Command::new("unshare").args(["-m", "sh", "-exc", &script]).current_dir(rig.file("")),
        ),
        &["only_computes"],
    );
}

#[test]
fn the_image_profiles_a_cgroup_from_inside_runc() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("buildah")) else { return };
    let (image, home, cgroup) = (package(&rig, "image"), Scratch::create(), Scratch::create());
    let entrypoint = rig.shell(&format!(
        r#"b="buildah --root $PWD/store --runroot $PWD/store --storage-driver vfs"
        name=$($b from -q oci-archive:{image}); cp -a $($b mount $name) rootfs; $b inspect --format '{{{{index .OCIv1.Config.Entrypoint 0}}}}' $name"#
    ));
    let (container, capabilities) = (
        Container::under(&home),
        [
            "PERFMON",
            "BPF",
            "SYS_PTRACE",
            "DAC_READ_SEARCH",
            "CHECKPOINT_RESTORE",
            "SYSLOG",
            "IPC_LOCK",
            "SYS_NICE",
            "SYS_ADMIN",
        ]
        .map(|name| format!("CAP_{name}")),
    );
    let runc = container.command(&rig.file(""), "cgperfd", &[entrypoint.trim(), "--http", "off"], |spec| {
        spec["process"]["capabilities"] = json!({"bounding": capabilities, "effective": capabilities, "permitted": capabilities});
        spec["linux"]["namespaces"] = json!([{"type": "mount"}, {"type": "network"}, {"type": "uts"}, {"type": "ipc"}]);
        let mounts = spec["mounts"].as_array_mut().unwrap();
        mounts.retain(|mount| mount["type"] != "cgroup");
        mounts.push(json!({"destination": "/sys/fs/cgroup", "type": "bind", "source": "/sys/fs/cgroup", "options": ["rbind", "ro"]}));
    });
    let Some(mut runc) = runc else { return };
    let runc = Owned::spawn(runc.stdin(Stdio::null()));
    let inside = "--addr unix:rootfs/run/cgperf/cgperf.sock";
    eventually("the daemon", || rig.file("rootfs/run/cgperf/cgperf.sock").exists().then_some(()));
    let started = crate::outcome(
        &mut rig.perfctl(&format!("{inside} start {cgroup} --name s -e page-faults -c 1")),
    );
    Workload::run(&cgroup, "faults=1234");
    let found = (started.0 == 0).then(|| touches(&rig, &format!("s {inside}")));
    runc.signal(rustix::process::Signal::TERM);
    assert_eq!((found, runc.finish().1), (Some(1234), Some(0)), "{started:?}");
}

#[test]
fn the_charts_config_and_composes_are_valid() {
    let (Some(rig), Some(mut helm)) = (Rig::start(), tool("helm")) else { return };
    let rendered = output_of(
        helm.args(["template", "--set", "criSocket=/run/x.sock", "-s", "templates/config.yaml"])
            .arg(repository().join("deploy/helm/cgperf")),
    );
    std::fs::write(rig.file("chart.yaml"), rendered.split_once("cgperfd.yaml: |").unwrap().1)
        .unwrap();
    for config in [rig.file("chart.yaml"), repository().join("deploy/compose/cgperfd.yaml")] {
        output_of(Command::new(binary("cgperfd")).arg("--check").arg("--config").arg(config));
    }
}

#[test]
fn the_python_client_prints_the_hottest_function() {
    let (Some(rig), Some(mut python)) =
        (Rig::start(), client("../../deploy/python/top_functions.py"))
    else {
        return;
    };
    let cgroup = Scratch::create();
    let _busy = Workload::start(&cgroup, "compute=100000");
    python
        .env("PYTHONPATH", repository().join("proto"))
        .arg(format!("unix://{}", rig.file("socket").display()));
    assert_mentions(
        output_of(python.args([&cgroup.path, "--seconds", "1"])).lines().next().unwrap(),
        &["'only_computes'"],
    );
    assert_eq!(rig.json("list")["sessions"], json!([]));
}
