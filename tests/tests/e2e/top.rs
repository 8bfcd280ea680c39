//! `perfctl top` in a real terminal.

use std::io::Write;
use std::process::Stdio;

use cgperf_tests::{Owned, Rig, Scratch, Workload, assert_mentions, binary, eventually, tool};

const DOWN: &str = "\x1b[B";
const LEFT: &str = "\x1b[D";
/// What starts each redraw, and the line that stands out.
const HOME: &str = "\x1b[1;1H";
const CHOSEN: &str = "\x1b[7m";

#[test]
fn it_leads_from_the_hosts_services_to_a_functions_callers_and_lines() {
    let (Some(rig), Some(mut script)) = (Rig::start(), tool("script")) else { return };
    let top = Scratch::create();
    let service = top.child("shop.service");
    assert!(rig.reload(&format!(
        "sessions: {{always-on: {{cgroup: {top}, events: cpu-clock, history: true}}}}"
    )));
    let _busy = Workload::start(&service, "compute=100000");
    let line = format!(
        "stty rows 30 cols 160; {} --addr {} top -I 200",
        binary("perfctl").display(),
        rig.file("socket").display()
    );
    let terminal = Owned::spawn(
        script
            .args(["-qefc", &line])
            .arg(rig.file("screen"))
            .stdin(Stdio::piped())
            .stdout(Stdio::null()),
    );
    let all = || {
        String::from_utf8_lossy(&std::fs::read(rig.file("screen")).unwrap_or_default()).into_owned()
    };

    // The keys, the chosen line, and what else the screen must come to have.
    let steps: [(&str, &str, &[&str]); 10] = [
        ("", "shop", &["service_name"]),
        ("\r", "only_computes", &["dso", "workload"]),
        ("/MAIN", "main", &["/MAIN"]),
        ("\r\r", "__libc_start_call_main", &["Callers of main", "Callees of main"]),
        (DOWN, "run_for", &[]),
        (LEFT, "main", &["/MAIN"]),
        ("/\x7f\x7f\x7f\x7fonly_\r", "only_computes", &[]),
        ("a", "only_computes in", &["workload.c:", "COMPUTE(unit)", "instruction"]),
        ("?", "choose a row", &["annotate the function"]),
        (&LEFT.repeat(3), "shop", &["service_name"]),
    ];
    for (keys, chosen, others) in steps {
        terminal.0.stdin.as_ref().unwrap().write_all(keys.as_bytes()).unwrap();
        eventually(&format!("{chosen} after {keys:?}"), || {
            let all = all();
            let screen = all.rsplit(HOME).next()?;
            let line = screen.split_once(CHOSEN)?.1.split('\x1b').next()?;
            (line.contains(chosen) && others.iter().all(|part| screen.contains(part))).then_some(())
        });
    }
    terminal.0.stdin.as_ref().unwrap().write_all(b"q").unwrap();
    assert_eq!(terminal.finish().1, Some(0));
    assert_mentions(&all(), &["\x1b[?1049h", "\x1b[?1049l"]);
}
