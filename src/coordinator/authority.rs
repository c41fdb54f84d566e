//! The coordinator is its own certificate authority. It chooses every field, and a request supplies only the key.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber,
};
use serde::{Deserialize, Serialize};
use sluice_api::name::NodeId;
use sluice_api::trust::Fingerprint;
use sluice_client::new_key;
use sluice_gate::after;
use sluice_os::{document, file};
use time::OffsetDateTime;

use crate::secrets::{self, Secrets};
use crate::state::trust::Caller;

/// A CA that expired by itself would strand every remote site at once.
pub const LONG_LIFE: Duration = Duration::from_hours(30 * 365 * 24);
/// Edge nodes' clocks can be a time zone or two off.
const BACKDATE: Duration = Duration::from_hours(48);

/// The CA's key is encrypted under this name. Stored ciphertexts depend on these words.
const KEY_NAME: &str = "the CA's key";

/// The certificate of a coordinator's own admin.toml has this name, which no request can get.
pub const BOOTSTRAP_ADMIN: &str = "admin";

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    /// These cross-certificates follow each one that is issued, so that an older CA vouches for it too.
    chain: String,
}

pub fn fingerprint(key: &impl PublicKeyData) -> Fingerprint {
    Fingerprint::of(&key.subject_public_key_info())
}

/// Reads what a certificate says of its holder. The signature is checked elsewhere.
pub fn caller(certificate: &[u8]) -> Option<Caller> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let is_bootstrap_admin =
        certificate.subject().iter_common_name().any(|name| name.as_str() == Ok(BOOTSTRAP_ADMIN));
    let valid_from = Timestamp::from_second(certificate.validity().not_before.timestamp()).ok()?;
    Some(Caller {
        key: Fingerprint::of(certificate.public_key().raw),
        bootstrapped_at: is_bootstrap_admin.then(|| after(valid_from, BACKDATE)),
        expires_at: Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()?,
        ca: None,
    })
}

fn params(name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - BACKDATE, now + lifetime);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.serial_number = Some(SerialNumber::from(fastrand::u64(1..)));
    params
}

/// Every CA of a fleet has the same name. A cross-certificate is then self-issued, which the old CA's path length allows.
fn ca_params() -> CertificateParams {
    let mut params = params("Sluice CA", LONG_LIFE);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

/// This is the CA as it is stored. In etcd and in backups its key is encrypted. The type has no `Debug`, so that no log
/// shows the key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CaPem {
    pub certificate: String,
    key: String,
}

impl CaPem {
    pub fn generate() -> Result<Self> {
        Self::for_key(&new_key()?)
    }

    fn for_key(key: &KeyPair) -> Result<Self> {
        Ok(Self { certificate: ca_params().self_signed(key)?.pem(), key: key.serialize_pem() })
    }

    fn key(&self) -> Result<KeyPair> {
        KeyPair::from_pem(&self.key).context("the CA's key is damaged")
    }

    pub fn fingerprint(&self) -> Result<Fingerprint> {
        Ok(fingerprint(&self.key()?))
    }

    /// Certifies the key of the CA that is to follow this one.
    pub fn cross_sign(&self, next: &Self) -> Result<String> {
        let mut params = ca_params();
        // A client that has missed several rotations gets several of these, and rustls counts each against the length.
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&next.key()?, &Authority::new(self, &[])?.issuer)?.pem())
    }

    /// A lost certificate is made again from the key, and the copies that agents hold stay good.
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join("ca.key");
        match (document::read_if_present(&path)?, document::read_if_present(&dir.join("ca.crt"))?) {
            (None, None) => Ok(None),
            (Some(key), Some(certificate)) => Ok(Some(Self { certificate, key })),
            (Some(key), None) => {
                let key =
                    KeyPair::from_pem(&key).with_context(|| format!("{} is damaged", path.display()))?;
                Self::for_key(&key).map(Some)
            }
            (None, Some(_)) => bail!(
                "{} is missing\n  If this fleet is kept in etcd, give --config. Otherwise restore the file: with a \
                 new CA, no node would connect.",
                path.display()
            ),
        }
    }

    pub fn is_encrypted(&self) -> bool {
        secrets::is_encrypted(&self.key)
    }

    /// Says whether the key is in clear, or is encrypted under a key of the secrets that is no longer the first.
    pub fn must_be_encrypted(&self, secrets: &Secrets) -> bool {
        !secrets.is_under_first_key(KEY_NAME, &self.key)
    }

    pub fn encrypted(&self, secrets: &Secrets) -> Result<Self> {
        Ok(Self { key: secrets.encrypt(KEY_NAME, &self.key)?, ..self.clone() })
    }

    pub fn decrypted(&self, secrets: &Secrets) -> Result<Self> {
        Ok(Self { key: secrets.decrypt(KEY_NAME, &self.key)?, ..self.clone() })
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        file::replace(&dir.join("ca.key"), self.key.as_bytes(), file::SECRET)?;
        file::replace(&dir.join("ca.crt"), self.certificate.as_bytes(), file::PUBLIC)
    }
}

impl Authority {
    pub fn new(ca: &CaPem, cross_certificates: &[String]) -> Result<Self> {
        let key = ca.key()?;
        let issuer =
            Issuer::from_ca_cert_pem(&ca.certificate, key).context("the CA's certificate is damaged")?;
        Ok(Self { issuer, certificate: ca.certificate.clone(), chain: cross_certificates.concat() })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        fingerprint(self.issuer.key())
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn issue_node(&self, key: &impl PublicKeyData, node: &NodeId, lifetime: Duration) -> Result<String> {
        self.issue(params(&format!("node:{node}"), lifetime), key, ExtendedKeyUsagePurpose::ClientAuth)
    }

    /// The time at which the key was made says whether a revocation of `admin` covers it.
    pub fn issue_admin(&self, key: &KeyPair, made_at: Timestamp) -> Result<String> {
        let mut params = params(BOOTSTRAP_ADMIN, LONG_LIFE);
        params.not_before = OffsetDateTime::from_unix_timestamp(made_at.as_second())? - BACKDATE;
        self.issue(params, key, ExtendedKeyUsagePurpose::ClientAuth)
    }

    pub fn issue_context(&self, key: &impl PublicKeyData, name: &str, lifetime: Duration) -> Result<String> {
        self.issue(params(&format!("context:{name}"), lifetime), key, ExtendedKeyUsagePurpose::ClientAuth)
    }

    pub fn issue_server(&self, key: &KeyPair, names: Vec<String>) -> Result<String> {
        let mut params = params("Sluice coordinator", LONG_LIFE);
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        self.issue(params, key, ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// A certificate gets only one purpose, so that no node's can pose as the coordinator's.
    fn issue(
        &self,
        mut params: CertificateParams,
        key: &impl PublicKeyData,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<String> {
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer).context("cannot sign a certificate")?.pem() + &self.chain)
    }
}
