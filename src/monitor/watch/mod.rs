//! Watches the memory of a command or of a running process, with all its descendants.

pub(crate) mod findings;
pub(crate) mod history;
pub(crate) mod report;
mod runtime_stats;
pub(crate) mod verdict;

use super::processes::children::ChildProcesses;
use super::processes::nvml::Nvml;
use super::processes::oom::OomKills;
use super::processes::procfs::Procfs;
use super::processes::system::{self, Signal, Signals};
use super::processes::tree::{Member, PSS_CPU_BUDGET, ProcessTree};
use crate::error::{Result, error};
use crate::memory::allowance::Limits;
use crate::memory::{human_bytes, watch_counters};
use findings::WatchFindings;
use history::{Footprint, ProcessSample};
use runtime_stats::RuntimeStatsFolder;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The interval for what changes slowly or costs much: the verdict, the limit and the OOM kills.
const SLOW_INTERVAL: Duration = Duration::from_secs(1);
const GPU_INTERVAL: Duration = Duration::from_millis(250);
/// The time between asking processes to end and killing them.
const GRACE: Duration = Duration::from_secs(10);

pub(crate) struct WatchSettings {
    /// The process to attach to, in place of running the command.
    pub(crate) process: Option<u32>,
    pub(crate) command: Vec<OsString>,
    pub(crate) max_time: Duration,
    pub(crate) limit_bytes: Option<usize>,
    pub(crate) threshold: Option<Threshold>,
}

/// What to do when the processes first hold this many bytes.
pub(crate) struct Threshold {
    pub(crate) bytes: usize,
    pub(crate) shell_command: Option<OsString>,
    pub(crate) pauses: bool,
}

pub(crate) enum WatchEvent<'a> {
    Sampled(&'a WatchFindings),
    ThresholdCrossed(&'a WatchFindings),
    Note(String),
}

struct Watcher<'a> {
    on_event: &'a mut dyn FnMut(WatchEvent),
    signals: Signals,
    procfs: Procfs,
    children: Option<ChildProcesses>,
    tree: ProcessTree,
    nvml: Option<Nvml>,
    gpu_bytes: BTreeMap<u32, usize>,
    runtime_stats: Option<RuntimeStatsFolder>,
    limits: Limits,
    oom_kills: OomKills,
    settings: WatchSettings,
    findings: WatchFindings,
    started: Instant,
    next_slow_check: Instant,
    next_gpu_sample: Instant,
    paused: Option<u32>,
    threshold_command: Option<u32>,
}

impl WatchSettings {
    /// This blocks signals for good, so it must be the last thing that a process does.
    pub(crate) fn run(self, on_event: &mut dyn FnMut(WatchEvent)) -> Result<WatchFindings> {
        let (procfs, signals) = (Procfs::open()?, Signals::block());
        let find =
            |id| procfs.leader(id).ok_or_else(|| error!(NotFound, "there is no process {id}"));
        let attached = self.process.map(find).transpose()?;
        let limits = Limits::of(attached.unwrap_or(std::process::id()));
        let (oom_kills, nvml) = (OomKills::new(&limits.cgroups), Nvml::load());
        let (runtime_stats, children, subject) = match attached {
            Some(id) => (None, None, procfs.command_line(id).unwrap_or(format!("process {id}"))),
            None => {
                let runtime_stats = RuntimeStatsFolder::new();
                let variable =
                    runtime_stats.iter().map(|it| (watch_counters::FOLDER_VARIABLE, it.folder()));
                let prepare = |command: &mut Command| _ = command.envs(variable);
                let children = ChildProcesses::start(&procfs, &signals, &self.command, prepare)?;
                let words: Vec<_> =
                    self.command.iter().map(|word| word.to_string_lossy()).collect();
                (runtime_stats, Some(children), words.join(" "))
            }
        };
        let mut watcher = Watcher {
            on_event,
            signals,
            tree: ProcessTree::new(procfs.clone()),
            procfs,
            children,
            nvml,
            gpu_bytes: BTreeMap::new(),
            runtime_stats,
            limits,
            oom_kills,
            findings: WatchFindings::new(subject, self.threshold.as_ref().map(|it| it.bytes)),
            settings: self,
            started: Instant::now(),
            next_slow_check: Instant::now(),
            next_gpu_sample: Instant::now(),
            paused: None,
            threshold_command: None,
        };
        watcher.findings.ran_out_of_time = match attached {
            Some(id) => watcher.follow_process(id),
            None => watcher.follow_command(),
        };
        Ok(watcher.finish())
    }
}

