//! `weirlog topic`.

mod compact;
mod describe;
mod settings;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clap::value_parser;
use serde::Serialize;

use super::args::BrokerArgs;
use super::note;
use super::output::{self, Confirmation};
use crate::client::{Mode, NewTopic};
use crate::config::topic;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the topics
    List(List),
    /// Create a topic
    Create(Create),
    /// Show a topic's partitions, copies and settings
    Describe(describe::Args),
    /// Change a topic's settings or copies, or add partitions
    Alter(Alter),
    /// Keep only the latest record of each key, now. Run it on the broker's machine
    Compact(compact::Args),
    /// Delete topics and their records
    Delete(Delete),
}

#[derive(clap::Args)]
pub struct List {
    #[command(flatten)]
    broker: BrokerArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Create {
    topic: String,
    /// How many partitions [default: the broker's]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// How many copies [default: the broker's]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A setting under Kafka's name, such as retention.ms=7d or segment.bytes=64MiB
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = settings::assignment)]
    set: Vec<(String, String)>,
    #[command(flatten)]
    broker: BrokerArgs,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct Alter {
    topic: String,
    /// Add partitions until there are this many. Keys then go to other partitions
    #[arg(short, long, value_name = "N", group = "change", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// Keep each partition on this many disks, as far as there are any. It sets weirlog.copies
    #[arg(short, long, value_name = "N", group = "change", value_parser = value_parser!(u8).range(1..=64))]
    copies: Option<u8>,
    /// A new value, such as retention.ms=7d or retention.bytes=10GB
    #[arg(short, long, value_name = "NAME=VALUE", group = "change", value_parser = settings::assignment)]
    set: Vec<(String, String)>,
    /// Return a setting to its default
    #[arg(short, long, value_name = "NAME", group = "change", value_parser = settings::name)]
    unset: Vec<String>,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    broker: BrokerArgs,
}

#[derive(clap::Args)]
pub struct Delete {
    #[arg(required = true, value_name = "TOPIC")]
    topics: Vec<String>,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    broker: BrokerArgs,
}

pub fn run(command: Command) -> Result<()> {
    super::runtime()?.block_on(async {
        match command {
            Command::List(args) => list(args).await,
            Command::Create(args) => create(args).await,
            Command::Describe(args) => describe::run(args).await,
            Command::Alter(args) => alter(args).await,
            Command::Compact(args) => compact::run(args).await,
            Command::Delete(args) => delete(args).await,
        }
    })
}

#[derive(Serialize)]
struct Listed {
    topic: String,
    partitions: usize,
    replication_factor: usize,
}

async fn list(args: List) -> Result<()> {
    let topics = args.broker.connect().await?.placements(None).await?;
    let listed = topics.into_iter().map(|(topic, partitions)| Listed {
        topic,
        partitions: partitions.len(),
        replication_factor: partitions[0].replicas.len(),
    });
    if args.json {
        return output::json(&listed.collect::<Vec<_>>());
    }
    let row = |each: Listed| {
        vec![each.topic, each.partitions.to_string(), each.replication_factor.to_string()]
    };
    output::table(&["TOPIC", ">PARTITIONS", ">BROKERS"], listed.map(row))
}

async fn create(args: Create) -> Result<()> {
    let settings = settings::changes(&args.set, &[])?.into_iter();
    let new = NewTopic {
        name: &args.topic,
        partitions: args.partitions.unwrap_or(-1),
        replication_factor: args.replication_factor.unwrap_or(-1),
        settings: settings.filter_map(|(name, value)| Some((name, value?))).collect(),
    };
    let count = args.broker.connect().await?.create_topic(&new).await?.partition_count();
    output::line(format_args!("Created topic {:?} with {count} partition(s).", args.topic))
}

async fn alter(mut args: Alter) -> Result<()> {
    args.set.extend(args.copies.map(|copies| (settings::COPIES.into(), copies.to_string())));
    let changes = settings::changes(&args.set, &args.unset)?;
    let mut client = args.broker.connect().await?;
    let name = &args.topic;
    let had = client.topic(name, false).await?.partition_count();
    let growth = args.partitions.filter(|&count| count != had);

    // All is checked first, so that a mistake in one part does not leave the other done.
    if let Some(count) = growth {
        ensure!(count > had, "topic {name:?} has {had} partitions, and none can be removed");
        client.grow(name, count, Mode::Check).await?;
    }
    if !changes.is_empty() {
        let current = client.settings(name).await?;
        for unset in &args.unset {
            // These are listed only where they are set.
            let exists = current.contains_key(unset) || topic::is_own(unset);
            ensure!(exists, "topics have no setting named {unset:?}");
        }
        client.alter_settings(name, &changes, Mode::Check).await?;
        let dangers = settings::dangers(&current, &changes).join(" and ");
        if !dangers.is_empty() {
            args.confirmation.ask(&format!("{dangers}, which can delete records of {name:?}"))?;
        }
        client.alter_settings(name, &changes, Mode::Apply).await?;
    }
    if let Some(count) = growth {
        note(format_args!(
            "Warning: going from {had} to {count} partitions moves keys. A key's new records may \
             go to another partition than its old ones, and be read before them."
        ));
        client.grow(name, count, Mode::Apply).await?;
    }
    for (setting, value) in &changes {
        let value = value.as_deref().unwrap_or("its default");
        output::line(format_args!("Set {setting} to {value}."))?;
    }
    args.partitions.iter().try_for_each(|count| {
        output::line(format_args!("Topic {name:?} has {count} partition(s)."))
    })
}

async fn delete(args: Delete) -> Result<()> {
    let mut client = args.broker.connect().await?;
    let names = BTreeSet::from_iter(&args.topics);
    for name in &names {
        client.topic(name, false).await?;
    }
    let quoted = output::list(names.iter().map(|name| format!("{name:?}")), ", ");
    args.confirmation.ask(&format!("delete {quoted} with every record"))?;
    for name in names {
        client.delete_topic(name).await?;
        note(format_args!("Deleted topic {name:?}."));
    }
    Ok(())
}
