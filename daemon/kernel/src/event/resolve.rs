//! From parsed event text to the PMUs and config words that it means on a host.

use cgperf_record::spelling::{nearest, suggest};
use cgperf_record::tracepoint::Format;
use cgperf_record::{Attr, AttrFlags, PmuType, Scale};

use super::EventError::{self, Invalid, Unavailable};
use super::generic::{TAKEN_BRANCHES, taken_branches_code};
use super::names::{builtin, catalogue, generic_name};
use super::settings::Settings;
use super::syntax::{self, EventText, Term};
use crate::{CpuList, Host, Pmu};

const GENERIC_BRANCHES: u64 = 4;

/// An event on one PMU. A hybrid CPU has one for each core type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The hardware PMU. A group cannot span two.
    pub pmu: Option<String>,
    pub cpus: CpuList,
    /// The type, the config words, and what modifiers and terms set.
    pub attr: Attr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// As the user wrote it, without modifiers.
    pub name: String,
    /// What perf calls it, however it was spelt.
    pub generic_name: String,
    pub modifiers: String,
    /// Empty for a hardware event on a host without a PMU.
    pub placements: Vec<Placement>,
    /// From sysfs: what each count stands for.
    pub scale: Option<Scale>,
    pub tracepoint: Option<Format>,
    pub settings: Settings,
}

/// A lone event is a group of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub members: Vec<Event>,
    /// `:S`: only the leader samples, and its samples carry the members' counts.
    pub leader_reads: bool,
}

pub fn resolve(text: &str, host: &Host) -> Result<Vec<Group>, EventError> {
    let mut groups = Vec::new();
    for group in syntax::parse(text)? {
        let mut members = Vec::new();
        for member in &group.members {
            members.extend(resolve_event(member, group.modifiers, host)?);
        }
        let leader_reads = members.first().is_some_and(|leader| leader.settings.reads_group);
        if let Some(member) =
            members.iter().find(|member| member.settings.reads_group && !leader_reads)
        {
            return Err(Invalid(format!(
                "`{}` has the modifier S but does not lead its group; write `{{...}}:S`",
                member.name
            )));
        }
        if group.members.len() == 1 {
            // What a wildcard matched is a list, not a group.
            groups.extend(
                members.into_iter().map(|event| Group { members: vec![event], leader_reads }),
            );
        } else {
            groups.push(Group { members, leader_reads });
        }
    }
    Ok(groups)
}

/// Several events where a tracepoint has a wildcard.
fn resolve_event(
    text: &EventText<'_>,
    group_modifiers: &str,
    host: &Host,
) -> Result<Vec<Event>, EventError> {
    let (terms, written_terms) = match &text.terms {
        Some((terms, written)) => (terms.as_slice(), format!("/{written}/")),
        None => (&[][..], String::new()),
    };
    let finish = |name: &str, qualifiers: &[&str], targets: Vec<Target<'_>>, terms, tracepoint| {
        let modifiers = [qualifiers, &[text.modifiers, group_modifiers]].concat().concat();
        let mut event = Event {
            name: format!("{name}{written_terms}"),
            generic_name: String::new(),
            modifiers,
            placements: Vec::new(),
            scale: targets.first().and_then(|target| target.scale.cloned()),
            tracepoint,
            settings: Settings::default(),
        };
        if targets.is_empty() {
            (event.settings.apply_modifiers(&event.modifiers, &mut Attr::default()))
                .map_err(|why| Invalid(format!("after `{name}`, {why}")))?;
        }
        for target in targets {
            let placement = target.place(terms, &mut event, host)?;
            event.placements.push(placement);
        }
        event.generic_name =
            event.placements.first().map(|at| generic_name(&at.attr)).unwrap_or_default();
        event.name = event.settings.name.clone().unwrap_or(event.name);
        Ok(event)
    };

    refuse_intels_alias(text, host)?;
    let pmu = host.pmus.iter().find(|pmu| pmu.name.eq_ignore_ascii_case(text.name));
    if let (Some(pmu), Some(_)) = (pmu, &text.terms) {
        let (target, terms) = on_pmu(pmu, terms, host)?;
        return Ok(vec![finish(text.name, &text.qualifiers, vec![target], terms, None)?]);
    }
    if text.name.to_lowercase().starts_with("arm_spe") {
        return Ok(vec![finish(
            text.name,
            &text.qualifiers,
            every_spe(text.name, host)?,
            terms,
            None,
        )?]);
    }
    // On hybrid and Arm CPUs the core PMUs have other names.
    if text.name.eq_ignore_ascii_case("cpu")
        && let Some(((name, None), rest)) = terms.split_first()
        && let Some(targets @ [_, ..]) = named(name, host).as_deref()
    {
        return Ok(vec![finish(text.name, &text.qualifiers, targets.to_vec(), rest, None)?]);
    }
    let targets = named(text.name, host);
    match (targets, text.qualifiers.split_first()) {
        (Some(targets), _) => Ok(vec![finish(text.name, &text.qualifiers, targets, terms, None)?]),
        (None, Some((name, qualifiers))) if !Settings::are_modifiers(name) => {
            let each = |(name, format): (String, Format)| {
                let target = Target::new(None, PmuType::TRACEPOINT, format.id);
                finish(&name, qualifiers, vec![target], terms, Some(format))
            };
            tracepoints(text.name, name, host)?.into_iter().map(each).collect()
        }
        (None, _) => Err(unknown(text, host)),
    }
}

