//! Reads what strings hold: encoded files, JSON, YAML and INI documents, and certificates.

pub use sluice_api::encoded::decode;
use x509_parser::pem::Pem;
use x509_parser::prelude::X509Certificate;
use x509_parser::public_key::PublicKey;

use crate::value::Value;
use crate::yaml;

const DAY: i64 = 24 * 60 * 60;

/// Parses a JSON, YAML or INI document. Scripts and prose give `None`.
pub fn document(text: &str) -> Option<Value> {
    let first = text.lines().map(str::trim).find(|line| !is_comment(line) && *line != "---")?;
    let is_json =
        first.starts_with('{') || first.starts_with("[{") || first.starts_with("[\"") || first == "[";
    if first.starts_with('[') && !is_json {
        return ini(text);
    }
    let opens_yaml = first.starts_with("- ") || first.split_once(':').is_some_and(|(key, _)| is_word(key));
    if !(is_json || opens_yaml && text.contains('\n') && !text.starts_with("#!")) {
        return None;
    }
    let mut documents = yaml::documents(text).ok()?;
    let is_structured = |document: &Value| matches!(document, Value::Map(_) | Value::List(_));
    match documents.len() {
        _ if !documents.iter().all(is_structured) => None,
        1 => documents.pop(),
        _ => Some(Value::List(documents.into())),
    }
}

fn is_comment(line: &str) -> bool {
    line.is_empty() || line.starts_with(['#', ';'])
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./\"".contains(c))
}

/// Parses cloud configurations, systemd units and simple TOML. A key that repeats becomes an ordered list.
fn ini(text: &str) -> Option<Value> {
    let mut sections: Vec<(&str, Vec<(&str, Value)>)> = Vec::new();
    for line in text.lines().map(str::trim).filter(|line| !is_comment(line)) {
        match line.strip_prefix('[').and_then(|line| line.strip_suffix(']')) {
            Some(name) => sections.push((name, Vec::new())),
            None => {
                let (key, value) = line.split_once('=').filter(|(key, _)| is_word(key.trim()))?;
                let value = value.trim();
                let bare = value.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(value);
                sections.last_mut()?.1.push((key.trim(), Value::text(bare)));
            }
        }
    }
    let section = |(name, mut entries): (&str, Vec<(&str, Value)>)| {
        entries.sort_by_key(|(key, _)| *key);
        let keys = entries.chunk_by(|a, b| a.0 == b.0).map(|run| match run {
            [(key, value)] => ((*key).into(), value.clone()),
            _ => (run[0].0.into(), Value::List(run.iter().map(|(_, value)| value.clone()).collect())),
        });
        (name.into(), Value::Map(keys.collect()))
    };
    let has_settings = sections.iter().any(|(_, entries)| !entries.is_empty());
    has_settings.then(|| Value::map(sections.into_iter().map(section).collect()))
}

pub struct Certificate {
    /// The summary holds only what outlasts a renewal.
    pub summary: String,
    pub is_authority: bool,
    /// The installer's signers live for a day, and then drop out of every bundle.
    pub is_short_lived: bool,
}

/// Returns `None` unless the text holds only PEM certificates and comments.
pub fn certificates(text: &str) -> Option<Vec<Certificate>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    let (before, rest) = text.split_once(BEGIN)?;
    let only_comments = |text: &str| text.lines().map(str::trim).all(is_comment);
    let ends_cleanly = |block: &str| {
        block.split_once("-----END CERTIFICATE-----").is_some_and(|(_, after)| only_comments(after))
    };
    if !only_comments(before) || !rest.split(BEGIN).all(ends_cleanly) {
        return None;
    }
    // One bad certificate must not turn a whole bundle into lines of base64.
    let read = |block: &str| {
        let pem = Pem::iter_from_buffer(format!("{BEGIN}{block}").as_bytes()).next()?.ok()?;
        Some(summarise(&pem.parse_x509().ok()?))
    };
    let unreadable = || Certificate {
        summary: "an unreadable certificate".into(),
        is_authority: true,
        is_short_lived: false,
    };
    Some(rest.split(BEGIN).map(|block| read(block).unwrap_or_else(unreadable)).collect())
}

fn summarise(certificate: &X509Certificate) -> Certificate {
    let key = match certificate.public_key().parsed() {
        Ok(PublicKey::RSA(key)) => format!("RSA {}", key.key_size()),
        Ok(PublicKey::EC(point)) => format!("EC {}", point.key_size()),
        _ => certificate.public_key().algorithm.algorithm.to_id_string(),
    };
    let mut summary = format!("{}; {key}", certificate.subject());
    let validity = certificate.validity();
    let days = (validity.not_after.timestamp() - validity.not_before.timestamp() + DAY / 2) / DAY;
    let is_authority = certificate.is_ca();
    // A signer's lifetime is left out, because its successor often has a different one.
    if !is_authority {
        let usage = certificate.extended_key_usage().ok().flatten().map(|extension| extension.value);
        summary += if usage.is_some_and(|it| it.server_auth) { "; server" } else { "" };
        summary += if usage.is_some_and(|it| it.client_auth) { "; client" } else { "" };
        summary += &format!("; {days} days");
    }
    Certificate { summary, is_authority, is_short_lived: days <= 1 }
}
