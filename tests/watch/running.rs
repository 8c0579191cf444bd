//! Runs `watch` and `supervise` on the programs of `programs.py`.

use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub(crate) const MIB: f64 = (1 << 20) as f64;
pub(crate) const STEADYGRAPH: &str = env!("CARGO_BIN_EXE_steadygraph");
const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/watch/programs.py");

/// The words that run one of them. A launcher in between would be one more process.
pub(crate) fn program<'a>(words: &[&'a str]) -> Vec<&'a str> {
    static PYTHON: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        let own_path = ["-c", "import sys; print(sys.executable, end='')"];
        String::from_utf8(Command::new("python3").args(own_path).output().unwrap().stdout).unwrap()
    });
    [&[PYTHON.as_str(), "-S", PROGRAMS], words].concat()
}

pub(crate) fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(crate) fn wrapped<'a>(own: &[&'a str], child: &[&'a str]) -> Vec<&'a str> {
    [&[STEADYGRAPH, "--json"], own, &["--"], child].concat()
}

pub(crate) fn start(own: &[&str], child: &[&str]) -> Child {
    command(&wrapped(own, child)).spawn().unwrap()
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    /// The last line, or null.
    pub(crate) json: Value,
}

impl Ended {
    pub(crate) fn number(&self, key: &str) -> f64 {
        self.json[key].as_f64().unwrap_or_else(|| panic!("no {key} in {self:?}"))
    }
}

pub(crate) fn finish(child: Child) -> Ended {
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    let json = serde_json::from_str(stdout.lines().last().unwrap_or("")).unwrap_or_default();
    Ended { code: output.status.code().unwrap(), stdout, stderr, json }
}

pub(crate) fn run(own: &[&str], child: &[&str]) -> Ended {
    finish(start(own, child))
}

/// The process id that a program prints once it is ready.
pub(crate) fn announced(child: &mut Child) -> u32 {
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    line.trim().parse().unwrap()
}

pub(crate) fn send(signal: &str, process: impl std::fmt::Display) {
    let text = format!("kill -{signal} {process}");
    assert!(Command::new("sh").args(["-c", &text]).status().unwrap().success());
}

/// As `ps` shows it.
pub(crate) fn state(process: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

pub(crate) fn wait_until(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(20));
    }
}