/// Where an event's name leads, before the user's terms and modifiers.
#[derive(Clone)]
struct Target<'h> {
    pmu: Option<&'h Pmu>,
    attr: Attr,
    alias_terms: &'h str,
    scale: Option<&'h Scale>,
}

impl<'h> Target<'h> {
    fn new(pmu: Option<&'h Pmu>, kind: PmuType, config: u64) -> Self {
        let attr = Attr { pmu: kind, config: [config, 0, 0, 0, 0], ..Attr::default() };
        Self { pmu, attr, alias_terms: "", scale: None }
    }

    fn generic(pmu: &'h Pmu, kind: PmuType, config: u64, host: &Host) -> Self {
        match kind {
            PmuType::RAW => Self::new(Some(pmu), pmu.kind, config),
            _ if host.core_pmus().count() > 1 => {
                Self::new(Some(pmu), kind, config | u64::from(pmu.kind.0) << 32)
            }
            _ => Self::new(Some(pmu), kind, config),
        }
    }

    /// The event that `name` stands for in `pmu`'s sysfs directory or in the vendor's tables.
    fn alias(pmu: &'h Pmu, name: &str, host: &'h Host) -> Option<Self> {
        let name = name.to_lowercase();
        let from_vendor = || {
            let mut named = host.vendor_events.iter().filter(|event| event.name == name);
            named.find(|event| event.unit.as_ref().map_or(pmu.is_core, |unit| *unit == pmu.name))
        };
        let alias_terms = pmu.aliases.get(&name).or_else(|| Some(&from_vendor()?.terms))?;
        Some(Self {
            alias_terms,
            scale: pmu.scales.get(&name),
            ..Self::new(Some(pmu), pmu.kind, 0)
        })
    }

