//! The flags for reaching daemons, and for making their certificates.

use std::path::PathBuf;
use std::time::Duration;

use cgperf_proto::DEFAULT_SOCKET;
use cgperf_proto::text::duration;
use clap::Args;

#[derive(Args)]
pub struct Connection {
    /// A daemon, as unix:PATH or HOST:PORT, or an @GROUP of the config. Repeat it for several
    #[arg(long, global = true, env = "PERFCTL_ADDR", default_value = DEFAULT_SOCKET, value_delimiter = ',', help_heading = "Common")]
    pub addr: Vec<String>,
    /// Credentials and groups of hosts [default: ~/.config/cgperf/client.yaml]
    #[arg(
        long,
        global = true,
        env = "PERFCTL_CONFIG",
        value_name = "FILE",
        help_heading = "Common"
    )]
    pub config: Option<PathBuf>,
    /// The authority that signed the hosts' certificates [default: the system's]
    #[arg(long, global = true, env = "PERFCTL_CA", value_name = "FILE", help_heading = "Common")]
    pub ca: Option<PathBuf>,
    /// The name in the hosts' certificates, if it is not in --addr, as through a tunnel
    #[arg(
        long,
        global = true,
        env = "PERFCTL_SERVER_NAME",
        value_name = "NAME",
        help_heading = "Common"
    )]
    pub server_name: Option<String>,
    /// Your certificate
    #[arg(long, global = true, env = "PERFCTL_CERT", value_name = "FILE", help_heading = "Common")]
    pub cert: Option<PathBuf>,
    /// Its key
    #[arg(long, global = true, env = "PERFCTL_KEY", value_name = "FILE", help_heading = "Common")]
    pub key: Option<PathBuf>,
    /// A file with a bearer token, instead of a certificate
    #[arg(
        long,
        global = true,
        env = "PERFCTL_TOKEN_FILE",
        value_name = "FILE",
        help_heading = "Common"
    )]
    pub token_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Certs {
    /// Where they go. An authority that is there already signs the new ones
    pub directory: PathBuf,
    /// A daemon's DNS name or address, with any others that it is called by
    #[arg(long, value_name = "NAME,...", required_unless_present = "user")]
    pub host: Vec<String>,
    /// A caller, as the daemons' configs are to name it
    #[arg(long, value_name = "NAME")]
    pub user: Vec<String>,
    /// How long they are valid
    #[arg(long, value_parser = duration::parse, default_value = "365d", value_name = "TIME")]
    pub valid: Duration,
}
