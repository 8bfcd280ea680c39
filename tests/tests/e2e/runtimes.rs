//! Names from container runtimes.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};

use cgperf_tests::{
    Container, Owned, Rig, Scratch, Workload, eventually, output_of, repository, tool,
};
use serde_json::{Value, json};

use crate::{always_on, touches};

#[test]
fn a_runtime_that_is_down_delays_labels_and_loses_no_samples() {
    let Some(rig) = Rig::start() else { return };
    let (top, id) = (Scratch::create(), "5e".repeat(32));
    let container = top.child(&format!("docker-{id}.scope"));
    assert!(rig.reload(&(always_on(&top) + "discovery: {docker_socket: docker.sock}")));
    Workload::run(&container, "faults=600");
    eventually("the runtime to be missed", || {
        (rig.metric("cgperf_runtime_up{runtime=\"docker\"}") == Some(0.0)).then_some(())
    });
    assert_eq!(touches(&rig, &format!("container={id}")), 600);

    let body = json!([{"Id": id, "Names": ["/shop-db-1"], "Image": "postgres:17", "Labels": {"com.docker.compose.service": "db"}}]).to_string();
    let docker = UnixListener::bind(rig.file("docker.sock")).unwrap();
    // It hangs up on those who ask for events.
    for mut call in docker.incoming().flatten() {
        let request = BufReader::new(&call).lines().next().unwrap().unwrap();
        if request.contains("/containers/json") {
            write!(call, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                .unwrap();
            break;
        }
    }
    eventually("the labels", || {
        (rig.json(&format!("cgroups {container}"))["cgroups"][0]["labels"]["image"]
            == "postgres:17")
            .then_some(())
    });
    Workload::run(&container, "faults=50");
    assert!(touches(&rig, "service_name=db") >= 50);
}

const CONTAINERD: &str = r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/shop:7"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
containerd = { snapshotter = "native" }
"#;

#[test]
fn containerd_names_a_pod_its_container_and_its_image() {
    let (Some(rig), Some(_), Some(_), Some(_)) =
        (Rig::start(), tool("containerd"), tool("buildah"), tool("grpcurl"))
    else {
        return;
    };
    let (top, uid) = (Scratch::create(), "0a1b2c3d-0000-4000-8000-00000000000f");
    let (_leftovers, pod) = (Container::under(&top), top.child(&format!("pod{uid}")));
    std::fs::write(rig.file("containerd.toml"), CONTAINERD).unwrap();
    rig.shell(r#"mkdir image; cc -static -O0 -pthread $W/workload.c -o image/workload
        printf 'FROM scratch\nCOPY workload /\nENTRYPOINT ["/workload", "compute=1", "sleep=60"]' > image/Containerfile
        b="buildah --root $PWD/store --runroot $PWD/store --storage-driver vfs"
        $b build -q --isolation chroot -t shop:7 image; $b push -q shop:7 docker-archive:image.tar:localhost/shop:7"#);
    // Its shims' sockets go under /run whatever it is told, and it opens a port.
    let line = "mount -t tmpfs none /run; ip link set lo up; exec containerd -c containerd.toml --root $PWD/root --state /run/containerd -a $PWD/cri.sock";
    let _containerd = Owned::spawn(
        Command::new("unshare")
            .args(["-mn", "sh", "-ec", line])
            .current_dir(rig.file(""))
            .stderr(Stdio::null()),
    );
    eventually("containerd", || rig.file("cri.sock").exists().then_some(()));
    rig.shell("ctr -a $PWD/cri.sock -n k8s.io images import --snapshotter native image.tar");
    let grpcurl = |method: &str, body: &Value| {
        let mut grpcurl = tool("grpcurl").unwrap();
        grpcurl
            .args(["-plaintext", "-proto", "kubelet.proto", "-import-path"])
            .arg(repository().join("tests/clients"))
            .args(["-d", &body.to_string()]);
        grpcurl
            .arg(format!("unix://{}", rig.file("cri.sock").display()))
            .arg(format!("runtime.v1.RuntimeService/{method}"));
        grpcurl
    };
    let call = |method: &str, body: Value| {
        serde_json::from_str::<Value>(&output_of(&mut grpcurl(method, &body))).unwrap()
    };
    assert!(rig.reload(
        &(always_on(&top)
            + "discovery: {cri_socket: cri.sock, pod_labels: [app.kubernetes.io/name]}")
    ));

    let linux = json!({"cgroup_parent": pod.path, "security_context": {"namespace_options": {"network": 2}}});
    let config = json!({"metadata": {"name": "checkout-7d9", "namespace": "prod", "uid": uid}, "labels": {"app.kubernetes.io/name": "shop", "secret": "x"}, "linux": linux});
    eventually("the CRI", || {
        grpcurl("Version", &json!({})).output().unwrap().status.success().then_some(())
    });
    let sandbox = call("RunPodSandbox", json!({"config": config}))["id"].take();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually("the pod's labels", || {
            rig.perfctl("cgroups pod=prod/checkout-7d9")
                .output()
                .unwrap()
                .status
                .success()
                .then_some(())
        });
        let container = json!({"metadata": {"name": "app"}, "image": {"image": "localhost/shop:7"}, "command": ["/workload", "sleep=7", "faults=900", "sleep=60"], "linux": {}});
        let id = call(
            "CreateContainer",
            json!({"pod_sandbox_id": sandbox, "config": container, "sandbox_config": config}),
        )["id"]
            .take();
        call("StartContainer", json!({"id": id}));
        let target = "pod=prod/checkout-7d9,container=app,service_name=prod/app,image=localhost/shop:7,app_kubernetes_io_name=shop";
        eventually("the container's labels", || {
            rig.perfctl(&format!("cgroups {target}"))
                .output()
                .unwrap()
                .status
                .success()
                .then_some(())
        });
        eventually("its faults", || (touches(&rig, target) == 900).then_some(()));
        assert!(!rig.run(&format!("cgroups {top}")).contains("secret"));
    }));
    for method in ["StopPodSandbox", "RemovePodSandbox"] {
        call(method, json!({"id": sandbox}));
    }
    outcome.unwrap();
}
