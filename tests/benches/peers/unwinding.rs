//! What unwinding costs, and how far it gets.

use cgperf_tests::runtimes::{Quality, RUNTIMES};
use cgperf_tests::{Rig, Scratch, binary, number, output_of};

use crate::{Perf, cpu_of_children, race};

/// Both copy 8 KiB, which is perf's default, and name inlined frames.
pub fn cost() {
    let holder = Rig::start().unwrap();
    let work = |cgroup: &Scratch| {
        drop(output_of(
            &mut cgroup.shell(&format!("exec {} compute=8000", binary("stacks").display())),
        ))
    };
    let ours = || {
        let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
        let before = rig.cpu_time();
        rig.run(&format!("start {cgroup} --name s -e cpu-clock -F 10000 --call-graph dwarf,8192"));
        work(&cgroup);
        let accounting = rig.json("stop s")["accounting"].take();
        assert!(number(&accounting["lost"]) < number(&accounting["samples"]) / 100, "{accounting}");
        let client = cpu_of_children(|| drop(rig.run("report s")));
        (rig.cpu_time() - before + client).as_secs_f64() * 1e6
            / number(&accounting["samples"]) as f64
    };
    race("unwound stacks, against record + report", "µs a sample", ours, |perf| {
        let cgroup = Scratch::create();
        let record = perf.record(
            &holder,
            &cgroup,
            "-m 8M -e cpu-clock -F 10000 --call-graph dwarf,8192",
            || work(&cgroup),
        );
        Some(
            (record + perf.cpu_for(&holder, "report --stdio --no-children")?).as_secs_f64() * 1e6
                / perf.samples_in(&holder),
        )
    });
}

pub fn runtimes() {
    println!("per cent of stacks that are whole, and of leaves that are named:");
    for runtime in RUNTIMES {
        let rig = Rig::start().unwrap();
        let Some(_) = runtime.build(&rig) else { continue };
        let Quality { whole, named } = Quality::of(&runtime.profile(&rig));
        print!("  {}: cgperf {whole:.1} {named:.1}", runtime.name);
        for walk in ["fp", "dwarf"] {
            let (perf, cgroup, mut pid) = (&Perf::all()[0], Scratch::create(), String::new());
            let work = || {
                pid = output_of(
                    cgroup
                        .shell(&format!("echo $$; exec {}", runtime.run))
                        .current_dir(rig.file("")),
                )
            };
            perf.record(&rig, &cgroup, &format!("-e cpu-clock -F 99 --call-graph {walk}"), work);
            let script = output_of(&mut perf.command(&rig, "script -F ip,sym --no-inline"));
            let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", pid.lines().next().unwrap()));
            let frames = |sample: &str| {
                sample
                    .lines()
                    .filter_map(|line| Some(line.trim().split_once(' ')?.1.to_owned()))
                    .collect()
            };
            let Quality { whole, named } = Quality::of(
                &script.trim().split("\n\n").map(|sample| (frames(sample), 1)).collect::<Vec<_>>(),
            );
            print!("; perf {walk} {whole:.1} {named:.1}");
        }
        println!();
    }
}
