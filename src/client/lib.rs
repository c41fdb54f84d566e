//! This crate calls the coordinator's API, for agents and administrators alike.

mod admin;
pub mod backoff;
pub mod context;
mod local;
pub mod proxy;
mod sync;
pub mod trust;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::{Method, RequestBuilder, Response};
use rustls::SupportedProtocolVersion;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sluice_api::diagnosis::Check;
use sluice_api::protocol::{EnrolReply, EnrolRequest};
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_os::proxy::ProxySettings;
use tokio::time::timeout;
use url::Url;

pub use self::local::{AGENT_SOCKET, agent_status};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

const PROBE_AFTER: Duration = Duration::from_secs(3);
/// This is a few seconds more than a standby takes to become active.
const FAILOVER: Duration = Duration::from_secs(15);
pub const TLS_13: &[&SupportedProtocolVersion] = &[&rustls::version::TLS13];

/// An endpoint is an `https://HOST[:PORT]` URL.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Endpoint(Url);

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let url = Url::parse(&text).ok().filter(|url| url.scheme() == "https");
        url.map(Self).ok_or(format!("{text:?} is not an https address, such as https://192.0.2.254:7443"))
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.0.as_str().trim_end_matches('/').into()
    }
}

/// The certificate and its key are both PEM.
#[derive(Clone, Copy)]
pub struct Credentials<'a> {
    pub certificate: &'a str,
    pub key: &'a str,
}

/// An error that holds a [`Refusal`] came from the coordinator. Any other means that it was not reached or not
/// understood.
pub struct Client {
    routes: Vec<Route>,
    current: AtomicUsize,
    /// The client goes on trying for this long while no coordinator can be reached.
    retry_for: Duration,
    /// The coordinator has been seen to start its replies at once.
    has_heartbeat: AtomicBool,
    handler: Option<Handler>,
}

/// A handler takes requests in place of the network, where the coordinator is in the same process.
pub type Handler =
    Box<dyn Fn(reqwest::Request) -> Pin<Box<dyn Future<Output = Result<Response>> + Send>> + Send + Sync>;

/// A route is one way to one coordinator.
struct Route {
    endpoint: Endpoint,
    http: reqwest::Client,
    is_proxied: bool,
}

#[derive(Debug)]
pub struct NoAnswer(String);

impl std::fmt::Display for NoAnswer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "no answer from the coordinator at {}", self.0)
    }
}

impl std::error::Error for NoAnswer {}

/// Says whether asking again would be of no use.
pub fn is_permanent(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.kind != RefusalKind::Unavailable)
}

pub const TLS_LIBRARY: &str = if cfg!(feature = "openssl") { "openssl" } else { "ring" };

/// The host's OpenSSL offers only its approved algorithms when the host is in FIPS mode.
#[cfg(feature = "openssl")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls_openssl::default_provider())
}

/// Makes the Kubernetes client use the same TLS library as the rest of the program.
pub fn install_crypto() {
    // It fails only if a provider has been installed already.
    drop(Arc::unwrap_or_clone(crypto()).install_default());
}

/// Leaves out the P-384 key exchange, which rustls would prefer. It makes a handshake several times dearer, and each
/// finished step brings a handshake.
#[cfg(not(feature = "openssl"))]
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    use rustls::crypto::ring::kx_group::{SECP256R1, X25519};
    let kx_groups = vec![X25519, SECP256R1];
    Arc::new(rustls::crypto::CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() })
}

/// Makes a P-256 key, since larger curves make every handshake dearer.
pub fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub fn roots(pem: &str) -> Result<rustls::RootCertStore> {
    let mut roots = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        roots.add(certificate?)?;
    }
    ensure!(!roots.is_empty(), "it holds no PEM certificate");
    Ok(roots)
}

