//! Decides where groups begin and end, and makes their bodies.

use super::accesses::{Access, accesses};
use super::kernel::{BufferId, Kernel, SizeId, View};
use super::microbatch::{KernelGroup, MicrobatchPolicy};
use super::planner::{ArenaPlan, LiveBuffer};
use super::program::{Space, nominal};
use super::tables::Tables;
use crate::tensor::Dim;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

/// This bounds the padding in a workspace.
const MAX_KERNELS: usize = 256;
/// A result this small, such as a scale that comes from a shape, may be computed ahead of a group.
const MAX_HOISTED_BYTES: i64 = 256;
/// A product with this many times fewer rows than a group's first needs a larger microbatch to be
/// worth its weights, so it starts a group of its own.
const MAX_SHRINKING: i64 = 4;
const MIN_WEIGHTS_TO_MIND: i64 = 32 << 10;

/// What some kernels require of a group that they are in.
#[derive(Default)]
struct Needs {
    /// The most items into which their loops can all be cut.
    items: Option<Dim>,
    written: HashSet<BufferId>,
    /// The buffers that every item may read anywhere.
    whole: HashSet<BufferId>,
    /// Those of which each item has its own part.
    sliced: HashSet<BufferId>,
    /// The nominal rows and weights of the first product.
    product: Option<[i64; 2]>,
}

/// Forms the groups, for which it may move small kernels forward. `outputs` outlive the program.
pub(super) fn find_groups(
    kernels: &mut [Kernel],
    outputs: impl Iterator<Item = BufferId>,
    tables: &mut Tables,
    policy: MicrobatchPolicy,
) -> Vec<KernelGroup> {
    let (mut found, mut open, mut start) = (Vec::new(), Needs::default(), 0);
    for position in 0..kernels.len() {
        let needs = Needs::of(&kernels[position], tables).filter(|needs| !needs.is_conflicting());
        if position - start < MAX_KERNELS
            && needs.as_ref().is_some_and(|it| open.try_join(it, tables))
        {
            continue;
        }
        if open.items.is_some() && open.can_hoist(&kernels[position], tables) {
            kernels[start..=position].rotate_right(1);
            start += 1;
            continue;
        }
        found.extend(open.items.map(|items| (start..position, items)));
        start = position + usize::from(needs.is_none());
        open = needs.unwrap_or_default();
    }
    found.extend(open.items.map(|items| (start..kernels.len(), items)));
    found.retain(|(range, _)| range.len() > 1);

    let mut uses = HashMap::<BufferId, [usize; 2]>::new();
    let by_kernels = kernels.iter().enumerate().flat_map(|(time, kernel)| {
        kernel.reads().into_iter().chain(kernel.writes()).map(move |buffer| (time, buffer))
    });
    for (time, buffer) in by_kernels.chain(outputs.map(|buffer| (kernels.len(), buffer))) {
        uses.entry(buffer).or_insert([time; 2])[1] = time;
    }
    let build = |(range, items)| Builder::new(tables, items).build(kernels, range, &uses, policy);
    found.into_iter().map(build).collect()
}

fn exact_quotient(whole: &Dim, part: &Dim) -> Option<Dim> {
    Some(whole.floor_div(part)).filter(|quotient| quotient * part == *whole)
}

/// A large common factor, though not always the greatest.
fn common_factor(a: &Dim, b: &Dim) -> Option<Dim> {
    let mut candidates = vec![a.clone(), b.clone()];
    a.for_each_name(&mut |name| candidates.push(Dim::named(name)));
    if let (Some(mut x), Some(mut y)) = (a.as_usize(), b.as_usize()) {
        while y > 0 {
            (x, y) = (y, x % y);
        }
        candidates.push(x.into());
    }
    let divides = |factor: &Dim| {
        factor.fixed().is_none_or(|fixed| fixed > 1)
            && [a, b].iter().all(|whole| exact_quotient(whole, factor).is_some())
    };
    candidates.into_iter().find(divides)
}

