//! The proxy stands between the command and the real API server, so that a test can count requests or act between two.

use std::sync::{Arc, mpsc};

use axum::body::Bytes;
use axum::http::{Method, Request, StatusCode, request::Parts};
use serde_json::json;

use crate::management::Management;

/// Starts a proxy and writes `proxy.kubeconfig` for it. `before` sees each request first, and returns false to have its
/// answer lost.
pub fn start(management: &Management, before: impl Fn(&Method) -> bool + Send + Sync + 'static) -> Proxy {
    let (this, before) = (management.clone(), Arc::new(before));
    let (sender, address) = mpsc::channel();
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let serve = async move |client: kube::Client| {
        let forward = move |mut parts: Parts, body: Bytes| async move {
            let is_answered = before(&parts.method);
            parts.headers.remove("host");
            let response = client.send(Request::from_parts(parts, body.to_vec().into())).await.unwrap();
            let (status, body) = (response.status(), response.into_body().collect_bytes().await.unwrap());
            if is_answered { (status, body) } else { (StatusCode::BAD_GATEWAY, Bytes::new()) }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        sender.send(listener.local_addr().unwrap()).unwrap();
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(forward)).into_future());
        stopped.await.ok();
    };
    std::thread::spawn(move || this.with_client(serve));
    let config = json!({
        "current-context": "proxy",
        "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "namespace": management.namespace}}],
        "clusters": [{"name": "proxy", "cluster": {"server": format!("http://{}", address.recv().unwrap())}}],
    });
    management.write("proxy.kubeconfig", &config.to_string());
    Proxy { _stop: stop }
}

/// The proxy stops when this is dropped.
pub struct Proxy {
    _stop: tokio::sync::oneshot::Sender<()>,
}
