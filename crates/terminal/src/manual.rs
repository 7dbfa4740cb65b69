//! Man pages and shell completions, made from a command line's definition.

use std::path::Path;

use clap::Command;
use clap_complete::Shell;
use lifeline_problem::{OrProblem, Problem};

pub fn generate(command: Command, folder: &Path) -> Result<(), Problem> {
    let what = format!("cannot write to {}", folder.display());
    write_pages(command, folder).or_problem(what, "name a folder that you may write to")
}

fn write_pages(command: Command, folder: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command.clone(), command.get_name(), folder)?;
    }
    clap_mangen::generate_to(command, folder)
}
