//! From a connection and a token to a caller, by the config's grants.

use std::io;
use std::path::PathBuf;

use cgperf_history::UnixMs;
use cgperf_kernel::cgroup::CgroupPath;
use nix::unistd::{Group, Uid, User};

use super::Caller;
use super::tokens::{self, TokenHash};
use crate::config::{Config, Grant, Role};
use crate::error::{Cause, Error};
use crate::io_pool::Resource;

/// One that the TLS handshake has verified.
#[derive(Clone)]
pub struct Certificate {
    pub name: String,
    pub expires: UnixMs,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let name = certificate.subject().iter_common_name().next()?.as_str().ok()?.to_owned();
        Some(Self {
            name,
            expires: UnixMs(
                u64::try_from(certificate.validity().not_after.timestamp()).ok()? * 1000,
            ),
        })
    }
}

#[derive(Clone)]
pub enum Peer {
    Process { uid: u32, groups: Vec<u32> },
    Network { address: std::net::SocketAddr, certificate: Option<Certificate> },
}

impl Peer {
    pub fn of_socket(socket: &tokio::net::UnixStream) -> io::Result<Self> {
        let peer = socket.peer_cred()?;
        let status = peer
            .pid()
            .and_then(|pid| std::fs::read(format!("/proc/{pid}/status")).ok())
            .unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let numbers = |label| {
            status
                .lines()
                .filter_map(move |line| line.strip_prefix(label))
                .flat_map(str::split_whitespace)
                .flat_map(str::parse::<u32>)
        };
        // By now the pid may be another process's, or a setuid program's.
        let is_same = numbers("Uid:").all(|uid| uid == peer.uid());
        Ok(Self::Process {
            uid: peer.uid(),
            groups: numbers("Groups:").filter(|_| is_same).chain([peer.gid()]).collect(),
        })
    }
}

impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Process { uid, .. } => write!(f, "uid {uid}"),
            Self::Network { address, .. } => address.fmt(f),
        }
    }
}

pub fn group_id(name: &str) -> Result<u32, String> {
    let named = || Some(Group::from_name(name.trim()).ok()??.gid.as_raw());
    named()
        .or(name.trim().parse().ok())
        .ok_or_else(|| format!("there is no group `{name}`; create it, or name another"))
}

fn user_id(name: &str) -> Result<u32, String> {
    let named = || Some(User::from_name(name.trim()).ok()??.uid.as_raw());
    named()
        .or(name.trim().parse().ok())
        .ok_or_else(|| format!("there is no user `{name}`; create it, or name another"))
}

#[derive(Clone, PartialEq)]
enum Identity {
    User(u32),
    Group(u32),
    Certificate(String),
    Token(PathBuf),
}

#[derive(Clone)]
struct Rule {
    identity: Identity,
    role: Role,
    cgroups: Vec<CgroupPath>,
}

impl Rule {
    fn whole_host(identity: Identity, role: Role) -> Self {
        Self { identity, role, cgroups: vec![CgroupPath::root()] }
    }

    fn of(grant: &Grant) -> Result<Self, String> {
        let identity = match (&grant.user, &grant.group, &grant.certificate, &grant.token_file) {
            (Some(user), None, None, None) => Identity::User(user_id(user)?),
            (None, Some(group), None, None) => Identity::Group(group_id(group)?),
            (None, None, Some(name), None) => Identity::Certificate(name.trim().into()),
            (None, None, None, Some(file)) => Identity::Token(file.clone()),
            _ => {
                return Err("a grant is for one identity; give one of user, group, certificate \
                            and token_file"
                    .into());
            }
        };
        let path = |typed: &String| {
            let path = CgroupPath::new(typed.trim()).filter(|_| typed.trim().starts_with('/'));
            path.ok_or_else(|| {
                format!(
                    "`{typed}` is not a path from the hierarchy's root; write it like \
                     /system.slice, without `..`"
                )
            })
        };
        Ok(Self {
            identity,
            role: grant.role,
            cgroups: grant.cgroups.iter().map(path).collect::<Result<_, _>>()?,
        })
    }
}

pub fn check(config: &Config) -> Result<(), String> {
    if config.access.iter().any(|grant| grant.certificate.is_some())
        && config.tls.as_ref().is_some_and(|tls| tls.client_ca.is_none())
    {
        return Err("a grant names a certificate, and nothing says who may sign one; set \
                    tls.client_ca"
            .into());
    }
    config.access.iter().try_for_each(|grant| {
        Rule::of(grant)
            .and_then(|_| grant.token_file.iter().try_for_each(|file| tokens::read(file).map(drop)))
    })
}

