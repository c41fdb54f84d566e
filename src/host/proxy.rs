//! Runs an HTTP proxy on the loopback for podman, which can neither report the bytes that it downloads nor limit
//! their rate. TLS passes through untouched, and the cluster's own proxy is used wherever podman would use it.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_util::client::proxy::matcher::Matcher;
use sluice_os::proxy::ProxySettings;
use socket2::{Domain, SockRef, Socket, Type};
use url::Url;

const MAX_HEAD: u64 = 64 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const STAGGER: Duration = Duration::from_millis(300);
/// With one last attempt, this stays within the minute that podman gives a proxy to connect.
const PATIENCE: Duration = Duration::from_secs(35);
/// podman would wait for ever on a link that has gone silent. When the connection ends, it asks for the rest.
const SILENCE: Duration = Duration::from_mins(2);

/// Returns the address of the proxy for this URL, and the line that authorises with it.
fn next_hop(settings: &ProxySettings, url: &Url) -> Result<Option<(String, String)>> {
    let matcher = Matcher::builder().http(&settings.http).https(&settings.https);
    let matcher = matcher.no(settings.exceptions_for(url.port_or_known_default())).build();
    let Some(proxy) = matcher.intercept(&url.as_str().parse()?) else { return Ok(None) };
    let address =
        format!("{}:{}", proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(80));
    let login = proxy.basic_auth().map(|it| it.to_str()).transpose()?;
    Ok(Some((address, login.map(|it| format!("Proxy-Authorization: {it}\r\n")).unwrap_or_default())))
}

struct Shared {
    upstream: ProxySettings,
    /// Other processes on the node can reach the port, and must not borrow the cluster's proxy through it.
    password: String,
    bytes_per_second: Option<u64>,
    received: AtomicU64,
    /// The rate allows no more bytes until this moment.
    free_at: Mutex<Instant>,
    /// These addresses have answered before.
    reached: Mutex<BTreeSet<String>>,
    failure: Mutex<Option<String>>,
}

pub struct LocalProxy {
    listener: TcpListener,
    shared: Arc<Shared>,
}

impl LocalProxy {
    pub fn start(upstream: ProxySettings, bytes_per_second: Option<u64>) -> Result<Self> {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on the loopback")?;
        let shared = Arc::new(Shared {
            upstream,
            password: sluice_os::secret::new()?,
            bytes_per_second,
            received: AtomicU64::default(),
            free_at: Instant::now().into(),
            reached: Mutex::default(),
            failure: Mutex::default(),
        });
        let (accepting, serving) = (listener.try_clone()?, shared.clone());
        std::thread::spawn(move || {
            for client in accepting.incoming().map_while(Result::ok) {
                let shared = serving.clone();
                std::thread::spawn(move || {
                    shared
                        .serve(&client)
                        .unwrap_or_else(|error| tracing::debug!("a download ended: {error:#}"));
                });
            }
        });
        Ok(Self { listener, shared })
    }

    /// Returns the settings that make a program use this proxy.
    pub fn settings(&self) -> Result<ProxySettings> {
        let url = format!("http://sluice:{}@{}", self.shared.password, self.listener.local_addr()?);
        Ok(ProxySettings { http: url.clone(), https: url, exceptions: String::new() })
    }

    pub fn received(&self) -> u64 {
        self.shared.received.load(Ordering::Relaxed)
    }

    /// Says why a server was last out of reach, which the client only sees as a bad gateway.
    pub fn last_failure(&self) -> Option<String> {
        self.shared.failure.lock().ok()?.clone()
    }
}

impl Drop for LocalProxy {
    fn drop(&mut self) {
        // This ends the thread that accepts connections.
        SockRef::from(&self.listener).shutdown(Shutdown::Both).ok();
    }
}

