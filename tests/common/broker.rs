//! Runs `weirlog serve` on a loopback port and a temporary directory.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, mpsc};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use super::{Connection, PATIENCE, wait_for_some};

const BINARY: &str = env!("CARGO_BIN_EXE_weirlog");
const READY: &str = "weirlog is ready on ";

#[derive(Clone, Default)]
pub struct Builder {
    shards: Option<usize>,
    config: Option<String>,
    wrapper: Vec<OsString>,
    data_dir: Option<PathBuf>,
    flags: Vec<OsString>,
    own_listeners: bool,
    own_dirs: bool,
}

impl Builder {
    pub fn shards(mut self, shards: usize) -> Builder {
        self.shards = Some(shards);
        self
    }

    /// The text of the config file.
    pub fn config(mut self, text: impl Into<String>) -> Builder {
        self.config = Some(text.into());
        self
    }

    /// A command that runs the broker, such as `["strace", "-f", "-o", "FILE"]`.
    pub fn wrapper(mut self, command: impl IntoIterator<Item = impl Into<OsString>>) -> Builder {
        self.wrapper = command.into_iter().map(Into::into).collect();
        self
    }

    /// A directory of the caller's, which is not removed afterwards.
    pub fn data_dir(mut self, path: impl Into<PathBuf>) -> Builder {
        self.data_dir = Some(path.into());
        self
    }

    /// More flags for `serve`.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl Into<OsString>>) -> Builder {
        self.flags = flags.into_iter().map(Into::into).collect();
        self
    }

    /// Leaves the listeners to the config file.
    pub fn own_listeners(mut self) -> Builder {
        self.own_listeners = true;
        self
    }

    /// Leaves the data directories to the config file or the flags, and keeps the admin socket off them.
    pub fn own_dirs(mut self) -> Builder {
        self.own_dirs = true;
        self
    }

    /// Returns once the broker serves.
    pub fn start(self) -> Broker {
        let scratch = tempfile::tempdir().expect("a temporary directory");
        let data_dir = self.data_dir.clone().unwrap_or_else(|| scratch.path().join("data"));
        let addresses = Vec::new();
        let mut broker =
            Broker { options: self, scratch, data_dir, addresses, child: None, lines: None };
        if let Some(text) = &broker.options.config {
            fs::write(broker.config_path(), text).unwrap();
        }
        broker.launch();
        broker
    }
}

/// A running broker, killed when dropped. A failing test prints its log.
pub struct Broker {
    options: Builder,
    scratch: TempDir,
    data_dir: PathBuf,
    addresses: Vec<String>,
    /// The broker or its wrapper.
    child: Option<Child>,
    /// Its stdout, until it is ready.
    lines: Option<Mutex<mpsc::Receiver<String>>>,
}

impl Broker {
    pub fn start() -> Broker {
        Broker::builder().start()
    }

    pub fn builder() -> Builder {
        Builder::default()
    }

    /// `127.0.0.1:PORT`. A restart takes a new port.
    pub fn address(&self) -> &str {
        &self.addresses[0]
    }

    /// Of each listener.
    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    pub fn connect(&self) -> Connection {
        Connection::open(self.address())
    }

    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    pub fn admin_socket(&self) -> PathBuf {
        if self.options.own_dirs { self.scratch.path() } else { &self.data_dir }.join("admin.sock")
    }

    /// Of the broker itself, also under a wrapper.
    pub fn pid(&self) -> u32 {
        let child = self.child.as_ref().expect("the broker is running").id();
        if self.options.wrapper.is_empty() { child } else { last_descendant(child) }
    }

    /// SIGKILL. Does nothing to a broker that is already stopped.
    pub fn kill(&mut self) {
        if self.child.is_some() {
            self.end(Signal::KILL);
        }
    }

    /// SIGTERM, which must end the broker with status 0.
    pub fn stop(&mut self) {
        let status = self.end(Signal::TERM);
        assert!(status.success(), "the broker stopped with {status}");
    }

    /// Starts again on the same directory, after a clean stop if it is still running.
    pub fn restart(&mut self) {
        if self.child.is_some() {
            self.stop();
        }
        self.launch();
    }

