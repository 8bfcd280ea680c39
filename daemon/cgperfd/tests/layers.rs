//! A crate or a module uses only those that come before it.

use std::fs;
use std::path::{Path, PathBuf};

const CRATES: [&str; 14] = [
    "proto", "record", "bpf", "filter", "kernel", "symbols", "process", "unwind", "runtimes",
    "programs", "profile", "pipeline", "history", "cgperfd",
];

fn root() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR"))
}

fn identifier_at(text: &str) -> &str {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap()
}

/// The daemon's modules that a file names. It lies `depth` modules below the crate's root.
fn modules_named(source: &str, depth: usize) -> Vec<&str> {
    // Tests at the end of a file lie one module deeper.
    let (code, tests) = source.split_once("\nmod tests {").unwrap_or((source, ""));
    let mut named = Vec::new();
    for (text, depth) in [(code, depth), (tests, depth + 1)] {
        for to_root in ["crate::".to_owned(), "super::".repeat(depth)] {
            for (start, _) in text.match_indices(&to_root) {
                let rest = &text[start + to_root.len()..];
                match rest.strip_prefix('{') {
                    Some(list) => named.extend(
                        list.split(';')
                            .next()
                            .unwrap()
                            .split(',')
                            .map(|it| identifier_at(it.trim())),
                    ),
                    None => named.push(identifier_at(rest)),
                }
            }
        }
    }
    named
}

/// Each with how many modules below the crate's root it lies.
fn files_of(module: &Path, depth: usize) -> Vec<(PathBuf, usize)> {
    let mut files = vec![(module.with_extension("rs"), depth), (module.join("mod.rs"), depth)];
    files.retain(|(file, _)| file.is_file());
    let mut inner: Vec<_> = fs::read_dir(module)
        .into_iter()
        .flatten()
        .map(|it| it.unwrap().path().with_extension(""))
        .collect();
    inner.sort();
    inner.dedup();
    for path in inner.iter().filter(|path| !path.ends_with("mod")) {
        files.extend(files_of(path, depth + 1));
    }
    files
}

#[test]
fn every_way_to_name_a_module_is_seen() {
    let source = "use crate::a::B;\nuse crate::{c, d::E};\nfn f() { super::super::g::h(); super::sibling() }";
    assert_eq!(modules_named(source, 2), ["a", "c", "d", "g"]);
}

#[test]
fn no_module_uses_a_later_one() {
    let lib = fs::read_to_string(root().join("src/lib.rs")).unwrap();
    let order: Vec<_> = lib
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod "))
        .map(identifier_at)
        .collect();
    assert_eq!((order[0], order[order.len() - 1]), ("error", "app"));
    let mut upward = Vec::new();
    for (rank, module) in order.iter().enumerate() {
        let files = files_of(&root().join("src").join(module), 1);
        assert!(!files.is_empty(), "{module}");
        for (file, depth) in files {
            let source = fs::read_to_string(&file).unwrap();
            let later = modules_named(&source, depth)
                .into_iter()
                .filter(|named| order[rank + 1..].contains(named));
            upward.extend(later.map(|named| format!("{} uses {named}", file.display())));
        }
    }
    assert_eq!(upward, [""; 0]);
}

#[test]
fn no_crate_uses_a_later_one() {
    for entry in fs::read_dir(root().join("..")).unwrap() {
        let directory = entry.unwrap().path();
        let name = directory.file_name().unwrap().to_str().unwrap();
        let rank = CRATES
            .iter()
            .position(|known| *known == name)
            .unwrap_or_else(|| panic!("give {name} its place in this test"));
        let manifest = fs::read_to_string(directory.join("Cargo.toml")).unwrap();
        let used = manifest
            .split("[dev-dependencies]")
            .next()
            .unwrap()
            .lines()
            .filter_map(|line| line.strip_prefix("cgperf-"));
        for used in used.map(identifier_at) {
            assert!(CRATES[..rank].contains(&used), "{name} uses {used}");
        }
    }
}
