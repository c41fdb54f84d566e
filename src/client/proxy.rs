//! Chooses the HTTP proxy for a URL. TLS passes through a proxy untouched, so mTLS holds from end to end.

use anyhow::{Result, anyhow};
use hyper_util::client::proxy::matcher::Matcher;
use sluice_os::proxy::ProxySettings;
use url::Url;

/// As in Go, and so in OpenShift, the loopback is never proxied.
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

pub fn for_url(settings: &ProxySettings, url: &Url) -> Result<Option<reqwest::Proxy>> {
    let address = if url.scheme() == "http" { &settings.http } else { &settings.https };
    let exceptions = format!("{LOOPBACK},{}", settings.exceptions_for(url.port_or_known_default()));
    let matcher = Matcher::builder().all("http://proxy").no(exceptions).build();
    if address.is_empty()
        || settings.exceptions.trim() == "*"
        || matcher.intercept(&url.as_str().parse()?).is_none()
    {
        return Ok(None);
    }
    // The library's own error would quote the address, and any password in it.
    let unusable = |_| {
        anyhow!("the proxy's address is not a URL\n  Write HTTPS_PROXY as http://proxy.example.com:3128.")
    };
    reqwest::Proxy::all(address).map(Some).map_err(unusable)
}

#[test]
fn exceptions_are_read_as_a_cluster_writes_them() {
    let text = "HTTPS_PROXY=\"http://a:b@proxy.test:3128\"\r\nNO_PROXY=.svc, *.example.com,192.0.2.0/24,hub.test:7443\n";
    let settings = ProxySettings::parse(text);
    let is_proxied =
        |host: &str| for_url(&settings, &format!("https://{host}").parse().unwrap()).unwrap().is_some();
    let direct = ["a.svc", "a.example.com", "192.0.2.9:7443", "hub.test:7443", "localhost", "[::1]"];
    assert_eq!(direct.map(is_proxied), [false; 6]);
    assert_eq!(["example.org", "198.51.100.1", "hub.test:443"].map(is_proxied), [true; 3]);
}
