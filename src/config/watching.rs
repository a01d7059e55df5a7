//! `[status]` and `[metrics]`: how the node is heard from afar.

use std::path::Path;
use std::time::Duration;

use super::document::{Problem, Value};
use super::{Config, Listener, Protocol, address, listener, quoted, topic};

const SITE_BYTES_MAX: usize = 255;

#[derive(Clone, Debug, PartialEq)]
pub struct StatusTopic {
    /// The key of each report. Without it none is written.
    pub site: Option<String>,
    pub topic: String,
    pub interval: Duration,
}

impl Default for StatusTopic {
    fn default() -> StatusTopic {
        StatusTopic { site: None, topic: "weirlog-status".into(), interval: Duration::from_mins(1) }
    }
}

impl StatusTopic {
    /// Whether reports are written to this topic.
    pub fn is_at(&self, topic: &str) -> bool {
        self.site.is_some() && self.topic == topic
    }
}

/// After the uplinks have been read.
pub(super) fn read_status(value: Value<'_>, config: &mut Config) -> Result<(), Problem> {
    let (table, status) = (value.table("status")?, &mut config.status);
    table.set("site", &mut status.site, |value| value.read(site).map(Some))?;
    table.set("topic", &mut status.topic, |value| {
        value.read(|name| topic::check_name(name).map(|()| name.into()).map_err(|e| e.to_string()))
    })?;
    table.set("interval", &mut status.interval, |value| {
        value.duration(Duration::from_secs(1)..=Duration::from_hours(24))
    })?;
    if status.site.is_some() {
        for uplink in config.uplinks.iter_mut().filter(|uplink| uplink.sends_status) {
            uplink.status_topic = Some(status.topic.clone());
        }
    } else if let Some(lone) = table.get("topic").or(table.get("interval")) {
        return Err(lone.problem("it needs site too, such as site = \"plant7\""));
    }
    Ok(())
}

fn site(text: &str) -> Result<String, String> {
    let name = text.trim();
    let is_fit = (1..=SITE_BYTES_MAX).contains(&name.len()) && !name.contains(char::is_control);
    is_fit.then(|| name.into()).ok_or_else(|| {
        format!("{} is not 1 to {SITE_BYTES_MAX} bytes of text on one line", quoted(text))
    })
}

/// It has the keys of a listener for HTTP. `--allow-anonymous` does not open it.
pub(super) fn read_metrics(value: Value<'_>, home: &Path) -> Result<Option<Listener>, Problem> {
    let table = value.table("metrics")?;
    let Some(place) = table.get("address") else {
        let others = ["tls_cert", "tls_key", "tls_client_ca", "sasl", "allow_anonymous"];
        let lone = others.into_iter().find_map(|key| table.get(key));
        return lone.map_or(Ok(None), |lone| Err(lone.problem("it needs address too")));
    };
    let address = place.read(address::listen)?;
    let mut metrics = Listener { protocol: Protocol::Http, ..Listener::on(address) };
    table.set("allow_anonymous", &mut metrics.allow_anonymous, Value::flag)?;
    listener::read_protection(&table, home, &mut metrics)?;
    if metrics.authenticates() || metrics.allow_anonymous || address.ip().is_loopback() {
        return Ok(Some(metrics));
    }
    Err(place.problem(
        "without a login, metrics are served only on loopback; set tls_cert and tls_key with \
         sasl or tls_client_ca, or allow_anonymous = true",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Overrides;

    fn load(text: &str) -> Result<Config, String> {
        let flags = Overrides { allow_anonymous: true, ..Overrides::default() };
        Config::parse(Path::new("/etc/w.toml"), text, &flags).map_err(|error| error.to_string())
    }

    #[test]
    fn metrics_are_closed_beyond_loopback_and_mistakes_are_named() {
        let (wide, tls) = ("[metrics]\naddress = '[::]:1'\n", "tls_cert = 'c'\ntls_key = 'k'\n");
        for (text, cause) in [
            (wide.into(), "only on loopback"),
            (format!("{wide}{tls}"), "only on loopback"),
            (format!("{wide}sasl = ['PLAIN']"), "in the clear"),
            (format!("{wide}{tls}sasl = ['SCRAM-SHA-256']"), "write sasl = [\"PLAIN\"]"),
            (format!("[metrics]\n{tls}"), "needs address"),
            ("[status]\ninterval = '5s'".into(), "needs site"),
            ("[status]\nsite = ' '".into(), "1 to 255 bytes"),
            ("[status]\nsite = 's'\ntopic = 'a b'".into(), "not ' '"),
            ("[[uplink]]\nPassword = secret".into(), "line 2"),
            ("[[uplink]]\nbootstrap = u:secret@a:1".into(), "line 2"),
        ] {
            let message = load(&text).unwrap_err();
            assert!(message.contains(cause) && !message.contains("secret"), "{message}");
        }
        for consent in ["sasl = 'plain'", "tls_client_ca = 'a'", "allow_anonymous = true"] {
            assert!(load(&format!("{wide}{tls}{consent}")).unwrap().metrics.is_some());
        }
    }

    #[test]
    fn an_uplink_takes_the_status_first_unless_it_is_told_not_to() {
        let uplink = "[[uplink]]\nbootstrap = 'a:1'\ntopics = 't'\npriority = 't'\n";
        let of = |text: String| load(&text).unwrap().uplinks.remove(0);
        let told = of(format!("[status]\nsite = 's'\n{uplink}"));
        assert!(told.forwards("weirlog-status") && told.rank("weirlog-status") < told.rank("t"));
        assert!(!of(uplink.into()).forwards("weirlog-status"));
        assert!(
            !of(format!("status.site = 's'\n{uplink}status = false")).forwards("weirlog-status")
        );
    }
}