fn open(address: SocketAddr, bytes_per_second: Option<u64>) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // The kernel would otherwise take in megabytes at the link's own speed.
    if let Some(rate) = bytes_per_second {
        socket.set_recv_buffer_size((rate / 2).clamp(16 << 10, 16 << 20) as usize)?;
    }
    socket.connect_timeout(&address.into(), CONNECT_TIMEOUT)?;
    socket.set_read_timeout(Some(SILENCE))?;
    Ok(socket.into())
}

impl Shared {
    fn serve(&self, mut client: &TcpStream) -> Result<()> {
        client.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        let (mut reader, mut head) = (BufReader::new(client), Vec::new());
        while !head.ends_with(b"\r\n\r\n") {
            let room = MAX_HEAD - head.len() as u64;
            ensure!((&mut reader).take(room).read_until(b'\n', &mut head)? > 0, "the request is incomplete");
        }
        client.set_read_timeout(None)?;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(&head)?;
        let (method, target) = request.method.zip(request.path).context("the request has no target")?;
        let (logins, headers): (Vec<&httparse::Header>, Vec<_>) =
            request.headers.iter().partition(|it| it.name.eq_ignore_ascii_case("proxy-authorization"));
        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("sluice:{}", self.password)));
        ensure!(logins.iter().any(|it| it.value == login.as_bytes()), "the client has no password");

        let is_tunnel = method == "CONNECT";
        let url = Url::parse(&if is_tunnel { format!("https://{target}") } else { target.into() })?;
        let origin =
            format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(80));
        let hop = next_hop(&self.upstream, &url)?;
        let address = hop.as_ref().map_or(&origin, |(address, _)| address);
        let mut server = match self.connect_patiently(address) {
            Ok(server) => server,
            Err(error) => {
                let failure = format!("cannot connect to {address}: {error}").to_lowercase();
                *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(failure.clone());
                client.write_all(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")?;
                bail!(failure);
            }
        };
        if is_tunnel && hop.is_none() {
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        } else {
            let target = if hop.is_some() { target } else { &url[url::Position::BeforePath..] };
            let mut head =
                format!("{method} {target} HTTP/1.1\r\n{}", hop.unwrap_or_default().1).into_bytes();
            for header in headers {
                head.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
            // The client would send its next request on this connection, even if that was for another server.
            head.extend(if is_tunnel { &b"\r\n"[..] } else { b"Connection: close\r\n\r\n" });
            server.write_all(&head)?;
        }
        std::thread::scope(|scope| {
            scope.spawn(|| (io::copy(&mut reader, &mut &server), server.shutdown(Shutdown::Both)));
            let passed = self.pass_down(&server, client);
            client.shutdown(Shutdown::Both).ok();
            Ok(passed?)
        })
    }

    /// podman asks only once for the rest of a layer, so a short outage is waited out here.
    fn connect_patiently(&self, address: &str) -> io::Result<TcpStream> {
        let reached = || self.reached.lock().unwrap_or_else(PoisonError::into_inner);
        let started = Instant::now();
        loop {
            match self.connect(address) {
                Ok(server) => {
                    reached().insert(address.into());
                    return Ok(server);
                }
                Err(error) if started.elapsed() > PATIENCE || !reached().contains(address) => {
                    return Err(error);
                }
                Err(_) => std::thread::sleep(Duration::from_millis(500)),
            }
        }
    }

    /// Addresses are tried a moment apart, as podman does, since one family may be dropped without a word.
    fn connect(&self, address: &str) -> io::Result<TcpStream> {
        let (opened, results) = mpsc::channel();
        let mut last = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in address.to_socket_addrs()? {
            let (opened, rate) = (opened.clone(), self.bytes_per_second);
            std::thread::spawn(move || opened.send(open(address, rate)).is_ok());
            last = results.recv_timeout(STAGGER).unwrap_or(last);
            if last.is_ok() {
                return last;
            }
        }
        drop(opened);
        while last.is_err()
            && let Ok(result) = results.recv()
        {
            last = result;
        }
        last
    }

    fn pass_down(&self, mut server: &TcpStream, mut client: &TcpStream) -> io::Result<()> {
        // Small pieces give each connection its turn before a TLS handshake can time out.
        let mut piece =
            vec![0; self.bytes_per_second.map_or(64 << 10, |rate| (rate / 20).min(64 << 10)) as usize];
        while let count @ 1.. = server.read(&mut piece)? {
            if let Some(rate) = self.bytes_per_second {
                let mut free_at = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
                // A little time that went unused is made up for, so that a late wake-up does not lower the rate.
                let earliest = Instant::now() - Duration::from_millis(50);
                *free_at = earliest.max(*free_at) + Duration::from_secs_f64(count as f64 / rate as f64);
                let pause = free_at.saturating_duration_since(Instant::now());
                drop(free_at);
                std::thread::sleep(pause);
            }
            self.received.fetch_add(count as u64, Ordering::Relaxed);
            client.write_all(&piece[..count])?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a request through the proxy to a server that answers with the head that it got.
    fn exchange(exceptions: &str, request: &str, has_password: bool) -> String {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = server.local_addr().unwrap().to_string();
        std::thread::spawn(move || {
            let mut peer = server.accept().unwrap().0;
            let lines = BufReader::new(&peer).lines().map(Result::unwrap).take_while(|it| !it.is_empty());
            let head = Vec::from_iter(lines).join("|");
            peer.write_all(head.as_bytes()).unwrap();
        });
        let (url, exceptions) =
            (format!("http://me:a%40b@{address}"), exceptions.replace("SERVER", &address));
        let proxy =
            LocalProxy::start(ProxySettings { http: url.clone(), https: url, exceptions }, None).unwrap();
        let password = if has_password { &proxy.shared.password } else { "guess" };
        let login = BASE64_STANDARD.encode(format!("sluice:{password}"));
        let mut client = TcpStream::connect(proxy.listener.local_addr().unwrap()).unwrap();
        let text = format!("{request} HTTP/1.1\r\nProxy-Authorization: Basic {login}\r\n\r\n");
        let tunnelled = if request == "CONNECT SERVER" { "hello\r\n\r\n" } else { "" };
        client.write_all((text + tunnelled).replace("SERVER", &address).as_bytes()).unwrap();
        io::read_to_string(client).unwrap_or_default()
    }

    #[test]
    fn a_server_that_has_answered_before_is_waited_for() {
        let direct = ProxySettings { http: String::new(), https: String::new(), exceptions: String::new() };
        let (proxy, server) = (
            LocalProxy::start(direct, None).unwrap(),
            Socket::new(Domain::IPV4, Type::STREAM, None).unwrap(),
        );
        server.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let address = server.local_addr().unwrap().as_socket().unwrap().to_string();
        proxy.shared.connect_patiently(&address).unwrap_err();
        proxy.shared.reached.lock().unwrap().insert(address.clone());
        std::thread::scope(|scope| {
            scope.spawn(|| (std::thread::sleep(Duration::from_millis(100)), server.listen(1)));
            proxy.shared.connect_patiently(&address).unwrap();
        });
    }

    #[test]
    fn requests_go_on_to_the_clusters_proxy_with_its_login_and_to_an_exception_with_none() {
        let login = "Proxy-Authorization: Basic bWU6YUBi";
        for (exceptions, request, seen) in [
            ("", "CONNECT r.invalid:443", format!("CONNECT r.invalid:443 HTTP/1.1|{login}")),
            (
                ".x",
                "GET http://r.invalid/v2/",
                format!("GET http://r.invalid/v2/ HTTP/1.1|{login}|Connection: close"),
            ),
            ("a, SERVER", "GET http://SERVER/v2/?n=1", "GET /v2/?n=1 HTTP/1.1|Connection: close".into()),
            ("127.0.0.0/8", "CONNECT SERVER", "HTTP/1.1 200 OK\r\n\r\nhello".into()),
        ] {
            assert_eq!(exchange(exceptions, request, true), seen);
            assert_eq!(exchange(exceptions, request, false), "");
        }
    }
}
