//! `weirlog quota`.

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};

use super::socket::Asking;
use super::{args, output, user};
use crate::auth::{Direction, Entity, Name, Rates};
use crate::node::access::Edit;
use crate::node::admin::Request;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Limit the bytes a second of a user, a client id, or the two together
    #[command(group = clap::ArgGroup::new("rate").required(true).multiple(true))]
    Set {
        #[command(flatten)]
        whose: Whose,
        /// What it may write each second, such as 1MB
        #[arg(long, value_name = "SIZE", group = "rate", value_parser = args::rate)]
        produce: Option<u64>,
        /// What it may read each second
        #[arg(long, value_name = "SIZE", group = "rate", value_parser = args::rate)]
        consume: Option<u64>,
        #[command(flatten)]
        asking: Asking,
    },
    /// List the quotas
    List(Asking),
    /// Remove a quota
    Remove {
        #[command(flatten)]
        whose: Whose,
        /// Only its limit on writing
        #[arg(long)]
        produce: bool,
        /// Only its limit on reading
        #[arg(long)]
        consume: bool,
        #[command(flatten)]
        asking: Asking,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub struct Whose {
    /// A user, or a certificate's subject. `*` gives each user a quota of this size
    #[arg(long, value_name = "NAME", value_parser = user::name)]
    user: Option<String>,
    /// A client id. `*` gives each client id a quota of this size
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
}

impl Whose {
    fn entity(self) -> Entity {
        let name =
            |text: String| if text == "*" { Name::Default } else { Name::Given(text.into()) };
        Entity { user: self.user.map(name), client_id: self.client_id.map(name) }
    }
}

pub fn run(command: Command) -> Result<()> {
    let change = |asking: &Asking, entity, edit| {
        let rates = asking.edit(edit)?.rates;
        show(asking, vec![(entity, rates)])
    };
    match command {
        Command::Set { whose, produce, consume, asking } => {
            let (entity, rates) = (whose.entity(), Rates { produce, fetch: consume });
            change(&asking, entity.clone(), Edit::SetQuota { entity, rates })
        }
        Command::List(asking) => show(&asking, asking.socket.ask(&Request::Quotas)?),
        Command::Remove { whose, produce, consume, asking } => {
            let one = if produce { Direction::Produce } else { Direction::Fetch };
            let (entity, only) = (whose.entity(), (produce != consume).then_some(one));
            change(&asking, entity.clone(), Edit::RemoveQuota { entity, only })
        }
    }
}

fn show(asking: &Asking, quotas: Vec<(Entity, Rates)>) -> Result<()> {
    let name = |name: &Option<Name>| match name.as_ref()? {
        Name::Default => Some("*".to_owned()),
        Name::Given(name) => Some(name.to_string()),
    };
    if asking.json {
        let object = |(entity, rates): &(Entity, Rates)| {
            let (user, client_id) = (name(&entity.user), name(&entity.client_id));
            json!({"user": user, "client_id": client_id, "produce": rates.produce, "consume": rates.fetch})
        };
        return output::json(&Value::from_iter(quotas.iter().map(object)));
    }
    let rate =
        |rate: Option<u64>| rate.map(|bytes| format!("{}/s", ByteSize(bytes).display().si()));
    let row = |(entity, rates): &(Entity, Rates)| {
        let cells =
            [name(&entity.user), name(&entity.client_id), rate(rates.produce), rate(rates.fetch)];
        cells.map(Option::unwrap_or_default).into()
    };
    output::table(&["USER", "CLIENT ID", ">PRODUCE", ">CONSUME"], quotas.iter().map(row))
}
