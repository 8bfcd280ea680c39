//! The daemon's own routine: a turn of upkeep each second, and a reload on SIGHUP.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::signal::unix::Signal;

use super::Daemon;
use crate::config::{Config, Listeners};
use crate::io_pool::{self, Resource};
use crate::sessions::{MemoryWatch, Upkeep};

const TURN: Duration = Duration::from_secs(1);
/// Each wait in a turn of upkeep has a deadline, so a longer one is a fault that a restart may cure.
const LONGEST_TURN: Duration = Duration::from_secs(300);

/// Reads the config again, with the flags on top.
pub type ConfigLoader = Arc<dyn Fn() -> Result<Config, String> + Send + Sync>;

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
        let load = self.load_config.clone();
        let loaded = io_pool::call(Resource::Config, move || load());
        let loaded = loaded.unwrap_or_else(|stalled| {
            Err(format!("the config, or a file that it names, cannot be read: {stalled}"))
        });
        self.is_config_current.store(loaded.is_ok(), Ordering::Relaxed);
        let Ok(mut config) =
            loaded.inspect_err(|why| tracing::error!("keeps the config that it has: {why}"))
        else {
            return;
        };
        defer_changes(&mut config, &self.sessions.config())
            .iter()
            .for_each(|key| tracing::warn!("the change to {key} needs a restart"));
        upkeep.reconfigure(config);
        let config = self.sessions.config();
        self.gate.reconfigure(config.clone());
        super::socket::admit(&config)
            .unwrap_or_else(|error| tracing::error!("cannot set who may open the socket: {error}"));
        self.pushers.configure(&self.sessions);
        tracing::info!("reloaded the config");
    }

    fn turn(&self, upkeep: &mut Upkeep, is_reload: bool) {
        if is_reload {
            self.reload(upkeep);
        }
        if self.gate.owes_own_token() {
            self.gate.refresh_tokens();
        }
        if let Some(tls) = &self.sessions.config().tls {
            self.credentials.reread(tls);
        }
        upkeep.turn();
    }

    /// It waits for no turn, so that nothing which one waits for can hold up the memory or the watchdog.
    pub(super) async fn keep_up(
        self: Arc<Self>,
        upkeep: Upkeep,
        mut memory: MemoryWatch,
        mut hangups: Signal,
    ) {
        let upkeep = Arc::new(Mutex::new(upkeep));
        let (mut turn_began, mut owes_reload) = (Instant::now(), false);
        loop {
            let pause = if owes_reload { TURN / 20 } else { TURN };
            owes_reload |= tokio::time::timeout(pause, hangups.recv()).await.is_ok();
            memory.turn();
            // A turn that is under way has the other reference.
            if Arc::strong_count(&upkeep) == 1 {
                turn_began = Instant::now();
                let (daemon, upkeep, is_reload) =
                    (self.clone(), upkeep.clone(), std::mem::take(&mut owes_reload));
                tokio::task::spawn_blocking(move || daemon.turn(&mut upkeep.lock(), is_reload));
            }
            if turn_began.elapsed() < LONGEST_TURN {
                let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
            }
        }
    }
}