    /// As [`Broker::restart`], with another number of shards from now on.
    pub fn restart_with_shards(&mut self, shards: usize) {
        self.options.shards = Some(shards);
        self.restart();
    }

    /// The output of `weirlog status --json`.
    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.run(&["status", "--json"]).unwrap()).unwrap()
    }

    pub fn config_path(&self) -> PathBuf {
        self.scratch.path().join("weirlog.toml")
    }

    /// Runs a command against the admin socket, and returns its stdout or, if it fails, its stderr.
    pub fn run(&self, words: &[&str]) -> Result<String, String> {
        let output = Command::new(BINARY)
            .args(words)
            .arg("--socket")
            .arg(self.admin_socket())
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    /// Tries a start that must fail, and returns what it said.
    pub fn failed_start(&self) -> String {
        let output = self.command().output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    }

    /// All that was logged so far, over all restarts.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    /// The most resident memory that the process has held, in bytes.
    pub fn peak_rss(&self) -> usize {
        self.process_figure("VmHWM:").expect("a live process has a peak resident size") << 10
    }

    pub fn process_figure(&self, label: &str) -> Option<usize> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let rest = status.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next()?.parse().ok()
    }

    fn log_path(&self) -> PathBuf {
        self.scratch.path().join("stderr")
    }

    fn command(&self) -> Command {
        let binary = std::env::var("WEIRLOG_BINARY").unwrap_or(BINARY.into());
        let mut words = self.options.wrapper.iter().cloned().chain([binary.into()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).arg("serve");
        match self.options.own_dirs {
            true => command.arg("--socket").arg(self.admin_socket()),
            false => command.arg("--data-dir").arg(&self.data_dir),
        };
        command.args(&self.options.flags);
        if !self.options.own_listeners {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        if let Some(shards) = self.options.shards {
            command.args(["--shards", &shards.to_string()]);
        }
        if self.options.config.is_some() {
            command.arg("--config").arg(self.config_path());
        }
        if !self.options.wrapper.is_empty() {
            // A group of their own lets one signal end both the wrapper and the broker.
            command.process_group(0);
        }
        command
    }

    fn launch(&mut self) {
        self.spawn();
        self.await_ready();
    }

    /// Starts a broker that has been stopped, and does not wait for it.
    pub fn spawn(&mut self) {
        let log = File::options().create(true).append(true).open(self.log_path()).unwrap();
        let mut command = self.command();
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
        let child = command.spawn().unwrap_or_else(|e| panic!("cannot run {command:?}: {e}"));
        let stdout = self.child.insert(child).stdout.take().unwrap();

        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            for line in BufReader::new(stdout).lines().map_while(Result::ok) {
                // Only the first line is awaited; the rest are read to keep the pipe open.
                let _ = sender.send(line);
            }
        });
        self.lines = Some(lines.into());
    }

    pub fn await_ready(&mut self) {
        let lines = self.lines.take().expect("it has been spawned").into_inner().unwrap();
        let line = lines.recv_timeout(PATIENCE).expect("the broker did not become ready");
        let addresses = line.strip_prefix(READY).unwrap_or_else(|| panic!("it printed {line:?}"));
        self.addresses = addresses.split(", ").map(str::to_owned).collect();
    }

    fn end(&mut self, signal: Signal) -> ExitStatus {
        kill_process(pid(self.pid()), signal).expect("the broker can be signalled");
        let child = self.child.as_mut().unwrap();
        let status = wait_for_some(|| child.try_wait().unwrap());
        self.child = None;
        status
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            if !self.options.wrapper.is_empty() {
                let _ = kill_process_group(pid(child.id()), Signal::KILL);
            }
            let _ = child.kill();
            let _ = child.wait();
        }
        if std::thread::panicking() {
            eprintln!("--- the broker's log ---\n{}", self.stderr());
        }
    }
}

pub fn pid(id: u32) -> Pid {
    Pid::from_raw(id as i32).expect("a process id is positive")
}

/// A wrapper either becomes the broker or runs it as its child.
fn last_descendant(ancestor: u32) -> u32 {
    let child = fs::read_dir("/proc").unwrap().flatten().find_map(|entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        (parent.trim().parse() == Ok(ancestor)).then_some(id)
    });
    child.map_or(ancestor, last_descendant)
}
