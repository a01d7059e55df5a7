//! The shards' threads: one for each, pinned, on io_uring where the kernel allows it.

use std::io;
use std::sync::mpsc;

use tokio::sync::{oneshot, watch};

use super::{NodeError, host};
use crate::broker::Seed;
use crate::config::IoChoice;
use crate::disk::Runtime;
use crate::stats::{EventKind, Stats};

#[derive(Clone, Copy)]
pub struct Thread {
    pub id: i32,
    pub core: usize,
}

pub struct Shards {
    pub threads: Vec<Thread>,
    pub use_uring: bool,
    pub uring_refusal: Option<String>,
    /// Dropping it ends the threads.
    running: watch::Sender<()>,
    ended: Vec<oneshot::Receiver<()>>,
}

impl Shards {
    pub fn start(
        seeds: Vec<Seed>,
        cores: &[usize],
        choice: IoChoice,
        stats: &Stats,
    ) -> Result<Shards, NodeError> {
        let (running, _) = watch::channel(());
        let (starting, started) = mpsc::channel();
        let mut ended = Vec::new();
        for (index, (seed, &core)) in seeds.into_iter().zip(cores.iter().cycle()).enumerate() {
            let (starting, mut running, (ending, end)) =
                (starting.clone(), running.subscribe(), oneshot::channel());
            ended.push(end);
            let thread = std::thread::Builder::new().name(format!("weirlog-shard-{index}"));
            let run = move || match host::pin_to(core)
                .map_err(NodeError::Host)
                .and_then(|()| runtime(choice))
            {
                Err(error) => drop(starting.send(Err(error))),
                Ok((runtime, refusal)) => {
                    runtime.block_on(async |io| {
                        let _broker = seed.start(io);
                        let _ = starting.send(Ok((
                            index,
                            Thread { id: rustix::thread::gettid().as_raw_pid(), core },
                            refusal,
                        )));
                        let _ = running.changed().await;
                    });
                    let _ = ending.send(());
                }
            };
            thread.spawn(run).map_err(NodeError::Host)?;
        }
        drop(starting);
        let mut started = started.iter().take(ended.len()).collect::<Result<Vec<_>, _>>()?;
        started.sort_by_key(|&(index, ..)| index);
        let threads = started.iter().map(|&(_, thread, _)| thread).collect();
        let refusal = started.into_iter().find_map(|(.., refusal)| refusal);
        if let Some(error) = &refusal {
            let message = format!("io_uring is refused here ({error}), so I/O threads are used");
            stats.report(EventKind::Node, message);
        }
        Ok(Shards {
            threads,
            use_uring: choice != IoChoice::Threads && refusal.is_none(),
            uring_refusal: refusal.map(|error| error.to_string()),
            running,
            ended,
        })
    }

    /// Ends the threads, and waits until no I/O of theirs is left.
    pub async fn join(self) {
        drop(self.running);
        for ended in self.ended {
            let _ = ended.await;
        }
    }
}

/// Also returns why io_uring was refused, if it was.
fn runtime(choice: IoChoice) -> Result<(Runtime, Option<io::Error>), NodeError> {
    let refusal = match (choice != IoChoice::Threads).then(Runtime::uring) {
        Some(Ok(runtime)) => return Ok((runtime, None)),
        Some(Err(error)) if choice == IoChoice::Uring => return Err(NodeError::Uring(error)),
        other => other.and_then(Result::err),
    };
    Ok((Runtime::threads().map_err(NodeError::Host)?, refusal))
}
