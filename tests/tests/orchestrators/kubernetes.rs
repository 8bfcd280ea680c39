use cgperf_tests::{Node, assert_mentions, repository, skip, tool};

use crate::{FAULTS, capabilities, metric, samples_by};

const HELM_OPTIONS: &str =
    "cgperf $REPOSITORY/deploy/helm/cgperf -n profiling --set image.pullPolicy=Never";
const IMAGE: &str = "localhost/shop:test";

struct Cluster(Node);

impl Cluster {
    fn start() -> Option<Self> {
        tool("helm")?;
        if !repository().join("target/kubernetes/bin/kubelet").exists() {
            return skip("it needs Kubernetes; run tests/install-tools");
        }
        let node = Node::start("kubernetes")?;
        node.run(
            "$REPOSITORY/tests/node/kubernetes cgroupfs pause
            for image in cgperf shop; do ctr --namespace k8s.io images import $image.tar; done
            for namespace in profiling prod; do kubectl create namespace $namespace; done",
        );
        node.until("kubectl -n prod get serviceaccount default", |_| true);
        Some(Self(node))
    }

    /// The command line that runs it in the daemon's pod.
    fn perfctl(line: &str) -> String {
        format!("kubectl -n profiling exec daemonset/cgperf -- perfctl {line}")
    }

    fn daemons_address(&self) -> String {
        self.0.run("kubectl -n profiling get pod -o jsonpath='{.items[0].status.podIP}'")
    }

    fn await_metrics(&self, passes: impl Fn(&str) -> bool) -> String {
        self.0.until(&format!("curl -fsS http://{}:7471/metrics", self.daemons_address()), passes)
    }

    fn apply(&self, manifest: &str) {
        std::fs::write(self.0.file("manifest.yaml"), manifest).unwrap();
        self.0.run("kubectl -n prod apply -f manifest.yaml");
    }

    fn upgrade(&self, options: &str) {
        self.0.run(&format!("helm upgrade {HELM_OPTIONS} --reuse-values {options}"));
        self.0.run("kubectl -n profiling rollout status daemonset/cgperf --timeout 5m");
    }

    /// Waits until the keys' values in the session `faults` are just those, each with at least so many.
    #[track_caller]
    fn await_faults(
        &self,
        selector: &str,
        keys: &[&str],
        values: usize,
        least: u64,
    ) -> Vec<String> {
        let line = format!("--json report faults:{selector} --by {}", keys.join(","));
        let report = self.0.until(&Self::perfctl(&line), |report| {
            samples_by(report, keys).values().filter(|&&faults| faults >= least).count() == values
        });
        let rows = samples_by(&report, keys).into_iter();
        rows.filter(|(_, faults)| *faults >= least).map(|(key, _)| key).collect()
    }
}

fn pod(name: &str, steps: &str, restart_policy: &str) -> String {
    let steps: Vec<_> = steps.split(' ').collect();
    format!(
        "metadata: {{labels: {{app: {name}, team: red}}}}, spec: {{restartPolicy: {restart_policy}, \
         terminationGracePeriodSeconds: 0, containers: [{{name: {name}, image: '{IMAGE}', \
         imagePullPolicy: Never, args: {steps:?}}}]}}"
    )
}

fn job(name: &str, pods: usize) -> String {
    format!(
        "{{apiVersion: batch/v1, kind: Job, metadata: {{name: {name}}}, spec: {{completions: {pods}, \
         parallelism: 4, ttlSecondsAfterFinished: 0, template: {{{}}}}}}}",
        pod(name, "faults=3000", "Never")
    )
}

fn pod_security_is_named(Cluster(node): &Cluster) {
    node.run("kubectl label namespace profiling pod-security.kubernetes.io/enforce=baseline");
    let refusal = node.run(&format!("! helm install {HELM_OPTIONS} 2>&1"));
    assert_mentions(&refusal, &["Pod Security level `baseline`"]);
    node.run(refusal.split_once("or run: ").unwrap().1);
}

