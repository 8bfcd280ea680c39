use std::process::Command;

fn perfctl(arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_perfctl")).args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn help_has_examples() {
    for command in ["start", "record", "run", "stat", "top", "stream", "report", "import"] {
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
