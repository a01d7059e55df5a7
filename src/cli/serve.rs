//! `weirlog serve`.

use std::io::Write;
use std::path::PathBuf;

use crate::config::Overrides;
use crate::node::{self, Source};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file of settings, applied whenever it is saved. Flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to keep data. Repeat it for each disk [default: ./weirlog-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Vec<PathBuf>,
    /// The address for Kafka clients [default: port 9092 of both loopbacks]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Let anyone who can reach an address beyond loopback read and write everything
    #[arg(long)]
    allow_anonymous: bool,
    /// How many pinned threads serve [default: one for each core]
    #[arg(long, value_name = "N")]
    shards: Option<usize>,
    /// Where to make the admin socket [default: admin.sock in the first data directory that is in use]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Keep the last config that applied in this file, and start on it if --config is bad
    #[arg(long, value_name = "FILE", requires = "config")]
    fallback_config: Option<PathBuf>,
    /// Note in this file which mount the data directory is on, and do not start without that mount
    #[arg(long, value_name = "FILE")]
    mount_note: Option<PathBuf>,
    /// A directory on another device that breaks a tie between disks, unless storage.witness names one
    #[arg(long, value_name = "DIR")]
    witness: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args {
        config,
        data_dir: data_dirs,
        listen,
        allow_anonymous,
        shards,
        socket,
        fallback_config,
        mount_note,
        witness,
    } = args;
    let overrides = Overrides { data_dirs, witness, listen, shards, allow_anonymous };
    node::run(
        Source { file: config, overrides, fallback: fallback_config, mount_note },
        socket,
        |addresses, others| {
            let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
            let mut lines = format!("weirlog is ready on {}\n", addresses.join(", "));
            lines.extend(others.iter().map(|door| format!("weirlog takes {door}\n")));
            // A broker that nobody watches still serves.
            let _ = std::io::stdout().write_all(lines.as_bytes());
        },
    )?;
    Ok(())
}
