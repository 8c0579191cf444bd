//! Watches the memory of a command or of a running process, with all its descendants.

mod beacons;
pub(crate) mod findings;
pub(crate) mod history;
pub(crate) mod report;
pub(crate) mod verdict;

use super::processes::family::Family;
use super::processes::nvml::Nvml;
use super::processes::oom::OomKills;
use super::processes::procfs::Procfs;
use super::processes::system::{self, Signal, Signals};
use super::processes::tree::{Member, READING_SHARE, Tree};
use crate::error::{Result, error};
use crate::memory::allowance::Limits;
use crate::memory::{beacon, human_bytes};
use beacons::Beacons;
use findings::Findings;
use history::{Reading, Sighting};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// For what changes slowly or is dear to read: the verdict, the limit and the kernel's kills.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
const GPU_INTERVAL: Duration = Duration::from_millis(250);
/// From asking processes to end until killing them.
const GRACE: Duration = Duration::from_secs(10);

pub(crate) struct Watch {
    /// The process to attach to, in place of running the command.
    pub(crate) process: Option<u32>,
    pub(crate) command: Vec<OsString>,
    pub(crate) most_time: Duration,
    pub(crate) limit_bytes: Option<usize>,
    pub(crate) threshold: Option<Threshold>,
}

/// It acts once.
pub(crate) struct Threshold {
    pub(crate) bytes: usize,
    pub(crate) shell_command: Option<OsString>,
    pub(crate) pauses: bool,
}

pub(crate) enum Event<'a> {
    Sampled(&'a Findings),
    Crossed(&'a Findings),
    Note(String),
}

pub(crate) struct Outcome {
    pub(crate) findings: Findings,
    /// If so, the command ended because it was told to.
    pub(crate) ran_out_of_time: bool,
}

struct Watcher<'a> {
    listen: &'a mut dyn FnMut(Event),
    signals: Signals,
    procfs: Procfs,
    family: Option<Family>,
    tree: Tree,
    nvml: Option<Nvml>,
    gpu_bytes: BTreeMap<u32, usize>,
    beacons: Option<Beacons>,
    limits: Limits,
    oom_kills: OomKills,
    settings: Watch,
    findings: Findings,
    started: Instant,
    next_review: Instant,
    next_gpu_reading: Instant,
    paused: Option<u32>,
    threshold_command: Option<u32>,
}

impl Watch {
    /// It blocks signals for good, so it is the last thing that a process does.
    pub(crate) fn run(self, listen: &mut dyn FnMut(Event)) -> Result<Outcome> {
        let (procfs, signals) = (Procfs::open()?, Signals::block());
        let find =
            |id| procfs.leader(id).ok_or_else(|| error!(NotFound, "there is no process {id}"));
        let attached = self.process.map(find).transpose()?;
        let limits = Limits::of(attached.unwrap_or(std::process::id()));
        let (oom_kills, nvml) = (OomKills::new(&limits.cgroups), Nvml::load());
        let (beacons, family, subject) = match attached {
            Some(id) => (None, None, procfs.command_line(id).unwrap_or(format!("process {id}"))),
            None => {
                let beacons = Beacons::new();
                let family = Family::start(&procfs, &signals, &self.command, |command| {
                    command.envs(beacons.iter().map(|it| (beacon::FOLDER_VARIABLE, it.folder())));
                })?;
                let words: Vec<_> =
                    self.command.iter().map(|word| word.to_string_lossy()).collect();
                (beacons, Some(family), words.join(" "))
            }
        };
        let mut watcher = Watcher {
            listen,
            signals,
            tree: Tree::new(procfs.clone()),
            procfs,
            family,
            nvml,
            gpu_bytes: BTreeMap::new(),
            beacons,
            limits,
            oom_kills,
            findings: Findings::new(subject, self.threshold.as_ref().map(|it| it.bytes)),
            settings: self,
            started: Instant::now(),
            next_review: Instant::now(),
            next_gpu_reading: Instant::now(),
            paused: None,
            threshold_command: None,
        };
        let ran_out_of_time = match attached {
            Some(id) => watcher.follow_process(id),
            None => watcher.follow_command(),
        };
        Ok(Outcome { findings: watcher.finish(), ran_out_of_time })
    }
}