    fn place(
        mut self,
        terms: &[Term<'_>],
        event: &mut Event,
        host: &Host,
    ) -> Result<Placement, EventError> {
        let name = &event.name;
        if let Some(pmu) = self.pmu {
            refuse_unfit_pmu(pmu, name)?;
        }
        let alias_terms = syntax::parse_terms(self.alias_terms).ok_or_else(|| {
            Unavailable(format!(
                "`{name}` stands for `{}`, which cannot be read; write its terms out",
                self.alias_terms
            ))
        })?;
        // The user's terms win over an alias's, and fill in its `?`.
        let overridden = |key: &str| terms.iter().any(|term| term.0.eq_ignore_ascii_case(key));
        for &term in alias_terms.iter().filter(|term| !overridden(term.0)).chain(terms) {
            event
                .settings
                .apply_term(term, self.pmu, &mut self.attr)
                .map_err(|why| Invalid(format!("in `{name}`, {why}")))?;
        }
        let hardware =
            self.pmu.filter(|pmu| !matches!(pmu.kind, PmuType::SOFTWARE | PmuType::TRACEPOINT));
        if hardware.is_some_and(|pmu| pmu.is_core) && !event.modifiers.contains('G') {
            self.attr.flags |= AttrFlags::EXCLUDE_GUEST;
        }
        (event.settings.apply_modifiers(&event.modifiers, &mut self.attr))
            .map_err(|why| Invalid(format!("after `{name}`, {why}")))?;
        let cpus = hardware
            .and_then(|pmu| pmu.cpus.as_ref())
            .unwrap_or(&host.cpus)
            .intersection(&host.cpus);
        let pmu = hardware.filter(|pmu| pmu.name != "msr").map(|pmu| pmu.name.clone());
        Ok(Placement { pmu, cpus, attr: self.attr })
    }
}

fn refuse_unfit_pmu(pmu: &Pmu, event: &str) -> Result<(), EventError> {
    let why = match pmu.name.as_str() {
        "kprobe" | "uprobe" => {
            "takes pointers into the daemon as its terms; define the probe with `perf probe` and \
             use it as a tracepoint"
        }
        "intel_pt" | "intel_bts" | "cs_etm" => {
            "writes a hardware trace, which cgperf does not decode; sample `cycles` instead"
        }
        _ if pmu.is_uncore => {
            "counts for a whole socket or device, which no cgroup owns; use `perf stat -a` for it"
        }
        _ => return Ok(()),
    };
    Err(Unavailable(format!("`{event}` is on the PMU {}, which {why}", pmu.name)))
}

/// `arm_spe` stands for all such PMUs, of which each core type has its own.
fn every_spe<'h>(name: &str, host: &'h Host) -> Result<Vec<Target<'h>>, EventError> {
    let all = || host.pmus.iter().filter(|pmu| pmu.is_spe());
    let named = all()
        .filter(|pmu| ["arm_spe", &pmu.name].iter().any(|known| known.eq_ignore_ascii_case(name)));
    let targets: Vec<_> = named.map(|pmu| Target::new(Some(pmu), pmu.kind, 0)).collect();
    match (targets.is_empty(), all().next()) {
        (false, _) => Ok(targets),
        (true, Some(_)) => Err(Unavailable(format!(
            "this host has no PMU `{name}`; write `arm_spe` for all that it has"
        ))),
        (true, None) => Err(Unavailable(
            "this host has no arm_spe PMU, which needs an Arm CPU with SPE, the arm_spe_pmu \
             module and kpti=off (most cloud VMs don't expose it); use --preset memory for PEBS \
             or IBS, or else `-e minor-faults -d` for data addresses"
                .into(),
        )),
    }
}

/// Why a hardware event has no placements.
pub fn no_pmu(name: &str) -> String {
    format!(
        "`{name}` is a hardware event and this host has no PMU (most virtual machines hide it); use `cpu-clock`, or another \
         event that `perfctl events` lists"
    )
}

/// Examples name these everywhere, and elsewhere they would pass for typing mistakes.
fn refuse_intels_alias(text: &EventText<'_>, host: &Host) -> Result<(), EventError> {
    let first_term = text.terms.as_ref().and_then(|(terms, _)| terms.first());
    for name in [text.name].into_iter().chain(first_term.map(|term| term.0)) {
        let name = name.to_lowercase();
        let instead = match name.as_str() {
            "mem-loads" | "mem-stores" | "mem-loads-aux" => "--preset memory",
            name if name == "slots" || name.starts_with("topdown-") => "--preset topdown",
            _ => continue,
        };
        if host.pmus.iter().all(|pmu| Target::alias(pmu, &name, host).is_none()) {
            return Err(Unavailable(format!(
                "`{name}` is an event of some Intel CPUs, and no PMU here has it; use {instead}, which takes what the host has"
            )));
        }
    }
    Ok(())
}

/// `None` for a name that is not known, and empty for a hardware event on a host without a PMU.
fn named<'h>(name: &str, host: &'h Host) -> Option<Vec<Target<'h>>> {
    let on_each_core_type =
        |target: &dyn Fn(&'h Pmu) -> Target<'h>| Some(host.core_pmus().map(target).collect());
    let is_vendors =
        || host.vendor_events.iter().any(|event| event.name.eq_ignore_ascii_case(name));
    match builtin(name) {
        Some((PmuType::SOFTWARE, config)) => {
            Some(vec![Target::new(None, PmuType::SOFTWARE, config)])
        }
        Some((kind, config)) => on_each_core_type(&|pmu| Target::generic(pmu, kind, config, host)),
        None if name.eq_ignore_ascii_case(TAKEN_BRANCHES) => {
            on_each_core_type(&|pmu| match taken_branches_code(pmu, host) {
                Some(code) => Target::generic(pmu, PmuType::RAW, code, host),
                None => Target::generic(pmu, PmuType::HARDWARE, GENERIC_BRANCHES, host),
            })
        }
        None if host.core_pmus().next().is_none() && is_vendors() => Some(Vec::new()),
        None => {
            let targets: Vec<_> =
                host.pmus.iter().filter_map(|pmu| Target::alias(pmu, name, host)).collect();
            (!targets.is_empty()).then_some(targets)
        }
    }
}

