//! The commands. They see a broker only through Kafka's protocol and the admin socket.

mod acl;
mod args;
mod backup;
mod bench;
mod bundle;
mod config;
mod consume;
mod credentials;
mod disk;
mod doctor;
mod gauge;
mod group;
mod interrupt;
mod json;
mod manual;
mod output;
mod position;
mod produce;
mod provision;
mod quota;
mod serve;
mod socket;
mod status;

mod top;
mod topic;
mod uplink;
mod user;
mod verify;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::node::journal_priority;
use crate::stats::Urgency;
use crate::text::Escaped;

/// A Kafka-compatible log appliance for one Linux machine
#[derive(Parser)]
#[command(name = "weirlog", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the broker
    Serve(serve::Args),
    /// Watch the running broker on a live dashboard
    Top(top::Args),
    /// Show the running broker's counters and events
    Status(status::Args),
    /// Check the host and the workload, and say what to change
    Doctor(doctor::Args),
    /// Apply the config file, and print what changed or why not
    Reload(socket::Socket),
    /// Check or print settings
    #[command(subcommand)]
    Config(config::Command),
    /// List, create, describe, alter, compact or delete topics
    #[command(subcommand)]
    Topic(topic::Command),
    /// List, describe, reset or delete consumer groups
    #[command(subcommand)]
    Group(group::Command),
    /// List, drain, balance, replace or scrub disks, and move partitions
    #[command(subcommand)]
    Disk(disk::Command),
    /// Add, list or delete users, and change their passwords
    #[command(subcommand)]
    User(user::Command),
    /// Add, list or remove the rules for what users may do
    #[command(subcommand)]
    Acl(acl::Command),
    /// Set, list or remove limits on the bytes a second of clients
    #[command(subcommand)]
    Quota(quota::Command),
    /// Write the topics, users, ACLs and quotas as a TOML file
    Export(provision::Export),
    /// Add and change topics, users, ACLs and quotas as a TOML file says
    Apply(provision::Apply),
    /// Show how forwarding stands, or give up a refused record
    #[command(subcommand)]
    Uplink(uplink::Command),
    /// Write lines to a topic, one record each
    Produce(produce::Args),
    /// Print a topic's records
    Consume(consume::Args),
    /// Copy the running broker's records and state to a directory, or add what is new to it
    Backup(backup::BackupArgs),
    /// Check a backup, and make data directories from it
    Restore(backup::RestoreArgs),
    /// Check every checksum in the data of a stopped broker, and repair what is damaged
    Verify(verify::Args),
    /// Put load on any Kafka broker and measure it
    Bench(Box<bench::Args>),
    /// Write man pages and shell completions
    #[command(hide = true)]
    Manual(manual::Args),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(args) => serve::run(args),
        Command::Doctor(args) => return doctor::run(args),
        Command::Verify(args) => return verify::run(args),
        Command::Top(args) => top::run(args),
        Command::Reload(socket) => config::reload(socket),
        Command::Config(command) => config::run(command),
        Command::Status(args) => status::run(args),
        Command::Topic(command) => topic::run(command),
        Command::Group(command) => group::run(command),
        Command::Disk(command) => disk::run(command),
        Command::User(command) => user::run(command),
        Command::Acl(command) => acl::run(command),
        Command::Quota(command) => quota::run(command),
        Command::Export(args) => provision::export(args),
        Command::Apply(args) => provision::apply(args),
        Command::Uplink(command) => uplink::run(command),
        Command::Produce(args) => produce::run(args),
        Command::Consume(args) => consume::run(args),
        Command::Backup(args) => backup::backup(args),
        Command::Restore(args) => backup::restore(args),
        Command::Bench(args) => bench::run(*args),
        Command::Manual(args) => manual::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_output(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let priority = journal_priority(Urgency::Error).unwrap_or_default();
            note(format_args!("{priority}weirlog: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Only a write to stdout hands up a bare broken pipe: socket errors come wrapped or with context.
fn is_closed_output(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next().and_then(|cause| cause.downcast_ref::<io::Error>());
    outermost.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Writes one line to stderr, with control characters escaped.
fn note(message: impl std::fmt::Display) {
    // With stderr closed there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{}", Escaped(message.to_string().as_bytes()));
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