impl Watcher<'_> {
    fn time_left(&self) -> Duration {
        self.settings.most_time.saturating_sub(self.started.elapsed())
    }

    /// Leaves the process as it is. Gives whether the time ran out.
    fn follow_process(&mut self, id: u32) -> bool {
        self.sample(&[id]);
        while !self.tree.members.is_empty() && !self.time_left().is_zero() {
            if self
                .signals
                .wait(self.tree.until_due().min(self.time_left()))
                .is_some_and(Signal::asks_to_end)
            {
                break;
            }
            self.sample(&[]);
        }
        self.time_left().is_zero()
    }

    /// Goes on until the last descendant has ended. Gives whether the time ran out.
    fn follow_command(&mut self) -> bool {
        let (mut is_interrupted, mut has_noted_orphans, mut ran_out_of_time) =
            (false, false, false);
        let mut kill_at: Option<Instant> = None;
        loop {
            let is_late = self.time_left().is_zero();
            let Some(family) = &mut self.family else { break };
            let heads = family.heads();
            if heads.is_empty() {
                break;
            }
            let has_root_ended = family.status.is_some();
            ran_out_of_time |= is_late && !has_root_ended && !is_interrupted;
            if is_late || (is_interrupted && has_root_ended) {
                family.ask(&heads, libc::SIGTERM);
                if Instant::now() >= *kill_at.get_or_insert(Instant::now() + GRACE) {
                    family.kill(&heads);
                }
            } else if has_root_ended && !std::mem::replace(&mut has_noted_orphans, true) {
                let note =
                    "the command has ended; watching what it left running, which Ctrl-C ends";
                (self.listen)(Event::Note(note.into()));
            }
            if self.tree.until_due().is_zero() {
                self.sample(&heads);
            }
            let wait = if is_late {
                self.tree.until_due()
            } else {
                self.tree.until_due().min(self.time_left())
            };
            if let Some((signal, family)) = self.signals.wait(wait).zip(self.family.as_mut()) {
                family.pass_on(signal, &self.tree);
                if signal.asks_to_end() && signal.number != libc::SIGHUP {
                    (is_interrupted, kill_at) = (true, kill_at.map(|_| Instant::now()));
                    self.resume();
                }
            }
        }
        ran_out_of_time
    }

    /// A stopped process would not see that it is asked to end.
    fn resume(&mut self) {
        if let Some(id) = self.paused.take().filter(|id| self.tree.members.contains_key(id)) {
            system::send(id, libc::SIGCONT);
        }
    }

    fn sample(&mut self, roots: &[u32]) {
        self.tree.sample(roots, READING_SHARE);
        let now = Instant::now();
        if self.tree.members.values().all(|member| member.resident.total() == 0) {
            return;
        }
        if let Some(nvml) = self.nvml.as_ref().filter(|_| now >= self.next_gpu_reading) {
            (self.gpu_bytes, self.next_gpu_reading) = (nvml.bytes_by_process(), now + GPU_INTERVAL);
        }
        // Processes start in the first moments, and their beacons should show from then on.
        let is_review_due = now >= self.next_review;
        if is_review_due || self.started.elapsed() < REVIEW_INTERVAL {
            self.count_restores();
        }
        let sightings =
            self.tree.members.iter().map(|(&id, Member { stat, command_line, share, .. })| {
                let beacon = self.beacons.as_ref().and_then(|it| it.read(id)).unwrap_or_default();
                let reading = Reading {
                    held_bytes: share.held(),
                    file_bytes: share.files,
                    gpu_bytes: self.gpu_bytes.get(&id).copied().unwrap_or(0),
                    ledger_bytes: beacon.host_bytes.saturating_add(beacon.gpu_bytes) as usize,
                    restores: beacon.restores as usize,
                };
                Sighting {
                    id,
                    start_tick: stat.start_tick,
                    name: &stat.name,
                    command_line,
                    reading,
                }
            });
        self.findings.seconds = self.started.elapsed().as_secs_f64();
        self.findings.history.add(self.findings.seconds, sightings);
        if is_review_due {
            self.next_review = now + REVIEW_INTERVAL;
            self.oom_kills.refresh();
            self.findings.set_limit(self.settings.limit_bytes, || self.limits.tightest());
            self.findings.judge();
        }
        let held = self.findings.history.last.held_bytes;
        if let Some(threshold) = self.settings.threshold.take_if(|it| held >= it.bytes) {
            self.cross(&threshold);
        }
        (self.listen)(Event::Sampled(&self.findings));
    }

    fn count_restores(&mut self) {
        if let Some(beacons) = &mut self.beacons {
            beacons.sweep(|id| self.procfs.stat(id).is_some());
            self.findings.restores = beacons.restores();
        }
    }

    fn cross(&mut self, threshold: &Threshold) {
        let largest = self.tree.members.iter().max_by_key(|(_, member)| member.share.held());
        let Some((&id, largest)) = largest else { return };
        let held = self.tree.held_bytes();
        let mut notes = vec![format!(
            "{} is past the threshold of {}; the largest process is {} ({id}), with {}",
            human_bytes(held),
            human_bytes(threshold.bytes),
            largest.stat.name,
            human_bytes(largest.share.held())
        )];
        if threshold.pauses {
            self.paused = system::send(id, libc::SIGSTOP).then_some(id);
            notes.push(match self.paused {
                Some(_) => format!(
                    "it is stopped: look with `gdb -p {id}`, and go on with `kill -CONT {id}`"
                ),
                None => format!("cannot stop it: {}", std::io::Error::last_os_error()),
            });
        }
        self.findings.threshold_seconds = Some(self.findings.seconds);
        notes.into_iter().for_each(|note| (self.listen)(Event::Note(note)));
        (self.listen)(Event::Crossed(&self.findings));
        if let Some(text) = &threshold.shell_command {
            // The figures go by variables, so that nothing is ever pasted into the shell's text.
            let mut command = Command::new("sh");
            command.arg("-c").arg(text).stdin(Stdio::null()).stdout(std::io::stderr());
            command
                .env("STEADYGRAPH_PID", id.to_string())
                .env("STEADYGRAPH_BYTES", held.to_string());
            self.signals.unblock_in(&mut command);
            match command.spawn() {
                Ok(child) => self.threshold_command = Some(child.id()),
                Err(cause) => (self.listen)(Event::Note(format!("cannot run `sh`: {cause}"))),
            }
            self.family
                .iter_mut()
                .for_each(|family| family.outsiders.extend(self.threshold_command));
        }
    }

    /// It may be writing a dump that the user is waiting for.
    fn wait_for_threshold_command(&self) {
        let is_running = |&id: &u32| {
            self.procfs.stat(id).is_some_and(|it| it.parent == std::process::id() && !it.has_ended)
        };
        while let Some(id) = self.threshold_command.filter(is_running) {
            if let Some(signal) = self.signals.wait(REVIEW_INTERVAL) {
                system::send(id, signal.number);
            }
        }
    }

    fn finish(mut self) -> Findings {
        self.findings.seconds = self.started.elapsed().as_secs_f64();
        self.findings.status = self.family.as_ref().and_then(|family| family.status);
        self.findings.oom = self.oom_kills.explain(self.findings.status);
        self.findings.is_approximate = self.tree.is_approximate;
        if self.findings.history.samples == 0 {
            self.findings.set_limit(self.settings.limit_bytes, || self.limits.tightest());
        }
        let peak = &mut self.findings.history.peak_bytes;
        *peak = self.family.iter().map(|family| family.peak_rss_bytes).fold(*peak, usize::max);
        self.findings.judge();
        self.count_restores();
        self.wait_for_threshold_command();
        self.findings
    }
}
