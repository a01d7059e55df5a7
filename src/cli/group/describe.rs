//! `weirlog group describe`: what Kafka's protocol tells of a group, and what weirlog's admin
//! socket adds.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;

use crate::cli::args::BrokerArgs;
use crate::cli::note;
use crate::cli::output::{self, maybe};
use crate::cli::socket::Socket;
use crate::client::{Client, ClientError, GroupDescription, MemberDescription, Position};
use crate::group::{GroupReport, Move, PartitionReport, Rebalance};
use crate::node::admin::Request;

const COLUMNS: [&str; 6] = ["TOPIC", ">PARTITION", ">OFFSET", ">END", ">LAG", "OWNER"];
const PACE_COLUMNS: [&str; 7] =
    [">BEHIND", ">IN/S", ">OUT/S", ">CATCH-UP", "STUCK", ">EXPIRES", ">DELETED"];
/// The table is for reading. JSON has all that the broker keeps.
const REBALANCES_SHOWN: usize = 5;
const MOVES_SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    group: String,
    #[command(flatten)]
    broker: BrokerArgs,
    #[command(flatten)]
    admin: Socket,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Described {
    #[serde(flatten)]
    group: GroupDescription,
    partitions: Vec<Partition>,
    /// Only from the admin socket.
    #[serde(skip_serializing_if = "Option::is_none")]
    rebalances: Option<Vec<Rebalance>>,
}

#[derive(Default, Serialize)]
struct Partition {
    topic: String,
    partition: i32,
    owner: Option<String>,
    offset: Option<i64>,
    end_offset: Option<i64>,
    lag: Option<i64>,
    #[serde(flatten)]
    pace: Option<Pace>,
}

#[derive(Serialize)]
struct Pace {
    lag_seconds: Option<f64>,
    produce_rate: f64,
    consume_rate: f64,
    catch_up_seconds: Option<f64>,
    stuck: bool,
    unread_expires_seconds: Option<f64>,
    deleted_unread_records: i64,
}

type Partitions = BTreeMap<String, BTreeMap<i32, Partition>>;

pub async fn run(args: Args) -> Result<()> {
    let mut client = args.broker.connect().await?;
    let group = super::existing(&mut client, &args.group).await?;
    let mut partitions = partitions(&mut client, &group).await?;
    let rebalances = match report(&mut client, &args).await {
        Ok(report) => {
            report.partitions.into_iter().for_each(|each| add_pace(&mut partitions, each));
            Some(report.rebalances)
        }
        Err(error) => {
            // Without --socket, the broker may well be another kind or on another machine.
            if args.admin.socket.is_some() {
                note(format_args!("Rates and rebalances are left out: {error:#}."));
            }
            None
        }
    };
    let partitions = partitions.into_values().flat_map(BTreeMap::into_values).collect();
    let described = Described { group, partitions, rebalances };
    if args.json { output::json(&described) } else { print(&described) }
}

/// Those that have an owner or an offset.
async fn partitions(client: &mut Client, group: &GroupDescription) -> Result<Partitions> {
    let mut all = Partitions::new();
    for (topic, offsets) in client.committed(&group.listing.group).await? {
        let row =
            |(index, offset)| (index, Partition { offset: Some(offset), ..Partition::default() });
        all.insert(topic, offsets.into_iter().map(row).collect());
    }
    for member in &group.members {
        for (topic, indexes) in &member.assignment {
            let rows = all.entry(topic.clone()).or_default();
            for &index in indexes {
                rows.entry(index).or_default().owner = Some(member.id.clone());
            }
        }
    }
    for (name, rows) in &mut all {
        let ends = match client.topic(name, false).await {
            Err(ClientError::UnknownTopic(_)) => BTreeMap::new(),
            found => {
                let mut topic = found?;
                let led: Vec<_> =
                    rows.keys().copied().filter(|&at| topic.leader(at).is_ok()).collect();
                client.list_offsets(&mut topic, led, Position::Latest).await?
            }
        };
        for (&index, row) in rows {
            (row.topic, row.partition) = (name.clone(), index);
            row.end_offset = ends.get(&index).copied();
            row.lag = row.end_offset.zip(row.offset).map(|(end, offset)| end - offset);
        }
    }
    Ok(all)
}

async fn report(client: &mut Client, args: &Args) -> Result<GroupReport> {
    args.admin.check_cluster(client, &args.broker.bootstrap).await?;
    let request = Request::Groups { only: Some(args.group.clone()) };
    args.admin.ask::<Vec<GroupReport>>(&request)?.pop().context("the group is gone")
}

fn add_pace(partitions: &mut Partitions, report: PartitionReport) {
    if let Some(row) =
        partitions.get_mut(&report.topic).and_then(|rows| rows.get_mut(&report.partition))
    {
        // Kafka's protocol cannot tell the markers at the end of a log from records.
        if (row.offset, row.end_offset) == (report.committed, Some(report.end_offset)) {
            row.lag =
                row.lag.min(report.lag_records.map(|lag| lag + report.deleted_unread_records));
        }
        row.pace = Some(Pace {
            lag_seconds: report.lag_seconds,
            produce_rate: report.produce_rate,
            consume_rate: report.consume_rate,
            catch_up_seconds: report.catch_up_seconds,
            stuck: report.stuck,
            unread_expires_seconds: report.unread_expires_seconds,
            deleted_unread_records: report.deleted_unread_records,
        });
    }
}

