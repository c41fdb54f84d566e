//! Calls etcd's JSON gateway over mutual TLS, at whichever member answers.
//!
//! The etcd-client crate would do this over gRPC, but Sluice must build with only Rust and a C compiler. That crate
//! (0.21) ships no generated code, and its build script runs `protoc` with no way to use protox instead.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sluice_client::{Credentials, Endpoint};
use sluice_os::document;
use tokio::time::{Instant, sleep};

use super::messages::{Compare, ErrorReply, Operation, RangeReply, RangeRequest, TxnReply, TxnRequest};
use crate::config::EtcdConfig;

const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Gateway {
    http: reqwest::Client,
    endpoints: Arc<[Endpoint]>,
    current: Arc<AtomicUsize>,
}

/// One member gets `each` to answer, and the members are tried in turn for `total`.
#[derive(Clone, Copy)]
pub struct Timeouts {
    pub each: Duration,
    pub total: Duration,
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
        request: &(impl Serialize + Sync),
        timeouts: Timeouts,
    ) -> Result<T> {
        let give_up_at = Instant::now() + timeouts.total;
        loop {
            let at = self.current.load(Ordering::Relaxed);
            let member = String::from(self.endpoints[at % self.endpoints.len()].clone());
            let ask = async {
                let request =
                    self.http.post(format!("{member}/v3/{path}")).timeout(timeouts.each).json(request);
                let response = request.send().await?;
                reqwest::Result::Ok((response.status(), response.bytes().await?))
            };
            let cause = match ask.await {
                Ok((status, body)) if status.is_success() => {
                    return serde_json::from_slice(&body)
                        .with_context(|| format!("{member} does not answer as etcd"));
                }
                Ok((status, body)) => match serde_json::from_slice(&body) {
                    Ok(failure @ ErrorReply { .. }) if failure.is_permanent() => {
                        bail!("etcd refused: {}", failure.message)
                    }
                    Ok(ErrorReply { message, .. }) => message,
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

    pub async fn range(&self, request: &RangeRequest, timeouts: Timeouts) -> Result<RangeReply> {
        self.call("kv/range", request, timeouts).await
    }

    pub async fn get(&self, key: &str, timeouts: Timeouts) -> Result<Option<String>> {
        Ok(self.range(&RangeRequest::key(key), timeouts).await?.first_value())
    }

    /// If `key` holds `old`, or is absent when that is, sets it to `new` and does the rest. Returns what the key holds
    /// afterwards, so a repeat of a request that got through returns `new` too, and does nothing twice.
    pub async fn swap(
        &self,
        swap: Swap<'_>,
        rest: Vec<Operation>,
        timeouts: Timeouts,
    ) -> Result<Option<String>> {
        let Swap { key, old, new, lease } = swap;
        let request = TxnRequest {
            compare: [match old {
                Some(old) => Compare::Value { key: key.into(), value: old.into() },
                None => Compare::Create { key: key.into(), create_revision: "0" },
            }],
            success: [Operation::write(key, Some(new), lease)].into_iter().chain(rest).collect(),
            failure: [Operation::Range(RangeRequest::key(key))],
        };
        let TxnReply { succeeded, responses } = self.call("kv/txn", &request, timeouts).await?;
        let found = responses.into_iter().find_map(|it| it.response_range.first_value());
        Ok(if succeeded { Some(new.into()) } else { found })
    }
}

pub struct Swap<'a> {
    pub key: &'a str,
    pub old: Option<&'a str>,
    pub new: &'a str,
    pub lease: &'a str,
}
