//! The daemon's own routine: a turn of upkeep each second, and a reload on SIGHUP.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::signal::unix::Signal;

use super::Daemon;
use crate::config::{Config, Listeners};
use crate::sessions::Upkeep;

/// Reads the config again, with the flags on top.
pub type Loader = Box<dyn Fn() -> Result<Config, String> + Send + Sync>;

/// Returns the keys whose new values must wait for a restart, and puts back those that are read again.
fn defer_changes(new: &mut Config, old: &Config) -> Vec<&'static str> {
    let Listeners { socket_group, open_profiles, .. } = new.listeners.clone();
    let listeners = Listeners { socket_group, open_profiles, ..old.listeners.clone() };
    let changed = [
        ("listeners", new.listeners != listeners),
        ("state_dir", new.state_dir != old.state_dir),
        ("event_tables", new.event_tables != old.event_tables),
        ("debuginfod_urls", new.debuginfod_urls != old.debuginfod_urls),
        ("attach_to_jvms", new.attach_to_jvms != old.attach_to_jvms),
        ("limits.symbol_memory", new.limits.symbol_memory != old.limits.symbol_memory),
        ("limits.message_size", new.limits.message_size != old.limits.message_size),
    ];
    (new.listeners, new.state_dir) = (listeners, old.state_dir.clone());
    changed.into_iter().filter_map(|(key, has_changed)| has_changed.then_some(key)).collect()
}

impl Daemon {
    fn reload(&self, upkeep: &mut Upkeep) {
        let loaded = (self.loader)();
        self.is_config_current.store(loaded.is_ok(), Ordering::Relaxed);
        let Ok(mut config) =
            loaded.inspect_err(|why| tracing::error!("keeps the config that it has: {why}"))
        else {
            return;
        };
        defer_changes(&mut config, &self.registry.config())
            .iter()
            .for_each(|key| tracing::warn!("the change to {key} needs a restart"));
        upkeep.reconfigure(config);
        let config = self.registry.config();
        self.gate.reconfigure(config.clone());
        super::socket::admit(&config)
            .unwrap_or_else(|error| tracing::error!("cannot set who may open the socket: {error}"));
        self.pushers.configure(&self.registry);
        tracing::info!("reloaded the config");
    }

    pub(super) async fn keep_up(self: Arc<Self>, upkeep: Upkeep, mut hangups: Signal) {
        let upkeep = Arc::new(Mutex::new(upkeep));
        loop {
            let is_hangup =
                tokio::time::timeout(Duration::from_secs(1), hangups.recv()).await.is_ok();
            let (daemon, upkeep) = (self.clone(), upkeep.clone());
            let turn = move || {
                if is_hangup {
                    daemon.reload(&mut upkeep.lock());
                }
                daemon.gate.reread_tokens();
                daemon.registry.config().tls.iter().for_each(|tls| daemon.credentials.reread(tls));
                upkeep.lock().turn();
                let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
            };
            let _ = tokio::task::spawn_blocking(turn).await;
        }
    }
}
