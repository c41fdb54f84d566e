//! Serves the plugin protocol to the Terraform that has started this process.

use std::convert::Infallible;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;

use crate::protocol::Empty;
use crate::provider::Provider;

/// Whoever can connect can change the fleet with the user's context. So the provider listens on no port, but on a
/// socket in a folder that only the user may enter.
pub async fn serve() -> Result<()> {
    ensure!(
        std::env::var_os("TF_PLUGIN_MAGIC_COOKIE").is_some(),
        "this is a plugin, which Terraform or OpenTofu starts\n  Put it in a provider mirror, as docs/how-to/terraform.md says."
    );
    let dir = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
    let path = dir.path().join("provider");
    let listener =
        UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;

    let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
    let certificate = identity.cert.der().clone();
    let encoded = BASE64_STANDARD_NO_PAD.encode(&certificate);
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config = ServerConfig::builder_with_provider(sluice_client::crypto())
        .with_protocol_versions(sluice_client::TLS_13)?;
    let mut config = config.with_no_client_auth().with_single_cert(vec![certificate], key.into())?;
    config.alpn_protocols = vec![b"h2".into()];
    let tls = TlsAcceptor::from(Arc::new(config));
    // Ctrl-C reaches this process too, and Terraform answers it by asking the provider to stop.
    let _interrupts = signal(SignalKind::interrupt())?;
    writeln!(std::io::stdout(), "1|6|unix|{}|grpc|{encoded}", path.display())?;

    let (provider, shutdown) = (Arc::new(Provider::default()), Arc::new(Notify::new()));
    loop {
        let (stream, _) = tokio::select! {
            accepted = listener.accept() => accepted?,
            () = shutdown.notified() => return Ok(()),
        };
        let (tls, provider, shutdown) = (tls.clone(), provider.clone(), shutdown.clone());
        let service = hyper::service::service_fn(move |request| {
            let (provider, shutdown) = (provider.clone(), shutdown.clone());
            async move { Ok::<_, Infallible>(route(&provider, &shutdown, request).await) }
        });
        tokio::spawn(async move {
            let stream = TokioIo::new(tls.accept(stream).await?);
            anyhow::Ok(http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await?)
        });
    }
}

async fn route(provider: &Provider, shutdown: &Notify, request: Request<Incoming>) -> Response<Body> {
    let method = request.uri().path().trim_start_matches("/tfplugin6.Provider/").to_owned();
    match method.as_str() {
        "GetProviderSchema" => unary(request, |Empty {}| async { Provider::schemas() }).await,
        "ValidateProviderConfig" | "ValidateDataResourceConfig" => {
            unary(request, |Empty {}| async { Empty {} }).await
        }
        "ValidateResourceConfig" => unary(request, |it| async { Provider::validate(it) }).await,
        "ConfigureProvider" => unary(request, |it| async { provider.configure(it) }).await,
        "UpgradeResourceState" => unary(request, |it| async { Provider::upgrade(it) }).await,
        "ReadResource" => unary(request, |it| provider.read(it)).await,
        "PlanResourceChange" => unary(request, |it| provider.plan(it)).await,
        "ApplyResourceChange" => unary(request, |it| provider.apply(it)).await,
        "ImportResourceState" => unary(request, |it| provider.import(it)).await,
        "ReadDataSource" => unary(request, |it| provider.read_data_source(it)).await,
        "StopProvider" => unary(request, |Empty {}| async { provider.stop() }).await,
        "/plugin.GRPCController/Shutdown" => {
            shutdown.notify_one();
            unary(request, |Empty {}| async { Empty {} }).await
        }
        _ => tonic::Status::unimplemented(method).into_http(),
    }
}

async fn unary<In, Out, Answer>(request: Request<Incoming>, handle: impl Fn(In) -> Answer) -> Response<Body>
where
    In: prost::Message + Default + 'static,
    Out: prost::Message + 'static,
    Answer: Future<Output = Out>,
{
    let service = tower::service_fn(|request: tonic::Request<In>| {
        let answer = handle(request.into_inner());
        async { Ok(tonic::Response::new(answer.await)) }
    });
    Grpc::new(ProstCodec::default()).unary(service, request).await
}
