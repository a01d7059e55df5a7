//! Putting the machine in the same state for every run: cores, network, children.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, UnshareFlags, sched_getaffinity, sched_setaffinity};

use super::super::interrupt;

/// Of the cores that this process may use, the first for the client and the last for the broker.
pub fn choose_cores(for_broker: usize) -> Result<(usize, Vec<usize>)> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let needed = for_broker.max(2);
    ensure!(cores.len() >= needed, "this comparison needs {needed} cores");
    Ok((cores[0], cores[cores.len() - for_broker..].into()))
}

pub fn pin_to(cores: &[usize]) -> rustix::io::Result<()> {
    sched_setaffinity(None, &set_of(cores))
}

fn set_of(cores: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    set
}

/// Enters a private network if it can, and says which is in use.
pub fn choose_network() -> String {
    match enter_private_network() {
        Ok(()) => "cubic on a private loopback".into(),
        Err(error) => format!("the host's congestion control, which may not be cubic ({error:#})"),
    }
}

/// Moves this thread, and so its later children, to a loopback of its own that uses cubic.
/// BBR makes large loopback transfers several times dearer. On failure nothing has changed.
pub fn enter_private_network() -> Result<()> {
    fn enter() -> Result<()> {
        #[allow(unsafe_code)]
        // SAFETY: only unsharing the descriptor table is unsafe, and this leaves it shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
            .context("cannot make a network namespace")?;
        for words in
            ["link set lo up", "route replace local 127.0.0.1 dev lo table local congctl cubic"]
        {
            let output =
                Command::new("ip").args(words.split(' ')).output().context("cannot run ip")?;
            ensure!(output.status.success(), "`ip {words}` failed");
        }
        Ok(())
    }
    // There is no way back from half-way, so a spare thread tries first.
    std::thread::spawn(enter).join().map_err(|_| anyhow!("the trial thread failed"))??;
    enter()
}

pub fn nap(time: Duration) -> Result<()> {
    std::thread::sleep(time);
    interrupt::check()
}

/// Writes out every dirty page of the file system that holds `dir`.
pub fn sync(dir: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(std::fs::File::open(dir)?)?)
}

/// A child that is killed when this is dropped, or if this process dies first.
pub struct Process(pub Child);

impl Process {
    /// Starts `command` with its output appended to `log`, on these cores if they are given.
    pub fn start(mut command: Command, log: &Path, cores: Option<&[usize]>) -> Result<Process> {
        let cores = cores.map(set_of);
        let log = std::fs::File::options().create(true).append(true).open(log)?;
        // In its own group, it does not get the terminal's Ctrl-C.
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            Ok(cores.map_or(Ok(()), |cores| sched_setaffinity(None, &cores))?)
        };
        #[allow(unsafe_code)]
        // SAFETY: `prepare` makes two system calls, and neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(prepare);
        }
        let program = command.get_program().display().to_string();
        Ok(Process(command.spawn().with_context(|| format!("cannot run {program}"))?))
    }

    /// Runs `command` to its end. A failure quotes `log`.
    pub fn complete(command: Command, log: &Path) -> Result<()> {
        let mut process = Process::start(command, log, None)?;
        loop {
            if let Some(status) = process.0.try_wait()? {
                ensure!(status.success(), "{status}: {}", last_words(log));
                return Ok(());
            }
            nap(Duration::from_millis(20))?;
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it is already gone.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The line of a child's log that best says why it ended.
pub fn last_words(log: &Path) -> String {
    let bytes = std::fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let alarming = text.lines().find(|line| {
        line.starts_with("error") || line.contains("ERROR") || line.contains("Exception")
    });
    alarming.or(text.lines().next_back()).unwrap_or("it printed nothing").into()
}