fn the_notes_lead_to_a_flame_graph(cluster: &Cluster) {
    let node = &cluster.0;
    let notes = node.run(&format!("helm install {HELM_OPTIONS}"));
    let steps: Vec<_> = notes.lines().filter_map(|line| line.strip_prefix("    ")).collect();
    let (forwarding, steps) = steps.split_last().unwrap();
    node.run(steps[0]);
    node.run(&format!(
        "kubectl run my-pod --image {IMAGE} --image-pull-policy Never -- split=3000 sleep=9999"
    ));
    let printed = node.until(&steps.join("\n"), |printed| printed.contains("sixty"));
    assert_mentions(&std::fs::read_to_string(node.file("flames.html")).unwrap(), &["sixty"]);

    let script = format!("{}\nexec {forwarding}", steps.join("\n"));
    node.run(&format!("({script}) &> forward.log &"));
    let (link, view) = printed.lines().last().unwrap().split_once('#').unwrap();
    let (page, token) = link.split_once("?token=").unwrap();
    node.until(&format!("curl -fsS '{link}'"), |page| page.contains("<canvas"));
    let ask = format!("curl -fsS -H 'Authorization: Bearer {token}' '{page}api/view?{view}'");
    node.until(&ask, |view| view.contains("sixty"));
}

/// It also turns on what the later steps need.
fn an_upgrade_keeps_the_history(cluster: &Cluster) {
    let values = format!(
        "criSocket: /run/containerd/containerd.sock
tlsSecret: tls
resources: {{limits: {{memory: 512Mi}}}}
config:
  access: [{{certificate: ops, role: viewer}}]
  discovery: {{pod_labels: [team]}}
  sessions: {{faults: {{cgroup: /kubepods, attach: cgroup, {FAULTS}}}}}"
    );
    std::fs::write(cluster.0.file("values.yaml"), values).unwrap();
    cluster.0.run(
        "perfctl certs pki --host cgperf.profiling.svc --user ops; cd pki
        kubectl -n profiling create secret generic tls --from-file ca.crt=ca.pem \
            --from-file tls.crt=cgperf.profiling.svc.pem --from-file tls.key=cgperf.profiling.svc.key",
    );
    cluster.upgrade("--values values.yaml");
    assert_mentions(&cluster.0.run(&Cluster::perfctl("report pod=default/my-pod")), &["sixty"]);
    let limit = metric(&cluster.await_metrics(|_| true), &["cgperf_memory_limit_bytes"]);
    assert_eq!(limit, Some(f64::from(384 << 20)));
}

fn replicas_restarts_and_jobs_have_their_labels(cluster: &Cluster) {
    cluster.apply(&format!(
        "{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: web}}, spec: {{selector: \
         {{matchLabels: {{app: web}}}}, template: {{{}}}}}}}",
        pod("web", "faults=3000 sleep=9999", "Always")
    ));
    let keys = ["service_name", "namespace", "container", "image", "team"];
    let labels = cluster.await_faults("container=web", &keys, 1, 3000);
    assert_eq!(labels, [format!("prod/web prod web {IMAGE} red")]);
    cluster.0.run("kubectl -n prod scale deployment web --replicas 3");
    let pods = cluster.await_faults("service_name=prod/web", &["pod"], 3, 3000);
    assert_eq!(
        pods.join("\n"),
        cluster.0.run("kubectl -n prod get pod -o custom-columns=:metadata.name --no-headers")
    );

    let crashing = pod("crash", "faults=3000 exit=1", "Always").replacen("{", "{name: crash, ", 1);
    cluster.apply(&format!("{{apiVersion: v1, kind: Pod, {crashing}}}"));
    cluster.0.until(
        &Cluster::perfctl("--json report faults:service_name=prod/crash --by container_id"),
        |report| {
            samples_by(report, &["container_id"]).values().filter(|&&faults| faults >= 3000).count()
                > 1
        },
    );
    cluster.0.run("kubectl -n prod delete pod crash");

    cluster.apply(&job("batch", 8));
    cluster.await_faults(&format!("service_name=prod/batch,image={IMAGE}"), &["pod"], 8, 3000);
}

fn labels_outlast_a_restart_of_containerd(cluster: &Cluster) {
    let await_runtime = |state| {
        cluster.await_metrics(|metrics| metric(metrics, &["cgperf_runtime_up"]) == Some(state))
    };
    cluster.0.run("kill $(< containerd.pid)");
    await_runtime(0.0);
    cluster.0.run("$REPOSITORY/tests/node/kubernetes containerd");
    await_runtime(1.0);
    cluster.apply(&job("later", 1));
    let labels = cluster.await_faults("service_name=prod/later", &["image", "team"], 1, 3000);
    assert_eq!(labels, [format!("{IMAGE} red")]);
}

