//! Builds the server's side of TLS: which certificate it shows, and which CA has signed a client's.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, DistinguishedName, SignatureScheme};
use sluice_api::trust::Fingerprint;
use tokio_rustls::TlsAcceptor;

use crate::authority::{Authority, caller};
use crate::rotation::EarlierCa;
use crate::state::trust::Caller;

pub struct Tls {
    pub acceptor: TlsAcceptor,
    /// This asks for no client certificate, and shows the organisation's for every name that it covers.
    pub for_browsers: TlsAcceptor,
    /// Each CA that the fleet has had verifies by itself here, the current one first.
    issuers: Vec<(Fingerprint, AnyAge)>,
}

/// The certificate and the key are both PEM.
pub fn certified(chain: &str, key: &str) -> Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>()?;
    anyhow::ensure!(!chain.is_empty(), "there is no PEM certificate");
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).context("there is no PEM private key")?;
    Ok(CertifiedKey::from_der(chain, key, &sluice_client::crypto())
        .context("the key does not suit the certificate")?
        .into())
}

fn verifier(certificates: &str) -> Result<AnyAge> {
    let roots = Arc::new(sluice_client::roots(certificates)?);
    // A node that is enrolling has no certificate yet.
    let builder =
        WebPkiClientVerifier::builder_with_provider(roots, sluice_client::crypto()).allow_unauthenticated();
    Ok(AnyAge(builder.build()?))
}

impl Tls {
    /// The key of the server's own certificate lives only in memory.
    pub fn new(
        authority: &Authority,
        earlier: &[EarlierCa],
        names: &[String],
        organisation: Option<Arc<CertifiedKey>>,
    ) -> Result<Self> {
        let key = sluice_client::new_key()?;
        let own = certified(&authority.issue_server(&key, names.to_vec())?, &key.serialize_pem())?;
        let cas = earlier.iter().map(|ca| (ca.key, ca.certificate.as_str()));
        let cas = Vec::from_iter([(authority.fingerprint(), authority.certificate())].into_iter().chain(cas));
        // A retired CA passes the handshake, since an agent can act on a refusal where it could not on a failed one.
        let any =
            verifier(&String::from_iter(cas.iter().map(|(_, certificate)| format!("{certificate}\n"))))?;
        let for_browsers = rustls::ServerConfig::builder_with_provider(sluice_client::crypto())
            .with_protocol_versions(sluice_client::TLS_13)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(ByName {
                own: own.clone(),
                names: Vec::new(),
                organisation: organisation.clone(),
            }));
        let mut config = rustls::ServerConfig::builder_with_provider(sluice_client::crypto())
            .with_protocol_versions(sluice_client::TLS_13)?
            .with_client_cert_verifier(Arc::new(any))
            .with_cert_resolver(Arc::new(ByName { own, names: names.to_vec(), organisation }));
        config.send_tls13_tickets = 0;
        let issuers = cas.into_iter().map(|(key, certificate)| Ok((key, verifier(certificate)?)));
        Ok(Self {
            acceptor: Arc::new(config).into(),
            for_browsers: Arc::new(for_browsers).into(),
            issuers: issuers.collect::<Result<_>>()?,
        })
    }

    /// Reads a certificate that has passed the handshake. Its issuer's name says nothing, so signatures are tried.
    pub fn caller(&self, certificate: &CertificateDer) -> Option<Caller> {
        let has_signed = |(_, ca): &&(Fingerprint, AnyAge)| {
            self.issuers.len() == 1 || ca.verify_client_cert(certificate, &[], UnixTime::now()).is_ok()
        };
        Some(Caller { ca: self.issuers.iter().find(has_signed).map(|(key, _)| *key), ..caller(certificate)? })
    }
}

/// Agents that use one of the coordinator's own names trust its own CA, so those names never get another certificate.
#[derive(Debug)]
struct ByName {
    own: Arc<CertifiedKey>,
    names: Vec<String>,
    organisation: Option<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let organisations = || {
            let (other, name) = self.organisation.as_ref().zip(hello.server_name())?;
            let certificate = ParsedCertificate::try_from(other.end_entity_cert().ok()?).ok()?;
            rustls::client::verify_server_name(&certificate, &ServerName::try_from(name).ok()?).ok()?;
            (!self.names.iter().any(|own| own.eq_ignore_ascii_case(name))).then_some(other)
        };
        Some(organisations().unwrap_or(&self.own).clone())
    }
}

/// Checks all of a client's certificate but its age. That is checked on every request, since a connection can
/// outlast a certificate, and since an agent can act on a refusal where it could not on a failed handshake.
#[derive(Debug)]
struct AnyAge(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for AnyAge {
    fn client_auth_mandatory(&self) -> bool {
        self.0.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let last_valid = caller(certificate).and_then(|caller| caller.expires_at.as_second().try_into().ok());
        let at = last_valid.map_or(now, |seconds| UnixTime::since_unix_epoch(Duration::from_secs(seconds)));
        self.0.verify_client_cert(certificate, intermediates, at)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
