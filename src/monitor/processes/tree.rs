//! The memory of some processes and all their descendants, at a bounded cost.
//!
//! Proportional sizes cost milliseconds a gigabyte to read, so they are read as often as a share of
//! the processor pays for. In between they are carried forward by the changes in resident sizes,
//! which cost nothing. That misses pages copied on write until the next reading. Where it is in
//! doubt whether a page is new, it is taken not to be, so that no threshold fires on a guess.

use super::procfs::{Pages, Procfs, Stat};
use super::system::processor_time;
use crate::memory::page_bytes;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub(crate) const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
/// Of one core, for all that is done at each sample but reading proportional sizes.
const SAMPLING_SHARE: f64 = 0.0045;
/// Of one core, for reading proportional sizes.
pub(crate) const READING_SHARE: f64 = 0.003;

/// A child that borrows its parent's memory touches fewer pages than this before its own program starts.
const FEW_FAULTS: u64 = 32;

type Found = BTreeMap<u32, (Stat, Pages)>;

pub(crate) struct Member {
    pub(crate) stat: Stat,
    pub(crate) command_line: String,
    pub(crate) resident: Pages,
    pub(crate) share: Pages,
}

pub(crate) struct Tree {
    procfs: Procfs,
    pub(crate) members: BTreeMap<u32, Member>,
    /// Some process's proportional size was not to be had, so its resident size stands in.
    pub(crate) is_approximate: bool,
    /// When proportional sizes were last read, and the seconds that it took for each byte.
    last_reading: Option<(Instant, f64)>,
    /// The processor time at the end of the last sample.
    spent: Duration,
    /// A running mean, in seconds.
    sample_cost: f64,
    next_sample: Instant,
    jitter: fastrand::Rng,
}

impl Tree {
    pub(crate) fn new(procfs: Procfs) -> Self {
        Self {
            procfs,
            members: BTreeMap::new(),
            is_approximate: false,
            last_reading: None,
            spent: processor_time(),
            sample_cost: 0.0,
            next_sample: Instant::now(),
            jitter: fastrand::Rng::with_seed(0),
        }
    }

    pub(crate) fn until_due(&self) -> Duration {
        self.next_sample.saturating_duration_since(Instant::now())
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.members.values().map(|member| member.share.held()).sum()
    }

    /// What would be held if nothing were shared.
    pub(crate) fn most_held_bytes(&self) -> usize {
        self.members.values().map(|member| member.resident.held()).sum()
    }

    /// Members stay members when their parents end.
    pub(crate) fn sample(&mut self, roots: &[u32], reading_share: f64) {
        self.carry_forward(roots);
        let before_reading = processor_time();
        let bytes = self.members.values().map(|member| member.resident.total()).sum::<usize>();
        // The first megabytes cost far more than their share, which is no guide to later ones.
        let bytes = (bytes + self.members.len() * (16 << 20)) as f64;
        let is_paid_for = |(when, cost): (Instant, f64)| {
            when.elapsed().as_secs_f64() * reading_share >= cost * bytes
        };
        if bytes > 0.0 && self.last_reading.is_none_or(is_paid_for) {
            self.read_shares(roots);
            let cost = (processor_time() - before_reading).as_secs_f64();
            self.last_reading = Some((Instant::now(), cost / bytes));
        }
        self.restore_lost_shares();
        // This takes in what the caller did since the last sample.
        let cost = (before_reading - self.spent).as_secs_f64();
        self.sample_cost += (cost - self.sample_cost) / 3.0;
        self.spent = processor_time();
        let interval = SHORTEST_INTERVAL.as_secs_f64().max(self.sample_cost / SAMPLING_SHARE);
        // Even intervals would beat against a program's own rhythm, and look like a trend.
        let interval = interval * (0.85 + 0.3 * self.jitter.f64());
        self.next_sample = Instant::now() + Duration::from_secs_f64(interval);
    }

    fn find(&self, roots: &[u32]) -> Found {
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
        let borrowers = found.iter().filter(|(_, child)| borrows_memory(child, &found));
        for id in Vec::from_iter(borrowers.map(|(&id, _)| id)) {
            found.remove(&id);
        }
        found
    }

    fn carry_forward(&mut self, roots: &[u32]) {
        let found = self.find(roots);
        let mut former = std::mem::take(&mut self.members);
        // Shared memory is known to be new only where it exceeds what any one process had.
        let mut seen_shared =
            former.values().map(|it| it.resident.shared_memory).max().unwrap_or(0);
        for (&id, (stat, resident)) in &found {
            let known = former.remove(&id).filter(|it| is_same_memory(&it.stat, stat));
            let mut share = known.as_ref().map_or_else(Pages::default, |known| known.share);
            share.anonymous = match &known {
                Some(known) => {
                    (share.anonymous + resident.anonymous).saturating_sub(known.resident.anonymous)
                }
                None if stat.is_fork => grown_since_fork(stat, *resident, &found),
                None => resident.anonymous,
            };
            share.shared_memory = resident
                .shared_memory
                .min(share.shared_memory + resident.shared_memory.saturating_sub(seen_shared));
            share.files = share.files.min(resident.files);
            seen_shared = seen_shared.max(resident.shared_memory);
            let command_line = match known {
                Some(known) if known.stat.name == stat.name => known.command_line,
                _ => self.procfs.command_line(id).unwrap_or_else(|| stat.name.clone()),
            };
            self.members.insert(
                id,
                Member { stat: stat.clone(), command_line, resident: *resident, share },
            );
        }
    }

