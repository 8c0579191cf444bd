//! The memory of some processes and all their descendants, at a bounded cost.
//!
//! The PSS costs milliseconds a gigabyte to read, so it is read only as often as a budget of CPU
//! time allows. In between it is extrapolated from the changes in RSS, which cost nothing. That
//! misses pages copied on write until the next read. Where it is in doubt whether a page is new, it
//! is taken not to be, so that no threshold fires on a guess.

use super::procfs::{PageBytes, Procfs, Stat};
use super::system::cpu_time;
use crate::memory::page_bytes;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub(crate) const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// The fraction of one core for all that is done at each sample but reading the PSS.
const SAMPLING_CPU_BUDGET: f64 = 0.0045;
/// The fraction of one core for reading the PSS.
pub(crate) const PSS_CPU_BUDGET: f64 = 0.003;

/// A child of `vfork` has fewer page faults than this before its `exec`.
const FEW_FAULTS: u64 = 32;

type LiveProcesses = BTreeMap<u32, (Stat, PageBytes)>;

pub(crate) struct Member {
    pub(crate) stat: Stat,
    pub(crate) command_line: String,
    pub(crate) resident: PageBytes,
    pub(crate) pss: PageBytes,
}

pub(crate) struct ProcessTree {
    procfs: Procfs,
    pub(crate) members: BTreeMap<u32, Member>,
    /// For each process, its shared memory when its mappings were last read, and their distinct size.
    shared_mappings: BTreeMap<u32, (usize, usize)>,
    /// Whether some process's PSS could not be read, so that its RSS stands in.
    pub(crate) is_approximate: bool,
    /// When the PSS was last read, and the seconds that it took for each byte.
    last_pss_read: Option<(Instant, f64)>,
    /// The processor time at the end of the last sample.
    spent: Duration,
    /// The moving average of a sample's CPU time, in seconds.
    sample_cost: f64,
    next_sample: Instant,
    jitter: fastrand::Rng,
}

impl ProcessTree {
    pub(crate) fn new(procfs: Procfs) -> Self {
        Self {
            procfs,
            members: BTreeMap::new(),
            shared_mappings: BTreeMap::new(),
            is_approximate: false,
            last_pss_read: None,
            spent: cpu_time(),
            sample_cost: 0.0,
            next_sample: Instant::now(),
            jitter: fastrand::Rng::with_seed(0),
        }
    }

    pub(crate) fn until_due(&self) -> Duration {
        self.next_sample.saturating_duration_since(Instant::now())
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.members.values().map(|member| member.pss.held()).sum()
    }

    /// The process that holds the most, with its pid.
    pub(crate) fn largest(&self) -> Option<(&u32, &Member)> {
        self.members.iter().max_by_key(|(_, member)| member.pss.held())
    }

    pub(crate) fn held_bytes_if_unshared(&self) -> usize {
        self.members.values().map(|member| member.resident.held()).sum()
    }

    /// Measures `roots` and their descendants. A process stays tracked when its parent ends.
    pub(crate) fn sample(&mut self, roots: &[u32], pss_cpu_budget: f64) {
        self.extrapolate_pss(roots);
        let before_pss_read = cpu_time();
        let bytes = self.members.values().map(|member| member.resident.total()).sum::<usize>();
        // The first megabytes cost far more than their share, which is no guide to later ones.
        let bytes = (bytes + self.members.len() * (16 << 20)) as f64;
        let is_within_budget = |(when, cost): (Instant, f64)| {
            when.elapsed().as_secs_f64() * pss_cpu_budget >= cost * bytes
        };
        if bytes > 0.0 && self.last_pss_read.is_none_or(is_within_budget) {
            self.read_pss(roots);
            let cost = (cpu_time() - before_pss_read).as_secs_f64();
            self.last_pss_read = Some((Instant::now(), cost / bytes));
        }
        self.restore_lost_pss();
        // The cost includes what the caller did since the last sample.
        let cost = (before_pss_read - self.spent).as_secs_f64();
        self.sample_cost += (cost - self.sample_cost) / 3.0;
        self.spent = cpu_time();
        let interval = MIN_INTERVAL.as_secs_f64().max(self.sample_cost / SAMPLING_CPU_BUDGET);
        // Even intervals would beat against a program's own rhythm, and look like a trend.
        let interval = interval * (0.85 + 0.3 * self.jitter.f64());
        self.next_sample = Instant::now() + Duration::from_secs_f64(interval);
    }

