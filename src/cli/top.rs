//! `weirlog top`: checks that there is a terminal and a broker, and opens the dashboard.

use std::io::{IsTerminal, stdout};

use anyhow::{Context, Result, ensure};

use super::socket::Socket;
use crate::node::admin::Request;
use crate::node::status::{Scope, Status};

pub fn run(socket: Socket) -> Result<()> {
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    ensure!(
        stdout().is_terminal() && !is_dumb,
        "top needs a terminal that can move its cursor; `weirlog status` prints the same figures"
    );
    // A wrong path or a missing permission would otherwise look like a broker that is restarting.
    let scope = Scope { after_ms: i64::MAX, ..Scope::default() };
    socket.ask::<Status>(&Request::Status { scope })?;
    crate::top::run(socket.path()).context("the terminal failed")
}
