//! The broker's side of running as a service. `packaging/test-deb` has systemd's side.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use kafka_protocol::messages::CreateTopicsRequest;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::*;

const FEED: &str = "WATCHDOG=1\n";
const WATCHDOG: &str = "WATCHDOG_USEC=100000";
/// Twenty feeds would fit in it.
const SILENCE: Duration = Duration::from_millis(500);

/// Stands in for systemd's end of `NOTIFY_SOCKET`.
struct Manager {
    dir: TempDir,
    messages: Receiver<String>,
}

impl Manager {
    fn new() -> Manager {
        let (dir, (sender, messages)) = (tempfile::tempdir().unwrap(), mpsc::channel());
        let socket = UnixDatagram::bind(dir.path().join("notify")).unwrap();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length) = socket.recv(&mut buffer)
                && sender.send(String::from_utf8_lossy(&buffer[..length]).into_owned()).is_ok()
            {
            }
        });
        Manager { dir, messages }
    }

    /// `more` is further variables, and then any command that runs the broker.
    fn service(&self, more: &[&str]) -> Builder {
        let socket = format!("NOTIFY_SOCKET={}/notify", self.dir.path().display());
        Broker::builder().wrapper([&["env", &socket], more].concat())
    }

    #[track_caller]
    fn next(&self) -> String {
        self.messages.recv_timeout(PATIENCE).expect("a notification")
    }

    #[track_caller]
    fn await_feeds(&self, count: usize) {
        self.messages.try_iter().for_each(drop);
        (0..count).for_each(|_| wait_for(|| self.next() == FEED));
    }
}

#[test]
fn start_reload_and_stop_are_announced() {
    let manager = Manager::new();
    let mut broker = manager.service(&[]).config("").start();
    let ready = format!("READY=1\nSTATUS=Serving on {}", broker.address());
    assert_eq!(manager.next(), "STATUS=Recovering the data directory\n");
    assert_eq!(manager.next(), format!("{ready}\n"));

    let save = |text: &str| {
        fs::write(broker.config_path(), text).unwrap();
        assert!(manager.next().starts_with("RELOADING=1\nMONOTONIC_USEC="));
        manager.next().strip_prefix(&ready).expect("ready again").to_owned()
    };
    let status = save("profil = 1");
    assert!(status.contains("NOT IN EFFECT") && status.contains("line 1"), "{status}");
    assert_eq!(save("[storage]\nio = \"threads\""), "; restart to apply storage.io\n");

    broker.stop();
    assert!(manager.next().starts_with("STOPPING=1\n"));
}

#[test]
fn a_start_that_waits_for_a_disk_says_so_and_asks_for_time() {
    let (manager, disks) = (Manager::new(), Disks::new());
    let mut broker = manager.service(&[]).own_dirs().config(disks.config("ab", "")).start();
    broker.stop();
    disks.unmount("b");
    broker.spawn();
    for _ in 0..2 {
        let said = wait_for_some(|| {
            Some(manager.next()).filter(|said| said.starts_with("EXTEND_TIMEOUT_USEC="))
        });
        assert!(said.contains("\nSTATUS=Not started: waiting for a missing disk"), "{said}");
    }
    disks.mount("b");
    wait_for(|| manager.next().starts_with("READY=1"));
}

#[test]
fn a_failed_start_gives_its_cause_on_one_line_and_is_never_ready() {
    let manager = Manager::new();
    let mut broker = manager.service(&[]).config("").start();
    broker.kill();
    wait_for(|| manager.next().starts_with("READY=1"));
    fs::write(broker.config_path(), "\"x\\nREADY=1\" = 1").unwrap();
    broker.failed_start();
    assert!(manager.next().starts_with("STATUS=Recovering"));
    let status = manager.next();
    assert!(status.contains("unknown key") && status.lines().count() == 1, "{status}");
}

/// One thread of a child process, held still until this is dropped.
struct Held(libc::pid_t);

#[allow(unsafe_code)]
impl Held {
    fn new(thread: libc::pid_t) -> Held {
        // SAFETY: none of these calls is given memory.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, thread, 0usize, 0usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0usize, 0usize), 0);
            assert_eq!(libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL), thread);
        }
        Held(thread)
    }
}

#[allow(unsafe_code)]
impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: the call is given no memory.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

fn shard_threads(broker: &Broker) -> Vec<libc::pid_t> {
    let process = procfs::process::Process::new(broker.pid() as i32).unwrap();
    let threads = process.tasks().unwrap().filter_map(|task| task.ok()?.stat().ok());
    threads.filter(|stat| stat.comm.starts_with("weirlog-shard")).map(|stat| stat.pid).collect()
}

