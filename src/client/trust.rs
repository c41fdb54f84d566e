//! Reads and edits a bundle of trusted CAs. A CA is known by its key.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sluice_api::trust::Fingerprint;

pub fn to_pem(certificate: &[u8]) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

fn cas(bundle: &str) -> Result<Vec<(Fingerprint, String)>> {
    let read = |der: CertificateDer| {
        let (_, parsed) =
            x509_parser::parse_x509_certificate(&der).ok().context("it holds a damaged certificate")?;
        Ok((Fingerprint::of(parsed.public_key().raw), to_pem(&der)))
    };
    CertificateDer::pem_slice_iter(bundle.as_bytes()).map(|der| read(der?)).collect()
}

pub fn keys(bundle: &str) -> Result<Vec<Fingerprint>> {
    Ok(cas(bundle)?.into_iter().map(|(key, _)| key).collect())
}

/// Returns the bundle with the CAs of `add`, and without those that have the keys in `retire`.
pub fn edited(bundle: &str, add: &str, retire: &[Fingerprint]) -> Result<String> {
    let mut all = cas(&format!("{add}\n{bundle}"))?;
    let mut seen = retire.to_vec();
    all.retain(|(key, _)| {
        let is_new = !seen.contains(key);
        seen.push(*key);
        is_new
    });
    ensure!(!all.is_empty(), "no CA would be left");
    Ok(all.into_iter().map(|(_, pem)| pem).collect())
}
