//! Real optimisers on our exports. They accept wrong addresses in silence, so content is checked.

use std::os::unix::process::CommandExt;

use cgperf_tests::{
    Rig, assert_mentions, binary, branch_recording, branches_in, output_of, tool, words,
};

const ANY_BRANCH: u64 = 8;

fn profgen(rig: &Rig, session: &str) -> Option<String> {
    rig.run(&format!("report {session} --format autofdo --dso workload -o profile.txt"));
    let options =
        words("--unsymbolized-profile=profile.txt --output=profile.prof --format=text --binary");
    output_of(
        tool("llvm-profgen-19")?.args(options).arg(binary("workload")).current_dir(rig.file("")),
    );
    std::fs::read_to_string(rig.file("profile.prof")).ok()
}

#[test]
fn llvm_profgen_and_perf2bolt_find_the_hot_loop() {
    let (Some(rig), Some(mut perf2bolt)) = (Rig::start(), tool("perf2bolt-19")) else { return };
    let (from, to) =
        branches_in("sixty").unwrap().into_iter().find(|(from, to)| to < from).unwrap();
    std::fs::write(
        rig.file("lbr.data"),
        branch_recording(ANY_BRANCH, to, &[(from, to); 16]).unwrap(),
    )
    .unwrap();
    rig.run("import lbr.data --name s");
    assert_eq!(rig.json("report s --by block")["rows"][0]["count"], 1500);
    let Some(profile) = profgen(&rig, "s") else { return };
    assert!(profile.starts_with("sixty:") && profile.contains(": 1500"), "{profile}");
    rig.run("report s --format bolt -o profile.txt");
    // It tells what to do by the name that it is called.
    output_of(
        perf2bolt
            .arg0("perf2bolt")
            .arg(binary("workload"))
            .args(words("--pa -p profile.txt -o profile.fdata"))
            .current_dir(rig.file("")),
    );
    let profile = std::fs::read_to_string(rig.file("profile.fdata")).unwrap();
    assert!(
        profile.lines().any(|line| line.starts_with("1 sixty") && line.ends_with(" 0 1600")),
        "{profile}"
    );
}

#[test]
fn the_pgo_preset_feeds_llvm_profgen_from_a_live_cgroup() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = cgperf_tests::Scratch::create();
    let session = rig.json(&format!("start {cgroup} --name s --preset pgo"));
    assert!(
        session["keys"].to_string().contains("branch")
            != session["notes"].to_string().contains("records no branches")
    );
    cgperf_tests::Workload::run(&cgroup, "split=1500");
    let Some(profile) = profgen(&rig, "s") else { return };
    assert!(profile.starts_with("sixty:"), "{profile}");
    assert_mentions(
        &rig.refusal("report s --format bolt --build-id ffffffffffff"),
        &["no sampled file matches", "/workload"],
    );
}

#[test]
fn an_export_refuses_to_guess_among_builds() {
    let Some(rig) = Rig::start() else { return };
    rig.run(&format!(
        "run -e page-faults -c 1 -o out.data -- {} faults=10",
        binary("workload").display()
    ));
    rig.run("import out.data --name s");
    assert_mentions(
        &rig.refusal("report s --format autofdo"),
        &["several were sampled", "--build-id", "/workload", "libc"],
    );
}

#[test]
fn go_build_inlines_what_our_profile_says_is_hot() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("go")) else { return };
    let go = |line: &str| {
        let output = tool("go")
            .unwrap()
            .args(words(line))
            .env("CGO_ENABLED", "0")
            .current_dir(rig.file(""))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    std::fs::write(rig.file("main.go"), include_str!("../../workload/hot.go")).unwrap();
    let report = "-gcflags=-m -o hot main.go";
    assert!(!go(&format!("build {report}")).contains("inlining call to mix"));
    rig.run("run -e cpu-clock -F 997 -o default.pgo -- ./hot");
    assert_mentions(&go(&format!("build -pgo default.pgo {report}")), &["inlining call to mix"]);
}
