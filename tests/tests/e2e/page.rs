//! The page, in Chromium. Each script in `tests/clients/page` has its own steps.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use cgperf_tests::{Owned, Rig, Scratch, Workload, binary, client, has_root, repository, tool};
use rustix::process::Signal;

use crate::{always_on, make_calls, start_in};

fn script(name: &str) -> Option<Command> {
    tool("chromium").filter(|_| has_root())?;
    client(&format!("page/{name}.js"))
}

/// The script asks for something with a line of output, and gets a line back.
fn serve(mut script: Command, mut answer: impl FnMut(&str) -> String) {
    let mut node = Owned::spawn(script.stdin(Stdio::piped()).stdout(Stdio::piped()));
    for request in BufReader::new(node.0.stdout.take().unwrap()).lines() {
        writeln!(node.0.stdin.as_ref().unwrap(), "{}", answer(&request.unwrap()).trim()).unwrap();
    }
    assert_eq!(node.finish().1, Some(0));
}

fn link_to(rig: &Rig) -> String {
    format!("http://{}/?token={}", rig.http, rig.token())
}

#[test]
fn the_quickstart_ends_at_a_page_with_its_demo_live() {
    let Some(script) = script("quickstart") else { return };
    let (rig, top) = (Rig::start().unwrap(), Scratch::create());
    let hostile = top.child("<img src=x onerror=alert(1)>.service");
    let _busy = start_in(&rig, &hostile, "while sleep 0.01; do :; done");
    let mut quickstart = Command::new(repository().join("deploy/quickstart"));
    quickstart.arg(&top.path).env("BINARIES", binary("cgperfd").parent().unwrap());
    let mut quickstart = Owned::spawn(quickstart.stdout(Stdio::piped()));
    let mut lines = BufReader::new(quickstart.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let link = lines.find(|line| line.contains("?token=")).unwrap();
    let served =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| serve(script, |_| link.clone())));
    // It must end by itself, to remove its cgroups.
    quickstart.signal(Signal::TERM);
    assert_eq!((served.is_ok(), quickstart.finish().1), (true, Some(0)));
}

#[test]
fn its_figures_equal_perfctls_on_over_100000_frames() {
    let Some(script) = script("figures") else { return };
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    rig.run(&format!(
        "start {cgroup} --name s -e '{{page-faults,minor-faults}}:S' --attach cgroup --call-graph fp"
    ));
    make_calls(&cgroup, "many");
    make_calls(&cgroup, "few");
    rig.run("stop s");
    rig.run("report s -o saved.html");
    serve(script, |request| match request {
        "link" => link_to(&rig),
        "file" => format!("file://{}", rig.file("saved.html").display()),
        line => rig.json(line).to_string(),
    });
}

#[test]
fn it_is_truthful_in_every_state_and_compares_ranges_and_builds() {
    let Some(script) = script("states") else { return };
    let top = Scratch::create();
    let [shop, other] = ["shop.service", "other.service"].map(|name| top.child(name));
    let counters = format!(
        "  counters: {{cgroup: {top}, events: page-faults, counting: true, history: true}}\n"
    );
    let mut rig = Rig::with_config(&(always_on(&top) + &counters)).unwrap();
    rig.shell("mkdir old new; cc -O0 -g -Wl,--build-id $W/calls.c -o old/shop; sed 's/parse(100)/parse(1100)/' $W/calls.c > new.c; cc -O0 -g -Wl,--build-id new.c -o new/shop");
    crate::let_files_settle();
    serve(script, |request| {
        match request {
            "old" | "new" => {
                _ = start_in(&rig, &shop, &format!("exec {request}/shop few")).finish()
            }
            "other" => _ = Workload::run(&other, "faults=700"),
            "hang" => rig.daemon.signal(Signal::STOP),
            "resume" => rig.daemon.signal(Signal::CONT),
            "restart" => rig.restart(Signal::TERM),
            _ => {}
        }
        link_to(&rig)
    });
}
