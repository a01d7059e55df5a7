//! `weirlog disk`.

mod follow;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;

use super::output::{self, Confirmation, maybe};
use super::socket::Socket;
use crate::broker::{DiskState, Move, Order, Place};
use crate::config::absolute;
use crate::node::admin::Request;
use crate::node::disks::{Disks, Ordered, Work};
use crate::node::status::{DiskStatus, Scope, Status};
use crate::stats::EventKind;
use crate::text::counted;
use follow::Following;

/// Moves that are printed one by one. JSON has all.
const LISTED_MAX: usize = 50;

/// A disk is named by its directory, or by the last part of that.
#[derive(clap::Subcommand)]
pub enum Command {
    /// List the disks, their state and their copies
    List {
        #[command(flatten)]
        admin: Socket,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Move a topic's partitions to a disk, or to a shard
    Move(MoveArgs),
    /// Move everything off a disk, and give it nothing new
    Drain {
        #[arg(value_name = "DIR")]
        disk: String,
        /// Let the disk be given copies again
        #[arg(long)]
        undo: bool,
        #[command(flatten)]
        following: Following,
    },
    /// Even out the disks and the shards, by bytes, rate and count
    Balance {
        /// Print the moves, and make none
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        following: Following,
    },
    /// Give up a disk that is missing or drained
    Forget(GiveUp),
    /// Take an empty directory for a new disk, in place of the one that was there
    Replace(GiveUp),
    /// Check every stored copy now, and mend damage from another
    Scrub(Following),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct MoveArgs {
    topic: String,
    /// Only these partitions [default: all]
    #[arg(short, long, value_name = "N", value_delimiter = ',', value_parser = clap::value_parser!(i32).range(0..))]
    partition: Vec<i32>,
    /// The disk, by its directory. A partition that has a copy there stays as it is
    #[arg(long, value_name = "DIR", group = "target")]
    to: Option<String>,
    /// Move only the copies that are on this disk
    #[arg(long, value_name = "DIR", conflicts_with = "shard")]
    from: Option<String>,
    /// The shard, by its number. It holds until a restart
    #[arg(long, value_name = "N", group = "target")]
    shard: Option<u16>,
    #[command(flatten)]
    following: Following,
}

#[derive(clap::Args)]
pub struct GiveUp {
    #[arg(value_name = "DIR")]
    disk: String,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    following: Following,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::List { admin, json } => list(&admin, json),
        Command::Move(args) => move_topic(args),
        Command::Drain { disk, undo, following } => drain(&disk, undo, &following),
        Command::Balance { dry_run, following } => balance(dry_run, &following),
        Command::Forget(args) => forget(args),
        Command::Replace(args) => replace(args),
        Command::Scrub(following) => scrub(&following),
    }
}

fn disks(admin: &Socket) -> Result<Disks> {
    admin.ask(&Request::Disks)
}

fn order(following: &Following, order: Order) -> Result<Ordered> {
    following.admin.ask(&Request::Order { order })
}

/// A path wins over the last part of one, since it may be relative to this directory.
fn find<'a>(all: &'a Disks, name: &str) -> Result<&'a DiskStatus> {
    let those = |is_it: &dyn Fn(&Path) -> bool| {
        Vec::from_iter(all.disks.iter().filter(|disk| is_it(disk.path.as_ref())))
    };
    let by_path = those(&|path| path == absolute(name.as_ref()));
    let by_end =
        those(&|path| path.file_name().is_some_and(|last| Path::new(last) == Path::new(name)));
    match (&by_path[..], &by_end[..]) {
        ([disk, ..], _) | ([], [disk]) => Ok(disk),
        ([], []) => {
            let known = output::list(all.disks.iter().map(|disk| format!("{:?}", disk.path)), ", ");
            bail!("there is no disk {name:?}, and storage.dirs does not name it; there are {known}")
        }
        _ => bail!("several disks are called {name:?}; give the whole path"),
    }
}

fn tell(following: &Following, json: impl Serialize, words: impl std::fmt::Display) -> Result<()> {
    if following.json { output::json(&json) } else { output::line(words) }
}

