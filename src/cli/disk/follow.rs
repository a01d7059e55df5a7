//! Follows the copying or scrubbing that an order has begun.

use anyhow::{Context, Result, bail};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::cli::gauge::{Gauge, pauses};
use crate::cli::interrupt;
use crate::cli::socket::Socket;
use crate::node::admin::Request;
use crate::node::disks::Work;

#[derive(clap::Args)]
pub struct Following {
    #[command(flatten)]
    pub admin: Socket,
    /// Return once the work has begun. It goes on by itself
    #[arg(long)]
    pub no_wait: bool,
    /// Print the result as JSON, and no progress
    #[arg(long)]
    pub json: bool,
}

impl Following {
    pub fn work(&self, topic: Option<&str>) -> Result<Work> {
        self.admin.ask(&Request::Work { topic: topic.map(str::to_owned) })
    }

    /// Returns once no copying can go on, or at once with `None` if it is not to wait.
    pub fn copying(&self, topic: Option<&str>) -> Result<Option<Work>> {
        self.follow("copying", topic, |work| (work.copies_left, work.bytes_left))
    }

    /// `left` gives the copies and the bytes that are yet to be done.
    pub fn follow(
        &self,
        what: &str,
        topic: Option<&str>,
        left: impl Fn(&Work) -> (usize, u64),
    ) -> Result<Option<Work>> {
        if self.no_wait {
            return Ok(None);
        }
        interrupt::watch(&[SIGINT, SIGTERM])?;
        let (mut gauge, mut trouble) = ((!self.json).then(Gauge::new).transpose()?, None);
        for pause in pauses().take_while(|_| interrupt::check().is_ok()) {
            let work = self
                .work(topic)
                .with_context(|| format!("it is not known whether the {what} has ended"))?;
            let (copies, bytes) = left(&work);
            if copies == 0 {
                return Ok(Some(work));
            }
            if let Some(gauge) = &mut gauge {
                if let Some(new) = work.trouble.filter(|new| trouble.as_ref() != Some(new)) {
                    gauge.note(&format!("Warning: {}. It is tried again.", trouble.insert(new)));
                }
                gauge.show(
                    bytes,
                    &format!("in {copies} {}", if copies == 1 { "copy" } else { "copies" }),
                );
            }
            std::thread::sleep(pause);
        }
        bail!("interrupted; the {what} goes on in the broker, and `weirlog status` shows it")
    }
}
