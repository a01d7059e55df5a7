//! What must not show, and who must not see.

use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;

use super::*;
use crate::common::{batch, text, wait_for_some};
use crate::metrics::{CONFIG, Endpoint};

fn tree(path: &Path) -> Vec<PathBuf> {
    let inside = fs::read_dir(path).into_iter().flatten().flat_map(|it| tree(&it.unwrap().path()));
    inside.chain([path.into()]).collect()
}

#[test]
fn no_password_or_key_shows_anywhere() {
    let mut site = Site::start(&format!("[security]\nsuper_users = [\"ann\"]\n{CONFIG}"));
    let secret = site.password[..36].to_owned();
    let key = fs::read_to_string(site.files.path("broker.key")).unwrap();
    outcome(&mut site.as_ann("produce t --sasl PLAIN"), "1\n").unwrap();
    let mut shown = Vec::new();
    // A password that is nearly right, and one that is typed for the name.
    for user in ["ann", &secret] {
        let mut login = site
            .client(Door::Sasl, &format!("topic list --tls-ca ca.pem --sasl PLAIN --user {user}"));
        outcome(login.env("WEIRLOG_PASSWORD", &secret), "").unwrap_err();
    }
    site.files.write("broker.key", key.replace("END PRIVATE", "END"));
    shown.push(site.admin("reload").unwrap_err());

    let resource =
        DescribeConfigsResource::default().with_resource_type(4).with_resource_name(text("1"));
    let request = DescribeConfigsRequest::default()
        .with_resources(vec![resource.with_configuration_keys(None)]);
    let settings = site.broker.connect().call(4, &request);
    assert!(!settings.results[0].configs.is_empty());
    shown.extend([format!("{settings:?}"), Endpoint::of(&site.broker).get("/metrics").1]);
    for words in ["status", "status --json", "config show", "user list", "user list --json"] {
        shown.push(site.admin(words).unwrap());
    }
    site.broker.stop();
    shown.push(site.broker.stderr());
    assert!(site.broker.stderr().contains("the password of user \"ann\" is wrong"));
    for text in &shown {
        for hidden in [&secret, key.lines().nth(2).unwrap(), "stored_key", "salt"] {
            assert!(!text.contains(hidden), "{hidden} is in {text}");
        }
    }
    for file in tree(site.broker.data_dir()).iter().filter(|path| path.is_file()) {
        let found = memchr::memmem::find(&fs::read(file).unwrap(), secret.as_bytes());
        assert_eq!(found, None, "{file:?}");
    }
}

#[test]
fn only_a_verifier_crosses_the_admin_socket() {
    let (dir, password) = (tempfile::tempdir().unwrap(), uuid::Uuid::new_v4().to_string());
    let listener = UnixListener::bind(dir.path().join("socket")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    command.args(["user", "add", "ann", "--socket", "socket"]).current_dir(&dir);
    let mut child =
        command.env("WEIRLOG_PASSWORD", &password).stderr(Stdio::null()).spawn().unwrap();
    let request = BufReader::new(listener.accept().unwrap().0).lines().next().unwrap().unwrap();
    child.wait().unwrap();
    let as_numbers = serde_json::to_string(password.as_bytes()).unwrap();
    assert!(request.contains("stored_key"), "{request}");
    assert!(!request.contains(&password) && !request.contains(&as_numbers), "{request}");
}

#[test]
fn data_is_closed_to_others_whatever_the_umask() {
    let lax = ["sh", "-c", "umask 0 && exec \"$@\"", "sh"];
    let mut broker = Broker::builder().wrapper(lax).start();
    let mut connection = broker.connect();
    let topic = connection.create_topic("t", 1, &[]);
    connection.produce(&topic, 0, batch(&["a"]));
    broker.restart();
    let all = tree(broker.data_dir());
    assert!(all.iter().any(|path| path.extension().is_some_and(|it| it == "log")), "{all:?}");
    for (path, found) in all.iter().filter_map(|path| Some((path, path.metadata().ok()?))) {
        let closed = if found.is_file() { 0o077 } else { 0o007 };
        assert_eq!(found.permissions().mode() & closed, 0, "{path:?}");
    }
}

#[test]
fn the_brokers_group_may_not_even_list_users_acls_or_quotas() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can act as another user");
    }
    let broker = Broker::start();
    let (data, binary) = (broker.data_dir(), broker.data_dir().with_file_name("weirlog"));
    fs::copy(env!("CARGO_BIN_EXE_weirlog"), &binary).unwrap();
    fs::set_permissions(data.parent().unwrap(), PermissionsExt::from_mode(0o750)).unwrap();
    for words in ["user list", "acl list", "quota list", "user add ann", "quota remove --user ann"]
    {
        let mut command = Command::new(&binary);
        command.args(words.split(' ')).arg("--socket").arg(broker.admin_socket());
        command.env("WEIRLOG_PASSWORD", "unused").uid(65_534);
        // Another test's child may hold the copy open for a moment.
        let said = String::from_utf8(wait_for_some(|| command.output().ok()).stderr).unwrap();
        assert!(said.contains("only root and the broker's own user"), "{words}: {said}");
    }
}
