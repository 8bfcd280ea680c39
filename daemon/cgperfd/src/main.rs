use std::error::Error;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cgperfd::config::{ConfigFile, HttpListener};
use clap::Parser;

/// Runs perf sessions on cgroups, and serves them over gRPC and to Prometheus.
///
/// Use `perfctl` to talk to it. Flags win over the config file.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// A YAML file of listeners, limits, presets and sessions
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The gRPC socket [default: /run/cgperf/cgperf.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Where /metrics is served, or `off` [default: 127.0.0.1:7471]
    #[arg(long, value_name = "ADDR")]
    http: Option<HttpListener>,
    /// Where kept samples and uploads go [default: /var/lib/cgperf]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Check the config, and exit
    #[arg(long)]
    check: bool,
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    // With the lower limit, plans are refused sooner, and say why.
    let _ = cgperf_kernel::raise_descriptor_limit();
    let file = arguments
        .config
        .as_deref()
        .map_or_else(|| Ok(ConfigFile::new(Path::new("defaults"), "")), ConfigFile::read)?;
    let (mut config, host) = file.load()?;
    if arguments.check {
        return Ok(writeln!(std::io::stderr(), "The config is valid.")?);
    }
    config.listeners.socket = arguments.socket.unwrap_or(config.listeners.socket);
    config.listeners.http = arguments.http.unwrap_or(config.listeners.http);
    config.state_dir = arguments.state_dir.unwrap_or(config.state_dir);
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    cgperfd::serve::run(config, host)
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "cgperfd: {error}");
    ExitCode::FAILURE
}
