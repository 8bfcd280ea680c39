use std::process::Command;

fn perfctl(arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_perfctl")).args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn help_has_examples() {
    for command in [
        "start", "record", "run", "stat", "top", "stream", "report", "annotate", "script", "import",
    ] {
        let (status, help) = perfctl(&[command, "--help"]);
        assert!(status == Some(0) && help.contains("Example"), "{command}: {help}");
    }
}

#[test]
fn a_usage_error_has_status_2_and_a_json_form() {
    let (status, text) = perfctl(&["start", "/", "--duration", "soon", "--json"]);
    let error: serde_json::Value = serde_json::from_str(&text).unwrap();
    assert_eq!((status, &error["error"]["code"]), (Some(2), &"Usage".into()));
    assert!(text.contains("like 500ms"), "{text}");
}

#[test]
fn what_only_perf_has_is_answered_in_one_line_with_our_way() {
    for (line, way) in [
        ("probe --add tcp_sendmsg", "-e probe:NAME"),
        ("c2c record", "--by cacheline"),
        ("record ./app", "record -- ./app"),
        ("record", "-a for the whole host"),
        ("stat -C 0", "--by cpu"),
        ("report", "a perf.data file"),
        ("annotate unit=app.service", "name a function"),
    ] {
        let (status, text) = perfctl(&line.split(' ').collect::<Vec<_>>());
        assert!(
            status == Some(2) && text.contains(way) && text.lines().count() == 1,
            "{line}: {text}"
        );
    }
}
