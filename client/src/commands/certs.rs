//! A small fleet's authority, and certificates signed by it.

use std::error::Error;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose as Purpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use tonic::Code;

use crate::arguments::Certs;
use crate::failure::Failure;
use crate::render::{print, print_json, tell};

const AUTHORITY_LIFE: Duration = Duration::from_hours(10 * 365 * 24);
/// Some host's clock is behind.
const BACKDATING: Duration = Duration::from_hours(1);

fn parameters(
    name: &str,
    other_names: Vec<String>,
    life: Duration,
) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(other_names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    (parameters.not_before, parameters.not_after) =
        ((SystemTime::now() - BACKDATING).into(), (SystemTime::now() + life).into());
    Ok(parameters)
}

struct Maker<'a> {
    directory: &'a Path,
    written: Vec<PathBuf>,
}

impl Maker<'_> {
    fn write(&mut self, name: String, text: &str) -> std::io::Result<()> {
        let (path, mode) =
            (self.directory.join(&name), if name.ends_with(".key") { 0o600 } else { 0o644 });
        std::fs::File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(&path)?
            .write_all(text.as_bytes())?;
        self.written.push(path);
        Ok(())
    }

    fn authority(&mut self) -> Result<Issuer<'static, KeyPair>, Box<dyn Error>> {
        if !self.directory.join("ca.pem").exists() {
            let key = KeyPair::generate()?;
            let mut own = parameters("cgperf fleet authority", Vec::new(), AUTHORITY_LIFE)?;
            (own.is_ca, own.key_usages) =
                (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
            self.write("ca.key".into(), &key.serialize_pem())?;
            self.write("ca.pem".into(), &own.self_signed(&key)?.pem())?;
        }
        let read = |name| {
            std::fs::read_to_string(self.directory.join(name))
                .map_err(|error| format!("{name}: {error}"))
        };
        Ok(Issuer::from_ca_cert_pem(&read("ca.pem")?, KeyPair::from_pem(&read("ca.key")?)?)?)
    }

    fn make_all(
        &mut self,
        wanted: &[(Vec<String>, Purpose)],
        life: Duration,
    ) -> Result<(), Box<dyn Error>> {
        std::fs::create_dir_all(self.directory)?;
        let authority = self.authority()?;
        for (names, purpose) in wanted {
            let (name, key, is_user) =
                (&names[0], KeyPair::generate()?, *purpose == Purpose::ClientAuth);
            let mut own = parameters(name, if is_user { Vec::new() } else { names.clone() }, life)?;
            // A host's key must not let it call other hosts.
            (own.extended_key_usages, own.use_authority_key_identifier_extension) =
                (vec![purpose.clone()], true);
            self.write(format!("{name}.key"), &key.serialize_pem())?;
            self.write(format!("{name}.pem"), &own.signed_by(&key, &authority)?.pem())?;
            if is_user {
                self.write(
                    format!("{name}.yaml"),
                    &format!("ca: ca.pem\ncertificate: {name}.pem\nkey: {name}.key\n"),
                )?;
            }
        }
        Ok(())
    }
}

pub fn make(options: &Certs, json: bool) -> Result<(), Failure> {
    let hosts = options.host.iter().map(|names| {
        (names.split(',').map(|name| name.trim().to_lowercase()).collect(), Purpose::ServerAuth)
    });
    let wanted: Vec<(Vec<_>, _)> = hosts
        .chain(options.user.iter().map(|name| (vec![name.trim().to_owned()], Purpose::ClientAuth)))
        .collect();
    for (index, (names, _)) in wanted.iter().enumerate() {
        let is_plain = |name: &String| {
            !name.is_empty()
                && name.len() <= 200
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-:@*".contains(c))
        };
        let has_port = |name: &String| name.matches(':').count() == 1;
        if !names.iter().all(|name| is_plain(name) && !has_port(name))
            || !names[0].starts_with(|c: char| c.is_ascii_alphanumeric())
        {
            return Err(Failure::usage(format!(
                "`{}` cannot name a certificate; use letters, digits, `.`, `_` and `-`, without a \
                 port",
                names.join(",")
            )));
        }
        let is_on_disk = ["pem", "key", "yaml"]
            .iter()
            .any(|ending| options.directory.join(format!("{}.{ending}", names[0])).exists());
        if names[0] == "ca"
            || is_on_disk
            || wanted[..index].iter().any(|(earlier, _)| earlier[0] == names[0])
        {
            return Err(Failure::new(
                Code::AlreadyExists,
                format!(
                    "the name `{}` is taken in {}; choose another, or to renew it move its files \
                     away",
                    names[0],
                    options.directory.display()
                ),
            ));
        }
    }
    let mut maker = Maker { directory: &options.directory, written: Vec::new() };
    let failed = |error| {
        Failure::new(
            Code::InvalidArgument,
            format!(
                "cannot make certificates in {}: {error}; give a directory that you can write to",
                options.directory.display()
            ),
        )
    };
    maker.make_all(&wanted, options.valid).map_err(failed)?;
    let files: Vec<_> = maker.written.iter().map(|path| path.to_string_lossy()).collect();
    if json {
        return Ok(print_json(&serde_json::json!({"files": files}))?);
    }
    print(files.join("\n"))?;
    tell(
        "\nKeep ca.key to yourself. Give each host ca.pem and its own pair, and set these keys in \
         its config:\n\n  listeners: {grpc: 0.0.0.0}\n  tls: {certificate: /etc/cgperf/HOST.pem, \
         key: /etc/cgperf/HOST.key, client_ca: /etc/cgperf/ca.pem}\n  access: [{certificate: \
         USER, role: operator}]\n\nThen: perfctl --config USER.yaml --addr HOST list",
    );
    Ok(())
}
