//! One broker under comparison. Its process is stopped whenever it is not its turn.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Advice, fadvise};
use rustix::process::{Pid, Signal, kill_process};

use super::super::target::Target;
use super::super::workload::Workload;
use super::super::{topic_name, usage};
use super::host::{self, Process, nap};
use super::kafka::{self, Kafka};
use super::tls::Certificate;
use crate::cli::args::BrokerArgs;
use crate::client::Security;

/// For a reply, a start or a deletion. Kafka on one core needs a minute for some of them.
const PATIENCE: Duration = Duration::from_secs(300);
/// A broker has settled once it has been all but idle, with its files unchanged, for this long.
const QUIET: Duration = Duration::from_millis(250);
const QUIET_CPU_MAX: Duration = Duration::from_millis(40);
/// A broker that is never idle, such as one still compiling, is taken as it is after this long.
const QUIET_WAIT_MAX: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Kind {
    Weirlog,
    /// On its defaults, which acknowledge before syncing
    Kafka,
    /// With log.flush.interval.messages=1
    KafkaSyncing,
    /// By the QoS of its subscriber.
    #[value(skip)]
    MosquittoQos1,
    #[value(skip)]
    MosquittoQos0,
}

impl Kind {
    pub fn title(self) -> &'static str {
        match self {
            Kind::Weirlog => "weirlog",
            Kind::Kafka => "Kafka, defaults",
            Kind::KafkaSyncing => "Kafka, syncing",
            Kind::MosquittoQos1 => "Mosquitto, QoS 1 out",
            Kind::MosquittoQos0 => "Mosquitto, QoS 0 out",
        }
    }

    /// Its share of the untimed load. weirlog has no compiler to wait for.
    pub fn warm_up(self, for_a_jit: Duration) -> Duration {
        if self == Kind::Weirlog { for_a_jit / 10 } else { for_a_jit }
    }
}

pub enum Program {
    Weirlog {
        config: Option<PathBuf>,
    },
    /// With more lines for its `server.properties`.
    Kafka(Rc<Kafka>, &'static str),
}

pub struct Contender {
    pub kind: Kind,
    program: Program,
    certificate: Option<Rc<Certificate>>,
    dir: PathBuf,
    cores: Vec<usize>,
    /// The listener's, and Kafka's controller's.
    ports: [u16; 2],
    process: Option<Process>,
}

impl Contender {
    /// Starts it in a new directory under `work_dir` and waits until it listens.
    pub fn start(
        kind: Kind,
        program: Program,
        certificate: Option<Rc<Certificate>>,
        work_dir: &Path,
        cores: &[usize],
    ) -> Result<Contender> {
        let dir = tempfile::TempDir::with_prefix_in("broker-", work_dir)?.keep();
        let held = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let ports = [held[0].local_addr()?.port(), held[1].local_addr()?.port()];
        drop(held);
        let mut contender = Contender {
            kind,
            program,
            certificate,
            dir,
            cores: cores.into(),
            ports,
            process: None,
        };
        contender.configure(true)?;
        if let Program::Kafka(kafka, _) = &contender.program {
            kafka.format(&contender.dir)?;
        }
        contender.launch()?;
        Ok(contender)
    }

    /// Kills it with SIGKILL and starts it again. Returns the time from that start until every
    /// partition of `targets` is served with the end offset that it had.
    pub async fn crash_and_recover(&mut self, targets: &mut [Target]) -> Result<Duration> {
        let mut before = Vec::new();
        for target in targets.iter_mut() {
            before.push(target.end_offsets().await?);
        }
        self.process = None;
        host::sync(&self.dir)?;
        // A restarted Kafka waits out its old session, so that must have its default length.
        self.configure(false)?;
        let started = Instant::now();
        self.launch()?;
        for (target, before) in targets.iter_mut().zip(before) {
            let after = target.end_offsets().await?;
            ensure!(
                after == before,
                "topic {} has other end offsets after a restart",
                target.name()
            );
        }
        Ok(started.elapsed())
    }

    pub fn pid(&self) -> Result<i32> {
        Ok(self.process.as_ref().context("it is not running")?.0.id() as i32)
    }

