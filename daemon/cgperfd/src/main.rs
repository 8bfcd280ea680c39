use std::error::Error;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cgperf_kernel::Host;
use cgperfd::config::{Config, ConfigFile, Listener};
use clap::Parser;

/// Runs perf sessions on cgroups, and serves them over gRPC and to Prometheus.
///
/// Use `perfctl` to talk to it. Flags win over the config file, which SIGHUP reloads.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// A YAML file of listeners, limits, presets and sessions
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The gRPC socket [default: /run/cgperf/cgperf.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Where gRPC is served over TLS, which needs `tls` in the config [default: off; port 7470]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listener<7470>>,
    /// Where /metrics, the page and Grafana's queries are served, or `off` [default: 127.0.0.1:7471]
    #[arg(long, value_name = "ADDR")]
    http: Option<Listener<7471>>,
    /// Where history, sessions, kept samples and the page's token go [default: /var/lib/cgperf]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// What reports, pushes and the page call this host [default: its hostname]
    #[arg(long, env = "CGPERF_HOST", value_name = "NAME")]
    host_name: Option<String>,
    /// Check the config, and exit
    #[arg(long)]
    check: bool,
    /// Print the token that opens the page, and exit
    #[arg(long, conflicts_with = "check")]
    print_token: bool,
}

impl Arguments {
    fn load(&self) -> Result<(Config, Host), String> {
        let file = self
            .config
            .as_deref()
            .map_or_else(|| Ok(ConfigFile::new(Path::new("defaults"), "")), ConfigFile::read)?;
        let (mut config, mut host) = file.load()?;
        host.name = self.host_name.clone().unwrap_or(host.name);
        config.listeners.socket = self.socket.clone().unwrap_or(config.listeners.socket);
        config.listeners.grpc = self.listen.unwrap_or(config.listeners.grpc);
        config.listeners.http = self.http.unwrap_or(config.listeners.http);
        config.state_dir = self.state_dir.clone().unwrap_or(config.state_dir);
        if config.tls.is_none()
            && (config.listeners.grpc.0.is_some() || config.listeners.http_tls == Some(true))
        {
            return Err("gRPC over TCP, and http_tls, need `tls` in the config; `perfctl certs` \
                        makes the files"
                .into());
        }
        Ok((config, host))
    }
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    cgperf_kernel::tune_allocator();
    // With the lower limit, plans are refused sooner, and say why.
    let _ = cgperf_kernel::raise_descriptor_limit();
    let (config, host) = arguments.load()?;
    if arguments.check {
        return Ok(writeln!(std::io::stderr(), "The config is valid.")?);
    }
    if arguments.print_token {
        return Ok(writeln!(std::io::stdout(), "{}", cgperfd::app::own_token(&config)?)?);
    }
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    cgperfd::app::run(config, host, std::sync::Arc::new(move || Ok(arguments.load()?.0)))
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "cgperfd: {error}");
    ExitCode::FAILURE
}
