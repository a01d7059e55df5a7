//! Addresses to listen on and to advertise. Nothing here asks a resolver.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::{Protocol, quoted};

const HOST_NAME_BYTES_MAX: usize = 253;

/// Reads `IP:PORT`, `[IPv6]:PORT` or `localhost:PORT`.
pub fn listen(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let address = match text.split_once(':') {
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => {
            port.parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port).into()).ok()
        }
        _ => text.parse().ok(),
    };
    address.ok_or_else(|| {
        format!(
            "{} is not an IP address with a port up to 65535, such as 127.0.0.1:9092, [::1]:9092 \
             or localhost:9092",
            quoted(text)
        )
    })
}

/// Refuses an address that other machines can reach, and names the `remedy`.
pub fn require_loopback(
    address: SocketAddr,
    protocol: Protocol,
    remedy: &str,
) -> Result<(), String> {
    if address.ip().to_canonical().is_loopback() {
        return Ok(());
    }
    let harm = if protocol == Protocol::Kafka { "read, write and delete" } else { "write to" };
    Err(format!(
        "{address} would let anyone on the network {harm} topics; {remedy} if that is what you want"
    ))
}

/// Reads the `HOST:PORT` that clients are sent to.
pub fn advertised(text: &str) -> Result<(String, u16), String> {
    let text = text.trim();
    let (host, port) = match text.parse::<SocketAddr>() {
        Ok(address) => Some((address.ip().to_string(), address.port())),
        Err(_) => text
            .split_once(':')
            .filter(|(host, _)| is_host_name(host))
            .and_then(|(host, port)| Some((host.to_owned(), port.parse().ok()?))),
    }
    .ok_or_else(|| {
        format!("{} is not a host and a port, such as gateway.local:9092", quoted(text))
    })?;
    if port == 0 || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_unspecified()) {
        return Err(format!(
            "clients cannot connect to {text}; give the address that they use, or leave the key out"
        ));
    }
    Ok((host, port))
}

fn is_host_name(host: &str) -> bool {
    // Resolvers read a name of only digits and dots, such as `0`, as an address.
    host.len() <= HOST_NAME_BYTES_MAX
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        && host.bytes().any(|byte| byte.is_ascii_alphabetic())
}
