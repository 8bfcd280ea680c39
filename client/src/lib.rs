//! Arguments in, gRPC, text and pictures out. The daemon does all the decoding.

pub mod arguments;
mod commands;
mod failure;
mod fleet;
mod render;
mod wire;

use std::process::ExitCode;

use clap::Parser;

use arguments::{Arguments, Command};
use failure::Failure;

fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    match &arguments.command {
        Command::Exec(launch) => return Ok(commands::launch::exec(launch)),
        Command::Workload { work } => {
            return Ok(commands::selftest::workload::run(*work).map(|()| ExitCode::SUCCESS)?);
        }
        _ => {}
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(commands::dispatch(arguments));
    // A read of standard input cannot be cancelled.
    runtime.shutdown_background();
    outcome
}

fn for_unknown_command(error: &clap::Error) -> Option<Failure> {
    arguments::habits::our_way(&error.get(clap::error::ContextKind::InvalidSubcommand)?.to_string())
}

/// Without `json`, clap tells of it and exits.
fn usage(error: &clap::Error, json: bool) -> Failure {
    if !json || !error.use_stderr() {
        error.exit();
    }
    Failure::usage(error.to_string().trim_start_matches("error: ").trim())
}

pub fn main() -> ExitCode {
    let json = std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json");
    let outcome = match Arguments::try_parse() {
        Ok(arguments) => arguments.with_habits().and_then(run),
        Err(error) => Err(for_unknown_command(&error).unwrap_or_else(|| usage(&error, json))),
    };
    outcome.unwrap_or_else(|failure| failure.report(json))
}
