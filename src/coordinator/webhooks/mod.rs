//! Sends rollouts' events to webhooks, signed as Standard Webhooks says. The gate never waits for a delivery.

mod events;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures_util::future::join_all;
use jiff::Timestamp;
use reqwest::header::CONTENT_TYPE;
use reqwest::{StatusCode, Url};
use ring::hmac;
use sluice_api::trust::Fingerprint;
use sluice_os::document;
use sluice_os::proxy::ProxySettings;
use tokio::time::sleep;

pub use self::events::Deliveries;
use self::events::Message;
use crate::config::WebhookConfig;
use crate::engine::Engine;

const POLL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(5);
const TIMEOUT: Duration = Duration::from_secs(15);
const LEAST_SECRET_BYTES: usize = 24;

pub struct Webhook {
    /// A URL can hold a secret, so the store has only its hash, and the log only its host.
    id: Fingerprint,
    url: Url,
    key: hmac::Key,
    http: reqwest::Client,
}

fn signing_key(secret: &str) -> Option<hmac::Key> {
    let bytes = BASE64_STANDARD.decode(secret.trim().trim_start_matches("whsec_")).ok()?;
    (bytes.len() >= LEAST_SECRET_BYTES).then(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

impl Webhook {
    pub fn open(config: &WebhookConfig) -> Result<Self> {
        let url = Url::parse(&config.url).ok().filter(|url| ["https", "http"].contains(&url.scheme()));
        let url = url.context("a webhook's url must begin with https:// or http://")?;
        let key = signing_key(&document::read_text(&config.secret_file)?).with_context(|| {
            format!(
                "{} does not hold {LEAST_SECRET_BYTES} bytes or more in base64\n  Make it with `openssl rand -base64 32`.",
                config.secret_file.display()
            )
        })?;
        let mut roots = rustls::RootCertStore::empty();
        match &config.ca_file {
            Some(path) => {
                roots = sluice_client::roots(&document::read_text(path)?)
                    .with_context(|| format!("cannot use {}", path.display()))?;
            }
            None if url.scheme() == "http" => (),
            None => {
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                ensure!(!roots.is_empty(), "this host trusts no CA\n  Give each https webhook a ca_file.");
            }
        }
        let mut http = sluice_client::http(roots, None, rustls::ALL_VERSIONS)?;
        if let Some(proxy) = sluice_client::proxy::for_url(&ProxySettings::of_process(), &url)? {
            http = http.proxy(proxy);
        }
        Ok(Self {
            id: Fingerprint::of(config.url.as_bytes()),
            url,
            key,
            http: http.timeout(TIMEOUT).build()?,
        })
    }

    async fn send(&self, message: &Message) -> Result<StatusCode> {
        let (id, now) = (&message.id, Timestamp::now().as_second());
        let signature = hmac::sign(&self.key, format!("{id}.{now}.{}", message.body).as_bytes());
        let request = self
            .http
            .post(self.url.clone())
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", now)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)));
        Ok(request.body(message.body.clone()).send().await.map_err(reqwest::Error::without_url)?.status())
    }

    /// A message that the receiver refuses does not hold up those after it.
    async fn deliver(&self, engine: &Engine) -> Result<()> {
        let (id, mut outcome) = (self.id, Ok(()));
        for message in engine.call(move |state| Ok(state.undelivered(id))).await? {
            match self.send(&message).await? {
                status if status.is_success() => {
                    engine.call(move |state| state.note_delivery(id, message)).await?;
                }
                status => outcome = Err(anyhow!("it answered {status}")),
            }
        }
        outcome
    }

    async fn keep_delivering(&self, engine: &Engine) {
        let mut pause = POLL;
        loop {
            pause = match self.deliver(engine).await {
                Ok(()) => POLL,
                Err(error) => {
                    let host = self.url.host_str().unwrap_or_default();
                    tracing::warn!("cannot deliver to the webhook on {host}, and will try again: {error:#}");
                    (2 * pause).min(LONGEST_PAUSE)
                }
            };
            sleep(pause).await;
        }
    }
}

/// Runs for as long as the coordinator is active.
pub async fn run(webhooks: &[Webhook], engine: &Engine) -> Result<()> {
    let ids = Vec::from_iter(webhooks.iter().map(|webhook| webhook.id));
    engine.post(move |state| state.forget_other_webhooks(&ids));
    join_all(webhooks.iter().map(|webhook| webhook.keep_delivering(engine))).await;
    std::future::pending().await
}
