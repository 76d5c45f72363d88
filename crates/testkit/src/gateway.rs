//! Runs `truetoken serve` for the length of a test.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// Far more than anything takes, even on a busy machine. Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// A running `truetoken serve`. It ends when dropped, and shows its log if the test is failing.
pub struct Gateway {
    child: Child,
    url: String,
    log: Arc<Mutex<String>>,
}

impl Gateway {
    /// Runs `command`, a `truetoken serve` without `--port`, on a free port, and waits until it listens.
    pub fn start(command: &mut Command) -> Self {
        let command = command.args(["--port", "0"]).stdin(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().expect("the truetoken binary");
        let stderr = BufReader::new(child.stderr.take().expect("a piped stderr"));
        let mut gateway = Self { child, url: String::new(), log: Arc::default() };
        let log = Arc::clone(&gateway.log);
        let (found, url) = mpsc::channel();
        thread::spawn(move || {
            for line in stderr.lines().map_while(Result::ok) {
                log.lock().expect("a sound lock").extend([&line, "\n"]);
                if let Some((_, rest)) = line.split_once("listening on ") {
                    _ = found.send(rest.split([' ', '"']).next().unwrap_or_default().to_owned());
                }
            }
        });
        gateway.url = url.recv_timeout(PATIENCE).expect("a line that says `listening on`");
        gateway
    }

    /// Its address, without `/v1`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Sends it SIGTERM.
    pub fn terminate(&self) {
        self.signal("TERM");
    }

    /// Sends it the signal of this name, such as `INT`.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().expect("a shell").success());
    }

    /// Its exit code, if it has ended by itself.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.try_wait().expect("a child process")?.code()
    }

    /// The bytes of memory that it has now. This and the next two need Linux.
    pub fn memory(&self) -> usize {
        self.status("VmRSS:")
    }

    /// The most that it has had.
    pub fn peak_memory(&self) -> usize {
        self.status("VmHWM:")
    }

    /// How many files and connections it has open.
    pub fn open_files(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).expect("a running gateway").count()
    }

    fn status(&self, name: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).expect("a gateway");
        let kilobytes = status.split_whitespace().skip_while(|word| *word != name).nth(1);
        kilobytes.and_then(|count| count.parse::<usize>().ok()).expect("a running gateway") << 10
    }

    /// What has been read of its stderr so far.
    pub fn log(&self) -> String {
        self.log.lock().expect("a sound lock").clone()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- the gateway's log ---\n{}", self.log());
        }
    }
}

/// Blocks until `holds` does, and panics with `what` if that never happens.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
