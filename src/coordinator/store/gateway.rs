//! etcd's JSON gateway, over mutual TLS, at whichever member answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, Error};
use serde_json::{Value, json};
use sluice_client::{Credentials, Endpoint};
use sluice_os::document;
use tokio::time::{Instant, sleep};

use crate::config::EtcdConfig;

const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Gateway {
    http: reqwest::Client,
    endpoints: Arc<[Endpoint]>,
    current: Arc<AtomicUsize>,
}

/// How long one member gets to answer, and how long members are tried.
#[derive(Clone, Copy)]
pub struct Patience {
    pub each: Duration,
    pub total: Duration,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Range {
    pub header: Header,
    pub kvs: Vec<Pair>,
    pub more: bool,
    pub count: String,
}

/// The gateway writes 64-bit numbers as text, and leaves out what is zero or empty.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Header {
    pub revision: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pair {
    #[serde(deserialize_with = "decode")]
    pub key: String,
    #[serde(deserialize_with = "decode")]
    pub value: String,
}

#[derive(Deserialize)]
struct Failure {
    message: String,
    code: u8,
}

impl Failure {
    /// Whether the request would fail on any member: gRPC's codes for invalid, not found, denied, exhausted, out of
    /// range and not authenticated. A member that is only behind with its work says "exhausted" too, as a full one does.
    fn is_permanent(&self) -> bool {
        [3, 5, 7, 8, 11, 16].contains(&self.code) && !self.message.contains("too many requests")
    }
}

fn decode<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(Error::custom)?;
    String::from_utf8(bytes).map_err(Error::custom)
}

pub fn encode(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

/// With no `value`, a deletion. The lease "0" is none.
pub fn operation(key: &str, value: Option<&str>, lease: &str) -> Value {
    match value {
        Some(value) => json!({"request_put": {"key": encode(key), "value": encode(value), "lease": lease}}),
        None => json!({"request_delete_range": {"key": encode(key)}}),
    }
}

impl Gateway {
    pub fn new(config: &EtcdConfig) -> Result<Self> {
        let roots = sluice_client::roots(&document::read_text(&config.ca_file)?)
            .with_context(|| format!("{} is not etcd's CA", config.ca_file.display()))?;
        let (certificate, key) =
            (document::read_text(&config.certificate_file)?, document::read_text(&config.key_file)?);
        // etcd 3.4 speaks nothing above TLS 1.2.
        let http = sluice_client::http(
            roots,
            Some(Credentials { certificate: &certificate, key: &key }),
            rustls::ALL_VERSIONS,
        )
        .context("the certificate and key for etcd are unusable")?;
        Ok(Self { http: http.build()?, endpoints: config.endpoints.clone().into(), current: Arc::default() })
    }

    /// The request may be carried out more than once, and even after this has failed.
    pub async fn call<T: DeserializeOwned>(
        &self,
        path: &str,
        request: &Value,
        patience: Patience,
    ) -> Result<T> {
        let give_up_at = Instant::now() + patience.total;
        loop {
            let at = self.current.load(Ordering::Relaxed);
            let member = String::from(self.endpoints[at % self.endpoints.len()].clone());
            let ask = async {
                let request =
                    self.http.post(format!("{member}/v3/{path}")).timeout(patience.each).json(request);
                let response = request.send().await?;
                reqwest::Result::Ok((response.status(), response.bytes().await?))
            };
            let cause = match ask.await {
                Ok((status, body)) if status.is_success() => {
                    return serde_json::from_slice(&body)
                        .with_context(|| format!("{member} does not answer as etcd"));
                }
                Ok((status, body)) => match serde_json::from_slice(&body) {
                    Ok(failure @ Failure { .. }) if failure.is_permanent() => {
                        bail!("etcd refused: {}", failure.message)
                    }
                    Ok(Failure { message, .. }) => message,
                    Err(_) => format!("{status}: {}", String::from_utf8_lossy(&body).trim()),
                },
                Err(error) => anyhow!(error).root_cause().to_string(),
            };
            self.current.store(at + 1, Ordering::Relaxed);
            if Instant::now() >= give_up_at {
                bail!("no member of etcd can serve; {member} said: {cause}");
            }
            sleep(PAUSE).await;
        }
    }

    pub async fn get(&self, key: &str, patience: Patience) -> Result<Option<String>> {
        let range: Range = self.call("kv/range", &json!({"key": encode(key)}), patience).await?;
        Ok(range.kvs.into_iter().next().map(|pair| pair.value))
    }

    /// If `key` holds `old`, or is absent when that is, sets it to `new` and does the rest. Gives what the key holds
    /// afterwards, so a repeat of a request that got through gives `new` too, and does nothing twice.
    pub async fn swap(&self, swap: Swap<'_>, rest: Vec<Value>, patience: Patience) -> Result<Option<String>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Outcome {
            succeeded: bool,
            responses: Vec<Response>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Response {
            response_range: Range,
        }
        let Swap { key, old, new, lease } = swap;
        let guard = match old {
            Some(old) => json!({"key": encode(key), "target": "VALUE", "value": encode(old)}),
            None => json!({"key": encode(key), "target": "CREATE", "create_revision": "0"}),
        };
        let success: Vec<Value> = [operation(key, Some(new), lease)].into_iter().chain(rest).collect();
        let request = json!({"compare": [guard], "success": success, "failure": [{"request_range": {"key": encode(key)}}]});
        let Outcome { succeeded, responses } = self.call("kv/txn", &request, patience).await?;
        let found = responses.into_iter().flat_map(|it| it.response_range.kvs).next().map(|pair| pair.value);
        Ok(if succeeded { Some(new.into()) } else { found })
    }
}

pub struct Swap<'a> {
    pub key: &'a str,
    pub old: Option<&'a str>,
    pub new: &'a str,
    pub lease: &'a str,
}

#[test]
fn a_busy_member_is_asked_again_and_a_full_one_is_not() {
    let is_permanent = |message: &str| Failure { message: message.into(), code: 8 }.is_permanent();
    assert!(!is_permanent("etcdserver: too many requests"));
    assert!(is_permanent("etcdserver: mvcc: database space exceeded"));
}
