//! Applies the config file to the running node: all of it, or none.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::signal::unix::Signal;
use tokio::time::timeout;

use super::file_watch::FileWatch;
use super::home::home;
use super::{Node, host, systemd};
use crate::config::Config;
use crate::config::keys::KEYS;
use crate::stats::{EventKind, wall_clock_ms};

/// A save may come in several steps. It is over when the file has been quiet this long.
const QUIET: Duration = Duration::from_millis(250);
const DIRECTORY_RETRY: Duration = Duration::from_secs(1);
/// A disk that hangs must not hold up every later reload.
const SAVE_TIME_MAX: Duration = Duration::from_secs(5);
/// For a new disk to join. Within the 90 s that systemd gives a reload.
const JOIN_TIME_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub key: String,
    pub from: String,
    pub to: String,
    pub needs_restart: bool,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let when = if self.needs_restart { " (needs a restart)" } else { "" };
        write!(f, "{}: {} -> {}{when}", self.key, self.from, self.to)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trigger {
    Asked,
    Saved,
}

impl Node {
    pub(super) async fn reload(self: &Rc<Self>, trigger: Trigger) -> Result<Vec<Change>, String> {
        let _one_at_a_time = self.reloading.lock().await;
        if self.settings.borrow().source.file.is_none() {
            return Err(
                "the broker was started without --config, so there is no file to apply".into()
            );
        }
        systemd::reloading();
        let outcome = self.apply_file(trigger).await;
        self.settings.borrow_mut().error = outcome.as_ref().err().cloned();
        match &outcome {
            Ok(changes) if changes.is_empty() => self.report("the config is unchanged"),
            Ok(changes) => {
                changes.iter().for_each(|change| self.report(format_args!("config {change}")))
            }
            Err(error) => self.report_bad_config(error),
        }
        self.notify_ready();
        outcome
    }

    pub(super) fn report_bad_config(&self, error: &str) {
        let message = format!(
            "the config file is not in effect, and the last that applied still is: {error}"
        );
        self.report_as(EventKind::BadConfig, message);
    }

    async fn apply_file(self: &Rc<Self>, trigger: Trigger) -> Result<Vec<Change>, String> {
        let (source, earlier) = {
            let settings = self.settings.borrow();
            (settings.source.clone(), settings.applied.clone())
        };
        let fresh = tokio::task::spawn_blocking(move || source.read())
            .await
            .map_err(|error| error.to_string())??;
        fresh.may_follow(&earlier)?;
        if trigger == Trigger::Saved {
            fresh.check_whole(&earlier)?;
        }
        self.check_dirs(&fresh.config)?;
        let running = self.shared.config.load_full();
        let change = |key: &crate::config::keys::Key| {
            let (from, to) = (
                key.value(if key.live { &earlier.config } else { &running }),
                key.value(&fresh.config),
            );
            (from != to).then(|| Change { key: key.path(), from, to, needs_restart: !key.live })
        };
        let changes: Vec<_> = KEYS.iter().filter_map(change).collect();
        let as_running = |config: &Config| {
            let mut config = config.clone();
            (config.shards, config.storage.io) = (running.shards, running.storage.io);
            config.storage.witness = running.storage.witness.clone();
            config
        };
        let mut config = as_running(&fresh.config);
        // Only this can fail, so it comes first.
        self.doors.open(self, &config).await.map_err(|error| error.to_string())?;
        host::fit_descriptors(&mut config.limits, self.shared.shard_count())
            .inspect(|message| self.report(message));
        self.log_level.set(config.log_level);
        self.shared.reconfigure(config).await;
        self.uplinks.follow(&self.shared);
        self.monitor.outdate();
        // A file that needs a restart has never run, so it is a poor one to fall back on. To lose what
        // it has put into effect is worse, though: a retention, an uplink, a login.
        let keep = changes.iter().all(|change| !change.needs_restart)
            || as_running(&fresh.config) != as_running(&earlier.config);
        {
            let mut settings = self.settings.borrow_mut();
            (settings.applied, settings.applied_ms) = (fresh, wall_clock_ms());
            settings.needs_restart = changes
                .iter()
                .filter(|change| change.needs_restart)
                .map(|change| change.key.clone())
                .collect();
        }
        if keep {
            self.keep_applied().await;
        }
        self.shared.await_new_dirs(&running, JOIN_TIME_MAX).await;
        self.monitor.outdate();
        Ok(changes)
    }

    pub(super) async fn keep_applied(&self) {
        let save = self.settings.borrow().saver(&home(&self.shared).0);
        let saved = async { timeout(SAVE_TIME_MAX, tokio::task::spawn_blocking(save)).await?? };
        if let Err::<_, io::Error>(error) = saved.await {
            let message = format!("cannot keep a copy of the config that applied: {error}");
            self.report_as(EventKind::BadConfig, message);
        }
    }

    pub(super) async fn reload_on_hangup(self: Rc<Self>, mut hangup: Signal) {
        while hangup.recv().await.is_some() {
            if let Err(error) = self.reload(Trigger::Asked).await {
                // The other errors have been reported.
                if self.settings.borrow().source.file.is_none() {
                    self.report(error);
                }
            }
        }
    }

    pub(super) async fn reload_on_save(self: Rc<Self>, watch: FileWatch) {
        loop {
            if watch.saved().await.is_err() {
                // A deployment may take the directory away, and put another in its place.
                tokio::time::sleep(DIRECTORY_RETRY).await;
            }
            while timeout(QUIET, watch.saved()).await.is_ok_and(|saved| saved.is_ok()) {}
            let source = self.settings.borrow().source.clone();
            let fresh = tokio::task::spawn_blocking(move || source.read()).await;
            let text = fresh.ok().and_then(Result::ok).map(|fresh| fresh.text);
            let is_in_effect = {
                let settings = self.settings.borrow();
                settings.error.is_none() && text.as_ref() == Some(&settings.applied.text)
            };
            if !is_in_effect {
                let _ = self.reload(Trigger::Saved).await;
            }
        }
    }
}
