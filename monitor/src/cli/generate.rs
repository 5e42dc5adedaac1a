//! `simdtop generate`: man pages and shell completions, for packages.

use anyhow::Result;
use clap_complete::Shell;
use std::{path::PathBuf, process::ExitCode};

#[derive(clap::Args)]
pub struct Arguments {
    folder: PathBuf,
}

pub fn run(Arguments { folder }: Arguments, command: clap::Command) -> Result<ExitCode> {
    let mut command = command.disable_help_subcommand(true);
    std::fs::create_dir_all(&folder)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, "simdtop", &folder)?;
    }
    clap_mangen::generate_to(command, &folder)?;
    Ok(ExitCode::SUCCESS)
}
