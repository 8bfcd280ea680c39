//! What can be wrong with a config that parses.

use cgperf_kernel::Host;
use cgperf_kernel::cgroup::CgroupPath;

use cgperf_kernel::event::VendorEvents;
use cgperf_proto::SessionSpec;

use crate::config::{Config, ConfigFile};
use crate::error::{Cause, Error};
use crate::plan::{self, PlanContext, Target};

/// What this host merely lacks is no mistake, since one file may serve a whole fleet.
fn check_spec(spec: &SessionSpec, config: &Config, host: &Host) -> Result<(), Error> {
    let context = PlanContext {
        declared: true,
        ..PlanContext::new(host, &config.limits, Target::whole_host())
    };
    match plan::plan(&plan::with_preset(spec, &config.presets)?, &context) {
        Err(error) if error.cause == Cause::Invalid => Err(error),
        _ => Ok(()),
    }
}

fn check_session(
    name: &str,
    spec: &SessionSpec,
    config: &Config,
    host: &Host,
) -> Result<(), Error> {
    plan::check_name(name)?;
    let full = plan::with_preset(spec, &config.presets)?;
    if full.pid.is_some()
        || full.cgroup.trim().is_empty()
        || CgroupPath::new(full.cgroup.trim()).is_none()
    {
        return Err(Cause::Invalid.at(
            "spec.cgroup",
            "a declared session needs a `cgroup`, without `..`, and no `pid`; give one such as \
             /system.slice",
        ));
    }
    if cgperf_proto::text::is_labels(&full.cgroup) {
        config
            .discovery
            .selector(&full.cgroup)
            .map_err(|why| Cause::Invalid.at("spec.cgroup", why))?;
    }
    check_spec(spec, config, host)
}

fn check_preset(spec: &SessionSpec, config: &Config, host: &Host) -> Result<(), Error> {
    if !spec.preset.is_empty() {
        return Err(Cause::Invalid
            .at("spec.preset", "a preset cannot build on another; write its fields out"));
    }
    check_spec(spec, config, host)
}

impl ConfigFile {
    /// The checked config, and the host as that config lets the daemon see it.
    pub fn load(&self) -> Result<(Config, Host), String> {
        let config = self.parse()?.with_built_ins()?;
        let tables = config.event_tables.as_deref().map(VendorEvents::load).transpose();
        let host = Host::probe(
            tables.map_err(|why| self.error_at(&["event_tables"], &why))?.unwrap_or_default(),
        );
        let group = config.listeners.socket_group.as_deref().map(crate::auth::group_id).transpose();
        group.map_err(|why| self.error_at(&["listeners", "socket_group"], &why))?;
        config.discovery.check().map_err(|(key, why)| self.error_at(&["discovery", key], &why))?;
        crate::auth::check(&config).map_err(|why| self.error_at(&["access"], &why))?;
        config
            .tls
            .iter()
            .try_for_each(|tls| crate::tls::tls_config(tls).map(drop))
            .map_err(|why| self.error_at(&["tls"], &why))?;
        for (name, push) in &config.push {
            crate::push::check(name, push).map_err(|why| self.error_at(&["push", name], &why))?;
        }
        for server in &config.debuginfod_urls {
            crate::http_client::check(server)
                .map_err(|why| self.error_at(&["debuginfod_urls"], &why))?;
        }
        let presets = config
            .presets
            .iter()
            .map(|(name, spec)| ("presets", name, check_preset(spec, &config, &host)));
        let sessions = config
            .sessions
            .iter()
            .map(|(name, spec)| ("sessions", name, check_session(name, spec, &config, &host)));
        for (section, name, outcome) in presets.chain(sessions) {
            outcome.map_err(|error| {
                let field =
                    error.field.strip_prefix("spec.").map(|field| field.trim_end_matches("_ns"));
                self.error_at(
                    &[section, name].into_iter().chain(field).collect::<Vec<_>>(),
                    &error.message,
                )
            })?;
        }
        Ok((config, host))
    }
}