/// A view that repeats along its first axis reads the same for every item.
fn is_repeated(view: &View, tables: &Tables) -> bool {
    view.axes.first().is_some_and(|axis| tables.dim(axis.stride).is(0))
}

impl Needs {
    fn of(kernel: &Kernel, tables: &Tables) -> Option<Self> {
        let mut needs = Self { written: [kernel.output()].into(), ..Self::default() };
        let mut lengths = Vec::new();
        if let Kernel::MatMul(product) = kernel {
            tables.dim(product.batch).is(1).then_some(())?;
            let [m, k, n] = [product.m, product.k, product.n].map(|it| nominal(tables.dim(it)));
            needs.product = Some([m, k.saturating_mul(n)]);
            // Winograd's method takes whole images.
            if let Some([height, width]) = product.winograd_size {
                let pixels = tables.dim(height) * tables.dim(width);
                lengths.push(exact_quotient(tables.dim(product.m), &pixels)?);
            }
        }
        for access in accesses(&mut kernel.clone())? {
            match access {
                Access::Length(length) => lengths.push(tables.dim(*length).clone()),
                Access::Dense(buffer) => _ = needs.sliced.insert(*buffer),
                Access::Whole(buffer) => _ = needs.whole.insert(buffer),
                Access::Along(view) if is_repeated(view, tables) => {
                    lengths.push(tables.dim(view.axes[0].length).clone());
                    needs.whole.insert(view.buffer);
                }
                // A view stays within its buffer. So if its first axis spans the buffer, each step
                // along that axis stays within its own part.
                Access::Along(view) => {
                    let axis = view.axes.first()?;
                    let span =
                        tables.dim(axis.length) * tables.dim(axis.stride) * view.dtype.size();
                    (span == *tables.bytes(view.buffer)).then_some(())?;
                    lengths.push(tables.dim(axis.length).clone());
                    needs.sliced.insert(view.buffer);
                }
            }
        }
        let first = lengths.first()?.clone();
        needs.items = Some(lengths.iter().try_fold(first, |a, b| common_factor(&a, b))?);
        Some(needs)
    }

    /// An item cannot read what other items write.
    fn is_conflicting(&self) -> bool {
        !self.written.is_disjoint(&self.whole)
    }

    fn try_join(&mut self, next: &Self, tables: &Tables) -> bool {
        let items = self.items.as_ref().zip(next.items.as_ref());
        let Some(items) = items.and_then(|(own, theirs)| common_factor(own, theirs)) else {
            return false;
        };
        let shrinks =
            self.product.zip(next.product).is_some_and(|([first, _], [rows, weights])| {
                rows.saturating_mul(MAX_SHRINKING) <= first && weights >= MIN_WEIGHTS_TO_MIND
            });
        let is_divisible =
            |buffer: &BufferId| exact_quotient(tables.bytes(*buffer), &items).is_some();
        if shrinks
            || !self.written.is_disjoint(&next.whole)
            || !self.whole.is_disjoint(&next.written)
            || !next.sliced.iter().all(is_divisible)
        {
            return false;
        }
        (self.items, self.product) = (Some(items), self.product.or(next.product));
        self.written.extend(&next.written);
        self.whole.extend(&next.whole);
        self.sliced.extend(&next.sliced);
        true
    }

    /// Whether a small kernel that follows these can run before them instead.
    fn can_hoist(&self, kernel: &Kernel, tables: &Tables) -> bool {
        let output = kernel.output();
        matches!(kernel, Kernel::Map(_))
            && tables.bytes(output).fixed().is_some_and(|bytes| bytes <= MAX_HOISTED_BYTES)
            && !(self.whole.contains(&output) || self.sliced.contains(&output))
            && kernel.reads().iter().all(|buffer| !self.written.contains(buffer))
    }
}

struct Builder<'a> {
    tables: &'a mut Tables,
    items: Dim,
    /// By the size that each stands for.
    lengths: BTreeMap<usize, (SizeId, [SizeId; 2])>,
    stand_ins: HashMap<BufferId, [BufferId; 2]>,
}

impl<'a> Builder<'a> {
    fn new(tables: &'a mut Tables, items: Dim) -> Self {
        Self { tables, items, lengths: BTreeMap::new(), stand_ins: HashMap::new() }
    }

