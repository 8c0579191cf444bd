//! All that the process holds at one moment, and what changed between two.

use super::counting::bytes_of_thread;
use super::ledger::{Holder, all_blocks};
use super::{Block, HeapUsage, ProcessUsage, human_bytes};
use crate::device::Device;
use crate::dot::quoted;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};

/// The blocks of every model, session and trainer in the process. It prints by owner, largest first.
///
/// ```
/// # use steadygraph::memory::Snapshot;
/// let before = Snapshot::take();
/// // One restore, or one step.
/// println!("{}", Snapshot::take().since(&before));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The blocks that hold memory, model by model and oldest first.
    pub blocks: Vec<Block>,
    /// The live bytes of the heap, if a [`CountingAllocator`](super::CountingAllocator) is the global allocator. Those of
    /// earlier snapshots that are still kept are among them.
    pub heap_bytes: Option<usize>,
    /// The resident memory of the whole process, if the system tells it.
    pub rss_bytes: Option<usize>,
    /// What the list of blocks takes of the heap.
    own_heap_bytes: usize,
}

/// What was added between two snapshots. A negative number is what was given back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Difference {
    /// The blocks whose size changed, those that grew most first.
    pub blocks: Vec<Change>,
    /// The change in the sum of all blocks.
    pub committed_bytes: isize,
    /// The change in the heap, without what the earlier snapshot itself takes.
    pub heap_bytes: Option<isize>,
    /// The change in the resident memory of the whole process.
    pub rss_bytes: Option<isize>,
}

/// A block whose size changed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// The block as it is now or, if it has gone, as it was.
    pub block: Block,
    /// The change in its size, which is negative if it has shrunk or gone.
    pub added_bytes: isize,
}

impl Snapshot {
    /// Reads every ledger. It waits for no run and no restore.
    pub fn take() -> Self {
        let (heap, start) = (HeapUsage::now(), bytes_of_thread());
        let blocks = all_blocks();
        Self {
            own_heap_bytes: bytes_of_thread().wrapping_sub(start),
            blocks,
            heap_bytes: (heap.allocations > 0).then_some(heap.live_bytes),
            rss_bytes: ProcessUsage::now().ok().map(|usage| usage.rss_bytes),
        }
    }

    /// The sum over all blocks, on whichever device.
    pub fn committed_bytes(&self) -> usize {
        self.blocks.iter().map(|block| block.committed_bytes).sum()
    }

    /// What has changed since an earlier snapshot.
    pub fn since(&self, earlier: &Snapshot) -> Difference {
        let mut changes = BTreeMap::new();
        for (blocks, sign) in [(&self.blocks, 1), (&earlier.blocks, -1)] {
            for block in blocks {
                let change = changes
                    .entry(block.id)
                    .or_insert_with(|| Change { block: block.clone(), added_bytes: 0 });
                change.added_bytes += sign * block.committed_bytes.cast_signed();
            }
        }
        let mut blocks: Vec<_> =
            changes.into_values().filter(|change| change.added_bytes != 0).collect();
        blocks.sort_by_key(|change| Reverse(change.added_bytes));
        let added =
            |now: Option<usize>, then: Option<usize>| Some(now?.wrapping_sub(then?).cast_signed());
        let heap_then = earlier.heap_bytes.map(|bytes| bytes.wrapping_add(earlier.own_heap_bytes));
        Difference {
            committed_bytes: blocks.iter().map(|change| change.added_bytes).sum(),
            blocks,
            heap_bytes: added(self.heap_bytes, heap_then),
            rss_bytes: added(self.rss_bytes, earlier.rss_bytes),
        }
    }

    /// Who holds what, for Graphviz: `dot -Tsvg`. Pins are red.
    pub fn to_dot(&self) -> String {
        let mut dot =
            String::from("digraph memory {\n  rankdir=LR;\n  node [fontname=sans, fontsize=10];\n");
        let mut line = |line: fmt::Arguments<'_>| _ = writeln!(dot, "  {line};");
        let users = self.blocks.iter().flat_map(|block| {
            block.pinned_by.iter().chain([&block.owner]).map(|&user| [user, block.root])
        });
        let users: BTreeSet<[Holder; 2]> = users.collect();
        for holder in BTreeSet::from_iter(users.iter().flatten()) {
            let label = quoted(&format!("{}\n{}", holder.kind, holder.line()));
            line(format_args!("n{} [label={label}]", holder.id));
        }
        for [user, root] in users.iter().filter(|[user, root]| user != root) {
            line(format_args!("n{} -> n{} [style=dashed, label=uses]", user.id, root.id));
        }
        for Block { id, purpose, device, committed_bytes, owner, pinned_by, .. } in &self.blocks {
            let label =
                quoted(&format!("{purpose}\n{} on {device}", human_bytes(*committed_bytes)));
            line(format_args!("n{id} [shape=box, label={label}]"));
            line(format_args!("n{} -> n{id}", owner.id));
            for pin in pinned_by {
                line(format_args!("n{} -> n{id} [color=red, fontcolor=red, label=pins]", pin.id));
            }
        }
        dot + "}\n"
    }

