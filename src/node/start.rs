//! From settings to a serving node, waiting for disks where need be.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::desk::Desk;
use super::directories::Directories;
use super::home::home;
use super::settings::Settings;
use super::shards::Shards;
use super::waiting::Waiting;
use super::{Node, NodeError, compactions, host, listen, logging, mount_note, status, systemd};
use crate::broker::{self, Absence, BootError, Mounts, Survey};
use crate::log::{Clock, Wall};
use crate::stats::{EventKind, Stats};

const LOOK_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Start<'a> {
    settings: Settings,
    log: &'a logging::Log,
    directories: Arc<Directories>,
    waiting: Rc<Waiting>,
}

impl<'a> Start<'a> {
    pub fn new(settings: Settings, log: &'a logging::Log) -> Start<'a> {
        Start { settings, log, directories: Arc::default(), waiting: Waiting::new() }
    }

    /// `None` if `stop` comes while it looks for disks. A recovery is never cut short.
    pub async fn run(
        mut self,
        desk: &mut Desk,
        stop: impl Future<Output = ()>,
    ) -> Result<Option<(Rc<Node>, Shards)>, NodeError> {
        let mut stop = std::pin::pin!(stop);
        loop {
            let survey = tokio::select! {
                survey = self.await_disks(desk) => survey?,
                () = &mut stop => return Ok(None),
            };
            match self.boot(survey, desk).await {
                Err(NodeError::Boot(BootError::Waiting(absence))) => {
                    self.wait(absence, desk).await?
                }
                other => return other.map(Some),
            }
        }
    }

    async fn await_disks(&mut self, desk: &mut Desk) -> Result<Survey, NodeError> {
        let waiting = self.waiting.clone();
        loop {
            let askers = waiting.askers.take();
            let surveyed = desk.serve_during(&waiting, self.look()).await?;
            for asker in askers {
                let _ = asker.send(surveyed.as_ref().err().map(ToString::to_string));
            }
            match surveyed {
                Err(BootError::Waiting(absence)) => self.wait(absence, desk).await?,
                ended => {
                    // These came too late to count, and a recovery blocks this thread.
                    drop(waiting.askers.take());
                    desk.finish().await;
                    return Ok(ended?);
                }
            }
        }
    }

    async fn look(&mut self) -> Result<Result<Survey, BootError>, NodeError> {
        let (mut settings, forgotten) = (self.settings.clone(), self.waiting.forgotten.clone());
        let (mounts, has_waited) = (self.directories.clone(), self.has_waited());
        let look = move || {
            if has_waited {
                settings.read_again();
            }
            let mounts: Arc<dyn Mounts> = mounts;
            (broker::survey(&mounts, &settings.applied.config, &forgotten.borrow()), settings)
        };
        let looked = spawn_blocking(look).await.map_err(|error| NodeError::Host(error.into()))?;
        self.settings = looked.1;
        Ok(looked.0)
    }

    fn has_waited(&self) -> bool {
        *self.waiting.absence.borrow() != Absence::default()
    }

    async fn wait(&self, absence: Absence, desk: &mut Desk) -> Result<(), NodeError> {
        desk.open(absence.present.first().map(PathBuf::as_path)).await?;
        systemd::waiting(&absence);
        if self.waiting.absence.replace(absence.clone()) != absence {
            Stats::new(Some(self.log.sender())).report(EventKind::DiskFailed, absence);
        }
        let next_look = timeout(LOOK_PERIOD, self.waiting.look_now.notified());
        let _ = desk.serve_during(&self.waiting, next_look).await;
        Ok(())
    }

    /// Recovers the disks and starts the shards. It blocks.
    async fn boot(
        &mut self,
        survey: Survey,
        desk: &mut Desk,
    ) -> Result<(Rc<Node>, Shards), NodeError> {
        if self.has_waited() {
            systemd::starting();
        }
        let (settings, log) = (&mut self.settings, self.log);
        settings.check_succession(&survey.dirs())?;
        let sockets = listen::bind_all(&settings.applied.config).or_else(|error| {
            settings.fall_back(error)?;
            listen::bind_all(&settings.applied.config)
        })?;
        let (started, mut config) = (Instant::now(), settings.applied.config.clone());
        log.level.set(config.log_level);
        let cores = host::cores().map_err(NodeError::Host)?;
        let shard_count = config.shards.unwrap_or_else(|| host::usable_core_count(&cores));
        let stats = (0..shard_count).map(|_| Arc::new(Stats::new(Some(log.sender())))).collect();
        let lowered = host::fit_descriptors(&mut config.limits, shard_count);
        // A roster knows better which disks there should be.
        let note = settings.source.mount_note.as_deref().filter(|_| !survey.has_roster());
        note.map_or(Ok(()), |note| mount_note::check(note, &config.storage.dirs))?;
        let (choice, mounts) = (config.storage.io, self.directories.clone());
        let (shared, seeds) = broker::boot(config, mounts, survey, Clock::new(Wall::now), stats)?;
        let first = shared.stores()[0].fs.root().to_owned();
        let unnoted = note.and_then(|note| mount_note::keep(note, &first).err());
        desk.open(Some(&home(&shared).0)).await?;
        let shards = Shards::start(seeds, &cores, choice, &shared.stats[0])?;
        let node = Rc::new(Node {
            monitor: status::Monitor::new(&shared, self.directories.clone(), &shards.threads),
            history: Default::default(),
            shared,
            uses_uring: shards.use_uring,
            uring_refusal: shards.uring_refusal.clone(),
            started,
            doors: listen::Doors::default(),
            compactions: compactions::Jobs::default(),
            backups: Default::default(),
            uplinks: Default::default(),
            exposed_keys: RefCell::default(),
            settings: RefCell::new(settings.clone()),
            reloading: Mutex::new(()),
            log_level: log.level.clone(),
        });
        node.doors.accept_on(&node, sockets);
        lowered.inspect(|message| node.report(message));
        if let Some(error) = unnoted {
            node.report(format_args!("cannot note which mount the data is on: {error}"));
        }
        settings.error.iter().for_each(|error| node.report_bad_config(error));
        node.report(format_args!("serving with {shard_count} shard(s), on {}", node.io_name()));
        Ok((node, shards))
    }
}
