//! The inputs of a MachineConfig are checked here, so that none is a key or means anything to systemd or a shell.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sluice_client::Endpoint;
use url::Url;

macro_rules! checked_text {
    ($(#[$doc:meta])* $type:ident, $check:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub struct $type(String);

        impl TryFrom<String> for $type {
            type Error = &'static str;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl FromStr for $type {
            type Err = &'static str;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $check(text).map(Self)
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

checked_text!(PoolRole, role);
checked_text!(Checksum, checksum);
checked_text!(
    /// An image is `REGISTRY/REPOSITORY@sha256:DIGEST`, since OpenShift's usual mirror rules apply only to pulls by digest.
    Image,
    image
);

/// A word is lower-case letters and digits, with `inner` allowed between them.
fn is_word(text: &str, inner: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || inner.contains(c))
}

fn role(text: &str) -> Result<String, &'static str> {
    match text.len() <= 63 && is_word(text, "-") {
        true => Ok(text.into()),
        false => {
            Err("a role, such as worker or master, is up to 63 lower-case letters, digits and inner dashes")
        }
    }
}

fn checksum(text: &str) -> Result<String, &'static str> {
    match text.len() == 64 && text.chars().all(|c| c.is_ascii_hexdigit()) {
        true => Ok(text.to_ascii_lowercase()),
        false => Err("a SHA-256 checksum is 64 hexadecimal digits, as sha256sum prints it"),
    }
}

fn image(text: &str) -> Result<String, &'static str> {
    let (name, digest) = text.split_once('@').ok_or(
        "the image is not pinned by digest, so nodes could get different binaries\n  \
         Write it IMAGE@sha256:DIGEST. `skopeo inspect --format '{{.Digest}}' docker://IMAGE` prints the digest.",
    )?;
    let digest = digest.strip_prefix("sha256:").and_then(|hex| checksum(hex).ok());
    let digest = digest.ok_or("a digest is sha256: and 64 hexadecimal digits")?;
    if name.contains("://") {
        return Err("an image's name has no scheme; begin with the registry's host");
    }
    let (registry, path) =
        name.split_once('/').filter(|(first, _)| first.contains(['.', ':']) || *first == "localhost").ok_or(
            "the image names no registry; write it in full, as registry.example.com/sluice@sha256:DIGEST",
        )?;
    // The digest decides, and some versions of podman refuse a tag beside it.
    let (repository, tag) = path.split_once(':').unwrap_or((path, "latest"));
    let (host, port) = registry.split_once(':').unwrap_or((registry, "443"));
    let is_valid = name.len() <= 255
        && is_word(&host.to_ascii_lowercase(), "-.")
        && is_word(port, "")
        && port.parse::<u16>().is_ok()
        && repository.split('/').all(|part| is_word(part, "-._"))
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    match is_valid {
        true => Ok(format!("{registry}/{repository}@sha256:{digest}")),
        false => {
            Err("an image's name is HOST[:PORT]/PATH, and its path is lower-case letters, digits and -._/")
        }
    }
}

pub fn coordinator(text: &str) -> Result<Endpoint, String> {
    let endpoint = Endpoint::try_from(text.to_owned())?;
    let is_bare = |url: Url| url.as_str() == format!("{}/", url.origin().ascii_serialization());
    match Url::parse(text).is_ok_and(is_bare) {
        true => Ok(endpoint),
        false => Err("write it https://HOST:PORT, with no user, password, path or query".into()),
    }
}

/// A file that is given by mistake, such as a context, must not reach every node.
pub fn join_token(text: &str) -> Result<String> {
    let token = text.trim();
    ensure!(
        (1..=256).contains(&token.len())
            && token.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)),
        "it does not hold one token and nothing else\n  Make it with `sluice token create > FILE`."
    );
    Ok(token.into())
}

/// Returns the certificates of `pem`, and drops whatever else was in it.
pub fn ca_certificates(pem: &str) -> Result<String> {
    const WAY_OUT: &str = "Give ca.crt from the coordinator's state folder.";
    ensure!(
        !pem.contains("PRIVATE KEY"),
        "it holds a private key, and a MachineConfig is served without authentication\n  {WAY_OUT}"
    );
    let unreadable = || format!("it holds a damaged certificate\n  {WAY_OUT}");
    let mut clean = String::new();
    for der in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        let der = der.ok().with_context(unreadable)?;
        let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok().with_context(unreadable)?;
        let (subject, end) = (certificate.subject(), certificate.validity().not_after);
        ensure!(certificate.is_ca(), "\"{subject}\" is not a CA\n  {WAY_OUT}");
        ensure!(
            end.timestamp() > jiff::Timestamp::now().as_second(),
            "\"{subject}\" expired on {end}\n  {WAY_OUT}"
        );
        clean += &sluice_client::trust::to_pem(&der);
    }
    ensure!(!clean.is_empty(), "it holds no PEM certificate\n  {WAY_OUT}");
    Ok(clean)
}