    /// Lists the largest holders, for the end of an out-of-memory message.
    pub(super) fn largest_on_host() -> String {
        const SHOWN: usize = 3;
        let mut blocks = all_blocks();
        blocks.retain(|block| block.device == Device::Cpu);
        let lines = by_owner(&blocks).into_iter().take(SHOWN).map(|owned| format!("\n{owned}"));
        lines.collect()
    }
}

/// All that one line of source has made, so that a thousand leaked sessions are one entry.
struct Owned<'a> {
    blocks: Vec<&'a Block>,
    bytes: usize,
}

fn by_owner(blocks: &[Block]) -> Vec<Owned<'_>> {
    let mut groups: BTreeMap<_, Vec<&Block>> = BTreeMap::new();
    blocks.iter().for_each(|block| {
        groups.entry((block.owner.kind, block.owner.line())).or_default().push(block)
    });
    let sum = |blocks: &[&Block]| blocks.iter().map(|block| block.committed_bytes).sum();
    let mut owned: Vec<_> =
        groups.into_values().map(|blocks| Owned { bytes: sum(&blocks), blocks }).collect();
    owned.sort_by_key(|owned| Reverse(owned.bytes));
    owned
}

impl fmt::Display for Owned<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (owner, bytes) = (self.blocks[0].owner, human_bytes(self.bytes));
        match BTreeSet::from_iter(self.blocks.iter().map(|block| block.owner.id)).len() {
            1 => write!(f, "{bytes:>10}  {owner}"),
            count => write!(f, "{bytes:>10}  {count} {}s made at {}", owner.kind, owner.line()),
        }
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for owned in by_owner(&self.blocks) {
            writeln!(f, "{owned}")?;
            let mut kinds: BTreeMap<_, (usize, usize)> = BTreeMap::new();
            for block in &owned.blocks {
                let pins: String =
                    block.pinned_by.iter().map(|pin| format!(", pinned by {pin}")).collect();
                let (bytes, count) = kinds
                    .entry(format!("{} on {}{pins}", block.purpose, block.device))
                    .or_default();
                (*bytes, *count) = (*bytes + block.committed_bytes, *count + 1);
            }
            for (kind, (bytes, count)) in kinds {
                let count = if count > 1 { format!(", {count} blocks") } else { String::new() };
                writeln!(f, "{:>22}  {kind}{count}", human_bytes(bytes))?;
            }
        }
        write!(f, "{:>10}  in all", human_bytes(self.committed_bytes()))?;
        self.heap_bytes.iter().try_for_each(|&bytes| write!(f, "; heap {}", human_bytes(bytes)))?;
        self.rss_bytes.iter().try_for_each(|&bytes| write!(f, "; resident {}", human_bytes(bytes)))
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 20;
        let signed = |bytes: isize| {
            format!("{}{}", if bytes < 0 { '-' } else { '+' }, human_bytes(bytes.unsigned_abs()))
        };
        for Change { block, added_bytes } in self.blocks.iter().take(SHOWN) {
            let Block { purpose, device, owner, .. } = block;
            writeln!(f, "{:>11}  {purpose:<9}  {device}  {owner}", signed(*added_bytes))?;
        }
        if self.blocks.len() > SHOWN {
            writeln!(f, "{:>11}  and {} more", "", self.blocks.len() - SHOWN)?;
        }
        write!(f, "{:>11}  in all", signed(self.committed_bytes))?;
        self.heap_bytes.iter().try_for_each(|&bytes| write!(f, "; heap {}", signed(bytes)))?;
        self.rss_bytes.iter().try_for_each(|&bytes| write!(f, "; resident {}", signed(bytes)))
    }
}