fn list(admin: &Socket, json: bool) -> Result<()> {
    let Disks { waiting, disks } = disks(admin)?;
    if json {
        return output::json(&disks);
    }
    let row = |disk: &DiskStatus| {
        let bytes = [disk.stored_bytes, disk.room_bytes, disk.total_bytes];
        let bytes = bytes.map(|bytes| maybe((disk.total_bytes > 0).then_some(ByteSize(bytes))));
        let counts =
            [disk.copies_in_sync, disk.copies_arriving, disk.copies_leaving, disk.sole_copies];
        let counts = counts.map(|count| maybe(disk.number.map(|_| count)));
        let about = [
            maybe(disk.number),
            disk.path.clone(),
            disk.condition().into(),
            maybe(disk.drive.as_ref()),
        ];
        [&about[..], &bytes, &counts].concat()
    };
    let titles = [
        ">#",
        "DISK",
        "STATE",
        "DEVICE",
        ">STORED",
        ">ROOM",
        ">SIZE",
        ">IN SYNC",
        ">ARRIVING",
        ">LEAVING",
        ">SOLE",
    ];
    output::table(&titles, disks.iter().map(row))?;
    let troubles =
        disks.iter().filter_map(|disk| Some(format!("{}: {}", disk.path, disk.trouble.as_ref()?)));
    let notes = match waiting {
        Some(why) => vec![format!("The broker is {why}")],
        None => troubles.collect(),
    };
    notes.first().map_or(Ok(()), |_| output::line(""))?;
    notes.into_iter().try_for_each(output::line)
}

fn move_topic(MoveArgs { topic, partition, to, from, shard, following }: MoveArgs) -> Result<()> {
    let all = disks(&following.admin)?;
    let path = |name: Option<String>| {
        name.map(|name| anyhow::Ok(find(&all, &name)?.path.clone())).transpose()
    };
    let to = path(to)?.map(Place::Disk).or(shard.map(Place::Shard)).expect("clap asks for one");
    let wish = Order::Move { topic: topic.clone(), partitions: partition, from: path(from)?, to };
    let moves = order(&following, wish)?.moves;
    see_through(&following, Some(&topic), &moves, "Nothing needs to move.")
}

fn balance(dry_run: bool, following: &Following) -> Result<()> {
    let (moves, even) =
        (order(following, Order::Balance { dry_run })?.moves, "The disks and the shards are even.");
    if !dry_run {
        return see_through(following, None, &moves, even);
    }
    print_moves(following, &moves)?;
    let words = if moves.is_empty() {
        even.into()
    } else {
        format!("It would make {}.", counted(moves.len(), "move"))
    };
    tell(following, json!({"moves": moves, "done": false}), words)
}

fn print_moves(following: &Following, moves: &[Move]) -> Result<()> {
    if following.json || moves.is_empty() {
        return Ok(());
    }
    let place = |place: &Place| match place {
        Place::Disk(path) => path.clone(),
        Place::Shard(number) => format!("shard {number}"),
    };
    let row = |one: &Move| {
        vec![one.topic.to_string(), one.partition.to_string(), place(&one.from), place(&one.to)]
    };
    output::table(&["TOPIC", ">PARTITION", "FROM", "TO"], moves.iter().take(LISTED_MAX).map(row))?;
    match moves.len().saturating_sub(LISTED_MAX) {
        0 => Ok(()),
        more => output::line(format_args!("and {more} more")),
    }
}

fn see_through(
    following: &Following,
    topic: Option<&str>,
    moves: &[Move],
    if_none: &str,
) -> Result<()> {
    print_moves(following, moves)?;
    // With nothing new to move it follows what an earlier command has begun.
    let is_done =
        match !moves.is_empty() && moves.iter().all(|one| matches!(one.to, Place::Shard(_))) {
            true => true,
            false => {
                following.copying(topic)?.map(|work| check_unblocked(&work)).transpose()?.is_some()
            }
        };
    let words = match (moves.len(), is_done) {
        (0, _) => if_none.into(),
        (count, true) => format!("Made {}.", counted(count, "move")),
        (count, false) => format!("Began {}.", counted(count, "move")),
    };
    tell(following, json!({"moves": moves, "done": is_done}), words)
}

fn check_unblocked(work: &Work) -> Result<()> {
    let disks = output::list(work.blocked_by.iter().map(|path| format!("{path:?}")), " and ");
    ensure!(
        work.blocked == 0,
        "{} cannot end while {disks} is down; `weirlog doctor` says what to do about that",
        counted(work.blocked, "move")
    );
    Ok(())
}

