use cgperf_tests::{Node, Rig, assert_mentions, tool};

use crate::{FAULTS, capabilities, metric, samples_by};

const IMAGE: &str = "localhost/shop:test";
const COMPOSE: &str = "docker-compose -f $REPOSITORY/deploy/compose/compose.yaml -f override.yaml";
const START_DOCKER: &str = "echo {} > docker.json
    setsid dockerd --config-file docker.json --iptables=false --ip-forward=false --bridge=none \
        --oom-score-adjust $(< /proc/self/oom_score_adj) &>> docker.log &";

fn perfctl(line: &str) -> String {
    format!("docker exec cgperf-cgperfd-1 perfctl {line}")
}

/// The node has no bridge, and no Pyroscope to push to.
fn write_override(node: &Node) {
    let shipped = include_str!("../../../deploy/compose/cgperfd.yaml");
    let faults = format!("sessions:\n  faults: {{cgroup: /docker, attach: cgroup, {FAULTS}}}\n");
    let config = shipped.split_once("push:").unwrap().0.replace("sessions:\n", &faults);
    std::fs::write(node.file("cgperfd.yaml"), config).unwrap();
    let volume = format!("{}:/etc/cgperf/compose.yaml:ro", node.file("cgperfd.yaml").display());
    let service = format!("{{network_mode: host, ports: !reset [], volumes: ['{volume}']}}");
    std::fs::write(node.file("override.yaml"), format!("services: {{cgperfd: {service}}}"))
        .unwrap();
}

fn run_briefly(node: &Node, prefix: &str, count: usize) {
    for number in 0..count {
        node.run(&format!(
            "docker run --rm --network none --name {prefix}-{number} {IMAGE} faults=3000"
        ));
    }
    let keys = ["container", "service_name", "image"];
    let report = perfctl(&format!("--json report faults:/ --by {}", keys.join(",")));
    node.until(&report, |report| {
        let rows = samples_by(report, &keys);
        (0..count).all(|number| rows.get(&format!("{prefix}-{number} shop {IMAGE}")) >= Some(&3000))
    });
}

#[test]
fn the_image_runs_from_the_compose_file_and_names_every_container() {
    let (Some(_), Some(_), Some(rig)) = (tool("dockerd"), tool("docker-compose"), Rig::start())
    else {
        return;
    };
    let Some(node) = Node::start("docker") else { return };
    node.run(START_DOCKER);
    node.until("docker version", |_| true);
    node.run("docker load < cgperf.tar; docker load < shop.tar");
    write_override(&node);
    node.run(&format!("{COMPOSE} up -d cgperfd"));
    let await_runtime = || {
        node.until("curl -fsS http://127.0.0.1:7471/metrics", |metrics| {
            metric(metrics, &["cgperf_runtime_up"]) == Some(1.0)
                && metric(metrics, &["cgperf_declared_session_up", "faults"]) == Some(1.0)
        });
        node.until(&perfctl("cgroups"), |cgroups| cgroups.contains("cgperf-cgperfd-1"));
    };
    await_runtime();
    let (inside, outside) =
        (capabilities(&node.json(&perfctl("--json info"))), capabilities(&rig.json("info")));
    for name in ["profiling", "kernel_filters"] {
        assert_eq!(inside[name], outside[name], "{name}");
    }

    node.run(&format!(
        "docker run -d --network none --user 1000 --label com.docker.compose.service=web {IMAGE} split=3000 sleep=9999"
    ));
    node.until(&perfctl("report service_name=web --format folded"), |it| it.contains(";sixty "));
    run_briefly(&node, "brief", 8);

    node.run(&format!("{COMPOSE} up -d --force-recreate cgperfd"));
    await_runtime();
    assert_mentions(&node.run(&perfctl("report service_name=web")), &["sixty"]);
    run_briefly(&node, "later", 1);
}
