//! `weirlog config` and `weirlog reload`.

use std::io::{self, Write};
use std::path::PathBuf;

use super::socket::Socket;
use crate::config::{Config, Overrides, keys};
use crate::node::Change;
use crate::node::admin::Request;
use crate::node::disks::Disks;
use crate::text::Escaped;

pub const PACKAGED: &str = "/etc/weirlog/weirlog.toml";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a config file without applying it
    Check {
        #[arg(default_value = PACKAGED)]
        file: PathBuf,
    },
    /// Print every setting in effect: the running broker's, or those that a file would give
    Show {
        file: Option<PathBuf>,
        #[command(flatten)]
        socket: Socket,
    },
    /// Print a config file with every key explained
    Default {
        /// Set this data directory in it
        #[arg(long, value_name = "DIR")]
        data_dir: Option<String>,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let load = |file: &PathBuf| Config::load(Some(file), &Overrides::default());
    let text = match command {
        Command::Check { file } => load(&file).map(|_| format!("{file:?} is valid\n"))?,
        Command::Show { file: Some(file), .. } => keys::show(&load(&file)?),
        Command::Show { file: None, socket } => socket.ask(&Request::Config)?,
        Command::Default { data_dir } => keys::default_file(data_dir.as_deref()),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

pub fn reload(socket: Socket) -> anyhow::Result<()> {
    let (changes, mut out): (Vec<Change>, _) = (socket.ask(&Request::Reload)?, io::stdout().lock());
    if changes.is_empty() {
        writeln!(out, "nothing changed")?;
    }
    for change in changes {
        writeln!(out, "{}", Escaped(change.to_string().as_bytes()))?;
    }
    // Asked for apart, since saving the file may have applied it already.
    let Disks { disks, .. } = socket.ask(&Request::Disks)?;
    for disk in disks.iter().filter(|disk| !disk.state.is_open()) {
        let why = disk.trouble.as_deref().unwrap_or("it has not joined yet");
        let line = format!("{:?} is not in use: {why}", disk.path);
        writeln!(out, "{}", Escaped(line.as_bytes()))?;
    }
    Ok(())
}
