//! Elementwise code for the interpreter in `kernels/map.cu`, and checks of values.

use super::status::signature;
use super::{Frame, MANY_BLOCKS, grid, total};
use crate::backend::cuda::params::{
    self, Access, Axis, CELLS, Cell, Check, Divisor, Guarded, Guards, Job, Kind, MOST_GUARDS,
    MOST_JOBS, Step, THREADS,
};
use crate::backend::cuda::stream::{Grid, Sink};
use crate::backend::refusal::TOO_LARGE;
use crate::compile::kernel::{BufferId, Code, Guard, Instruction, Map, Registers, Update, View};
use crate::error::{Result, ensure};
use crate::tensor::DType;

/// What a block may have without asking for more.
const SHARED_BYTES: usize = 48 << 10;
/// The elements of a quad.
const LANES: usize = 4;
/// From this many elements on, a thread takes [`WIDE_QUADS`], and so has more loads under way.
const FEWEST_WIDE: usize = 1 << 19;
const WIDE_QUADS: usize = 4;
/// What a block of `guard` takes.
const GUARDED_PER_BLOCK: usize = 16 * THREADS;

/// How the jobs of one launch run.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    /// None reads what another writes.
    AtOnce,
    /// In one block.
    InTurn,
}

/// The jobs of one launch, as they are added. Steps fill the cells from the front, and axes from
/// the back, where the last two serve every access with one axis and a stride of 0 or 1.
struct Assembly {
    params: params::Map,
    order: Order,
    step_count: usize,
    first_axis: usize,
    has_wide_words: bool,
}

impl Assembly {
    fn new(order: Order, status: u64) -> Self {
        let mut cells = [Cell { axis: Axis::default() }; CELLS];
        cells[CELLS - 2] = Cell { axis: Axis { stride: 1, ..Axis::default() } };
        let jobs = [Job::default(); MOST_JOBS];
        let params =
            params::Map { status, job_count: 0, register_count: 1, commits: 0, jobs, cells };
        Self { params, order, step_count: 0, first_axis: CELLS - 2, has_wide_words: false }
    }

    /// Launches the jobs so far, if one more of that many cells might not fit.
    fn make_room(&mut self, cells: usize, sink: &dyn Sink) -> Result<()> {
        if self.params.job_count as usize == MOST_JOBS || self.step_count + cells > self.first_axis
        {
            self.launch(sink)?;
            let commits = self.params.commits;
            *self = Self::new(self.order, self.params.status);
            self.params.commits = commits;
        }
        Ok(())
    }

    /// Makes a job of the steps since the last one.
    fn end_job(&mut self, count: usize) -> Result<()> {
        let index = self.params.job_count as usize;
        self.params.jobs[index] = Job {
            count: total([count])? as u32,
            first_step: self.params.jobs[..index].last().map_or(0, |job| job.end_step),
            end_step: self.step_count as u16,
            ..Job::default()
        };
        self.params.job_count += 1;
        Ok(())
    }

    fn check_room(&self, cells: usize) -> Result<()> {
        let fits = self.step_count + cells <= self.first_axis;
        ensure!(fits, Unsupported, "an elementwise chain or an update is too long for a GPU");
        Ok(())
    }

    /// A load or a store, without its register.
    fn access(&mut self, kind: Kind, view: &params::View) -> Result<Step> {
        let axes = view.axes();
        let first = if let [Axis { stride: stride @ (0 | 1), .. }] = *axes {
            CELLS - 1 - stride as usize
        } else {
            self.check_room(axes.len())?;
            self.first_axis -= axes.len();
            let cells = self.params.cells[self.first_axis..].iter_mut();
            cells.zip(axes).for_each(|(cell, &axis)| *cell = Cell { axis });
            self.first_axis
        };
        let has_whole_quads = axes.len() == 1 || axes[0].length.value.is_multiple_of(LANES as u32);
        let access = match axes[0].stride {
            0 if has_whole_quads => Access::Repeated,
            1 if has_whole_quads && view.is_aligned_from(1) => Access::AlignedQuad,
            _ => Access::Scattered,
        };
        let operands = [0, first as u8, axes.len() as u8];
        Ok(Step { kind, datum: view.start, op: access as u8, operands, ..Step::default() })
    }

