//! `weirlog topic describe`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::settings;
use crate::cli::args::BrokerArgs;
use crate::cli::output::{self, maybe};
use crate::cli::position;
use crate::cli::socket::Socket;
use crate::client::{Client, Placement, Setting, Source};
use crate::node::admin::Request;
use crate::node::disks::TopicCopies;
use crate::node::status::{CopyStatus, held};

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// Show the settings that are at their defaults too
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    broker: BrokerArgs,
    #[command(flatten)]
    admin: Socket,
    /// Print JSON, with every setting
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Described<'a> {
    topic: &'a str,
    /// These and each partition's copies are known only through the admin socket.
    copies_asked: Option<usize>,
    /// The fewest that any partition has in sync.
    copies_held: Option<usize>,
    partitions: Vec<Partition>,
    settings: BTreeMap<String, Setting>,
}

#[derive(Serialize)]
struct Partition {
    #[serde(flatten)]
    placement: Placement,
    /// Unknown while it has no leader, or is offline.
    start_offset: Option<i64>,
    end_offset: Option<i64>,
    copies: Option<Vec<CopyStatus>>,
}

pub async fn run(args: Args) -> Result<()> {
    let (mut client, name) = (args.broker.connect().await?, &args.topic);
    let mut topic = client.topic(name, false).await?;
    let placements = client.placements(Some(&[name.clone()].into())).await?.remove(name);
    let copies = match ask_copies(&mut client, &args).await {
        Err(error) if args.admin.socket.is_some() => return Err(error),
        other => other.ok(),
    };
    let copies_of = |index: i32| copies.as_ref()?.partitions.get(index as usize);
    let is_served = |&index: &i32| {
        topic.leader(index).is_ok() && copies_of(index).is_none_or(|copies| held(copies) > 0)
    };
    let served = Vec::from_iter((0..topic.partition_count()).filter(is_served));
    let bounds = position::bounds(&mut client, &mut topic, served).await?;
    let partitions = placements.into_iter().flatten().map(|placement| {
        let (found, copies) =
            (bounds.get(&placement.partition), copies_of(placement.partition).cloned());
        let (start_offset, end_offset) = found.map(|bounds| (bounds.first, bounds.end)).unzip();
        Partition { placement, start_offset, end_offset, copies }
    });
    let described = Described {
        topic: name,
        copies_asked: copies.as_ref().map(|copies| copies.asked),
        copies_held: copies.iter().flat_map(|all| &all.partitions).map(|one| held(one)).min(),
        partitions: partitions.collect(),
        settings: client.settings(name).await?,
    };
    if args.json {
        return output::json(&described);
    }
    print_partitions(&described)?;
    output::line("")?;
    print_settings(described.settings, args.all)
}

async fn ask_copies(client: &mut Client, args: &Args) -> Result<TopicCopies> {
    args.admin.check_cluster(client, &args.broker.bootstrap).await?;
    args.admin.ask(&Request::Copies { topic: args.topic.clone() })
}

fn print_partitions(described: &Described) -> Result<()> {
    let row = |each: &Partition| {
        let Placement { partition, leader, replicas, in_sync } = &each.placement;
        let (replicas, in_sync) = (output::list(replicas, ","), output::list(in_sync, ","));
        let (start, end) = (maybe(each.start_offset), maybe(each.end_offset));
        let copies = each.copies.iter().flatten().map(|copy| {
            format!(
                "{} ({}{})",
                copy.disk,
                copy.state.words(),
                if copy.wanted { "" } else { ", leaving" }
            )
        });
        vec![
            partition.to_string(),
            maybe(*leader),
            replicas,
            in_sync,
            start,
            end,
            output::list(copies, ", "),
        ]
    };
    let mut titles = vec![">PARTITION", ">LEADER", "BROKERS", "IN SYNC", ">START", ">END"];
    if let Some((asked, held)) = described.copies_asked.zip(described.copies_held) {
        output::line(format_args!("Copies: {asked} asked for, {held} held."))?;
        output::line("")?;
        titles.push("COPIES");
    }
    output::table(&titles, described.partitions.iter().map(row))
}

fn print_settings(settings: BTreeMap<String, Setting>, all: bool) -> Result<()> {
    let is_shown = |(name, setting): &(String, Setting)| {
        all || setting.source != Source::Default || settings::decides_deletion(name)
    };
    let settings = settings.into_iter().filter(is_shown).map(|(name, setting)| {
        let value = maybe(setting.value);
        let meaning = maybe(settings::meaning(&name, &value));
        let source = match setting.source {
            Source::Topic => "topic",
            Source::Broker => "broker",
            Source::Default => "default",
        };
        vec![name, value, meaning, source.into()]
    });
    output::table(&["SETTING", "VALUE", "THAT IS", "SET BY"], settings)
}
