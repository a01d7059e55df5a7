//! `weirlog top` in a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};

use crate::common::{Broker, batch, wait_for, wait_for_some};

/// Leaves the alternate screen, and shows the cursor.
const RESTORE: &str = "\x1b[?1049l\x1b[?25h";

struct Session {
    child: Child,
    keyboard: File,
    terminal: OwnedFd,
    settings_before: String,
    output: Arc<Mutex<Vec<u8>>>,
}

fn stty(terminal: &OwnedFd, words: &str) -> String {
    let output =
        Command::new("stty").args(words.split(' ')).stdin(terminal.try_clone().unwrap()).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

impl Session {
    /// `describe` adds the program and its arguments.
    fn start(describe: impl FnOnce(&mut Command) -> &mut Command) -> Session {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&keyboard).unwrap();
        let terminal = pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        stty(&terminal, "rows 24 cols 80");
        let (settings_before, end) = (stty(&terminal, "-g"), || terminal.try_clone().unwrap());
        // In a session of its own, it cannot find the terminal that runs the tests.
        let mut command = Command::new("setsid");
        describe(&mut command).env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end());
        let output = Arc::<Mutex<Vec<u8>>>::default();
        let (mut screen, seen) = (keyboard.try_clone().unwrap(), output.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = screen.read(&mut bytes) {
                seen.lock().unwrap().extend(&bytes[..length]);
            }
        });
        Session { child: command.spawn().unwrap(), keyboard, terminal, settings_before, output }
    }

    fn top(broker: &Broker) -> Session {
        let (program, socket) = (env!("CARGO_BIN_EXE_weirlog"), broker.admin_socket());
        let session =
            Session::start(|command| command.args([program, "top", "--socket"]).arg(socket));
        session.expect("live");
        session
    }

    /// Waits for `text`, and returns all that came since the last call. Only changed cells are sent,
    /// so a text must differ in each letter from what it replaces.
    fn expect(&self, text: &str) -> String {
        wait_for(|| String::from_utf8_lossy(&self.output.lock().unwrap()).contains(text));
        String::from_utf8_lossy(&std::mem::take(&mut *self.output.lock().unwrap())).into_owned()
    }

    fn press(&mut self, keys: &str) -> &Session {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Returns whether it exited with success.
    fn expect_restored(&mut self, last_words: &str) -> bool {
        let status = wait_for_some(|| self.child.try_wait().unwrap());
        let output = self.expect(last_words);
        assert!(
            output.find(RESTORE).is_some_and(|at| output[at..].contains(last_words)),
            "{output:?}"
        );
        assert_eq!(stty(&self.terminal, "-g"), self.settings_before);
        status.success()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn a_password_is_asked_for_twice_and_not_echoed() {
    let broker = Broker::start();
    for (again, last_words) in [("QQQ\n", "differ"), ("WWW\n", "Added user")] {
        let mut session = Session::start(|command| {
            command.args(["--ctty", env!("CARGO_BIN_EXE_weirlog"), "user", "add", "ann"]);
            command.arg("--socket").arg(broker.admin_socket()).env_remove("WEIRLOG_PASSWORD")
        });
        let mut shown = String::new();
        for (prompt, typed) in [("New password", "WWW\n"), ("Again", again)] {
            shown += &session.expect(prompt);
            wait_for(|| stty(&session.terminal, "-a").contains("-echo "));
            session.press(typed);
        }
        shown += &session.expect(last_words);
        assert!(!shown.contains("WWW"), "{shown:?}");
    }
}

#[test]
fn it_follows_records_and_outlasts_a_restart() {
    let mut broker = Broker::start();
    let mut connection = broker.connect();
    let topic = connection.create_topic("XYZ", 1, &[]);
    connection.produce(&topic, 0, batch(&["QQQ\x1b]0;title\x07"]));
    let mut session = Session::top(&broker);
    session.press("4").expect("XYZ");
    session.press("\r").expect("START");
    let output = session.press("\r").expect("QQQ");
    assert!(!output.contains("\x1b]") && !output.contains('\x07'), "{output:?}");
    connection.produce(&topic, 0, batch(&["WWW"]));
    session.expect("WWW");

    broker.kill();
    session.expect("STALE");
    broker.restart();
    broker.connect().produce(&topic, 0, batch(&["JJJ"]));
    session.expect("JJJ");
    session.press("q");
    assert!(session.expect_restored(RESTORE));
}

#[test]
fn a_signal_gives_the_terminal_back() {
    let broker = Broker::start();
    let mut session = Session::top(&broker);
    assert_ne!(stty(&session.terminal, "-g"), session.settings_before);
    kill_process(Pid::from_child(&session.child), Signal::TERM).unwrap();
    assert!(session.expect_restored(RESTORE));
}

#[test]
fn a_panic_gives_the_terminal_back_before_its_message() {
    if std::env::var_os("WEIRLOG_TEST_PANIC").is_some() {
        // As in a release build, nothing is dropped.
        std::mem::forget(weirlog::top::Screen::enter().unwrap());
        panic!("on purpose");
    }
    let this_test = ["--nocapture", "a_panic_gives_the_terminal_back"];
    let mut session = Session::start(|command| {
        command.arg(std::env::current_exe().unwrap()).args(this_test).env("WEIRLOG_TEST_PANIC", "1")
    });
    assert!(!session.expect_restored("on purpose"));
}

#[test]
fn without_a_terminal_or_a_broker_it_says_why() {
    assert!(Broker::start().run(&["top"]).unwrap_err().contains("weirlog status"));
    let directory = tempfile::tempdir().unwrap();
    let session = Session::start(|command| {
        command
            .args([env!("CARGO_BIN_EXE_weirlog"), "top", "--socket"])
            .arg(directory.path().join("none"))
    });
    assert!(!session.expect("no broker answers").contains('\x1b'));
}