    pub fn resume(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    /// Stops the process and writes out its dirty pages, so that it burdens no other's run.
    pub fn pause(&self) -> Result<()> {
        self.signal(Signal::STOP)?;
        host::sync(&self.dir)
    }

    pub async fn new_target(&self, workload: Workload) -> Result<Target> {
        let name = topic_name(&workload.preset.name());
        let mut target =
            Target::create(&self.broker_args(), &name, workload, Some(self.pid()?)).await?;
        target.prepare().await?;
        Ok(target)
    }

    /// Deletes the topic and waits until its space is free.
    pub async fn delete(&self, target: Target) -> Result<()> {
        let (name, stored) = (target.name().to_owned(), target.stored_bytes);
        let before = self.files(&name)?.bytes;
        target.delete().await?;
        // Half, since a broker may keep some of it in files that it recycles.
        let is_freed =
            |files: Files| !files.has_name && files.bytes <= before.saturating_sub(stored / 2);
        let started = Instant::now();
        loop {
            let files = self.files(&name)?;
            let is_small = stored < (1 << 30) && !files.has_name && started.elapsed() > QUIET;
            if is_freed(files) || is_small {
                return Ok(());
            }
            ensure!(started.elapsed() < PATIENCE, "deleting topic {name} freed no space");
            nap(Duration::from_millis(50))?;
        }
    }

    /// Waits for the broker to finish whatever it has put off, and for that to reach the disk.
    pub fn settle(&self) -> Result<()> {
        let started = Instant::now();
        let look = || anyhow::Ok((usage::cpu(self.pid()?)?, self.files("")?));
        let (mut cpu, mut files) = look()?;
        while started.elapsed() < QUIET_WAIT_MAX {
            nap(QUIET)?;
            let earlier = (cpu, files);
            (cpu, files) = look()?;
            if cpu - earlier.0 <= QUIET_CPU_MAX && files.count == earlier.1.count {
                break;
            }
        }
        host::sync(&self.dir)
    }

    /// Takes its files out of the page cache.
    pub fn drop_cache(&self) -> Result<()> {
        host::sync(&self.dir)?;
        walk(&self.dir.join("data"), &mut |entry, metadata| {
            if metadata.is_file()
                && let Ok(file) = fs::File::open(entry.path())
            {
                // If it fails, the replay is only warmer.
                let _ = fadvise(file, 0, None, Advice::DontNeed);
            }
        })?;
        Ok(())
    }

    /// A place for a client's output.
    pub fn scratch_file(&self) -> Result<tempfile::NamedTempFile> {
        Ok(tempfile::NamedTempFile::new_in(&self.dir)?)
    }

    /// Fails with the broker's last words if it has ended.
    pub fn check_alive(&mut self) -> Result<()> {
        if let Some(process) = &mut self.process
            && let Some(status) = process.0.try_wait()?
        {
            self.process = None;
            bail!(
                "{} ended ({status}): {}",
                self.kind.title(),
                host::last_words(&self.dir.join("log"))
            );
        }
        Ok(())
    }

    pub fn broker_args(&self) -> BrokerArgs {
        let tls = self.certificate.as_ref().map(|certificate| certificate.client.clone());
        let credentials = Security { tls, login: None }.into();
        BrokerArgs { bootstrap: self.address(), timeout: PATIENCE, credentials }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.ports[0])
    }

    fn configure(&self, pausable: bool) -> io::Result<()> {
        let Program::Kafka(_, more) = self.program else { return Ok(()) };
        let text = kafka::properties(
            self.ports[0],
            self.ports[1],
            self.kind == Kind::KafkaSyncing,
            pausable,
        );
        fs::write(self.dir.join("server.properties"), text + more)
    }

    fn launch(&mut self) -> Result<()> {
        let command = match &self.program {
            Program::Kafka(kafka, _) => kafka.server(&self.dir),
            Program::Weirlog { config } => {
                let mut command = Command::new(std::env::current_exe()?);
                command.args(["serve", "--shards", &self.cores.len().to_string()]);
                command.arg("--data-dir").arg(self.dir.join("data"));
                if let Some(certificate) = &self.certificate {
                    let file = self.dir.join("weirlog.toml");
                    fs::write(
                        &file,
                        certificate.weirlog_config(config.as_deref(), &self.address())?,
                    )?;
                    command.arg("--config").arg(file);
                } else {
                    command.args(["--listen", &self.address()]);
                    command.args(config.iter().flat_map(|file| [Path::new("--config"), file]));
                }
                command
            }
        };
        self.process = Some(Process::start(command, &self.dir.join("log"), Some(&self.cores))?);
        let started = Instant::now();
        while TcpStream::connect(self.address()).is_err() {
            self.check_alive()?;
            ensure!(started.elapsed() < PATIENCE, "{} did not start", self.kind.title());
            nap(Duration::from_millis(2))?;
        }
        Ok(())
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_raw(self.pid()?).context("it has no process id")?, signal)?)
    }

    fn files(&self, name: &str) -> io::Result<Files> {
        let mut files = Files::default();
        walk(&self.dir.join("data"), &mut |entry, metadata| {
            files.count += 1;
            files.bytes += metadata.blocks() * 512;
            files.has_name |= entry.file_name().as_encoded_bytes().starts_with(name.as_bytes());
        })?;
        Ok(files)
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        self.process = None;
        // The work directory goes at the end in any case; this leaves room for the next brokers.
        let _ = fs::remove_dir_all(&self.dir);
    }
}

/// A summary of a directory tree.
#[derive(Clone, Copy, Default)]
struct Files {
    count: u64,
    bytes: u64,
    /// Whether some name in it starts with the one looked for.
    has_name: bool,
}

/// Visits all that is under `dir`, and passes over what is removed meanwhile.
fn walk(dir: &Path, visit: &mut impl FnMut(&fs::DirEntry, &fs::Metadata)) -> io::Result<()> {
    for entry in fs::read_dir(dir)?.flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        visit(&entry, &metadata);
        if metadata.is_dir()
            && let Err(error) = walk(&entry.path(), visit)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}
