use std::path::Path;
use std::process::Command;

use cgperfd::config::{Config, ConfigFile};

const SHIPPED: &str = include_str!("../../../config/cgperfd.yaml");

fn check(text: &str) -> (bool, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_cgperfd"))
        .arg("--check")
        .arg("--config")
        .arg(file.path())
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_shipped_file_holds_the_defaults_however_it_was_saved() {
    for text in
        [SHIPPED.to_owned(), format!("\u{feff}{}", SHIPPED.replace('\n', "\r\n")), String::new()]
    {
        let config = ConfigFile::new(Path::new("shipped"), &text).parse().unwrap();
        assert_eq!(config.sessions.contains_key("always-on"), !text.is_empty());
        assert_eq!(Config { sessions: Default::default(), ..config }, Config::default());
        assert!(check(&text).0);
    }
}

#[test]
fn a_mistake_is_reported_with_its_line_and_the_nearest_name() {
    let mistakes = [
        ("limits:\n  sessions: 3\n  expirey: 1h\n", ":3:", "did you mean `expiry`?"),
        ("limits:\n\tspool: 1 GiB\n", ":2:", "not tabs"),
        ("limits:\n  spool: 1 GiB\n  \tupload: 1 GiB\n", ":3:", "not tabs"),
        ("limits:\n\u{a0}\u{a0}spool: 1 GiB\n", ":2:", "no-break space"),
        ("limits:\n  spool:\u{a0}1 GiB\n", ":2:", "no-break space"),
        ("access:\n  - {user: root, role: admn}\n", ":2:", "did you mean `admin`?"),
        ("limits:\n  spool: lots\n", ":2:", "like 64 MiB"),
        ("sessions:\n  a:\n    cgroup: /a\n    attach: shard\n", ":4:", "did you mean `shared`?"),
        (
            "sessions:\n  a:\n    cgroup: /a\n\n    events: page-fualts\n",
            ":5:",
            "did you mean `page-faults`?",
        ),
        ("sessions:\n  a:\n    cgroup: /a\n    preset: ipcc\n", ":4:", "did you mean `ipc`?"),
        ("presets:\n  a:\n    filter: cpus == 1\n", ":3:", "^^^^"),
        ("sessions:\n  a:\n    frequency: 9\n", ":3:", "needs a `cgroup`"),
    ];
    for (text, line, remedy) in mistakes {
        let (valid, message) = check(text);
        assert!(!valid && message.contains(line) && message.contains(remedy), "{text}{message}");
    }
}

#[test]
fn quoted_numbers_and_capitals_mean_the_same() {
    let parse = |number, role| {
        ConfigFile::new(
            Path::new("x"),
            &format!(
                "{{presets: {{p: {{period: {number}}}}}, access: [{{user: root, role: {role}}}]}}"
            ),
        )
        .parse()
        .unwrap()
    };
    assert_eq!(parse("' 7'", "Admin"), parse("7", "admin"));
}