/// `pmu/terms/`, where the first term may name an event. Returns the terms that remain.
fn on_pmu<'h, 't, 's>(
    pmu: &'h Pmu,
    terms: &'t [Term<'s>],
    host: &'h Host,
) -> Result<(Target<'h>, &'t [Term<'s>]), EventError> {
    if let Some((&((name, None) | ("event", Some(name))), rest)) = terms.split_first() {
        let generic = builtin(name).filter(|(kind, _)| pmu.is_core && *kind != PmuType::SOFTWARE);
        let generic = generic.map(|(kind, config)| Target::generic(pmu, kind, config, host));
        if let Some(target) = Target::alias(pmu, name, host).or(generic) {
            return Ok((target, rest));
        }
    }
    if pmu.kind == PmuType::TRACEPOINT {
        return Err(Invalid(
            "a tracepoint's number changes between boots; write it as `system:name`".into(),
        ));
    }
    Ok((Target::new(Some(pmu), pmu.kind, 0), terms))
}

fn tracepoints(system: &str, name: &str, host: &Host) -> Result<Vec<(String, Format)>, EventError> {
    let written = format!("{system}:{name}");
    let tracefs = host.tracefs.as_ref().ok_or_else(|| {
        Unavailable(format!(
            "`{written}` is a tracepoint and the daemon cannot read tracefs; mount it with `mount \
             -t tracefs nodev /sys/kernel/tracing` and restart cgperfd"
        ))
    })?;
    if let Some(format) = tracefs.format(system, name) {
        return Ok(vec![(written, format)]);
    }
    let (all, pattern) = (tracefs.names(), written.to_lowercase());
    let matching = all.iter().filter(|known| wildcard_matches(&pattern, &known.to_lowercase()));
    let found: Vec<_> = matching
        .filter_map(|known| {
            let (system, name) = known.split_once(':')?;
            let shown = if written.contains('*') { known } else { &written };
            Some((shown.clone(), tracefs.format(system, name)?))
        })
        .collect();
    if found.is_empty() {
        let remedy = suggest(&written, &all, "`perfctl events` lists this host's tracepoints");
        return Err(Invalid(format!("there is no tracepoint `{written}`; {remedy}")));
    }
    Ok(found)
}

fn wildcard_matches(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = parts.next().and_then(|first| text.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let after_middle = parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1));
    after_middle.is_some_and(|rest| rest.ends_with(last))
}

fn unknown(text: &EventText<'_>, host: &Host) -> EventError {
    let name = text.name;
    let catalogue = catalogue(host);
    let events = catalogue.iter().map(|event| event.name.split('/').nth(1).unwrap_or(&event.name));
    if name.contains('.') && host.vendor_events.iter().next().is_none() {
        return Unavailable(format!(
            "`{name}` looks like a vendor's event name and no event table is loaded; set \
             event_tables in the config, or use its raw spelling, `cpu/event=0xNN,umask=0xNN/` or \
             `rUUEE`, as `perf list --details {name}` prints it"
        ));
    }
    let is_core_pmu =
        ["cpu", "cpu_core", "cpu_atom"].iter().any(|known| known.eq_ignore_ascii_case(name));
    if text.terms.is_some()
        && !name.contains('.')
        && (is_core_pmu || nearest(name, events.clone()).is_none())
    {
        let pmus: Vec<_> = host.pmus.iter().map(|pmu| pmu.name.as_str()).collect();
        let remedy = suggest(name, &pmus, &format!("use one that it has: {}", pmus.join(", ")));
        return Unavailable(format!("this host has no PMU `{name}`; {remedy}"));
    }
    let remedy = suggest(name, events, "`perfctl events` lists this host's events");
    Invalid(format!("there is no event `{name}`; {remedy}"))
}
