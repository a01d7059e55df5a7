//! The flags for TLS and for logging in. A password is never an argument, which every user can see.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};

use crate::client::{Login, Security, Tls, TlsOptions};
use crate::config::Mechanism;

const PASSWORD_VARIABLE: &str = "WEIRLOG_PASSWORD";

#[derive(Clone, Default, clap::Args)]
pub struct Credentials {
    /// Use TLS, and trust the system's root certificates
    #[arg(long, help_heading = HEADING)]
    tls: bool,
    /// Use TLS, and trust only the certificates in this PEM file
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    tls_ca: Option<PathBuf>,
    /// Use TLS, and show this client certificate
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    tls_cert: Option<PathBuf>,
    /// Its key [default: the certificate's file]
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = HEADING)]
    tls_key: Option<PathBuf>,
    /// Log in as this user
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    user: Option<String>,
    /// Read the password from this file [default: $WEIRLOG_PASSWORD, else a prompt]
    #[arg(long, value_name = "FILE", requires = "user", help_heading = HEADING)]
    password_file: Option<PathBuf>,
    /// PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512 [default: SCRAM-SHA-512]
    #[arg(long, value_name = "MECHANISM", requires = "user", value_parser = mechanism, help_heading = HEADING)]
    sasl: Option<Mechanism>,
    /// So that the user is asked once.
    #[arg(skip)]
    loaded: OnceLock<Security>,
}

const HEADING: &str = "TLS and login";

fn mechanism(text: &str) -> Result<Mechanism, String> {
    let text = text.trim().replace('_', "-");
    let found = Mechanism::ALL.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
    found.map(|&(_, it)| it).ok_or("expected PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512".into())
}

impl From<Security> for Credentials {
    fn from(security: Security) -> Credentials {
        Credentials { loaded: security.into(), ..Credentials::default() }
    }
}

impl Credentials {
    /// The first call reads the files, and may ask for the password.
    pub fn load(&self) -> Result<&Security> {
        if let Some(loaded) = self.loaded.get() {
            return Ok(loaded);
        }
        let options = TlsOptions {
            authorities: self.tls_ca.as_deref(),
            identity: self
                .tls_cert
                .as_deref()
                .map(|it| (it, self.tls_key.as_deref().unwrap_or(it))),
            cipher: None,
        };
        let wants_tls = self.tls || options.authorities.is_some() || options.identity.is_some();
        let tls = wants_tls.then(|| Tls::load(&options)).transpose()?;
        let log_in = |user: &String| {
            let password = password(self.password_file.as_deref(), || prompt("Password: "))?;
            let mechanism = self.sasl.unwrap_or(Mechanism::ScramSha512);
            anyhow::Ok(Arc::new(Login { mechanism, user: user.clone(), password }))
        };
        let login = self.user.as_ref().map(log_in).transpose()?;
        Ok(self.loaded.get_or_init(|| Security { tls, login }))
    }
}

/// From the file, else from the environment, else by asking.
pub fn password(file: Option<&Path>, ask: impl FnOnce() -> Result<String>) -> Result<String> {
    let clean = Login::password_in;
    match (file, std::env::var_os(PASSWORD_VARIABLE)) {
        (Some(file), _) => Login::read_password(file),
        (None, Some(text)) => (text.to_str().ok_or(anyhow!("it is not UTF-8")).and_then(clean))
            .with_context(|| format!("cannot use ${PASSWORD_VARIABLE}")),
        (None, None) => clean(&ask()?).context("cannot use that password"),
    }
}

pub fn prompt(words: &str) -> Result<String> {
    ensure!(
        io::stderr().is_terminal(),
        "there is no terminal to ask for the password on: pass --password-file, or set \
         ${PASSWORD_VARIABLE}"
    );
    rpassword::prompt_password(words).context("cannot read the password")
}
