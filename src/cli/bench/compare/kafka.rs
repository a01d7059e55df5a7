//! Getting, configuring and starting Apache Kafka.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::host::Process;
use crate::cli::note;
use crate::record::crc32c;

const POM: &str = include_str!("../../../../assets/kafka-pom.xml");
const CLUSTER_ID: &str = "d2VpcmxvZy1wZWVyLTAwMQ";
/// What `kafka-server-start.sh` passes.
const JVM_FLAGS: [&str; 6] = [
    "-Xms1G",
    "-Xmx1G",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:MaxInlineLevel=15",
];

pub struct Kafka {
    java: PathBuf,
    /// None where only the `java` on the path is known.
    pub java_version: Option<u32>,
    libs: PathBuf,
}

impl Kafka {
    /// Finds the newest JDK, and has Maven fetch Kafka unless `cache` holds it.
    pub fn fetch(cache: Option<&Path>) -> Result<Kafka> {
        let cache = cache.map(PathBuf::from).or_else(default_cache).context("pass --cache-dir")?;
        let cache = std::path::absolute(cache)?;
        let libs = cache.join(format!("kafka-{:08x}", crc32c(POM.as_bytes())));
        if !libs.is_dir() {
            note(format_args!("Fetching Apache Kafka with Maven into {}", libs.display()));
            let staging = fs::create_dir_all(&cache)
                .and_then(|()| tempfile::tempdir_in(&cache))
                .with_context(|| format!("cannot write to {}", cache.display()))?;
            fs::write(staging.path().join("pom.xml"), POM)?;
            let mut maven = Command::new("mvn");
            maven.args(["-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=libs"]);
            maven.current_dir(&staging);
            Process::complete(maven, &staging.path().join("log"))
                .context("cannot fetch Kafka with Maven")?;
            fs::rename(staging.path().join("libs"), &libs)?;
        }
        let (java_version, home) = newest_jdk().unzip();
        let java = home.map_or("java".into(), |home| home.join("bin/java"));
        Ok(Kafka { java, java_version, libs })
    }

    /// Makes `dir/data` for the settings in `dir/server.properties`.
    pub fn format(&self, dir: &Path) -> Result<()> {
        let mut command = self.java(dir);
        command.args(["kafka.tools.StorageTool", "format", "--standalone", "-t", CLUSTER_ID]);
        command.args(["-c", "server.properties"]);
        Process::complete(command, &dir.join("log")).context("cannot format Kafka's storage")
    }

    pub fn server(&self, dir: &Path) -> Command {
        let mut command = self.java(dir);
        command.args(JVM_FLAGS).args(["kafka.Kafka", "server.properties"]);
        command
    }

    /// One of its command-line tools, by the name of its class.
    pub fn tool(&self, class: &str) -> Command {
        let mut command = self.java(&self.libs);
        command.args(["-Xmx512M", &format!("org.apache.kafka.tools.{class}")]);
        command
    }

    fn java(&self, dir: &Path) -> Command {
        let mut command = Command::new(&self.java);
        command.current_dir(dir).arg("-cp").arg(self.libs.join("*"));
        command
    }
}

/// Kafka's defaults for one node, but that deleted topics free their space at once.
pub fn properties(port: u16, controller_port: u16, syncing: bool, pausable: bool) -> String {
    let mut text = format!(
        "process.roles=broker,controller\n\
         node.id=1\n\
         log.dirs=data\n\
         listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}\n\
         controller.listener.names=CONTROLLER\n\
         controller.quorum.bootstrap.servers=127.0.0.1:{controller_port}\n\
         offsets.topic.replication.factor=1\n\
         transaction.state.log.replication.factor=1\n\
         transaction.state.log.min.isr=1\n\
         log.segment.delete.delay.ms=100\n\
         log.initial.task.delay.ms=100\n"
    );
    if syncing {
        text += "log.flush.interval.messages=1\n";
    }
    if pausable {
        // Otherwise its controller fences it for the heartbeats missed while another broker ran.
        text += "broker.session.timeout.ms=86400000\n";
    }
    text
}

fn default_cache() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    Some(named.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("weirlog"))
}

/// The major version and the home of the newest JDK in `JAVA_HOME` or `/usr/lib/jvm`.
fn newest_jdk() -> Option<(u32, PathBuf)> {
    let installed = fs::read_dir("/usr/lib/jvm").into_iter().flatten().flatten();
    let homes =
        installed.map(|entry| entry.path()).chain(env::var_os("JAVA_HOME").map(PathBuf::from));
    let with_version = |home: PathBuf| {
        let release = fs::read_to_string(home.join("release")).ok()?;
        let version = release.lines().find_map(|line| line.strip_prefix("JAVA_VERSION=\""))?;
        let major = version.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        home.join("bin/java").is_file().then_some((major, home))
    };
    homes.filter_map(with_version).max()
}
