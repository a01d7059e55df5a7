//! TLS, users, ACLs and quotas as an operator meets them.

mod commands;
mod connections;
mod endpoint;
mod secrets;

use std::fs;
use std::io::{Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::common::{Broker, Files};

/// The listeners, by their place in the config.
#[derive(Clone, Copy)]
enum Door {
    Open,
    Sasl,
    Mutual,
}

/// A broker with each kind of listener, and a directory of files in which commands run.
struct Site {
    broker: Broker,
    files: Files,
    ports: Vec<String>,
    /// Of user `ann`, in the file `password`.
    password: String,
}

impl Site {
    /// `more` goes at the top of the config file.
    fn start(more: &str) -> Site {
        let (files, password) = (Files::new(), format!("{} é,=", uuid::Uuid::new_v4()));
        files.issue("broker", 3000);
        files.issue("pump", 3000);
        files.write("password", &password);
        let [cert, key, ca] = ["broker.pem", "broker.key", "ca.pem"].map(|name| files.path(name));
        let open = "[[listener]]\naddress = \"127.0.0.1:0\"\n";
        let tls = format!("{open}tls_cert = {cert:?}\ntls_key = {key:?}\n");
        let sasl = r#"sasl = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]"#;
        let config = format!("{more}\n{open}{tls}{sasl}\n{tls}tls_client_ca = {ca:?}\n");
        let broker = Broker::builder().shards(1).config(config).own_listeners().start();
        let port = |address: &Value| address.as_str().unwrap().rsplit(':').next().unwrap().into();
        let ports = broker.status()["listeners"].as_array().unwrap().iter().map(port).collect();
        let site = Site { broker, files, ports, password };
        site.admin("user add ann --password-file password").unwrap();
        site
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
        command.args(words.split(' ')).current_dir(&self.files.dir).env_remove("WEIRLOG_PASSWORD");
        command
    }

    fn admin_command(&self, words: &str) -> Command {
        let mut command = self.command(words);
        command.arg("--socket").arg(self.broker.admin_socket());
        command
    }

    fn admin(&self, words: &str) -> Result<String, String> {
        outcome(&mut self.admin_command(words), "")
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.admin(&format!("{words} --json")).unwrap()).unwrap()
    }

    fn client(&self, door: Door, words: &str) -> Command {
        self.command(&format!("{words} -b localhost:{}", self.ports[door as usize]))
    }

    fn as_ann(&self, words: &str) -> Command {
        self.client(
            Door::Sasl,
            &format!("{words} --tls-ca ca.pem --user ann --password-file password"),
        )
    }
}

/// Its stdout or, if it fails, its stderr.
fn outcome(command: &mut Command, input: &str) -> Result<String, String> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_bytes()).unwrap();
    file.rewind().unwrap();
    let output = command.stdin(file).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[track_caller]
fn assert_fails(outcome: Result<String, String>, cause: &str) {
    let message = outcome.unwrap_err();
    assert!(message.contains(cause), "{message}");
}