    fn find(&mut self, roots: &[u32]) -> LiveProcesses {
        let known = self.members.iter().map(|(&id, member)| (id, Some(member.stat.start_tick)));
        let mut waiting: Vec<_> = roots.iter().map(|&id| (id, None)).chain(known).collect();
        let mut found = BTreeMap::new();
        while let Some((id, start_tick)) = waiting.pop() {
            // A watcher may be attached to its own ancestor.
            if found.contains_key(&id) || id == std::process::id() {
                continue;
            }
            let is_same = |stat: &Stat| start_tick.is_none_or(|tick| tick == stat.start_tick);
            if let Some(stat) = self.procfs.stat(id).filter(|it| !it.has_ended && is_same(it)) {
                let children = self.procfs.children(id, stat.threads);
                waiting.extend(children.into_iter().map(|child| (child, None)));
                found.insert(id, (stat, self.procfs.resident(id).unwrap_or_default()));
            }
        }
        let vfork_children = found.iter().filter(|(_, child)| is_vfork_child(child, &found));
        for id in Vec::from_iter(vfork_children.map(|(&id, _)| id)) {
            found.remove(&id);
        }
        self.shared_mappings.retain(|id, _| found.contains_key(id));
        for (&id, (_, resident)) in &mut found {
            resident.shared_memory = self.without_doubles(id, resident.shared_memory);
        }
        found
    }

    /// The RSS counts a page for each mapping of it, and a restorer maps its banks twice. Mappings are
    /// slow to read, so in a process without doubles they are read only after much growth.
    fn without_doubles(&mut self, id: u32, shared: usize) -> usize {
        const NEGLIGIBLE: usize = 1 << 20;
        let (then, distinct) = self.shared_mappings.entry(id).or_insert((NEGLIGIBLE, usize::MAX));
        if shared > *then + *then / 4 || (*distinct < *then && shared != *then) {
            (*then, *distinct) = (shared, self.procfs.distinct_shared_bytes(id).unwrap_or(shared));
        }
        if *distinct < *then { shared.min(*distinct) } else { shared }
    }

    fn extrapolate_pss(&mut self, roots: &[u32]) {
        let found = self.find(roots);
        let mut previous = std::mem::take(&mut self.members);
        // Shared memory is known to be new only where it exceeds what any one process had.
        let mut seen_shared =
            previous.values().map(|it| it.resident.shared_memory).max().unwrap_or(0);
        for (&id, (stat, resident)) in &found {
            let known = previous.remove(&id).filter(|it| is_same_memory(&it.stat, stat));
            let mut pss = known.as_ref().map_or_else(PageBytes::default, |known| known.pss);
            pss.anonymous = match &known {
                Some(known) => {
                    (pss.anonymous + resident.anonymous).saturating_sub(known.resident.anonymous)
                }
                None if stat.is_fork => grown_since_fork(stat, *resident, &found),
                None => resident.anonymous,
            };
            pss.shared_memory = resident
                .shared_memory
                .min(pss.shared_memory + resident.shared_memory.saturating_sub(seen_shared));
            pss.files = pss.files.min(resident.files);
            seen_shared = seen_shared.max(resident.shared_memory);
            let command_line = match known {
                Some(known) if known.stat.name == stat.name => known.command_line,
                _ => self.procfs.command_line(id).unwrap_or_else(|| stat.name.clone()),
            };
            self.members
                .insert(id, Member { stat: stat.clone(), command_line, resident: *resident, pss });
        }
    }

    /// A process that ends or frees a page takes its share along, though others still hold the
    /// page. But no process has a page twice, so those that may share pages hold at least as much
    /// as the largest of them.
    fn restore_lost_pss(&mut self) {
        self.raise_to_largest(|stat| stat.stack_start, |pages| &mut pages.anonymous);
        self.raise_to_largest(|_| 0, |pages| &mut pages.shared_memory);
    }

