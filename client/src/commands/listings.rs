//! The commands that only list what each host has.

use std::io;

use cgperf_proto as api;
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::failure::Failure;
use crate::fleet::{Absence, Daemon, Fleet};
use crate::render::{self, print, print_json};

pub fn with_host(fleet: &Fleet, host: &str, item: &impl Serialize) -> Json {
    let mut json = json!(item);
    if fleet.is_many {
        // A host's own answer has `host` already, as its name.
        let key = if json.get("host").is_some() { "addr" } else { "host" };
        json[key] = host.into();
    }
    json
}

/// As a line of JSON each, or as text under the host's name.
pub fn print_each<T: Serialize>(
    fleet: &Fleet,
    all: &[(String, T)],
    json: bool,
    text: impl Fn(&T) -> io::Result<()>,
) -> Result<(), Failure> {
    for (index, (host, item)) in all.iter().enumerate() {
        if fleet.is_many && !json {
            print(format_args!("{}== {host}", if index == 0 { "" } else { "\n" }))?;
        }
        if json { print_json(&with_host(fleet, host, item)) } else { text(item) }?;
    }
    Ok(())
}

pub fn joined<'a, T, Item: Serialize + 'a>(
    fleet: &Fleet,
    all: &'a [(String, T)],
    items: impl Fn(&'a T) -> &'a [Item],
) -> Json {
    all.iter()
        .flat_map(|(host, answer)| items(answer).iter().map(|item| with_host(fleet, host, item)))
        .collect()
}

pub async fn info(fleet: &Fleet, json: bool) -> Result<(), Failure> {
    print_each(
        fleet,
        &fleet.each(Absence::IsFailure, |daemon| async move { daemon.info().await }).await?,
        json,
        render::host::info,
    )
}

pub async fn events(fleet: &Fleet, pattern: &str, json: bool) -> Result<(), Failure> {
    let list = |daemon: Daemon| async move {
        Ok(daemon
            .rpc()
            .list_events(api::ListEventsRequest { pattern: pattern.into() })
            .await?
            .into_inner()
            .events)
    };
    let all = fleet.each(Absence::IsFailure, list).await?;
    if json {
        Ok(print_json(&json!({"events": joined(fleet, &all, |it| it)}))?)
    } else {
        print_each(fleet, &all, false, |it| render::host::events(it))
    }
}

pub async fn cgroups(fleet: &Fleet, target: &str, json: bool) -> Result<(), Failure> {
    let list = |daemon: Daemon| async move {
        Ok(daemon
            .rpc()
            .list_cgroups(api::ListCgroupsRequest { cgroup: target.into() })
            .await?
            .into_inner()
            .cgroups)
    };
    let all = fleet.each(Absence::IsNormal, list).await?;
    if json {
        Ok(print_json(&json!({"cgroups": joined(fleet, &all, |it| it)}))?)
    } else {
        print_each(fleet, &all, false, |it| render::host::cgroups(it))
    }
}

pub async fn sessions(fleet: &Fleet, json: bool) -> Result<(), Failure> {
    let list = |daemon: Daemon| async move {
        Ok(daemon.rpc().list_sessions(api::ListSessionsRequest {}).await?.into_inner())
    };
    let all = fleet.each(Absence::IsFailure, list).await?;
    let listed = json!({"sessions": joined(fleet, &all, |it| &it.sessions), "histories": joined(fleet, &all, |it| &it.histories)});
    Ok(if json { print_json(&listed) } else { render::session::list(&all, fleet.is_many) }?)
}