    fn push(&mut self, step: Step, dtype: DType) -> Result<()> {
        self.check_room(1)?;
        let params = &mut self.params;
        params.cells[self.step_count] = Cell { step: Step { dtype: dtype as u8, ..step } };
        self.step_count += 1;
        params.register_count = params.register_count.max(u32::from(step.result) + 1);
        self.has_wide_words |= dtype == DType::I64;
        Ok(())
    }

    fn store(&mut self, register: usize, dtype: DType, to: &params::View) -> Result<()> {
        let mut step = self.access(Kind::Store, to)?;
        step.operands[0] = register as u8;
        self.push(step, dtype)
    }

    fn launch(&mut self, sink: &dyn Sink) -> Result<()> {
        let (all, params) = (&sink.gpu().functions, &mut self.params);
        let halves = params.register_count as usize * (1 + usize::from(self.has_wide_words));
        let threads_for = |quads: usize| SHARED_BYTES / (halves * quads * LANES * size_of::<u32>());
        let jobs = &mut params.jobs[..params.job_count as usize];
        let elements: usize = jobs.iter().map(|job| job.count as usize).sum();
        let (function, quads) = match elements >= FEWEST_WIDE && threads_for(WIDE_QUADS) >= 64 {
            true => (&all.map_wide, WIDE_QUADS),
            false => (&all.map, 1),
        };
        let (threads, mut end) = (THREADS.min(1 << threads_for(quads).ilog2()), 0);
        for job in jobs {
            (job.first_block, job.blocks) = match self.order {
                Order::AtOnce => (end, job.count.div_ceil((threads * quads * LANES) as u32)),
                Order::InTurn => (0, job.count.min(1)),
            };
            end = end.max(job.first_block + job.blocks);
        }
        let shared_bytes = threads * halves * quads * LANES * size_of::<u32>();
        sink.launch(function, Grid { blocks: [end as usize, 1], threads, shared_bytes }, params)
    }
}

fn dense(start: u64, count: usize) -> params::View {
    let mut view = params::View::at(start);
    view.axes[0] = Axis { length: Divisor::new(count), stride: 1 };
    view
}

/// No fewer than the code's steps and axes take.
fn cells_of(code: &Code) -> usize {
    let axes = |(instruction, _): &(Instruction, DType)| match instruction {
        Instruction::Load(View { axes, .. }) => axes.len(),
        _ => 0,
    };
    code.len() + code.iter().map(axes).sum::<usize>()
}