    fn raise_to_largest(
        &mut self,
        group: fn(&Stat) -> u64,
        kind: fn(&mut PageBytes) -> &mut usize,
    ) {
        let mut groups = BTreeMap::<u64, Vec<&mut Member>>::new();
        for member in self.members.values_mut() {
            groups.entry(group(&member.stat)).or_default().push(member);
        }
        for mut members in groups.into_values() {
            let sum: usize = members.iter_mut().map(|it| *kind(&mut it.pss)).sum();
            // In a tie the oldest gets it, as the likeliest to stay.
            let rank = |it: &&mut Member| (*kind(&mut { it.resident }), !it.stat.start_tick);
            if let Some(largest) = members.into_iter().max_by_key(rank) {
                *kind(&mut largest.pss) += kind(&mut largest.resident).saturating_sub(sum);
            }
        }
    }

    fn read_pss(&mut self, roots: &[u32]) {
        let read = |(&id, member): (&u32, &Member)| self.procfs.proportional(id, member.resident);
        let all_pss: Vec<Option<PageBytes>> = self.members.iter().map(read).collect();
        let after = self.find(roots);
        let stayed = |id: &u32, member: &Member| {
            let (stat, resident) = after.get(id)?;
            (is_same_memory(stat, &member.stat) && resident.total() > 0).then_some(resident.held())
        };
        // If a page's sharers come or go during the read, its shares do not add up to one.
        let (mut changed, mut held) = (0, 0);
        for ((id, member), pss) in self.members.iter().zip(&all_pss) {
            let (before, now) = (member.resident.held(), stayed(id, member));
            changed += before.abs_diff(now.unwrap_or(0));
            held += now.and(*pss).map_or(0, PageBytes::held);
        }
        let arrived = after.iter().filter(|(id, _)| !self.members.contains_key(id));
        changed += arrived.map(|(_, (_, resident))| resident.held()).sum::<usize>();
        // All that has left counts as shared here, whatever the shares of the others now say.
        let doubt = self.held_bytes_if_unshared().saturating_sub(held).min(changed);
        if self.members.len() > 1 && doubt > held / 20 {
            return;
        }
        for ((id, member), pss) in self.members.iter_mut().zip(all_pss) {
            if stayed(id, member).is_some() {
                self.is_approximate |= pss.is_none();
                member.pss = pss.unwrap_or(member.resident);
            }
        }
    }
}

/// Whether it is the same process, and has not called `exec` since.
fn is_same_memory(a: &Stat, b: &Stat) -> bool {
    (a.start_tick, a.is_fork, a.stack_start) == (b.start_tick, b.is_fork, b.stack_start)
}

/// The RSS of the process that it was forked from, or `None` once that is ending or has called
/// `exec`.
fn origin(fork: &Stat, found: &LiveProcesses) -> Option<PageBytes> {
    let (parent, resident) = found.get(&fork.parent)?;
    (fork.is_fork && parent.stack_start == fork.stack_start && resident.anonymous > 0)
        .then_some(*resident)
}

/// The anonymous bytes that a fork surely has of its own, when it is first seen.
fn grown_since_fork(fork: &Stat, resident: PageBytes, found: &LiveProcesses) -> usize {
    let Some(origin) = origin(fork, found) else { return 0 };
    // The parent may have freed what it passed on, but a page of the fork's own took it a fault.
    let touched = (fork.faults as usize).saturating_mul(page_bytes());
    resident.anonymous.saturating_sub(origin.anonymous).min(touched)
}

/// A child of `vfork` or `posix_spawn` shows all its parent's figures as its own. A true fork does
/// not inherit the pages of mapped files.
fn is_vfork_child((stat, resident): &(Stat, PageBytes), found: &LiveProcesses) -> bool {
    stat.faults < FEW_FAULTS && origin(stat, found).is_some_and(|it| it.files == resident.files)
}

#[cfg(all(test, target_os = "linux"))]
mod tests;