    /// `uses` has the first and the last kernel that uses each buffer.
    fn build(
        mut self,
        program: &[Kernel],
        kernels: Range<usize>,
        uses: &HashMap<BufferId, [usize; 2]>,
        policy: MicrobatchPolicy,
    ) -> KernelGroup {
        let own = &program[kernels.clone()];
        let mut locals = Vec::from_iter(own.iter().map(Kernel::output).filter(|buffer| {
            self.tables.spaces[*buffer] == Space::Arena
                && uses[buffer].iter().all(|time| kernels.contains(time))
        }));
        locals.sort_unstable();
        locals.dedup();
        let live = locals.iter().enumerate().map(|(position, buffer)| LiveBuffer {
            buffer: position,
            nominal_bytes: self.tables.nominal_bytes(*buffer),
            live_ranges: [uses[buffer].map(|time| time - kernels.start)].into(),
        });
        let live = Vec::from_iter(live);
        let plan = ArenaPlan::new(&live);
        let nominal_bytes = plan.place(
            |position| live[position].nominal_bytes,
            &mut vec![Default::default(); live.len()],
        );

        let workspace_bytes = self.tables.add_size(nominal_bytes.into());
        let workspace = self.tables.add_buffer(Space::Arena, workspace_bytes);
        let [none, microbatch, microbatch_bytes] =
            [(); 3].map(|()| self.tables.add_size(Dim::ZERO));
        let first_locals = [(); 2].map(|()| {
            let first = self.tables.spaces.len();
            locals.iter().for_each(|_| _ = self.tables.add_buffer(Space::Local, none));
            first
        });
        for (position, &buffer) in locals.iter().enumerate() {
            self.stand_ins.insert(buffer, first_locals.map(|first| first + position));
        }
        let bodies = [0, 1].map(|body| own.iter().map(|it| self.copy(it, body, none)).collect());
        let with_bytes = |buffer| (buffer, self.per_item(self.tables.buffer_bytes[buffer]));
        KernelGroup {
            locals: locals.into_iter().map(with_bytes).collect(),
            items: self.tables.add_size(self.items),
            lengths: self.lengths.into_values().collect(),
            kernels,
            bodies,
            microbatch,
            workspace,
            microbatch_bytes,
            workspace_bytes,
            first_locals,
            plan,
            policy,
        }
    }

    fn per_item(&mut self, size: SizeId) -> SizeId {
        self.tables.add_size(self.tables.dim(size).floor_div(&self.items))
    }

    fn copy(&mut self, kernel: &Kernel, body: usize, none: SizeId) -> Kernel {
        let mut copy = kernel.clone();
        for access in accesses(&mut copy).into_iter().flatten() {
            match access {
                Access::Length(length) => *length = self.scaled(*length)[body],
                Access::Dense(buffer) => *buffer = self.stand_in(*buffer, none)[body],
                Access::Along(view) => {
                    view.axes[0].length = self.scaled(view.axes[0].length)[body];
                    if !is_repeated(view, self.tables) {
                        view.buffer = self.stand_in(view.buffer, none)[body];
                    }
                }
                Access::Whole(_) => {}
            }
        }
        copy
    }

    fn scaled(&mut self, length: SizeId) -> [SizeId; 2] {
        if !self.lengths.contains_key(&length.0) {
            let (each, scaled) =
                (self.per_item(length), [(); 2].map(|()| self.tables.add_size(Dim::ZERO)));
            self.lengths.insert(length.0, (each, scaled));
        }
        self.lengths[&length.0].1
    }

    fn stand_in(&mut self, whole: BufferId, none: SizeId) -> [BufferId; 2] {
        if !self.stand_ins.contains_key(&whole) {
            let item_bytes = self.per_item(self.tables.buffer_bytes[whole]);
            let slab = self.tables.add_buffer(Space::Slab { whole, item_bytes }, none);
            self.stand_ins.insert(whole, [slab; 2]);
        }
        self.stand_ins[&whole]
    }
}