impl Watcher<'_> {
    fn note(&mut self, note: String) {
        (self.on_event)(WatchEvent::Note(note));
    }

    fn time_left(&self) -> Duration {
        self.settings.max_time.saturating_sub(self.started.elapsed())
    }

    /// Leaves the process running at the end. Returns whether the time ran out.
    fn follow_process(&mut self, id: u32) -> bool {
        self.sample(&[id]);
        while !self.tree.members.is_empty() && !self.time_left().is_zero() {
            let signal = self.signals.wait(self.tree.until_due().min(self.time_left()));
            if signal.is_some_and(Signal::asks_to_end) {
                break;
            }
            self.sample(&[]);
        }
        self.time_left().is_zero()
    }

    /// Watches until the last descendant has ended. Returns whether the time ran out.
    fn follow_command(&mut self) -> bool {
        let (mut is_interrupted, mut has_noted_orphans, mut ran_out_of_time) =
            (false, false, false);
        let mut kill_at: Option<Instant> = None;
        loop {
            let is_late = self.time_left().is_zero();
            let Some(children) = &mut self.children else { break };
            let child_ids = children.reap_and_list();
            if child_ids.is_empty() {
                break;
            }
            let has_root_ended = children.status.is_some();
            ran_out_of_time |= is_late && !has_root_ended && !is_interrupted;
            if is_late || (is_interrupted && has_root_ended) {
                children.request_stop(&child_ids, libc::SIGTERM);
                if Instant::now() >= *kill_at.get_or_insert(Instant::now() + GRACE) {
                    children.kill(&child_ids);
                }
            } else if has_root_ended && !std::mem::replace(&mut has_noted_orphans, true) {
                let note =
                    "the command has ended; watching what it left running, which Ctrl-C ends";
                self.note(note.into());
            }
            if self.tree.until_due().is_zero() {
                self.sample(&child_ids);
            }
            let wait = if is_late {
                self.tree.until_due()
            } else {
                self.tree.until_due().min(self.time_left())
            };
            if let Some((signal, children)) = self.signals.wait(wait).zip(self.children.as_mut()) {
                children.forward(signal, &self.tree);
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
        self.tree.sample(roots, PSS_CPU_BUDGET);
        let now = Instant::now();
        if self.tree.members.values().all(|member| member.resident.total() == 0) {
            return;
        }
        if let Some(nvml) = self.nvml.as_ref().filter(|_| now >= self.next_gpu_sample) {
            (self.gpu_bytes, self.next_gpu_sample) = (nvml.bytes_by_process(), now + GPU_INTERVAL);
        }
        // Processes start in the first moments, and what they report should show from then on.
        let is_slow_check_due = now >= self.next_slow_check;
        if is_slow_check_due || self.started.elapsed() < SLOW_INTERVAL {
            self.count_restores();
        }
        let processes = self.tree.members.iter().map(|(&id, member)| {
            let Member { stat, command_line, pss, .. } = member;
            let stats = self.runtime_stats.as_ref().and_then(|it| it.read(id)).unwrap_or_default();
            let memory = Footprint {
                held_bytes: pss.held(),
                file_bytes: pss.files,
                gpu_bytes: self.gpu_bytes.get(&id).copied().unwrap_or(0),
                ledger_bytes: stats.host_bytes.saturating_add(stats.gpu_bytes) as usize,
                restores: stats.restores as usize,
            };
            ProcessSample {
                id,
                start_tick: stat.start_tick,
                name: &stat.name,
                command_line,
                memory,
            }
        });
        self.findings.seconds = self.started.elapsed().as_secs_f64();
        self.findings.history.add(self.findings.seconds, processes);
        if is_slow_check_due {
            self.next_slow_check = now + SLOW_INTERVAL;
            self.oom_kills.refresh();
            self.findings.set_limit(self.settings.limit_bytes, || self.limits.tightest());
            self.findings.judge();
        }
        let held = self.findings.history.last.held_bytes;
        if let Some(threshold) = self.settings.threshold.take_if(|it| held >= it.bytes) {
            self.act_on_threshold(&threshold);
        }
        (self.on_event)(WatchEvent::Sampled(&self.findings));
    }

    fn count_restores(&mut self) {
        if let Some(runtime_stats) = &mut self.runtime_stats {
            runtime_stats.sweep(|id| self.procfs.stat(id).is_some());
            self.findings.restores = runtime_stats.restores();
        }
    }

    fn act_on_threshold(&mut self, threshold: &Threshold) {
        let Some((&id, largest)) = self.tree.largest() else { return };
        let held = self.tree.held_bytes();
        let mut notes = vec![format!(
            "{} is past the threshold of {}; the largest process is {} ({id}), with {}",
            human_bytes(held),
            human_bytes(threshold.bytes),
            largest.stat.name,
            human_bytes(largest.pss.held())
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
        notes.into_iter().for_each(|note| self.note(note));
        (self.on_event)(WatchEvent::ThresholdCrossed(&self.findings));
        if let Some(text) = &threshold.shell_command {
            // The figures go in the environment, so that nothing is pasted into the shell's text.
            let mut command = Command::new("sh");
            command.arg("-c").arg(text).stdin(Stdio::null()).stdout(std::io::stderr());
            command
                .env("STEADYGRAPH_PID", id.to_string())
                .env("STEADYGRAPH_BYTES", held.to_string());
            self.signals.unblock_in(&mut command);
            match command.spawn() {
                Ok(child) => self.threshold_command = Some(child.id()),
                Err(cause) => self.note(format!("cannot run `sh`: {cause}")),
            }
            self.children.iter_mut().for_each(|it| it.unrelated.extend(self.threshold_command));
        }
    }

    /// The command may be writing a dump that the user is waiting for.
    fn wait_for_threshold_command(&self) {
        let is_running = |&id: &u32| {
            self.procfs.stat(id).is_some_and(|it| it.parent == std::process::id() && !it.has_ended)
        };
        while let Some(id) = self.threshold_command.filter(is_running) {
            if let Some(signal) = self.signals.wait(SLOW_INTERVAL) {
                system::send(id, signal.number);
            }
        }
    }

    fn finish(mut self) -> WatchFindings {
        self.findings.seconds = self.started.elapsed().as_secs_f64();
        self.findings.status = self.children.as_ref().and_then(|children| children.status);
        self.findings.oom = self.oom_kills.explain(self.findings.status);
        self.findings.is_approximate = self.tree.is_approximate;
        if self.findings.history.samples == 0 {
            self.findings.set_limit(self.settings.limit_bytes, || self.limits.tightest());
        }
        let peak = &mut self.findings.history.peak_bytes;
        *peak = self.children.iter().map(|it| it.peak_rss_bytes).fold(*peak, usize::max);
        self.findings.judge();
        self.count_restores();
        self.wait_for_threshold_command();
        self.findings
    }
}
