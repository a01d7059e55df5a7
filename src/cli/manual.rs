//! `weirlog manual`: man pages and shell completions for the package, from the commands' definition.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "weirlog"),
    (Shell::Zsh, "zsh/vendor-completions", "_weirlog"),
    (Shell::Fish, "fish/vendor_completions.d", "weirlog.fish"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Where to write them, laid out like /usr/share
    dir: PathBuf,
}

pub fn run(Args { dir }: Args) -> anyhow::Result<()> {
    write(&dir).with_context(|| format!("cannot write the manual to {dir:?}"))
}

fn write(share: &Path) -> std::io::Result<()> {
    let subdirectory = |name| {
        let dir = share.join(name);
        fs::create_dir_all(&dir).map(|()| dir)
    };
    let mut commands = public_commands().disable_help_subcommand(true);
    commands.build();
    write_pages(&commands, &subdirectory("man/man1")?)?;
    for (shell, dir, name) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut public_commands(), "weirlog", &mut script);
        fs::write(subdirectory(dir)?.join(name), script)?;
    }
    Ok(())
}

fn write_pages(command: &clap::Command, dir: &Path) -> std::io::Result<()> {
    let source = concat!("weirlog ", env!("CARGO_PKG_VERSION"));
    clap_mangen::Man::new(command.clone()).source(source).generate_to(dir)?;
    let mut shown = command.get_subcommands().filter(|command| !command.is_hide_set());
    shown.try_for_each(|command| write_pages(command, dir))
}

/// Completions would offer hidden commands too.
fn public_commands() -> clap::Command {
    let all = super::Cli::command();
    clap::Command::new("weirlog")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .subcommand_required(true)
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned())
}