    /// A process that ends or frees a page takes its share along, though others still hold the
    /// page. But no process has a page twice, so those that may share pages hold at least as much
    /// as the largest of them.
    fn restore_lost_shares(&mut self) {
        self.raise_to_largest(|stat| stat.lineage, |pages| &mut pages.anonymous);
        self.raise_to_largest(|_| 0, |pages| &mut pages.shared_memory);
    }

    fn raise_to_largest(&mut self, group: fn(&Stat) -> u64, kind: fn(&mut Pages) -> &mut usize) {
        let mut groups = BTreeMap::<u64, Vec<&mut Member>>::new();
        for member in self.members.values_mut() {
            groups.entry(group(&member.stat)).or_default().push(member);
        }
        for mut members in groups.into_values() {
            let sum: usize = members.iter_mut().map(|it| *kind(&mut it.share)).sum();
            // Of equals the oldest gets it, as the likeliest to stay.
            let rank = |it: &&mut Member| (*kind(&mut { it.resident }), !it.stat.start_tick);
            if let Some(largest) = members.into_iter().max_by_key(rank) {
                *kind(&mut largest.share) += kind(&mut largest.resident).saturating_sub(sum);
            }
        }
    }

    fn read_shares(&mut self, roots: &[u32]) {
        let read = |(&id, member): (&u32, &Member)| self.procfs.proportional(id, member.resident);
        let shares: Vec<Option<Pages>> = self.members.iter().map(read).collect();
        let after = self.find(roots);
        let stayed = |id: &u32, member: &Member| {
            let (stat, resident) = after.get(id)?;
            (is_same_memory(stat, &member.stat) && resident.total() > 0).then_some(resident.held())
        };
        // If the sharers of a page come or go between one reading and the next, its shares do not
        // add up to one.
        let (mut changed, mut held) = (0, 0);
        for ((id, member), share) in self.members.iter().zip(&shares) {
            let (before, now) = (member.resident.held(), stayed(id, member));
            changed += before.abs_diff(now.unwrap_or(0));
            held += now.and(*share).map_or(0, Pages::held);
        }
        let arrived = after.iter().filter(|(id, _)| !self.members.contains_key(id));
        changed += arrived.map(|(_, (_, resident))| resident.held()).sum::<usize>();
        // All that has left counts as shared here, whatever the shares of the others now say.
        let doubt = self.most_held_bytes().saturating_sub(held).min(changed);
        if self.members.len() > 1 && doubt > held / 20 {
            return;
        }
        for ((id, member), share) in self.members.iter_mut().zip(shares) {
            if stayed(id, member).is_some() {
                self.is_approximate |= share.is_none();
                member.share = share.unwrap_or(member.resident);
            }
        }
    }
}

/// Whether it is the same process, and has started no other program.
fn is_same_memory(a: &Stat, b: &Stat) -> bool {
    (a.start_tick, a.is_fork, a.lineage) == (b.start_tick, b.is_fork, b.lineage)
}

/// What the process that it was forked from holds. There is none once that has begun to end, or
/// has started another program.
fn origin(fork: &Stat, found: &Found) -> Option<Pages> {
    let (parent, resident) = found.get(&fork.parent)?;
    (fork.is_fork && parent.lineage == fork.lineage && resident.anonymous > 0).then_some(*resident)
}

/// The anonymous bytes that a fork surely has of its own, when it is first seen.
fn grown_since_fork(fork: &Stat, resident: Pages, found: &Found) -> usize {
    let Some(origin) = origin(fork, found) else { return 0 };
    // The parent may have freed what it passed on, but a page of the fork's own took it a fault.
    let touched = (fork.faults as usize).saturating_mul(page_bytes());
    resident.anonymous.saturating_sub(origin.anonymous).min(touched)
}

/// A child of `vfork` or `posix_spawn` shows all its parent's figures as its own. A true fork does
/// not inherit the pages of mapped files.
fn borrows_memory((stat, resident): &(Stat, Pages), found: &Found) -> bool {
    stat.faults < FEW_FAULTS && origin(stat, found).is_some_and(|it| it.files == resident.files)
}

#[cfg(all(test, target_os = "linux"))]
mod tests;
