//! Connects to the D-Bus system bus, and reads properties on it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use zbus::{Connection, OwnedVariant};

/// `timeout` is for connecting, and for each call.
pub async fn connect(root: &Path, service: &str, timeout: Duration) -> Result<Connection> {
    let socket = root.join("run/dbus/system_bus_socket");
    let connect = async {
        let stream = tokio::net::UnixStream::connect(&socket).await?.into_std()?;
        anyhow::Ok(zbus::connection::Builder::unix_stream(stream).method_timeout(timeout).build().await?)
    };
    let connection = tokio::time::timeout(timeout, connect).await.map_err(Into::into).flatten();
    connection.with_context(|| format!("cannot reach {service} at {}", socket.display()))
}

/// `interface` is the part after the service's name.
pub async fn property<T: TryFrom<OwnedVariant>>(
    bus: &Connection,
    service: &str,
    object: &str,
    interface: &str,
    name: &str,
) -> Result<T> {
    let (properties, which) =
        (Some("org.freedesktop.DBus.Properties"), (format!("{service}.{interface}"), name));
    let reply = bus.call_method(Some(service), object, properties, "Get", &which).await?;
    T::try_from(reply.body().deserialize::<OwnedVariant>()?)
        .map_err(|_| anyhow!("{name} of {service} has an unknown type"))
}
