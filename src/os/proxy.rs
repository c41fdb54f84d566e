//! Reads the HTTP proxy settings of a process, or of a cluster's node.

use std::env;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::document;

/// These are the values of `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`. They can hold a password, so the type has no `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ProxySettings {
    pub http: String,
    pub https: String,
    pub exceptions: String,
}

impl ProxySettings {
    pub fn of_process() -> Self {
        Self::parse("")
    }

    /// The Machine Config Operator writes the cluster's settings to each node.
    pub fn of_node(root: &Path) -> Result<Self> {
        Ok(Self::parse(&document::read_if_present(&root.join("etc/mco/proxy.env"))?.unwrap_or_default()))
    }

    /// This process's own settings stand in for those that the text lacks.
    pub fn parse(text: &str) -> Self {
        let setting = |name: &str| {
            let in_file = text.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix('='));
            let in_file = in_file.map(|value| value.trim().trim_matches('"').to_owned());
            in_file.or(env::var(name).or(env::var(name.to_lowercase())).ok()).unwrap_or_default()
        };
        let [http, https, exceptions] = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"].map(setting);
        Self { http, https, exceptions }
    }

    /// A proxy that is itself reached by TLS or by SOCKS cannot be forwarded to.
    pub fn is_plain(&self) -> bool {
        [&self.http, &self.https].iter().all(|it| it.starts_with("http://") || !it.contains("://"))
    }

    pub fn variables(&self) -> [(&str, &str); 6] {
        let Self { http, https, exceptions } = self;
        [
            ("HTTP_PROXY", http),
            ("http_proxy", http),
            ("HTTPS_PROXY", https),
            ("https_proxy", https),
            ("NO_PROXY", exceptions),
            ("no_proxy", exceptions),
        ]
    }

    /// Gives the exceptions that bear on a port, without the `host:port` and `*.domain` forms, which only Go reads.
    pub fn exceptions_for(&self, port: Option<u16>) -> String {
        let port = format!(":{}", port.unwrap_or_default());
        let exceptions =
            self.exceptions.split(',').map(|it| it.trim().trim_end_matches(&port).replace("*.", "."));
        Vec::from_iter(exceptions).join(",")
    }
}
