//! The coordinator's own certificate authority. It chooses every field; a request supplies only the key.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber,
};
use time::OffsetDateTime;

use crate::host::file;
use crate::model::name::NodeId;
use crate::model::trust::Fingerprint;

/// Replacing a CA at thousands of remote sites is a greater risk than its age.
const LONG_LIFE: Duration = Duration::from_hours(30 * 365 * 24);
/// Edge nodes' clocks can be a time zone or two off.
const BACKDATE: Duration = Duration::from_hours(48);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
}

pub fn fingerprint(key: &impl PublicKeyData) -> Fingerprint {
    Fingerprint::of(&key.subject_public_key_info())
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

impl Authority {
    pub fn open(dir: &Path) -> Result<Self> {
        let (key_path, certificate_path) = (dir.join("ca.key"), dir.join("ca.crt"));
        let stored = file::read_if_present(&certificate_path)?;
        let key = match file::read_if_present(&key_path)? {
            Some(pem) => {
                KeyPair::from_pem(&pem).with_context(|| format!("{} is damaged", key_path.display()))?
            }
            None => {
                let path = key_path.display();
                ensure!(
                    stored.is_none(),
                    "{path} is missing\n  Restore it: with a new CA, no node would connect."
                );
                let key = KeyPair::generate()?;
                file::replace(&key_path, key.serialize_pem().as_bytes(), file::SECRET)?;
                key
            }
        };
        let certificate = match stored {
            Some(pem) => pem,
            None => {
                let mut params = params("Sluice CA", LONG_LIFE);
                params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
                params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
                let pem = params.self_signed(&key)?.pem();
                file::replace(&certificate_path, pem.as_bytes(), file::PUBLIC)?;
                pem
            }
        };
        let issuer = Issuer::from_ca_cert_pem(&certificate, key);
        Ok(Self {
            issuer: issuer.with_context(|| format!("{} is damaged", certificate_path.display()))?,
            certificate,
        })
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn issue_node(&self, key: &impl PublicKeyData, node: &NodeId, lifetime: Duration) -> Result<String> {
        self.issue(params(&format!("node:{node}"), lifetime), key, ExtendedKeyUsagePurpose::ClientAuth)
    }

    pub fn issue_admin(&self, key: &KeyPair) -> Result<String> {
        self.issue(params("admin", LONG_LIFE), key, ExtendedKeyUsagePurpose::ClientAuth)
    }

    pub fn issue_server(&self, key: &KeyPair, names: Vec<String>) -> Result<String> {
        let mut params = params("Sluice coordinator", LONG_LIFE);
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        self.issue(params, key, ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// One purpose only, so that no node's certificate can pose as the coordinator's.
    fn issue(
        &self,
        mut params: CertificateParams,
        key: &impl PublicKeyData,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<String> {
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer).context("cannot sign a certificate")?.pem())
    }
}
