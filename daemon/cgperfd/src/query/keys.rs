//! The keys of a request.

use cgperf_profile::Key;
use cgperf_record::spelling::suggest;

use crate::error::{Cause, Error};
use cgperf_pipeline::flag_for;

const MAX_KEYS: usize = 16;

fn is_perfs_name_for(typed: &str, key: &str) -> bool {
    let names = [
        ("sym", "function"),
        ("symbol", "function"),
        ("srcline", "line"),
        ("command", "comm"),
        ("tgid", "pid"),
    ];
    names.iter().any(|(perfs, ours)| typed.eq_ignore_ascii_case(perfs) && key == *ours)
}

/// Reads what a client asked to group by. The first of `known` is the default, or for SPE and waits the first two.
pub fn parse_keys(typed: &[String], known: &[String]) -> Result<Vec<Key>, Error> {
    let refuse = |message: String| Cause::Invalid.at("by", message);
    let mut keys = Vec::new();
    for typed in
        typed.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty())
    {
        let exact = known.iter().find(|name| *name == typed);
        let name = exact
            .or_else(|| known.iter().find(|name| name.eq_ignore_ascii_case(typed)))
            .or_else(|| known.iter().find(|name| is_perfs_name_for(typed, name)))
            .ok_or_else(|| {
                let remedy = match flag_for(&typed.to_lowercase()) {
                    Some(flag) => format!("it needs a session sampled with {flag}"),
                    None => suggest(typed, known, &format!("its keys are {}", known.join(", "))),
                };
                refuse(format!("the session has no key `{typed}`; {remedy}"))
            })?;
        if !keys.contains(&Key::new(name)) {
            keys.push(Key::new(name));
        }
    }
    let of_branches = [Key::BRANCH, Key::BLOCK].into_iter().find(|key| keys.contains(key));
    let suits_branches = [
        Key::FUNCTION,
        Key::LINE,
        Key::DSO,
        Key::PID,
        Key::TID,
        Key::COMM,
        Key::CPU,
        Key::CGROUP,
        Key::EVENT,
    ];
    let unsuited =
        keys.iter().find(|key| Some(*key) != of_branches.as_ref() && !suits_branches.contains(key));
    match (&of_branches, unsuited) {
        _ if keys.len() > MAX_KEYS => {
            Err(refuse(format!("a query may have {MAX_KEYS} keys; name fewer")))
        }
        (Some(first), Some(second)) => {
            Err(refuse(format!("a {first} has no `{second}`; ask for the two apart")))
        }
        _ if keys.is_empty() => {
            let is_second =
                |key: &String| [Key::SPE_EVENT, Key::WAIT_KIND].contains(&Key::new(key));
            Ok(known
                .iter()
                .take(1)
                .chain(known.get(1).filter(|key| is_second(key)))
                .map(Key::new)
                .collect())
        }
        _ => Ok(keys),
    }
}