/// Builds an HTTP client that trusts `roots` alone, and follows no proxy or redirect.
pub fn http(
    roots: rustls::RootCertStore,
    credentials: Option<Credentials>,
    versions: &[&'static SupportedProtocolVersion],
) -> Result<reqwest::ClientBuilder> {
    let tls = rustls::ClientConfig::builder_with_provider(crypto())
        .with_protocol_versions(versions)?
        .with_root_certificates(roots);
    let tls = match credentials {
        None => tls.with_no_client_auth(),
        Some(Credentials { certificate, key }) => {
            let chain = CertificateDer::pem_slice_iter(certificate.as_bytes()).collect::<Result<Vec<_>, _>>();
            let chain = chain.ok().filter(|chain| !chain.is_empty()).context("unreadable certificate")?;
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
    /// A coordinator that the proxy does not reach is then tried directly, so that a wrong setting strands no node.
    pub fn new(
        endpoints: Vec<Endpoint>,
        ca: &str,
        credentials: Option<Credentials>,
        settings: &ProxySettings,
    ) -> Result<Self> {
        ensure!(!endpoints.is_empty(), "`coordinators` lists no address");
        let builder = || {
            let http = http(roots(ca).context("the coordinator's CA is unreadable")?, credentials, TLS_13)?;
            // A coordinator that loses power closes no connection, and a long poll would not notice for long.
            anyhow::Ok(match endpoints.len() {
                1 => http,
                _ => http
                    .tcp_keepalive(PROBE_AFTER)
                    .tcp_keepalive_interval(PROBE_AFTER / 3)
                    .tcp_user_timeout(2 * PROBE_AFTER),
            })
        };
        let (direct, mut routes) = (builder()?.build()?, Vec::new());
        for endpoint in &endpoints {
            if let Some(proxy) = proxy::for_url(settings, &endpoint.0)? {
                routes.push(Route {
                    endpoint: endpoint.clone(),
                    http: builder()?.proxy(proxy).build()?,
                    is_proxied: true,
                });
            }
        }
        let retry_for = if endpoints.len() > 1 { FAILOVER } else { Duration::ZERO };
        routes.extend(endpoints.into_iter().map(|endpoint| Route {
            endpoint,
            http: direct.clone(),
            is_proxied: false,
        }));
        Ok(Self {
            routes,
            current: AtomicUsize::new(0),
            retry_for,
            has_heartbeat: false.into(),
            handler: None,
        })
    }

    pub fn in_process(handler: Handler) -> Result<Self> {
        let http = http(rustls::RootCertStore::empty(), None, TLS_13)?.build()?;
        Ok(Self {
            routes: vec![Route { endpoint: Endpoint("https://localhost".parse()?), http, is_proxied: false }],
            current: AtomicUsize::new(0),
            retry_for: Duration::ZERO,
            has_heartbeat: false.into(),
            handler: Some(handler),
        })
    }

    /// An agent does not wait here for a standby to take over, since it has retries of its own.
    pub fn without_retries(self) -> Self {
        Self { retry_for: Duration::ZERO, ..self }
    }

    pub async fn enrol(&self, request: &EnrolRequest) -> Result<EnrolReply> {
        self.post(&["agent", "enrol"], request).await
    }

    pub async fn send_checks(&self, checks: &[Check]) -> Result<()> {
        self.post(&["agent", "diagnosis"], &checks).await
    }

    async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        read(self.send(Method::POST, path, |it| it.json(body)).await?).await
    }

    async fn send(
        &self,
        method: Method,
        path: &[&str],
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        self.send_within(Duration::MAX, method, path, complete).await
    }

    /// Moves on to the next address after any failure, but sends a change again only if nothing can have arrived. Each
    /// address has `patience` to start its answer.
    async fn send_within(
        &self,
        patience: Duration,
        method: Method,
        path: &[&str],
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let (began, mut failures) = (Instant::now(), Vec::new());
        loop {
            let at = self.current.load(Ordering::Relaxed);
            let Route { endpoint, http, is_proxied } = &self.routes[at % self.routes.len()];
            let mut url = endpoint.0.clone();
            url.path_segments_mut()
                .map_err(|()| anyhow!("unusable address"))?
                .pop_if_empty()
                .push("v1")
                .extend(path);
            let request = complete(http.request(method.clone(), url));
            if let Some(handler) = &self.handler {
                return handler(request.build()?).await;
            }
            let (is_unsent, error) = match timeout(patience, request.send()).await {
                Ok(Ok(response)) => return Ok(response),
                Ok(Err(error)) => (error.is_connect(), anyhow!(error)),
                Err(_) => (false, anyhow!("operation timed out")),
            };
            self.current.store(at + 1, Ordering::Relaxed);
            let may_repeat = is_unsent || method == Method::GET;
            let via = if *is_proxied { " through the proxy" } else { "" };
            failures.push(format!("{}{via}: {}", String::from(endpoint.clone()), error.root_cause()));
            let has_tried_all = failures.len() == self.routes.len();
            if !may_repeat || (has_tried_all && began.elapsed() >= self.retry_for) {
                // The failures are sorted, so that the same trouble always reads the same.
                failures.sort();
                bail!(NoAnswer(failures.join("; nor at ")));
            }
            if has_tried_all {
                failures.clear();
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }
}

async fn read<T: DeserializeOwned>(response: Response) -> Result<T> {
    let status = response.status();
    let body = response.bytes().await.context("the coordinator's answer was cut short")?;
    if status.is_success() {
        return decode(&body);
    }
    Err(match serde_json::from_slice::<Refusal>(&body) {
        Ok(refusal) => refusal.into(),
        Err(_) => anyhow!("the coordinator answered {status}: {}", String::from_utf8_lossy(&body)),
    })
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).context("the coordinator's answer is not understood; is it much newer?")
}
