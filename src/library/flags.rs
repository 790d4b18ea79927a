//! Loads a model from the command line's flags, so that Python's arguments have the same meanings and limits.

use clap::{Arg, CommandFactory, Parser};

use super::error::Error;
use crate::cli::{OfflineArguments, one_line};
use crate::offline::Runner;

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Flags {
    #[command(flatten)]
    engine: OfflineArguments,
}

/// Returns each flag's name without the leading dashes, and whether it may be given without a value.
pub fn flags() -> Vec<(String, bool)> {
    let mut command = Flags::command();
    // Building fills in each flag's number of values.
    command.build();
    let describe = |flag: &Arg| Some((flag.get_long()?.to_owned(), flag.get_num_args()?.min_values() == 0));
    command.get_arguments().filter_map(describe).collect()
}

pub(super) fn load<Tag>(words: Vec<String>) -> Result<Runner<Tag>, Error> {
    let parsed = Flags::try_parse_from(words).map_err(|error| {
        let line = one_line(&error.to_string());
        Error::refusal(None, line.trim_start_matches("error: "))
    })?;
    parsed.engine.load(true).map_err(|error| Error::refusal(None, error))
}
