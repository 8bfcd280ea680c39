use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, binary, number, sum_where};

use crate::{lines_of, list};

#[test]
fn data_addresses_have_their_frames_sizes_mappings_and_variables() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let mut workload = Workload::start(&cgroup, "region=50 table pause");
    let base: u64 = workload.line().parse().unwrap();
    let workload = workload.paused();
    rig.run(&format!(
        "start {cgroup} --name s -e minor-faults -c 1 --phys-data --data-page-size --code-page-size"
    ));
    let reader = rig.subscribe("s", "", 1);
    let mut workload = workload.resume();
    let frames: Vec<u64> = workload.line().split(' ').map(|frame| frame.parse().unwrap()).collect();
    let _workload = workload.paused();
    rig.run("stop s");
    let samples = lines_of(&reader.finish().0);
    for (address, frame) in (base..).step_by(4096).zip(frames) {
        let sample = samples.iter().find(|sample| number(&sample["addr"]) == address).unwrap();
        assert_eq!(
            ["phys_addr", "data_page_size", "code_page_size"].map(|key| number(&sample[key])),
            [frame, 4096, 4096],
            "{sample}"
        );
        assert_eq!(sample["data_dso"], "[anon]");
    }
    let in_table = samples.iter().filter(|sample| sample["data_symbol"] == "known_table");
    assert!(
        in_table
            .map(|sample| number(&sample["data_symbol_offset"]))
            .eq((0..64).map(|page| page * 4096))
    );
    let report = rig.json("report s --by 'data_symbol, PAGE,data_page_size'");
    assert_eq!(sum_where(&report, "data_symbol", "known_table", "/samples"), 64);
    assert_eq!(sum_where(&report, "page", format!("{base:#x}"), "/samples"), 1);
}

#[test]
fn a_tracepoints_payload_is_named_fields() {
    let Some(rig) = Rig::start() else { return };
    let workload = binary("workload");
    let report = rig.json(&format!(
        "run -e syscalls:sys_enter_close --by fd -- {} close=777 close=777 close=888",
        workload.display()
    ));
    assert_eq!([777, 888].map(|fd| sum_where(&report, "fd", fd, "/samples")), [2, 1]);
    let report = rig.json(&format!(
        "run -e task:task_rename --by newcomm,field_pid,pid -- {} name=renamed",
        workload.display()
    ));
    let row = list(&report["rows"]).iter().find(|row| row["newcomm"] == "renamed").unwrap();
    assert_eq!(row["field_pid"], row["pid"]);
}

#[test]
fn registers_and_a_stack_copy_are_the_threads_own() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let plan = rig.run(&format!(
        "start {cgroup} -e minor-faults --user-stack 64 --code-page-size --data-page-size --dry-run"
    ));
    assert_mentions(
        &plan,
        &[
            "REGS_USER, because a user stack",
            "ADDR, because the data page size",
            "IP, because the code page size",
        ],
    );
    rig.run(&format!(
        "start {cgroup} --name s -e minor-faults:u -c 1 --user-stack 64 --intr-regs --keep-samples"
    ));
    Workload::run(&cgroup, "faults=10");
    rig.run("stop s");
    let counter = if cfg!(target_arch = "aarch64") { "pc" } else { "ip" };
    let sample = rig
        .json_lines("stream s")
        .into_iter()
        .find(|sample| sample["stack"][0]["function"] == "touch")
        .unwrap();
    assert_eq!([&sample["user_regs"][counter], &sample["intr_regs"][counter]], [&sample["ip"]; 2]);
    assert_eq!(sample["user_stack"].as_str().unwrap().len(), 2 * 64);
}
