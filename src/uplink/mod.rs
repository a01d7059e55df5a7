//! Forwards chosen topics to another cluster. `docs/uplink.md` has the rules.
//!
//! Each uplink has a thread of its own, so that neither TLS nor re-encoding holds up a shard.
//! It works in **rounds**: read, send, commit upstream, and save the positions here. Nothing is
//! ever sent twice within a session. After any failure a new session fences the old one, which
//! settles its last transaction, and learns from upstream how that ended.

mod forwarder;
mod gather;
mod lane;
mod lanes;
mod pace;
mod pack;
pub(crate) mod position;
mod report;
mod routing;
mod shipping;
pub(crate) mod times;
mod upstream;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::broker::Shared;
use crate::config::{Uplink, quoted};
use crate::stats::EventKind;
use forwarder::Forwarder;
use report::Report;

pub use report::{HeldPartition, LinkState, UplinkStatus};

/// A round that is under way gets this long to end, so that it leaves no transaction open.
const GRACE: Duration = Duration::from_secs(2);

/// Records that the operator gives up: topic, partition and offsets.
type Skip = (Arc<str>, i32, Range<i64>);

/// What a forwarder and the main thread share.
#[derive(Default)]
struct Desk {
    report: Mutex<Report>,
    skips: Mutex<Vec<Skip>>,
    rung: Notify,
}

struct Running {
    desk: Arc<Desk>,
    /// Dropping it ends the thread.
    settings: watch::Sender<Uplink>,
    ended: oneshot::Receiver<()>,
}

/// The uplinks that run, by name.
#[derive(Default)]
pub struct Uplinks(RefCell<BTreeMap<String, Running>>);

impl Uplinks {
    /// Starts, changes and stops uplinks to match the config in effect.
    pub fn follow(&self, shared: &Arc<Shared>) {
        let (config, mut running) = (shared.config.load(), self.0.borrow_mut());
        running.retain(|name, _| config.uplinks.iter().any(|uplink| uplink.name == *name));
        for uplink in &config.uplinks {
            match running.get(&uplink.name).filter(|known| !known.settings.is_closed()) {
                Some(known) => drop(known.settings.send_replace(uplink.clone())),
                None => drop(running.insert(uplink.name.clone(), start(shared, uplink))),
            }
        }
    }

    pub async fn stop(&self) {
        let ends = Vec::from_iter(self.0.take().into_values().map(|running| running.ended));
        // A thread may hang with its disk.
        let _ = timeout(2 * GRACE, join_all(ends)).await;
    }

    pub async fn status(&self, shared: &Shared) -> Vec<UplinkStatus> {
        let mut all = Vec::new();
        for uplink in &shared.config.load_full().uplinks {
            let desk = self.0.borrow().get(&uplink.name).map(|running| running.desk.clone());
            all.push(report::status(shared, uplink, &desk.unwrap_or_default()).await);
        }
        all
    }

    /// Gives up the refused or damaged records that hold a partition, and returns their offsets.
    pub fn skip(&self, uplink: &str, topic: &str, partition: i32) -> Result<Range<i64>, String> {
        let running = self.0.borrow();
        let unknown = || format!("there is no uplink called {}", quoted(uplink));
        let desk = &running.get(uplink).ok_or_else(unknown)?.desk;
        let report = desk.report.lock();
        let held =
            report.held.iter().find(|held| (&*held.topic, held.partition) == (topic, partition));
        let (held, first) =
            held.and_then(|held| Some((held, held.refused_offset?))).ok_or_else(|| {
                format!(
                    "no refused or damaged record holds partition {partition} of {}",
                    quoted(topic)
                )
            })?;
        let offsets = first..first + held.refused_records as i64;
        desk.skips.lock().push((held.topic.clone(), partition, offsets.clone()));
        desk.rung.notify_one();
        Ok(offsets)
    }
}

fn start(shared: &Arc<Shared>, uplink: &Uplink) -> Running {
    let ((settings, followed), (ending, ended)) =
        (watch::channel(uplink.clone()), oneshot::channel());
    let desk = Arc::<Desk>::default();
    let (ours, theirs) = ((shared.clone(), desk.clone()), desk.clone());
    let name = uplink.name.clone();
    let complain = move |shared: &Shared, error: std::io::Error| {
        let cause = format!("cannot start its thread ({error}); `weirlog reload` tries again");
        shared.stats[0].report(EventKind::UplinkTrouble, format!("uplink {name}: {cause}"));
        theirs.report.lock().note_outage(cause);
    };
    let complain_there = complain.clone();
    let run = move || {
        let (shared, desk) = ours;
        match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Err(error) => complain_there(&shared, error),
            Ok(runtime) => {
                runtime.block_on(forward(&shared, &desk, followed));
                // A name may still be being looked up.
                runtime.shutdown_background();
            }
        }
        let _ = ending.send(());
    };
    if let Err(error) = std::thread::Builder::new().name("weirlog-uplink".into()).spawn(run) {
        complain(shared, error);
    }
    Running { desk, settings, ended }
}

/// A forwarder may be dropped at any point, as in a crash. Another link gets a new one.
async fn forward(shared: &Shared, desk: &Desk, settings: watch::Receiver<Uplink>) {
    while settings.has_changed().is_ok() {
        let (mut watched, forwarder) =
            (settings.clone(), Forwarder::new(shared, desk, settings.clone()));
        let link = forwarder.uplink.link.clone();
        let superseded = async {
            drop(watched.wait_for(|uplink| uplink.link != link).await);
            sleep(GRACE).await;
        };
        tokio::select! {
            () = forwarder.run() => {}
            () = superseded => {}
        }
    }
}
