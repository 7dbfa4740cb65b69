//! Completes `kubectl lifeline ...`. kubectl asks a plugin in a form of its own, whatever the shell.

use clap::Command;
use lifeline_terminal::screen;

/// The last line tells the shell not to offer file names.
const NO_FILES: &str = ":4\n";

pub(crate) fn print(mut command: Command, words: &[String]) {
    command.build();
    let (last, before) = words
        .split_last()
        .map_or(("", words), |(last, rest)| (last, rest));
    let chosen = before.iter().find_map(|word| command.find_subcommand(word));
    let command = chosen.unwrap_or(&command);

    let offers: Vec<String> = if last.starts_with('-') {
        let flags = command.get_arguments().filter_map(|arg| arg.get_long());
        flags.map(|flag| format!("--{flag}")).collect()
    } else {
        let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
        shown.map(|it| it.get_name().into()).collect()
    };
    let fitting = offers.iter().filter(|offer| offer.starts_with(last));
    screen::print(&(String::from_iter(fitting.map(|offer| format!("{offer}\n"))) + NO_FILES));
}