fn drain(name: &str, undo: bool, following: &Following) -> Result<()> {
    let path = find(&disks(&following.admin)?, name)?.path.clone();
    order(following, Order::Drain { disk: path.clone(), undo })?;
    let tell = |is_done: bool, words: String| {
        tell(following, json!({"disk": path, "done": is_done}), words)
    };
    if undo {
        return tell(
            true,
            format!("{path} is given copies again. `weirlog disk balance` moves some there."),
        );
    }
    // A young copy shows as leaving only once it has been saved, so the work can begin again.
    let mut left_before = 0;
    while let Some(work) = following.copying(None)? {
        let all = disks(&following.admin)?;
        let disk = find(&all, &path)?;
        let left = disk.copies_in_sync + disk.copies_arriving + disk.copies_leaving;
        if left == 0 {
            return tell(true, format!("{path} is drained. `weirlog disk forget` gives it up."));
        }
        check_unblocked(&work)?;
        ensure!(
            std::mem::replace(&mut left_before, left) != left,
            "{path:?} still has copies of {}; `weirlog doctor` says why",
            counted(left, "log")
        );
    }
    tell(false, format!("{path} is being drained."))
}

/// Asks first if records may go with the disk, and returns its directory.
fn agree_to_lose(GiveUp { disk, confirmation, .. }: &GiveUp, all: &Disks) -> Result<String> {
    let DiskStatus { path, state, sole_copies, .. } = find(all, disk)?;
    match (state.is_up(), &all.waiting, *sole_copies) {
        (true, ..) | (_, None, 0) => {}
        (_, Some(_), _) => {
            confirmation.ask(&format!("give up {path:?}, with any records that only it holds"))?
        }
        (_, None, sole) => {
            let partitions = counted(sole, "partition");
            confirmation.ask(&format!(
                "give up {path:?}, which has the only copy in sync of {partitions}"
            ))?
        }
    }
    Ok(path.clone())
}

fn forget(args: GiveUp) -> Result<()> {
    let (following, all) = (&args.following, disks(&args.following.admin)?);
    let path = agree_to_lose(&args, &all)?;
    let Ordered { waiting, .. } = order(following, Order::Forget { disk: path.clone() })?;
    let sequel = match (&all.waiting, &waiting) {
        (_, Some(why)) => format!("The broker is still {why}"),
        (Some(_), None) => "The broker is starting. Take the directory out of storage.dirs.".into(),
        (None, None) => "Take it out of storage.dirs.".into(),
    };
    // The copies of a drained disk have been made already, and a start does not wait to be watched.
    let has_copying = all.waiting.is_none() && find(&all, &path)?.state != DiskState::Draining;
    let is_done = if has_copying { following.copying(None)?.is_some() } else { waiting.is_none() };
    tell(
        following,
        json!({"disk": path, "done": is_done, "waiting": waiting}),
        format_args!("Forgot {path}. {sequel}"),
    )
}

fn replace(args: GiveUp) -> Result<()> {
    let (following, all) = (&args.following, disks(&args.following.admin)?);
    if let Some(why) = &all.waiting {
        bail!("a disk can be replaced once the broker has started, and it is {why}");
    }
    let path = agree_to_lose(&args, &all)?;
    order(following, Order::Replace { dir: path.clone().into() })?;
    let is_done = following.copying(None)?.is_some();
    let sequel = if is_done { "have caught up" } else { "are catching up" };
    tell(
        following,
        json!({"disk": path, "done": is_done}),
        format_args!("{path} is a new disk, and its copies {sequel}."),
    )
}

fn scrub(following: &Following) -> Result<()> {
    let status = |after_ms| {
        following
            .admin
            .ask::<Status>(&Request::Status { scope: Scope { after_ms, ..Scope::default() } })
    };
    let (began, before) = (status(i64::MAX)?, following.work(None)?);
    let stored: u64 = began.disks.iter().map(|disk| disk.stored_bytes).sum();
    let read = |work: &Work| work.scrubbed_bytes.saturating_sub(before.scrubbed_bytes);
    order(following, Order::Scrub)?;
    let left = |work: &Work| (work.scrubs_left, stored.saturating_sub(read(work)));
    let Some(work) = following.follow("scrub", None, left)? else {
        return tell(following, json!({"done": false}), "The scrub has begun.");
    };
    let (events, mended) =
        (status(began.time_ms)?.events, work.mended_bytes.saturating_sub(before.mended_bytes));
    let said = |kind| {
        Vec::from_iter(events.iter().filter(|event| event.kind == kind).map(|event| &event.message))
    };
    let (repairs, damage) = (said(EventKind::Mended), said(EventKind::Damage));
    if !following.json {
        repairs.iter().chain(&damage).try_for_each(output::line)?;
    }
    let json = json!({"done": true, "scrubbed_bytes": read(&work), "mended_bytes": mended, "repairs": repairs, "damage": damage});
    tell(
        following,
        json,
        format_args!("Checked {}, and mended {}.", ByteSize(read(&work)), ByteSize(mended)),
    )?;
    ensure!(
        damage.is_empty(),
        "some damage could not be mended from another copy; `weirlog doctor` says what to do"
    );
    Ok(())
}
