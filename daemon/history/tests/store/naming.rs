//! Names and lines that are found when a query asks.

use std::sync::Arc;

use cgperf_history::*;
use cgperf_profile::{Dso, Frame, FrameKind, SourceLine, Stack, Value};

use crate::fixture::*;

/// Only the service `lucky` has the build's debug information. `helper` is inlined at 0x110.
struct DebugFile;

impl Symbolizer for DebugFile {
    fn resolve(&self, code: &Unresolved<'_>) -> Vec<Vec<Frame>> {
        let at = |&offset: &u64| {
            let call = |name: &str, line, inlined| {
                let source =
                    code.lines.then(|| SourceLine { file: "app.c".into(), line, function_line: 1 });
                Frame::new(code.file.clone(), offset, Some(name.into()), FrameKind::Native)
                    .with_source(source, inlined)
            };
            match offset {
                0x110 if code.lines => vec![call("helper", 3, true), call("work", 12, false)],
                0x100..0x200 => vec![call("work", 10, false)],
                _ => vec![call("main", 20, false)],
            }
        };
        code.offsets.iter().filter(|_| code.owner.text("service_name") == "lucky").map(at).collect()
    }
}

#[test]
fn debug_information_names_the_past_of_the_service_that_has_it() {
    let dso = Dso { build_id: Some("ab".into()), ..Dso::named("/app") };
    let stack = Stack::new(
        &[0x100, 0x200]
            .map(|start| Arc::new(Frame::new(dso.clone(), start, None, FrameKind::Native))),
    );
    let of = |service| Entry {
        task: labels(&[("service_name", service)]),
        stack: stack.clone(),
        leaf: Place { offset: 0x110, source: None },
        ..entry("", &[""], 1, 1)
    };
    let root = directory();
    let store = holding(
        root.path(),
        KEEP,
        [window_of(START.plus(5 * WINDOW), vec![of("lucky"), of("another")])],
    );
    let answer = |request: &Request| ask_with(&store, "s", request, &PlainDisk, &DebugFile);
    let rows = |keys| samples(&answer(&by(keys, Span::ALL))).into_keys().collect::<Vec<_>>();

    let with_lines = answer(&Request {
        lines: true,
        selector: "service_name=lucky".parse().unwrap(),
        ..by("stack", Span::ALL)
    });
    let [Value::Stack(stack)] = &with_lines.table.rows[0].cells[..] else { panic!() };
    let frames: Vec<_> =
        stack.frames().iter().map(|it| (&*it.name, it.offset, it.inlined)).collect();
    assert_eq!(frames, [("helper", 0x110, true), ("work", 0x110, false), ("main", 0, false)]);

    for _ in 0..2 {
        assert_eq!(rows("service_name,function"), ["another|app+0x100", "lucky|work"]);
        assert_eq!(rows("stack"), ["app+0x200;app+0x100", "main;work"]);
        assert_eq!(rows("function,line"), ["app+0x100|app+0x110", "helper|app.c:3"]);
        drop_slots(&store);
    }
}