/// The first that fits a caller holds.
#[derive(Clone, Default)]
pub struct Rules {
    rules: Vec<Rule>,
    tokens: hashbrown::HashMap<PathBuf, TokenHash>,
    own_token: PathBuf,
    /// It is wanted, and has not been written yet.
    pub owes_own_token: bool,
}

impl Rules {
    /// `earlier` has the tokens to go on with while their files cannot be read.
    pub fn of(config: &Config, earlier: &Self) -> Self {
        let own_token = config.own_token_file();
        let is_wanted = config.listeners.http.0.is_some();
        let failure = if is_wanted { tokens::make_own(own_token.clone()).err() } else { None };
        if let Some(why) = &failure {
            tracing::warn!(
                "cannot write {}, so the page has no token until that works: {why}",
                own_token.display()
            );
        }
        let admins = [0, Uid::effective().as_raw()]
            .map(|uid| Rule::whole_host(Identity::User(uid), Role::Admin));
        let group = config.listeners.socket_group.as_deref().and_then(|name| group_id(name).ok());
        let members = group.map(Identity::Group);
        let implied = members
            .map(|members| Rule::whole_host(members, Role::Operator))
            .into_iter()
            .chain([Rule::whole_host(Identity::Token(own_token.clone()), Role::Viewer)]);
        let rules = admins
            .into_iter()
            .chain(config.access.iter().flat_map(Rule::of))
            .chain(implied)
            .collect();
        Self { rules, tokens: earlier.tokens.clone(), own_token, owes_own_token: failure.is_some() }
            .with_current_tokens()
    }

    pub fn with_current_tokens(mut self) -> Self {
        if self.owes_own_token && tokens::make_own(self.own_token.clone()).is_ok() {
            tracing::info!("wrote {}", self.own_token.display());
            self.owes_own_token = false;
        }
        let known = std::mem::take(&mut self.tokens);
        for rule in &self.rules {
            let Identity::Token(file) = &rule.identity else { continue };
            let resource =
                if *file == self.own_token { Resource::StateDirectory } else { Resource::Config };
            if let Some(token) = tokens::reread(file, resource, known.get(file).cloned()) {
                self.tokens.insert(file.clone(), token);
            }
        }
        self
    }

    pub fn identify(&self, peer: &Peer, token: Option<&str>) -> Result<Caller, Error> {
        let first =
            |fits: &dyn Fn(&Identity) -> bool| self.rules.iter().find(|rule| fits(&rule.identity));
        let anonymous = |message: &str| Cause::Anonymous.at("", message);
        let (name, rule) = match (token.map(TokenHash::of), peer) {
            (Some(given), _) => {
                let rule = first(
                    &|it| matches!(it, Identity::Token(file) if self.tokens.get(file) == Some(&given)),
                );
                let Some(Rule { identity: Identity::Token(file), .. }) = rule else {
                    return Err(anonymous(
                        "the daemon does not know that token; use the one in its http-token file, \
                         or one that its config names",
                    ));
                };
                (format!("token:{}", file.file_name().unwrap_or_default().display()), rule)
            }
            (None, Peer::Process { uid, groups }) => {
                let fits = |it: &Identity| {
                    matches!(it, Identity::Group(group) if groups.contains(group))
                        || *it == Identity::User(*uid)
                };
                (format!("uid:{uid}"), first(&fits))
            }
            (None, Peer::Network { certificate: Some(Certificate { name, expires }), .. }) => {
                if *expires < UnixMs::now() {
                    return Err(anonymous("your certificate has expired; get a new one"));
                }
                (
                    format!("certificate:{name}"),
                    first(&|it| *it == Identity::Certificate(name.clone())),
                )
            }
            (None, Peer::Network { .. }) => {
                return Err(anonymous(
                    "this needs an identity; send a client certificate, or a token such as the \
                     one in http-token in the daemon's state directory",
                ));
            }
        };
        let rule = rule.ok_or_else(|| {
            Cause::Privilege.at(
                "",
                format!(
                    "{name} has no role; ask for a grant under `access` in the daemon's config"
                ),
            )
        })?;
        Ok(Caller {
            name,
            role: rule.role,
            cgroups: rule.cgroups.clone(),
            is_remote: matches!(peer, Peer::Network { .. }),
        })
    }
}
