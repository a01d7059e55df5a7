//! `weirlog group`.

mod describe;
mod reset;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::args::BrokerArgs;
use super::note;
use super::output::{self, Confirmation};
use crate::client::{Client, GroupDescription, GroupListing};

const MEMBERS_NAMED: usize = 3;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the groups
    List {
        #[command(flatten)]
        broker: BrokerArgs,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a group's members, lag and rebalances
    Describe(describe::Args),
    /// Move the offsets of a group that has no members
    Reset(reset::Args),
    /// Delete groups that have no members, and their offsets
    Delete {
        #[arg(required = true, value_name = "GROUP")]
        groups: Vec<String>,
        #[command(flatten)]
        broker: BrokerArgs,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

pub fn run(command: Command) -> Result<()> {
    super::runtime()?.block_on(async {
        match command {
            Command::List { broker, json } => list(broker.connect().await?, json).await,
            Command::Describe(args) => describe::run(args).await,
            Command::Reset(args) => reset::run(args).await,
            Command::Delete { groups, broker, confirmation } => {
                delete(broker.connect().await?, BTreeSet::from_iter(groups), confirmation).await
            }
        }
    })
}

async fn list(mut client: Client, json: bool) -> Result<()> {
    let groups = client.list_groups().await?;
    if json {
        return output::json(&groups);
    }
    let row = |each: GroupListing| vec![each.group, each.state, each.protocol, each.protocol_type];
    output::table(&["GROUP", "STATE", "PROTOCOL", "TYPE"], groups.into_iter().map(row))
}

async fn delete(mut client: Client, groups: BTreeSet<String>, asking: Confirmation) -> Result<()> {
    for group in &groups {
        check_empty(&existing(&mut client, group).await?, "be deleted")?;
    }
    let quoted = output::list(groups.iter().map(|group| format!("{group:?}")), ", ");
    asking.ask(&format!("delete {quoted} with every committed offset"))?;
    for group in groups {
        client.delete_group(&group).await?;
        note(format_args!("Deleted group {group:?}."));
    }
    Ok(())
}

async fn existing(client: &mut Client, group: &str) -> Result<GroupDescription> {
    client.describe_group(group).await?.with_context(|| format!("group {group:?} does not exist"))
}

/// `action` completes "it cannot ...".
fn check_empty(group: &GroupDescription, action: &str) -> Result<()> {
    let count = group.members.len();
    if count == 0 {
        return Ok(());
    }
    let named = group.members.iter().take(MEMBERS_NAMED);
    let named =
        output::list(named.map(|each| format!("{:?} at {}", each.client_id, each.host)), ", ");
    bail!(
        "group {:?} cannot {action} while it has {count} member(s) ({named}{}), which would go on \
         from their own positions. Stop them first; a killed or static member stays until its \
         session times out",
        group.listing.group,
        if count > MEMBERS_NAMED { ", ..." } else { "" }
    )
}
