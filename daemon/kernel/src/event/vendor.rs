//! Vendor event names, from tables in the JSON format of perf's `pmu-events`.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Map, Value};

use crate::list_directory;

type Entry = Map<String, Value>;

/// Table fields, and the sysfs terms they set.
const TERMS: [(&str, &str); 9] = [
    ("EventCode", "event"),
    ("ConfigCode", "config"),
    ("UMask", "umask"),
    ("CounterMask", "cmask"),
    ("Invert", "inv"),
    ("AnyThread", "any"),
    ("EdgeDetect", "edge"),
    ("UMaskExt", "umask_ext"),
    ("Equal", "eq"),
];

/// Intel's fixed counters have no event code of their own; these are the codes that reach them.
const FIXED_COUNTERS: [(&str, &str); 6] = [
    ("inst_retired.any", "event=0xc0"),
    ("inst_retired.any_p", "event=0xc0"),
    ("cpu_clk_unhalted.thread", "event=0x3c"),
    ("cpu_clk_unhalted.core", "event=0x3c"),
    ("cpu_clk_unhalted.thread_any", "event=0x3c,any=1"),
    ("cpu_clk_unhalted.ref", "event=0x0,umask=0x03"),
];

#[derive(Clone, Debug)]
pub struct VendorEvent {
    pub name: String,
    pub description: String,
    /// The PMU, for an event that only one core type has or that is not the core's at all.
    pub unit: Option<String>,
    pub terms: String,
}

#[derive(Debug, Default)]
pub struct VendorEvents(Vec<VendorEvent>);

impl VendorEvents {
    /// Reads every `*.json` in `directory`, which must hold the tables of this host's CPU.
    pub fn load(directory: &Path) -> Result<Self, String> {
        std::fs::read_dir(directory).map_err(|error| {
            format!(
                "cannot read the event tables in {}: {error}; correct event_tables",
                directory.display()
            )
        })?;
        let mut entries: Vec<Entry> = Vec::new();
        for name in
            list_directory(directory).iter().filter(|name| name.to_lowercase().ends_with(".json"))
        {
            let path = directory.join(name);
            let unreadable = |error: &dyn std::fmt::Display| {
                format!("cannot read the event table {}: {error}; fix or remove it", path.display())
            };
            let text = std::fs::read_to_string(&path).map_err(|error| unreadable(&error))?;
            let table = serde_json::from_str(text.trim_start_matches('\u{feff}'));
            // perf keeps metric groups, which are objects, beside its lists of events.
            if let Value::Array(list) = table.map_err(|error| unreadable(&error))? {
                entries.extend(list.iter().filter_map(Value::as_object).cloned());
            }
        }
        // Arm's tables refer to architectural events, which another table defines.
        let standard: HashMap<_, _> = entries
            .iter()
            .filter_map(|entry| Some((text(entry, "EventName")?.to_lowercase(), entry)))
            .collect();
        let events = entries.iter().filter_map(|entry| match text(entry, "ArchStdEvent") {
            Some(name) => {
                let mut merged = (*standard.get(&name.to_lowercase())?).clone();
                merged.extend(entry.clone());
                VendorEvent::from_entry(&merged)
            }
            None => VendorEvent::from_entry(entry),
        });
        let mut events: Vec<_> = events.collect();
        events.sort_by(|a, b| (&a.name, &a.unit).cmp(&(&b.name, &b.unit)));
        events.dedup_by(|a, b| (&a.name, &a.unit) == (&b.name, &b.unit));
        Ok(Self(events))
    }

    pub fn iter(&self) -> impl Iterator<Item = &VendorEvent> {
        self.0.iter()
    }
}

fn text<'a>(entry: &'a Entry, key: &str) -> Option<&'a str> {
    entry.get(key)?.as_str()
}

impl VendorEvent {
    fn from_entry(entry: &Entry) -> Option<Self> {
        let name = text(entry, "EventName")?.to_lowercase();
        // A field may list alternatives, of which the first always works.
        let first = |key| Some(text(entry, key)?.split(',').next()?.trim().to_lowercase());
        let nonzero = |key| first(key).filter(|value| !value.chars().all(|c| "0x".contains(c)));
        let mut terms: Vec<_> = TERMS
            .iter()
            .filter_map(|(key, term)| Some(format!("{term}={}", nonzero(key)?)))
            .collect();
        if let (Some(register), Some(value)) = (nonzero("MSRIndex"), nonzero("MSRValue")) {
            let term = match register.as_str() {
                "0x3f6" => "ldlat",
                "0x1a6" | "0x1a7" => "offcore_rsp",
                "0x3f7" => "frontend",
                _ => return None,
            };
            terms.push(format!("{term}={value}"));
        }
        let fixed = FIXED_COUNTERS.iter().find(|(fixed, _)| *fixed == name);
        Some(Self {
            terms: fixed.map_or(terms.join(","), |(_, terms)| (*terms).to_owned()),
            description: text(entry, "BriefDescription").unwrap_or_default().to_owned(),
            unit: text(entry, "Unit").map(str::to_lowercase),
            name,
        })
    }
}
