//! The coordinator's API, for agents and administrators alike.

mod admin;
pub mod context;
mod local;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::Method;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use url::Url;

pub use self::local::{AGENT_SOCKET, agent_status};
use crate::model::protocol::{EnrolReply, EnrolRequest, SyncReply, SyncRequest};
use crate::model::refusal::{Refusal, RefusalKind};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// An `https://HOST[:PORT]` URL.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Endpoint(Url);

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let url = Url::parse(&text).ok().filter(|url| url.scheme() == "https");
        url.map(Self)
            .ok_or(format!("{text:?} is not a coordinator's address, such as https://192.0.2.254:7443"))
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.0.as_str().trim_end_matches('/').into()
    }
}

/// A certificate and its key, as PEM.
#[derive(Clone, Copy)]
pub struct Credentials<'a> {
    pub certificate: &'a str,
    pub key: &'a str,
}

/// Errors that hold a [`Refusal`] came from the coordinator. With any other, it was not reached or not understood.
pub struct Client {
    http: reqwest::Client,
    endpoints: Vec<Endpoint>,
    current: AtomicUsize,
}

/// Whether asking again would be of no use.
pub fn is_lasting(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.kind != RefusalKind::Unavailable)
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn roots(pem: &str) -> Result<rustls::RootCertStore> {
    let mut roots = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        roots.add(certificate?)?;
    }
    ensure!(!roots.is_empty(), "it holds no PEM certificate");
    Ok(roots)
}

/// An HTTP client that trusts `roots` alone, and goes nowhere but where it is sent.
pub fn http(
    roots: rustls::RootCertStore,
    credentials: Option<Credentials>,
) -> Result<reqwest::ClientBuilder> {
    let tls = rustls::ClientConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots);
    let tls = match credentials {
        None => tls.with_no_client_auth(),
        Some(Credentials { certificate, key }) => {
            let chain = vec![
                CertificateDer::from_pem_slice(certificate.as_bytes()).context("unreadable certificate")?,
            ];
            tls.with_client_auth_cert(
                chain,
                PrivateKeyDer::from_pem_slice(key.as_bytes()).context("unreadable key")?,
            )?
        }
    };
    Ok(reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(REQUEST_TIMEOUT))
}

impl Client {
    pub fn new(endpoints: Vec<Endpoint>, ca: &str, credentials: Option<Credentials>) -> Result<Self> {
        ensure!(!endpoints.is_empty(), "`coordinators` lists no address");
        let http = http(roots(ca).context("the coordinator's CA is unreadable")?, credentials)?.build()?;
        Ok(Self { http, endpoints, current: AtomicUsize::new(0) })
    }

    pub async fn enrol(&self, request: &EnrolRequest) -> Result<EnrolReply> {
        self.send(Method::POST, &["agent", "enrol"], Some(request), REQUEST_TIMEOUT).await
    }

    pub async fn sync(&self, request: &SyncRequest, timeout: Duration) -> Result<SyncReply> {
        self.send(Method::POST, &["agent", "sync"], Some(request), timeout).await
    }

    /// Moves on to the next address after any failure, but sends again only if nothing can have arrived.
    async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        body: Option<&impl Serialize>,
        timeout: Duration,
    ) -> Result<T> {
        let mut untried = self.endpoints.len();
        loop {
            untried -= 1;
            let endpoint = &self.endpoints[self.current.load(Ordering::Relaxed) % self.endpoints.len()];
            let mut url = endpoint.0.clone();
            url.path_segments_mut()
                .map_err(|()| anyhow!("unusable address"))?
                .pop_if_empty()
                .push("v1")
                .extend(path);
            let mut request = self.http.request(method.clone(), url).timeout(timeout);
            if let Some(body) = body {
                request = request.json(body);
            }
            let error = match request.send().await {
                Ok(response) => return read(response).await,
                Err(error) => error,
            };
            self.current.fetch_add(1, Ordering::Relaxed);
            if !error.is_connect() || untried == 0 {
                let cause = anyhow!(error).root_cause().to_string();
                return Err(anyhow!(
                    "no answer from the coordinator at {}: {cause}",
                    String::from(endpoint.clone())
                ));
            }
        }
    }
}

async fn read<T: DeserializeOwned>(response: reqwest::Response) -> Result<T> {
    let status = response.status();
    let body = response.bytes().await.context("the coordinator's answer was cut short")?;
    if status.is_success() {
        return serde_json::from_slice(&body)
            .context("the coordinator's answer is not understood; is it much newer?");
    }
    Err(match serde_json::from_slice::<Refusal>(&body) {
        Ok(refusal) => refusal.into(),
        Err(_) => anyhow!("the coordinator answered {status}: {}", String::from_utf8_lossy(&body)),
    })
}
