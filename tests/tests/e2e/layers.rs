//! Containers of one image, which share the tables of its files and nothing else.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use cgperf_symbols::{FileIdentity, LayerFile};
use cgperf_tests::{Mount, Rig, eventually, tool};

use crate::names::build;
use crate::{faults_in, let_files_settle, start_in, unwinding_faults};

/// An image with the stripped program `/app`, whose debug file is `kept.debug`.
fn image(rig: &Rig) -> Mount {
    let disk = Mount::ext4("32M");
    build(rig, "shared", "-static -g -Wl,--build-id=0xaa1234");
    let image = disk.path().join("image");
    rig.shell(&format!(
        "mkdir {0}; strip shared -o {0}/app; sync {0}/app; mv shared kept.debug",
        image.display()
    ));
    disk
}

fn container(disk: &Mount, name: &str) -> Mount {
    let [image, upper, work] =
        ["image", name, &format!("{name}.work")].map(|it| disk.path().join(it));
    [&upper, &work].iter().for_each(|directory| std::fs::create_dir(directory).unwrap());
    let [image, upper, work] = [&image, &upper, &work].map(|it| it.display());
    Mount::new(&format!("-t overlay -o lowerdir={image},upperdir={upper},workdir={work} none"))
}

fn identify(path: &Path) -> (FileIdentity, Option<LayerFile>) {
    let file = File::open(path).unwrap();
    let facts = file.metadata().unwrap();
    let place = cgperf_kernel::place_on_disk(&file);
    (FileIdentity::of(&facts), place.and_then(|place| LayerFile::of(&facts, place)))
}

#[test]
fn a_file_is_the_same_in_each_container_until_one_writes_to_it() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("mkfs.ext4")) else { return };
    let disk = image(&rig);
    let roots = ["first", "second"].map(|name| container(&disk, name));
    let [first, second] = roots.each_ref().map(|root| root.path().join("app"));
    let ((own, in_layer), (other, in_other)) = (identify(&first), identify(&second));
    assert_ne!(own, other);
    assert!(in_layer.is_some() && in_layer == in_other, "{in_layer:?} {in_other:?}");

    let [first, second] = [&first, &second].map(|path| path.display());
    rig.shell(&format!(
        "echo x | dd of={second} seek=9 bs=1k conv=notrunc,fsync status=none; touch -r {first} {second}"
    ));
    assert_ne!(identify(&roots[1].path().join("app")).1, in_layer);
}

#[test]
fn a_debug_file_in_one_container_names_its_own_program_and_no_other() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("mkfs.ext4")) else { return };
    let disk = image(&rig);
    let roots = ["before", "debugged", "after"].map(|name| container(&disk, name));
    let debug = roots[1].path().join("usr/lib/debug/.build-id/aa");
    rig.shell(&format!("mkdir -p {0}; cp kept.debug {0}/1234.debug", debug.display()));
    let_files_settle();

    let cgroup = unwinding_faults(&rig);
    let named = roots.each_ref().map(|root| {
        let line = format!("exec chroot {} /app faults pause", root.path().display());
        let program = start_in(&rig, &cgroup, &line).paused();
        let named = faults_in(&rig, "shared");
        program.resume().finish();
        named
    });
    assert_eq!(named, [0, 100, 100]);
}

#[test]
fn a_program_that_runs_again_and_again_is_named_each_time_and_lets_its_root_go() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("mkfs.ext4")) else { return };
    let disk = Mount::ext4("32M");
    ["first", "other"].iter().for_each(|name| build(&rig, name, "-static"));
    let place = disk.path().display();
    rig.shell(&format!(
        "mkdir {place}/image {place}/upper {place}/work; cp first other {place}/image"
    ));
    let layers = format!("lowerdir={place}/image:/,upperdir={place}/upper,workdir={place}/work");
    let root = Mount::new(&format!("-t overlay -o {layers} none"));
    // The daemon takes its time only with files that are this old.
    std::thread::sleep(std::time::Duration::from_secs(11));

    let cgroup = unwinding_faults(&rig);
    let within = |script: &str| {
        start_in(&rig, &cgroup, &format!("exec chroot {} sh -c '{script}'", root.path().display()))
    };
    let shell = within("/first faults pause; cat /other > /first; sleep 0.05; /first faults pause")
        .paused();
    assert_eq!(faults_in(&rig, "first"), 100);
    within("for run in $(seq 40); do /first faults; sleep 0.02; done").finish();
    assert_eq!(faults_in(&rig, "first"), 4100);
    let shell = shell.resume().paused();
    assert_eq!((faults_in(&rig, "first"), faults_in(&rig, "other")), (4100, 100));
    shell.resume().finish();
    let unmount = || Command::new("umount").arg(root.path()).output().unwrap().status.success();
    eventually("the root to be let go", || unmount().then_some(()));
}
