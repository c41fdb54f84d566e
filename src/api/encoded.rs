//! Decodes text that Kubernetes objects hold in another form.

use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use percent_encoding::percent_decode_str;

const MAX_INFLATED: u64 = 16 << 20;

/// Returns the text behind a `data:` URL, or behind base64 of PEM or JSON.
pub fn decode(text: &str) -> Option<String> {
    let bytes = if let Some(url) = text.strip_prefix("data:") {
        let (header, body) = url.split_once(',').filter(|(header, _)| !header.contains([' ', '\n']))?;
        let body: Vec<u8> = percent_decode_str(body).collect();
        if header.ends_with(";base64") { BASE64_STANDARD.decode(body).ok()? } else { body }
    } else if ["LS0tLS1CRUdJTi", "eyJ", "ewo", "H4sI"].iter().any(|start| text.starts_with(start)) {
        BASE64_STANDARD.decode(text).ok()?
    } else {
        return None;
    };
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return String::from_utf8(bytes).ok();
    }
    let mut inflated = String::new();
    let size = GzDecoder::new(&bytes[..]).take(MAX_INFLATED).read_to_string(&mut inflated).ok()?;
    ((size as u64) < MAX_INFLATED).then_some(inflated)
}