impl Frame<'_> {
    /// Whether one block does it sooner than a launch of its own would.
    pub(super) fn is_small(&self, map: &Map) -> bool {
        self.layout.size(map.count) <= THREADS * LANES
    }

    /// One map, or several that are [small](Self::is_small).
    pub(super) fn maps<'k>(&self, maps: impl Iterator<Item = &'k Map>) -> Result<()> {
        let mut assembly = Assembly::new(Order::InTurn, self.status);
        for map @ Map { count, code, registers, output } in maps {
            if !self.is_small(map) {
                assembly.order = Order::AtOnce;
            }
            let count = self.layout.size(*count);
            assembly.make_room(cells_of(code) + 1 + output.axes.len(), self.sink)?;
            self.assemble(&mut assembly, count, code, registers, &[])?;
            assembly.store(registers[code.len() - 1].index, output.dtype, &self.view(output)?)?;
            assembly.end_job(count)?;
        }
        assembly.launch(self.sink)
    }

    /// An update reads no variable that another writes.
    pub(super) fn updates<'k>(&self, updates: impl Iterator<Item = &'k Update>) -> Result<()> {
        let mut assembly = Assembly::new(Order::AtOnce, self.status);
        assembly.params.commits = 1;
        for Update { count, code, registers, stores } in updates {
            let count = self.layout.size(*count);
            assembly.make_room(cells_of(code) + stores.len(), self.sink)?;
            self.assemble(&mut assembly, count, code, registers, stores)?;
            for &(variable, result) in stores {
                let variable = dense(self.buffer(variable), count);
                assembly.store(registers[result].index, code[result].1, &variable)?;
            }
            assembly.end_job(count)?;
        }
        assembly.launch(self.sink)
    }

    fn assemble(
        &self,
        assembly: &mut Assembly,
        count: usize,
        code: &Code,
        registers: &Registers,
        stores: &[(BufferId, usize)],
    ) -> Result<()> {
        for ((instruction, dtype), register) in code.iter().zip(registers) {
            let step = |kind, op: u8, datum| Step { kind, op, datum, ..Step::default() };
            let mut step = match *instruction {
                Instruction::Load(ref view) => assembly.access(Kind::Load, &self.view(view)?)?,
                Instruction::Current(store) => {
                    assembly.access(Kind::Load, &dense(self.buffer(stores[store].0), count))?
                }
                Instruction::Size(size) => step(Kind::Number, 0, self.layout.signed(size) as u64),
                Instruction::Zero => step(Kind::Number, 0, 0),
                Instruction::Position => step(Kind::Position, 0, 0),
                Instruction::Random(stream) => step(Kind::Random, 0, stream),
                Instruction::Unary(op, _) => step(Kind::Unary, op as u8, 0),
                Instruction::Binary(op, ..) => step(Kind::Binary, op as u8, 0),
                Instruction::Select(..) => step(Kind::Select, 0, 0),
                Instruction::Cast(_) => step(Kind::Cast, 0, 0),
            };
            for (slot, operand) in step.operands.iter_mut().zip(instruction.operands()) {
                (*slot, step.operand_dtype) =
                    (registers[operand].index as u8, code[operand].1 as u8);
            }
            assembly.push(Step { result: register.index as u8, ..step }, *dtype)?;
        }
        Ok(())
    }

    pub(super) fn guards<'k>(&self, guards: impl Iterator<Item = &'k Guard>) -> Result<()> {
        let mut guards = guards.filter(|guard| self.layout.size(guard.count) > 0).peekable();
        while guards.peek().is_some() {
            let each = [Guarded::default(); MOST_GUARDS];
            let mut params = Guards { status: self.status, count: 0, limit: TOO_LARGE, each };
            let mut blocks = 0;
            for (slot, guard) in params.each.iter_mut().zip(&mut guards) {
                let count = self.count(guard.count)?;
                *slot = Guarded {
                    values: self.view(&guard.values)?.start,
                    count: count as u32,
                    kernel: signature(guard.output),
                    first_block: blocks as u32,
                };
                blocks += count.div_ceil(GUARDED_PER_BLOCK);
                params.count += 1;
            }
            self.launch(&self.functions().guard, [blocks, 1], &params)?;
        }
        Ok(())
    }
}

/// Notes in the status a float that is not finite as an `f32`.
pub(in crate::backend::cuda) fn check(
    sink: &dyn Sink,
    (values, dtype, count): (u64, DType, usize),
    allows_infinite: bool,
    status: u64,
) -> Result<()> {
    let blocks = total([count])?.div_ceil(THREADS * LANES).min(8 * MANY_BLOCKS);
    let (dtype, count, allows_infinite) = (dtype as u32, count as u32, allows_infinite.into());
    let params = Check { status, values, dtype, count, allows_infinite };
    sink.launch(&sink.gpu().functions.check, grid([blocks, 1]), &params)
}

/// Copies floats of any width as `f32`.
pub(in crate::backend::cuda) fn convert(
    sink: &dyn Sink,
    (from, dtype, count): (u64, DType, usize),
    to: u64,
) -> Result<()> {
    let mut assembly = Assembly::new(Order::AtOnce, 0);
    let load = assembly.access(Kind::Load, &dense(from, count))?;
    assembly.push(load, dtype)?;
    assembly.store(0, DType::F32, &dense(to, count))?;
    assembly.end_job(count)?;
    assembly.launch(sink)
}
