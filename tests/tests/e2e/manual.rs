//! The commands and configs in the README and the manual.

use std::process::Command;

use cgperf_tests::{Pod, Rig, Scratch, Workload, binary, output_of, repository, words};

use crate::{outcome, sleep_ms};

fn blocks(language: &str) -> Vec<String> {
    let mut pages: Vec<_> = std::fs::read_dir(repository().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    pages.retain(|page| page.extension().is_some_and(|ending| ending == "md"));
    pages.sort();
    let text: String = pages
        .into_iter()
        .chain([repository().join("README.md")])
        .map(|page| std::fs::read_to_string(page).unwrap())
        .collect();
    text.split(&format!("```{language}\n"))
        .skip(1)
        .map(|rest| rest.split_once("```").unwrap().0.to_owned())
        .collect()
}

#[test]
fn each_command_works_or_lacks_only_hardware() {
    let Some(rig) = Rig::start() else { return };
    let top = Scratch::create();
    let own = &top.path[1..];
    let (unit, _backup, pod) = (
        top.child(&format!("{own}.service")),
        top.child("backup"),
        Pod::create(&top, &rig.file("logs"), [own, "checkout-7d9", "app"]),
    );
    let session = |events| format!("{{cgroup: {top}, history: true, {events}}}");
    assert!(rig.reload(&format!(
        "discovery: {{log_dir: logs}}\nsessions: {{always-on: {}, waits: {}, counters: {}}}",
        session("events: cpu-clock"),
        session("preset: waits"),
        session("events: page-faults, counting: true")
    )));
    rig.shell("mkdir cgperf; echo 'groups: {prod: [unix:socket]}' > cgperf/client.yaml");
    let _busy = [&unit, &pod.container].map(|cgroup| Workload::start(cgroup, "compute=100000"));
    rig.run(&format!("record {top} --duration 1s -o perf.data"));
    sleep_ms(1000);

    let mut names =
        [" /db", " /api", " /system.slice"].map(|path| (path, format!(" {top}"))).to_vec();
    names.extend([
        ("nginx.service", format!("{own}.service")),
        ("=prod", format!("={own}")),
        ("./app", "true".into()),
        ("--dso server", "--dso workload".into()),
        ("--since 03:10 --until 03:15", "--since 1.1s".into()),
        ("parse_request", "only_computes".into()),
        ("--callers malloc", "--callers only_computes".into()),
        ("'^parse_' --ignore json --format tree", "only_".into()),
        ("2h..1h", "2h..".into()),
    ]);
    let (text, mut without_hardware, mut worked) = (blocks("sh").concat(), Vec::new(), 0);
    for line in text
        .lines()
        .flat_map(|line| line.split(" && "))
        .filter_map(|line| line.strip_prefix("perfctl "))
    {
        let mut arguments = words(
            &names.iter().fold(line.to_owned(), |line, (name, ours)| line.replace(name, ours)),
        );
        let has = |word: &str| line.split(' ').any(|known| known == word);
        match arguments.iter().position(|word| word == "--duration") {
            Some(at) => arguments[at + 1] = "300ms".into(),
            None if has("start") || has("record") => arguments.extend(words("--duration 300ms")),
            None if has("top") => arguments.extend(words("-n 1")),
            None => {}
        }
        match outcome(rig.perfctl(if has("--json") { "" } else { "--json" }).args(&arguments)) {
            (0, _) => worked += 1,
            (1, said)
                if said.contains("FailedPrecondition") && said.contains("\"field\":\"spec.") =>
            {
                without_hardware.extend(
                    line.split("--name ")
                        .skip(1)
                        .map(|rest| format!("no session `{}`", rest.split(' ').next().unwrap())),
                );
            }
            (1, said) if without_hardware.iter().any(|absence| said.contains(absence)) => {}
            (_, said) => panic!("perfctl {line}\n{said}"),
        }
    }
    assert!(worked > 25);
}

#[test]
fn each_config_is_valid() {
    let Some(rig) = Rig::start() else { return };
    rig.run("certs . --host host --user ops");
    for config in blocks("yaml") {
        std::fs::write(rig.file("example.yaml"), config.replace("/etc/cgperf/", "")).unwrap();
        match config.contains("groups:") {
            true => drop(rig.run("--config example.yaml list")),
            false => drop(output_of(
                Command::new(binary("cgperfd"))
                    .args(words("--check --config example.yaml"))
                    .current_dir(rig.file("")),
            )),
        }
    }
}
