//! Reads the name and the expiry of a certificate.

use anyhow::{Context, Result};
use jiff::Timestamp;
use x509_parser::pem::Pem;

pub struct Certificate {
    pub common_name: String,
    pub expires_at: Timestamp,
}

/// Reads the first certificate in PEM text, which may hold a key too.
pub fn read(text: &str) -> Result<Certificate> {
    let pem =
        Pem::iter_from_buffer(text.as_bytes()).map_while(Result::ok).find(|pem| pem.label == "CERTIFICATE");
    let found = pem.as_ref().and_then(|pem| pem.parse_x509().ok()).context("it holds no certificate")?;
    let common_name = found.subject().iter_common_name().filter_map(|name| name.as_str().ok()).last();
    Ok(Certificate {
        common_name: common_name.unwrap_or_default().into(),
        expires_at: Timestamp::from_second(found.validity().not_after.timestamp())?,
    })
}