fn two_daemons_merge_by_their_names(cluster: &Cluster) {
    let node = &cluster.0;
    let config = format!(
        "tls: {{certificate: pki/cgperf.profiling.svc.pem, key: pki/cgperf.profiling.svc.key, client_ca: pki/ca.pem}}
access: [{{certificate: ops, role: viewer}}]
sessions: {{faults: {{cgroup: /kubepods, attach: cgroup, {FAULTS}}}}}"
    );
    std::fs::write(node.file("second.yaml"), config).unwrap();
    node.run(
        "cgperfd --config second.yaml --host-name second --listen 127.0.0.1:7480 --http off --state-dir second &> second.log &
        echo $! > second.pid
        # It gives up when a connection is reset.
        while sleep 0.1; do kubectl -n profiling port-forward daemonset/cgperf 7470 || true; done &> forward.log &",
    );
    let perfctl = "perfctl --config pki/ops.yaml --addr 127.0.0.1,127.0.0.1:7480";
    node.until(&format!("! {perfctl} list 2>&1"), |said| said.contains("--server-name"));
    let perfctl = format!("{perfctl} --server-name cgperf.profiling.svc --json");
    node.until(&format!("{perfctl} show faults"), |shown| shown.contains("second"));
    cluster.apply(&job("both", 1));
    let report = format!("{perfctl} report faults:service_name=prod/both");
    let by_host = node.until(&format!("{report} --by host"), |report| {
        samples_by(report, &["host"]).values().filter(|&&faults| faults >= 3000).count() == 2
    });
    node.until("kubectl -n prod get job", str::is_empty);
    assert_eq!(samples_by(&by_host, &["host"]).into_keys().collect::<Vec<_>>(), ["node", "second"]);
    let parts = samples_by(&node.until(&format!("{report} --by host"), |_| true), &["host"]);
    let merged =
        samples_by(&node.until(&format!("{report} --by container"), |_| true), &["container"]);
    assert_eq!(merged["both"], parts.values().sum::<u64>());
    node.run("kill $(< second.pid)");
}

fn it_does_as_much_without_privilege(cluster: &Cluster) {
    let info = || capabilities(&cluster.0.json(&Cluster::perfctl("--json info")));
    let privileged = info();
    cluster.upgrade("--set privileged=false");
    let context =
        "kubectl -n profiling get pod -o jsonpath='{.items[0].spec.containers[0].securityContext}'";
    assert!(!cluster.0.run(context).contains("privileged"));
    assert_eq!(info(), privileged);
    let other_user = pod("plain", "split=3000 sleep=9999", "Never")
        .replacen("{", "{name: plain, ", 1)
        .replace("spec: {", "spec: {securityContext: {runAsUser: 1000}, ");
    cluster.apply(&format!("{{apiVersion: v1, kind: Pod, {other_user}}}"));
    let of_pod = format!("pod=prod/plain,image={IMAGE} --format folded");
    cluster.0.until(&Cluster::perfctl(&format!("report {of_pod}")), |it| it.contains(";sixty "));
    cluster.0.until(&Cluster::perfctl(&format!("report waits:{of_pod} --idle")), |it| {
        it.contains("main;")
    });
}

/// One cluster serves for all, since it takes long to start.
#[test]
fn the_chart_profiles_a_cluster() {
    let Some(cluster) = Cluster::start() else { return };
    type Step = fn(&Cluster);
    let steps: [(&str, Step); _] = [
        ("Pod Security", pod_security_is_named),
        ("the chart's notes", the_notes_lead_to_a_flame_graph),
        ("an upgrade", an_upgrade_keeps_the_history),
        ("labels", replicas_restarts_and_jobs_have_their_labels),
        ("containerd's restart", labels_outlast_a_restart_of_containerd),
        ("two daemons", two_daemons_merge_by_their_names),
        ("no privilege", it_does_as_much_without_privilege),
    ];
    for (name, step) in steps {
        let began = std::time::Instant::now();
        step(&cluster);
        println!("{name}: passed in {:.0?}", began.elapsed());
    }
}
