//! `weirlog group reset`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::check_empty;
use crate::cli::args::BrokerArgs;
use crate::cli::note;
use crate::cli::output::{self, Confirmation, maybe};
use crate::cli::position::{self, Bounds, Start};
use crate::client::{Client, Offsets, is_rebalance};

const ACTION: &str = "be reset";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("position").required(true))]
pub struct Args {
    group: String,
    /// Move to: beginning, end, an offset, or -N for N before the end
    #[arg(long, value_name = "WHERE", group = "position", allow_negative_numbers = true, value_parser = position::start)]
    to: Option<Start>,
    /// Move to a time: 2030-01-31T12:00:00Z, milliseconds since 1970, or an age such as 10m
    #[arg(long, value_name = "TIME", group = "position", value_parser = position::since)]
    since: Option<Start>,
    /// Move forward by N, or back by -N, as far as the partition reaches
    #[arg(long, value_name = "N", group = "position", allow_negative_numbers = true)]
    shift: Option<i64>,
    /// A topic, or some of its partitions as in events:0,2 [default: all with an offset]
    #[arg(short, long = "topic", value_name = "TOPIC[:N,...]", value_parser = choice)]
    topics: Vec<Choice>,
    /// Show the new offsets and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the old and new offsets as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    broker: BrokerArgs,
}

#[derive(Clone)]
struct Choice {
    topic: String,
    /// `None` is all.
    partitions: Option<Vec<i32>>,
}

fn choice(text: &str) -> Result<Choice, &'static str> {
    let (topic, list) =
        text.split_once(':').map_or((text, None), |(name, list)| (name, Some(list)));
    let numbers = |list: &str| list.split(',').map(|number| number.trim().parse()).collect();
    let partitions: Result<_, std::num::ParseIntError> = list.map(numbers).transpose();
    let partitions =
        partitions.map_err(|_| "expected a topic, or one with partitions: events:0,2")?;
    Ok(Choice { topic: topic.into(), partitions })
}

#[derive(Serialize)]
struct Move {
    topic: String,
    partition: i32,
    old_offset: Option<i64>,
    new_offset: i64,
    end_offset: i64,
}

pub async fn run(args: Args) -> Result<()> {
    let mut client = args.broker.connect().await?;
    let group = &args.group;
    let found = client.describe_group(group).await?;
    ensure!(found.is_some() || !args.topics.is_empty(), "group {group:?} does not exist");
    match found.as_ref().map(|found| check_empty(found, ACTION)) {
        Some(Err(refusal)) if args.dry_run => note(format_args!("Warning: {refusal}.")),
        Some(checked) => checked?,
        None => note(format_args!("Group {group:?} does not exist yet: a reset creates it.")),
    }
    let moves = plan(&mut client, &args).await?;
    ensure!(!moves.is_empty(), "group {group:?} has no offsets: name a topic with --topic");
    // Not a bare error: a closed stdout must not pass for a reset that was done.
    show(&moves, args.json).context("cannot show the new offsets")?;
    if args.dry_run {
        return Ok(());
    }
    args.confirmation.ask(&format!("replace {} offset(s) of group {group:?}", moves.len()))?;
    let mut offsets = Offsets::new();
    for each in &moves {
        offsets.entry(each.topic.clone()).or_default().insert(each.partition, each.new_offset);
    }
    let outcome = client.commit(group, &offsets).await;
    // A member may have joined while the question was open.
    if outcome.as_ref().is_err_and(is_rebalance) {
        check_empty(&super::existing(&mut client, group).await?, ACTION)?;
    }
    outcome?;
    note(format_args!("Reset {} offset(s) of group {group:?}.", moves.len()));
    Ok(())
}

async fn plan(client: &mut Client, args: &Args) -> Result<Vec<Move>> {
    let committed = client.committed(&args.group).await?;
    let mut chosen = BTreeMap::<&String, BTreeSet<i32>>::new();
    for Choice { topic, partitions } in &args.topics {
        let all = 0..client.topic(topic, false).await?.partition_count();
        chosen
            .entry(topic)
            .or_default()
            .extend(partitions.clone().unwrap_or_else(|| all.collect()));
    }
    if chosen.is_empty() {
        chosen.extend(committed.iter().map(|(name, old)| (name, old.keys().copied().collect())));
    }
    let mut moves = Vec::new();
    for (name, partitions) in chosen {
        let mut topic = client.topic(name, false).await?;
        let bounds = position::bounds(client, &mut topic, partitions).await?;
        let targets = match args.to.or(args.since) {
            Some(start) => start.offsets(client, &mut topic, &bounds).await?,
            None => BTreeMap::new(),
        };
        for (partition, Bounds { first, end, .. }) in bounds {
            let old_offset = committed.get(name).and_then(|old| old.get(&partition)).copied();
            let shifted = |(old, by): (i64, i64)| old.saturating_add(by).min(end).max(first);
            let new_offset =
                targets.get(&partition).copied().or(old_offset.zip(args.shift).map(shifted));
            let new_offset = new_offset.with_context(|| {
                format!("the group has no offset to shift in {}", topic.describe(partition))
            })?;
            moves.push(Move {
                topic: name.clone(),
                partition,
                old_offset,
                new_offset,
                end_offset: end,
            });
        }
    }
    Ok(moves)
}

fn show(moves: &[Move], json: bool) -> Result<()> {
    if json {
        return output::json(&moves);
    }
    let rows = moves.iter().map(|each| {
        let change = each.old_offset.map(|old| format!("{:+}", each.new_offset - old));
        vec![
            each.topic.clone(),
            each.partition.to_string(),
            maybe(each.old_offset),
            each.new_offset.to_string(),
            maybe(change),
            each.end_offset.to_string(),
        ]
    });
    output::table(&["TOPIC", ">PARTITION", ">OLD", ">NEW", ">CHANGE", ">END"], rows)
}
