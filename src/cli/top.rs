//! `weirlog top`: checks that there is a terminal and a broker, and opens the dashboard.

use std::io::{IsTerminal, stdout};

use anyhow::{Context, Result, ensure};

use super::args;
use super::credentials::Credentials;
use super::socket::Socket;
use crate::node::admin::Request;
use crate::node::status::{Scope, Status};
use crate::top::Door;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    socket: Socket,
    /// Read records through this address [default: the first listener without TLS or a login]
    #[arg(short, long, value_name = "HOST:PORT", value_parser = args::address)]
    bootstrap: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
}

pub fn run(Args { socket, bootstrap, credentials }: Args) -> Result<()> {
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    ensure!(
        stdout().is_terminal() && !is_dumb,
        "top needs a terminal that can move its cursor; `weirlog status` prints the same figures"
    );
    // A wrong path or a missing permission would otherwise look like a broker that is restarting.
    socket.ask::<Status>(&Request::Status { scope: Scope::brief() })?;
    let door = Door { address: bootstrap, security: credentials.load()?.clone() };
    crate::top::run(socket.path(), &door).context("the terminal failed")
}
