use cgperf_history::Selector;
use proptest::prelude::*;

use crate::fixture::{labels, seeded};

#[test]
fn a_requests_selectors_share_one_limit() {
    let many = |count, selector: &str| Selector::parse_all(&vec![selector.to_owned(); count]);
    assert_eq!(many(256, r#"{pod=~"web-.*"}"#).unwrap().len(), 256);
    assert!(many(257, "pod=web").unwrap_err().contains("256 selectors"));
    assert!(many(1, r"{pod=~`\w{8}`}").is_ok());
    assert!(many(100, r"{pod=~`\w{8}`}").unwrap_err().contains("2 MiB together"));
}

#[test]
fn selectors_read_as_people_and_grafana_write_them() {
    let id = "ab".repeat(32);
    let task = labels(&[
        ("namespace", "prod"),
        ("pod", "web-1"),
        ("unit", "x.service"),
        ("container", "app"),
        ("container_id", &id),
    ]);
    let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&task);
    for text in [
        "",
        "{}",
        " Pod = prod/web-1 ",
        "unit=x,container=ABABABABABAB",
        r#"{"pod"=~"web-.*", image="", namespace!='dev',}"#,
    ] {
        assert!(matches(text), "{text}");
    }
    for text in ["pod=dev/web-1", "container=abab", r#"{pod=~"web"}"#, "{pod!~`.*`}"] {
        assert!(!matches(text), "{text}");
    }
    for text in ["pod", "pod=", "{pod=\"a\"", "pod=~("] {
        assert!(text.parse::<Selector>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_quoted_value_selects_itself_and_no_text_panics(value in ".*", noise in r#"[a={}~!,"'`\\ (*é]{0,16}"#) {
        let quoted = value.replace('\\', r"\\").replace('"', "\\\"");
        let selector: Selector = format!("{{a=\"{quoted}\"}}").parse().unwrap();
        let other = format!("{value}x");
        prop_assert!(selector.matches(&labels(&[("a", &value)])) && !selector.matches(&labels(&[("a", &other)])));
        let _ = noise.parse::<Selector>();
    }
}
