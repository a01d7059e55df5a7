//! `weirlog user`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use super::credentials::{password, prompt};
use super::output::{self, Confirmation};
use super::socket::Asking;
use crate::auth::{Acl, Filter, ITERATIONS, User};
use crate::node::access::{Edit, ListedUser};
use crate::node::admin::Request;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a user, who may do nothing until an ACL allows it
    Add(PasswordArgs),
    /// Change a user's password. Its open connections stay
    Passwd(PasswordArgs),
    /// List the users
    List(Asking),
    /// Delete a user, and end its connections
    Delete {
        name: String,
        #[command(flatten)]
        confirmation: Confirmation,
        #[command(flatten)]
        asking: Asking,
    },
}

#[derive(clap::Args)]
pub struct PasswordArgs {
    #[arg(value_parser = name)]
    name: String,
    /// Read the password from this file [default: $WEIRLOG_PASSWORD, else a prompt]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Rounds of hashing, which each login repeats
    #[arg(long, value_name = "N", default_value_t = *ITERATIONS.start(),
        value_parser = clap::value_parser!(u32).range(i64::from(*ITERATIONS.start())..=i64::from(*ITERATIONS.end())))]
    iterations: u32,
    #[command(flatten)]
    asking: Asking,
}

/// ACLs write `User:` in front of a name, and people copy that.
pub fn name(text: &str) -> Result<String, String> {
    let has_prefix = text.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("User:"));
    match if has_prefix { &text[5..] } else { text } {
        "" => Err("it cannot be empty".into()),
        name if name.trim() != name => Err("it begins or ends with white space".into()),
        name => Ok(name.into()),
    }
}

impl PasswordArgs {
    /// Only this crosses the socket.
    fn verifiers(&self) -> Result<User> {
        let twice = || {
            let first = prompt("New password: ")?;
            ensure!(prompt("Again: ")? == first, "the two passwords differ");
            Ok(first)
        };
        let password = password(self.password_file.as_deref(), twice)?;
        Ok(User::with_password(password.as_bytes(), self.iterations))
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Add(args) => {
            ensure!(args.name != "*", "no user can be named *, which in an ACL is every user");
            args.asking
                .edit(Edit::AddUser { name: (*args.name).into(), user: args.verifiers()? })?;
            let words = format!("Added user {:?}. `weirlog acl add` gives it rights.", args.name);
            args.asking.tell(&json!({"added": args.name}), words)
        }
        Command::Passwd(args) => {
            let (name, user) = ((*args.name).into(), args.verifiers()?);
            args.asking.edit(Edit::ChangePassword { name, user })?;
            let words = format!("Changed the password of {:?}. Open connections stay.", args.name);
            args.asking.tell(&json!({"changed": args.name}), words)
        }
        Command::List(asking) => list(&asking),
        Command::Delete { name, confirmation, asking } => {
            confirmation.ask(&format!("delete user {name:?} and end its connections"))?;
            let its =
                Filter { principal: Some(format!("User:{name}").into()), ..Filter::default() };
            let left = asking.socket.ask::<Vec<Acl>>(&Request::Acls { filters: vec![its] })?.len();
            asking.edit(Edit::DeleteUser { name: (*name).into() })?;
            let mut words = format!("Deleted user {name:?}.");
            if left > 0 {
                words += &format!(" Its {left} ACL(s) stay until `weirlog acl remove`.");
            }
            asking.tell(&json!({"deleted": name, "acls_left": left}), words)
        }
    }
}

fn list(asking: &Asking) -> Result<()> {
    let users: Vec<ListedUser> = asking.socket.ask(&Request::Users)?;
    if asking.json {
        return output::json(&users);
    }
    let row = |user: &ListedUser| {
        let is_super = if user.is_super { "yes" } else { "" };
        vec![user.name.to_string(), output::list(&user.mechanisms, ", "), is_super.into()]
    };
    output::table(&["USER", "MECHANISMS", "SUPER"], users.iter().map(row))
}