#[test]
fn any_one_hung_shard_starves_the_watchdog() {
    let manager = Manager::new();
    let broker = manager.service(&[WATCHDOG]).shards(2).start();
    // A thread that a shard starts has the shard's name for a moment.
    let threads = wait_for_some(|| Some(shard_threads(&broker)).filter(|all| all.len() == 2));
    for thread in threads {
        manager.await_feeds(3);
        let _hung = Held::new(thread);
        wait_for(|| manager.messages.recv_timeout(SILENCE).is_err());
        broker.run(&["config", "show"]).expect("the main thread still answers");
    }
    manager.await_feeds(3);
}

#[test]
fn a_hung_disk_does_not() {
    let manager = Manager::new();
    let dir = manager.dir.path().join("data");
    let journal = dir.join("journal/0-0.journal");
    let hang = "inject=fdatasync:delay_enter=600s";
    let strace =
        [WATCHDOG, "strace", "-f", "-o/dev/null", "-e", hang, "-P", journal.to_str().unwrap()];
    let service = manager.service(&strace).data_dir(&dir).shards(1);
    let broker = service.config("[storage]\nio = \"threads\"").start();
    let topic = new_topic("t", 1, &[]);
    let mut c = broker.connect();
    c.send(5, &CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(600_000));
    manager.await_feeds(40);
    assert!(!c.has_input(), "the disk was meant to hang");
}

#[test]
fn the_journal_gets_priorities_and_no_times() {
    let run_with = |stream: &str| {
        let script = format!("JOURNAL_STREAM=$(stat -Lc %d:%i {stream}) exec \"$@\"");
        let mut broker = Broker::builder().wrapper(["sh", "-c", &script, "sh"]).config("").start();
        fs::write(broker.config_path(), "profil = 1").unwrap();
        broker.run(&["reload"]).unwrap_err();
        broker.stop();
        (broker.stderr(), broker.failed_start())
    };
    let (log, last_words) = run_with("/dev/stderr");
    assert!(log.lines().any(|line| line.starts_with("<6>serving with ")), "{log}");
    assert!(log.lines().any(|line| line.starts_with("<3>the config file is not")), "{log}");
    assert!(last_words.starts_with("<3>weirlog: "), "{last_words}");

    // The variable is inherited by programs whose stderr goes elsewhere.
    let (log, last_words) = run_with("/dev/null");
    assert!(log.contains("Z INFO  serving with ") && last_words.starts_with("weirlog: "), "{log}");
}

#[test]
fn a_data_directory_is_not_used_without_the_mount_that_it_was_on() {
    let scratch = tempfile::tempdir().unwrap();
    let (file, disk) = (scratch.path().join("mount.json"), scratch.path().join("disk"));
    let dir = disk.join("data");
    let flags = ["--mount-note".as_ref(), file.as_os_str()];
    let mut broker = Broker::builder().data_dir(&dir).flags(flags).start();
    broker.restart();
    broker.stop();
    let note: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    let df = Command::new("df").arg("--output=target").arg(&dir).output().unwrap().stdout;
    assert_eq!(note["mount_point"].as_str(), str::from_utf8(&df).unwrap().lines().last());

    let note_mount_of = |dir: &Path| {
        fs::write(&file, json!({"data_dir": dir, "mount_point": disk}).to_string()).unwrap()
    };
    fs::remove_dir_all(&dir).unwrap();
    note_mount_of(&dir);
    assert!(broker.failed_start().contains(&format!("{disk:?} is not mounted")));
    assert!(!dir.exists());
    fs::write(&file, "?").unwrap();
    assert!(broker.failed_start().contains("mount.json"));
    note_mount_of(Path::new("/another/directory"));
    broker.restart();
}

#[test]
fn the_manual_covers_the_public_commands() {
    let share = tempfile::tempdir().unwrap();
    let mut manual = Command::new(env!("CARGO_BIN_EXE_weirlog"));
    assert!(manual.arg("manual").arg(share.path()).status().unwrap().success());
    let read = |path| fs::read_to_string(share.path().join(path)).unwrap();
    assert!(read("man/man1/weirlog-config-check.1").contains("without applying it"));
    for path in [
        "man/man1/weirlog.1",
        "bash-completion/completions/weirlog",
        "zsh/vendor-completions/_weirlog",
        "fish/vendor_completions.d/weirlog.fish",
    ] {
        assert!(read(path).contains("reload") && !read(path).contains("manual"), "{path}");
    }
}

#[test]
fn a_data_directory_that_was_given_up_is_not_served_again() {
    let scratch = tempfile::tempdir().unwrap();
    let note = scratch.path().join("mount.json");
    let start = |name: &str| {
        Broker::builder()
            .data_dir(scratch.path().join(name))
            .flags(["--mount-note".as_ref(), note.as_os_str()])
            .start()
    };
    let mut old = start("old");
    old.stop();
    start("new").stop();
    assert!(old.failed_start().contains("the data moved from"));
    fs::remove_file(&note).unwrap();
    old.restart();
}
