//! The commands. They see a broker only through Kafka's protocol and the admin socket.

mod args;
mod bench;
mod config;
mod consume;
mod group;
mod interrupt;
mod json;
mod output;
mod position;
mod produce;
mod serve;
mod socket;
mod status;
mod text;
mod topic;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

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
    /// Show the running broker's counters and events
    Status(status::Args),
    /// Apply the config file, and print what changed or why not
    Reload(socket::Socket),
    /// Check or print settings
    #[command(subcommand)]
    Config(config::Command),
    /// List, create, describe, alter or delete topics
    #[command(subcommand)]
    Topic(topic::Command),
    /// List, describe, reset or delete consumer groups
    #[command(subcommand)]
    Group(group::Command),
    /// Write lines to a topic, one record each
    Produce(produce::Args),
    /// Print a topic's records
    Consume(consume::Args),
    /// Put load on any Kafka broker and measure it
    Bench(Box<bench::Args>),
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(args) => serve::run(args),
        Command::Reload(socket) => config::reload(socket),
        Command::Config(command) => config::run(command),
        Command::Status(args) => status::run(args),
        Command::Topic(command) => topic::run(command),
        Command::Group(command) => group::run(command),
        Command::Produce(args) => produce::run(args),
        Command::Consume(args) => consume::run(args),
        Command::Bench(args) => bench::run(*args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_output(&error) => ExitCode::SUCCESS,
        Err(error) => {
            note(format_args!("weirlog: {error:#}"));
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
    let _ = writeln!(io::stderr(), "{}", text::Escaped(message.to_string().as_bytes()));
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
