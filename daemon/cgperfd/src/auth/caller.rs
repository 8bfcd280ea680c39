//! What one caller may ask for.

use std::fmt;

use cgperf_history::Selector;
use cgperf_kernel::cgroup::{CgroupPath, Hierarchy};
use cgperf_profile::Key;
use cgperf_proto::{self as api, SessionSpec};

use super::Permission;
use crate::config::Role;
use crate::error::{Cause, Error};
use crate::plan::parse_filter;
use cgperf_filter::Filter;
use cgperf_pipeline::Schema;

/// A filter on these would find an address by bisection. A tracepoint's field can hold one.
const ADDRESS_TERMS: [&str; 4] = ["ip", "addr", "phys_addr", "field"];

#[derive(Clone, Debug)]
pub struct Caller {
    /// Such as `uid:0` or `certificate:alice`. Empty for the config.
    pub name: String,
    pub role: Role,
    /// The subtrees that it is confined to.
    pub cgroups: Vec<CgroupPath>,
    pub is_remote: bool,
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_config() { "the config" } else { &self.name })
    }
}

/// Even the sums of a session with such a filter, or its spec, would give an address away.
fn names_addresses(filter: &str) -> bool {
    let filter = parse_filter(filter, "").ok().flatten();
    filter
        .is_some_and(|filter| filter.comparisons().any(|it| ADDRESS_TERMS.contains(&it.term.name)))
}

/// The cgroup outside which it profiles nothing.
fn reach_of(session: &api::Session) -> CgroupPath {
    let path = if session.reach.is_empty() { &session.cgroup } else { &session.reach };
    CgroupPath::new(path).unwrap_or_else(CgroupPath::root)
}

impl Caller {
    pub fn config() -> Self {
        Self {
            name: String::new(),
            role: Role::Admin,
            cgroups: vec![CgroupPath::root()],
            is_remote: false,
        }
    }

    pub fn is_config(&self) -> bool {
        self.name.is_empty()
    }

    pub fn covers(&self, path: &CgroupPath) -> bool {
        self.cgroups.iter().any(|top| top.contains(path))
    }

    pub fn is_confined(&self) -> bool {
        !self.covers(&CgroupPath::root())
    }

    fn scope(&self) -> Vec<String> {
        self.cgroups.iter().map(ToString::to_string).collect()
    }

    pub fn narrow(&self, selector: Selector) -> Selector {
        if self.is_confined() { selector.and_within(self.scope()) } else { selector }
    }

    pub fn has(&self, permission: Permission) -> bool {
        self.role >= permission.least_role()
    }

    pub fn require(&self, permission: Permission, field: &'static str) -> Result<(), Error> {
        self.require_for(permission.subject(), permission, field)
    }

    /// `subject` is what the caller asked for, as a refusal names it.
    pub(super) fn require_for(
        &self,
        subject: &str,
        permission: Permission,
        field: &'static str,
    ) -> Result<(), Error> {
        if self.has(permission) {
            return Ok(());
        }
        let (needed, own) = (permission.least_role(), self.role);
        Err(Cause::Privilege.at(
            field,
            format!(
                "{subject} needs the role {needed}, and {self} has {own}; ask for a grant under \
                 `access` in the daemon's config"
            ),
        ))
    }

    pub fn check_cgroup(&self, path: &CgroupPath, field: &'static str) -> Result<(), Error> {
        let message = || {
            format!(
                "{self} is confined to {}, and that reaches beyond; stay within, or ask for a \
                 wider grant",
                self.scope().join(", ")
            )
        };
        self.covers(path).then_some(()).ok_or_else(|| Cause::Privilege.at(field, message()))
    }

    /// For its sums, narrowed to the caller's cgroups.
    pub fn check_sums(&self, session: &api::Session) -> Result<(), Error> {
        match &session.spec {
            // Anyone may have their own part of what the host gathers by itself.
            Some(spec) if session.owner.is_empty() && !names_addresses(&spec.filter) => {
                let top = reach_of(session);
                if self.cgroups.iter().any(|own| top.contains(own)) {
                    Ok(())
                } else {
                    self.check_session(session)
                }
            }
            _ => self.check_session(session),
        }
    }

    /// For all of it. A recording's cgroups are not this host's, so it counts as the root.
    pub fn check_session(&self, session: &api::Session) -> Result<(), Error> {
        self.check_cgroup(&reach_of(session), "name")?;
        match &session.spec {
            None => self.require(Permission::ReadRecordings, "name"),
            Some(spec)
                if !self.has(Permission::ReadAddressFilters) && names_addresses(&spec.filter) =>
            {
                self.require(Permission::ReadAddressFilters, "name")
            }
            Some(_) => Ok(()),
        }
    }

    /// For stopping it.
    pub fn check_control(&self, session: &api::Session) -> Result<(), Error> {
        let is_declared = session.owner.is_empty();
        self.require(
            if is_declared { Permission::StopDeclaredSessions } else { Permission::StopSessions },
            "name",
        )
    }

    pub fn check_filter(&self, text: &str, field: &'static str) -> Result<(), Error> {
        if names_addresses(text) {
            // What passes for a field may be a misspelt term.
            if let (Err(error), false) =
                (Filter::parse(text), self.has(Permission::FilterOnAddresses))
            {
                return Err(Cause::Invalid
                    .at(field, format!("{error}\nA tracepoint's fields need the role admin.")));
            }
            self.require(Permission::FilterOnAddresses, field)?;
        }
        let named = parse_filter(text, field)?.into_iter().flat_map(|filter| filter.cgroups);
        named
            .filter_map(|(typed, _)| Hierarchy::find().ok()?.parse_path(&typed).ok())
            .try_for_each(|path| self.check_cgroup(&path, field))
    }

    /// `spec` must have its preset filled in.
    pub fn check_spec(&self, spec: &SessionSpec) -> Result<(), Error> {
        self.check_filter(&spec.filter, "spec.filter")?;
        if !spec.user_regs.is_empty() {
            self.require(Permission::SampleRegisters, "spec.user_regs")?;
        }
        if !spec.intr_regs.is_empty() {
            self.require(Permission::SampleRegisters, "spec.intr_regs")?;
        }
        if spec.user_stack_bytes.is_some() {
            self.require(Permission::KeepStackBytes, "spec.user_stack_bytes")?;
        }
        if spec.phys_data {
            self.require(Permission::SamplePhysicalAddresses, "spec.phys_data")?;
        }
        if spec.keep_samples {
            self.require(Permission::KeepRecordings, "spec.keep_samples")?;
        }
        Ok(())
    }

    pub fn check_keys(&self, keys: &[Key], schema: &Schema) -> Result<(), Error> {
        for key in keys {
            self.require_for(
                &format!("the key `{key}`"),
                Permission::to_see(schema.exposure_of(key)),
                "by",
            )?;
        }
        Ok(())
    }
}