/// Member ids are long, so the tables call members by their numbers.
struct Numbers<'a>(BTreeMap<&'a str, usize>);

impl Numbers<'_> {
    fn name(&self, id: Option<&str>) -> String {
        maybe(id.map(|id| self.0.get(id).map_or(id.into(), |number| format!("#{number}"))))
    }
}

fn print(Described { group, partitions, rebalances }: &Described) -> Result<()> {
    let GroupDescription { listing, assignor, members } = group;
    let lag = partitions.iter().filter_map(|each| each.lag).reduce(i64::saturating_add);
    let texts =
        [&listing.group, &listing.state, &listing.protocol, &listing.protocol_type, assignor];
    let row = texts.into_iter().cloned().chain([members.len().to_string(), maybe(lag)]).collect();
    output::table(&["GROUP", "STATE", "PROTOCOL", "TYPE", "ASSIGNOR", ">MEMBERS", ">LAG"], [row])?;

    let numbers = Numbers(members.iter().map(|member| member.id.as_str()).zip(1..).collect());
    if !members.is_empty() {
        output::line("")?;
        let titles = ["MEMBER", "ID", "INSTANCE", "CLIENT", "HOST", ">PARTITIONS"];
        output::table(&titles, members.iter().map(|member| member_row(member, &numbers)))?;
    }
    if !partitions.is_empty() {
        output::line("")?;
        let more = if rebalances.is_some() { &PACE_COLUMNS[..] } else { &[] };
        let rows = partitions.iter().map(|partition| partition_row(partition, &numbers));
        output::table(&[&COLUMNS[..], more].concat(), rows)?;
    }
    let rebalances = rebalances.as_deref().unwrap_or_default();
    let recent = &rebalances[rebalances.len().saturating_sub(REBALANCES_SHOWN)..];
    recent.iter().try_for_each(|rebalance| print_rebalance(rebalance, &numbers))
}

fn member_row(member: &MemberDescription, numbers: &Numbers) -> Vec<String> {
    vec![
        numbers.name(Some(&member.id)),
        member.id.clone(),
        maybe(member.instance_id.as_ref()),
        member.client_id.clone(),
        member.host.clone(),
        member.assignment.values().map(Vec::len).sum::<usize>().to_string(),
    ]
}

fn partition_row(each: &Partition, numbers: &Numbers) -> Vec<String> {
    let mut row = vec![each.topic.clone(), each.partition.to_string()];
    row.extend([each.offset, each.end_offset, each.lag].map(maybe));
    row.push(numbers.name(each.owner.as_deref()));
    if let Some(pace) = &each.pace {
        let never = pace.lag_seconds.map(|_| "never".into());
        row.extend([
            maybe(pace.lag_seconds.map(seconds)),
            format!("{:.1}", pace.produce_rate),
            format!("{:.1}", pace.consume_rate),
            maybe(pace.catch_up_seconds.map(seconds).or(never)),
            maybe(pace.stuck.then_some("STUCK")),
            maybe(pace.unread_expires_seconds.map(seconds)),
            maybe(Some(pace.deleted_unread_records).filter(|&count| count > 0)),
        ]);
    }
    row
}

fn seconds(seconds: f64) -> String {
    if seconds < 60.0 {
        return format!("{seconds:.1}s");
    }
    output::span(Duration::from_secs(seconds as u64))
}

fn print_rebalance(rebalance: &Rebalance, numbers: &Numbers) -> Result<()> {
    let Rebalance { causes, cause_count, paused_ms, moved, moved_count, .. } = rebalance;
    let time = Timestamp::from_millisecond(rebalance.time_ms).unwrap_or_default();
    let length = rebalance.duration_ms.map_or("goes on".into(), |ms| format!("took {ms} ms"));
    output::line("")?;
    output::line(format_args!(
        "Rebalance at {time:.0}: {length}, paused {paused_ms} ms, moved {moved_count} partition(s)"
    ))?;
    let describe = |Move { topic, partition, from, to }: &Move| {
        let [from, to] = [from, to].map(|id| numbers.name(id.as_deref().or(Some("nobody"))));
        format!("{topic}:{partition} from {from} to {to}")
    };
    print_some("cause", causes.iter().map(ToString::to_string).collect(), *cause_count)?;
    print_some("moved", moved.iter().take(MOVES_SHOWN).map(describe).collect(), *moved_count)
}

fn print_some(label: &str, mut lines: Vec<String>, total: usize) -> Result<()> {
    if total > lines.len() {
        lines.push(format!("and {} more", total - lines.len()));
    }
    lines.iter().try_for_each(|line| output::line(format_args!("  {label}  {line}")))
}
