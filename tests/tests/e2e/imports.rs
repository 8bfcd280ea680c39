//! Names and callers for the files that perf records on this host.

use std::os::unix::fs::MetadataExt;

use cgperf_tests::{Rig, assert_mentions, eventually, tool};

use crate::names::build;
use crate::weight_with;

const RECORD: &str = "perf record -q -N -e page-faults:u -c 1";

#[test]
fn perfs_files_are_named_however_they_were_written() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("perf")) else { return };
    build(&rig, "plain", "");
    build(&rig, "bare", "-Wl,--build-id=none");
    for (name, line) in [
        ("piped", "-o - ./plain faults > piped.data"),
        ("packed", "-z -o packed.data ./plain faults"),
        ("bare", "-o bare.data ./bare faults"),
    ] {
        rig.shell(&format!("{RECORD} {line}"));
        rig.run(&format!("import {name}.data --name {name}"));
        let function = if name == "bare" { "bare;bare" } else { "plain;plain" };
        assert_eq!(
            weight_with(&rig, name, &[function]),
            100,
            "{}",
            rig.run(&format!("report {name}"))
        );
    }
}

#[test]
fn a_file_that_has_changed_since_gives_no_names_and_the_report_says_why() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("perf")) else { return };
    ["first", "other"].iter().for_each(|name| build(&rig, name, "-Wl,--build-id=none"));
    rig.shell(&format!("{RECORD} -o perf.data ./first faults; sleep 0.05; cat other > first"));
    rig.run("import perf.data --name s");
    assert_eq!(
        [";other", "first;first+0x"].map(|part| weight_with(&rig, "s", &[part]) >= 100),
        [false, true]
    );
    assert_mentions(&rig.run("report s"), &["first has no names", "--build-id"]);
}

#[test]
fn a_recording_is_unwound_through_a_library_that_has_no_samples() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("perf")) else { return };
    build(&rig, "program", "");
    // perf lists the build ids of only those files in which a sample fell, and it starts after libc has.
    rig.shell(
        "mkfifo said control ack
        (read line; echo enable > control; head -n 1 ack > /dev/null; echo; cat > /dev/null) < said |
        perf record -q -N -D -1 --control fifo:control,ack -e page-faults:u -c 100 --call-graph dwarf,2048 -o perf.data ./program faults pause faults faults faults > said",
    );
    rig.run("import perf.data --name s");
    let faults = weight_with(&rig, "s", &["fault_in;program"]);
    assert!(faults > 0);
    assert_eq!(weight_with(&rig, "s", &[";_start;", ";main;", "fault_in;program"]), faults);
}

#[test]
fn a_recording_is_on_the_daemons_disk_once_and_still_streams_every_sample() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("perf")) else { return };
    build(&rig, "program", "");
    rig.shell(&format!("{RECORD} -o perf.data ./program faults faults"));
    let sizes_of_unnamed_files = || {
        let open = std::fs::read_dir(format!("/proc/{}/fd", rig.daemon.0.id())).unwrap().flatten();
        let files = open.filter_map(|entry| entry.path().metadata().ok());
        files.filter(|it| it.is_file() && it.nlink() == 0).map(|it| it.len()).collect::<Vec<_>>()
    };
    rig.run("import perf.data --name s");
    let uploaded = rig.file("perf.data").metadata().unwrap().len();
    eventually("the upload alone", || (sizes_of_unnamed_files() == [uploaded]).then_some(()));

    let streamed = rig.json_lines("stream s");
    let in_program = streamed.iter().filter(|line| line["stack"][0]["function"] == "program");
    assert_eq!(in_program.count(), 200);
    eventually("the kept samples alone", || {
        matches!(sizes_of_unnamed_files()[..], [kept] if kept != uploaded).then_some(())
    });
}

#[test]
fn an_export_has_the_build_id_that_a_program_had_when_it_was_imported() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("perf")) else { return };
    let id = "ab".repeat(20);
    build(&rig, "program", &format!("-Wl,--build-id=0x{id}"));
    // A pipe has no build ids.
    rig.shell(&format!("{RECORD} -o - ./program faults > piped.data"));
    rig.run("import piped.data --name s");
    build(&rig, "program", "-O1");
    rig.run("report s -o out.data");
    assert_mentions(&rig.shell("perf script -i out.data --show-mmap-events"), &[&id]);
}
