//! Elementwise code for the interpreter in `kernels/map.cu`, and checks of values.

use super::status::kernel_id;
use super::{Launcher, checked_size};
use crate::backend::cuda::params::{
    Access, CELLS, CodeCell, DeviceAxis, DeviceView, Divisor, GuardParams, GuardedTensor, Instr,
    MAX_GUARDS, MAX_TASKS, MapParams, MapTask, Opcode, THREADS, dtype_code,
};
use crate::backend::cuda::stream::{Grid, Sink};
use crate::backend::cuda::target::VEC4;
use crate::backend::refusal::TOO_LARGE;
use crate::compile::kernel::{BufferId, Code, Guard, Instruction, Map, Registers, Update, View};
use crate::error::{Result, ensure};
use crate::tensor::DType;

/// The shared memory that a block may have without opting in to more.
const SHARED_BYTES: usize = 48 << 10;
/// From this many elements on, a thread takes [`WIDE_VEC4S`], and so has more loads in flight.
const MIN_WIDE: usize = 1 << 19;
const WIDE_VEC4S: usize = 4;
const GUARDED_PER_BLOCK: usize = 16 * THREADS;

#[derive(Clone, Copy, PartialEq)]
enum TaskOrder {
    /// No task reads what another writes.
    Concurrent,
    /// The tasks run in order, in one block.
    Sequential,
}

/// Builds the argument of one launch. Instructions fill the cells from the front, and axes from the
/// back, where the last two serve every access with one axis and a stride of 0 or 1.
struct MapBuilder {
    params: MapParams,
    order: TaskOrder,
    instr_count: usize,
    first_axis: usize,
    has_wide_words: bool,
}

impl MapBuilder {
    fn new(order: TaskOrder, status: u64) -> Self {
        let mut cells = [CodeCell { axis: DeviceAxis::default() }; CELLS];
        cells[CELLS - 2] = CodeCell { axis: DeviceAxis { stride: 1, ..DeviceAxis::default() } };
        let tasks = [MapTask::default(); MAX_TASKS];
        let params = MapParams {
            status,
            task_count: 0,
            register_count: 1,
            writes_variables: 0,
            tasks,
            cells,
        };
        Self { params, order, instr_count: 0, first_axis: CELLS - 2, has_wide_words: false }
    }

    /// Launches the tasks so far, if one more of that many cells might not fit.
    fn make_room(&mut self, cells: usize, sink: &dyn Sink) -> Result<()> {
        if self.params.task_count as usize == MAX_TASKS
            || self.instr_count + cells > self.first_axis
        {
            self.launch(sink)?;
            let writes_variables = self.params.writes_variables;
            *self = Self::new(self.order, self.params.status);
            self.params.writes_variables = writes_variables;
        }
        Ok(())
    }

    /// Makes a task of the instructions since the last one.
    fn end_task(&mut self, count: usize) -> Result<()> {
        let index = self.params.task_count as usize;
        self.params.tasks[index] = MapTask {
            count: checked_size([count])? as u32,
            first_instr: self.params.tasks[..index].last().map_or(0, |task| task.end_instr),
            end_instr: self.instr_count as u16,
            ..MapTask::default()
        };
        self.params.task_count += 1;
        Ok(())
    }

    fn check_room(&self, cells: usize) -> Result<()> {
        let fits = self.instr_count + cells <= self.first_axis;
        ensure!(fits, Unsupported, "an elementwise chain or an update is too long for a GPU");
        Ok(())
    }

    /// A load or a store, without its register.
    fn access(&mut self, opcode: Opcode, view: &DeviceView) -> Result<Instr> {
        let axes = view.axes();
        let first = if let [DeviceAxis { stride: stride @ (0 | 1), .. }] = *axes {
            CELLS - 1 - stride as usize
        } else {
            self.check_room(axes.len())?;
            self.first_axis -= axes.len();
            let cells = self.params.cells[self.first_axis..].iter_mut();
            cells.zip(axes).for_each(|(cell, &axis)| *cell = CodeCell { axis });
            self.first_axis
        };
        let has_whole_vec4s = axes.len() == 1 || axes[0].length.value.is_multiple_of(VEC4 as u32);
        let access = match axes[0].stride {
            0 if has_whole_vec4s => Access::Repeated,
            1 if has_whole_vec4s && view.is_aligned_from(1) => Access::AlignedVec4,
            _ => Access::Scattered,
        };
        let operands = [0, first as u8, axes.len() as u8];
        Ok(Instr { opcode, immediate: view.start, op: access as u8, operands, ..Instr::default() })
    }

    fn push(&mut self, instr: Instr, dtype: DType) -> Result<()> {
        self.check_room(1)?;
        let params = &mut self.params;
        params.cells[self.instr_count] =
            CodeCell { instr: Instr { dtype: dtype_code(dtype), ..instr } };
        self.instr_count += 1;
        params.register_count = params.register_count.max(u32::from(instr.result) + 1);
        self.has_wide_words |= dtype == DType::I64;
        Ok(())
    }

    fn store(&mut self, register: usize, dtype: DType, to: &DeviceView) -> Result<()> {
        let mut instr = self.access(Opcode::Store, to)?;
        instr.operands[0] = register as u8;
        self.push(instr, dtype)
    }

    fn launch(&mut self, sink: &dyn Sink) -> Result<()> {
        let (all, params) = (sink.gpu().functions.map()?, &mut self.params);
        let halves = params.register_count as usize * (1 + usize::from(self.has_wide_words));
        let threads_for = |vec4s: usize| SHARED_BYTES / (halves * vec4s * VEC4 * size_of::<u32>());
        let tasks = &mut params.tasks[..params.task_count as usize];
        let elements: usize = tasks.iter().map(|task| task.count as usize).sum();
        let (function, vec4s) = match elements >= MIN_WIDE && threads_for(WIDE_VEC4S) >= 64 {
            true => (&all.map_wide, WIDE_VEC4S),
            false => (&all.map, 1),
        };
        let (threads, mut end) = (THREADS.min(1 << threads_for(vec4s).ilog2()), 0);
        for task in tasks {
            (task.first_block, task.blocks) = match self.order {
                TaskOrder::Concurrent => {
                    (end, task.count.div_ceil((threads * vec4s * VEC4) as u32))
                }
                TaskOrder::Sequential => (0, task.count.min(1)),
            };
            end = end.max(task.first_block + task.blocks);
        }
        let shared_bytes = threads * halves * vec4s * VEC4 * size_of::<u32>();
        sink.launch(function, Grid { blocks: [end as usize, 1], threads, shared_bytes }, params)
    }
}

fn dense(start: u64, count: usize) -> DeviceView {
    let mut view = DeviceView::at(start);
    view.axes[0] = DeviceAxis { length: Divisor::new(count), stride: 1 };
    view
}

/// An upper bound on the cells that the code's instructions and axes take.
fn cells_of(code: &Code) -> usize {
    let axes = |(instruction, _): &(Instruction, DType)| match instruction {
        Instruction::Load(View { axes, .. }) => axes.len(),
        _ => 0,
    };
    code.len() + code.iter().map(axes).sum::<usize>()
}

impl Launcher<'_> {
    /// Whether one block computes the map sooner than a launch of its own would.
    pub(super) fn is_small(&self, map: &Map) -> bool {
        self.layout.size(map.count) <= THREADS * VEC4
    }

    /// Launches one map, or several that are [small](Self::is_small).
    pub(super) fn maps<'k>(&self, maps: impl Iterator<Item = &'k Map>) -> Result<()> {
        let mut builder = MapBuilder::new(TaskOrder::Sequential, self.status);
        for map @ Map { count, code, registers, output } in maps {
            if !self.is_small(map) {
                builder.order = TaskOrder::Concurrent;
            }
            let count = self.layout.size(*count);
            builder.make_room(cells_of(code) + 1 + output.axes.len(), self.sink)?;
            self.encode(&mut builder, count, code, registers, &[])?;
            builder.store(registers[code.len() - 1].index, output.dtype, &self.view(output)?)?;
            builder.end_task(count)?;
        }
        builder.launch(self.sink)
    }

    /// Updates run concurrently, since none reads a variable that another writes.
    pub(super) fn updates<'k>(&self, updates: impl Iterator<Item = &'k Update>) -> Result<()> {
        let mut builder = MapBuilder::new(TaskOrder::Concurrent, self.status);
        builder.params.writes_variables = 1;
        for Update { count, code, registers, stores } in updates {
            let count = self.layout.size(*count);
            builder.make_room(cells_of(code) + stores.len(), self.sink)?;
            self.encode(&mut builder, count, code, registers, stores)?;
            for &(variable, result) in stores {
                let variable = dense(self.buffer(variable), count);
                builder.store(registers[result].index, code[result].1, &variable)?;
            }
            builder.end_task(count)?;
        }
        builder.launch(self.sink)
    }

    fn encode(
        &self,
        builder: &mut MapBuilder,
        count: usize,
        code: &Code,
        registers: &Registers,
        stores: &[(BufferId, usize)],
    ) -> Result<()> {
        for ((instruction, dtype), register) in code.iter().zip(registers) {
            let instr =
                |opcode, op: u8, immediate| Instr { opcode, op, immediate, ..Instr::default() };
            let mut instr = match *instruction {
                Instruction::Load(ref view) => builder.access(Opcode::Load, &self.view(view)?)?,
                Instruction::Current(store) => {
                    builder.access(Opcode::Load, &dense(self.buffer(stores[store].0), count))?
                }
                Instruction::Size(size) => {
                    instr(Opcode::FloatBits, 0, self.layout.signed(size) as u64)
                }
                Instruction::Zero => instr(Opcode::FloatBits, 0, 0),
                Instruction::Position => instr(Opcode::Position, 0, 0),
                Instruction::Random(stream) => instr(Opcode::Random, 0, stream),
                Instruction::Unary(op, _) => instr(Opcode::Unary, op as u8, 0),
                Instruction::Binary(op, ..) => instr(Opcode::Binary, op as u8, 0),
                Instruction::Select(..) => instr(Opcode::Select, 0, 0),
                Instruction::Cast(_) => instr(Opcode::Cast, 0, 0),
            };
            for (slot, operand) in instr.operands.iter_mut().zip(instruction.operands()) {
                (*slot, instr.operand_dtype) =
                    (registers[operand].index as u8, dtype_code(code[operand].1));
            }
            builder.push(Instr { result: register.index as u8, ..instr }, *dtype)?;
        }
        Ok(())
    }

    pub(super) fn guards<'k>(&self, guards: impl Iterator<Item = &'k Guard>) -> Result<()> {
        let mut guards = guards.filter(|guard| self.layout.size(guard.count) > 0).peekable();
        while guards.peek().is_some() {
            let each = [GuardedTensor::default(); MAX_GUARDS];
            let mut params = GuardParams { status: self.status, count: 0, limit: TOO_LARGE, each };
            let mut blocks = 0;
            for (slot, guard) in params.each.iter_mut().zip(&mut guards) {
                let count = self.count(guard.count)?;
                *slot = GuardedTensor {
                    values: self.view(&guard.values)?.start,
                    count: count as u32,
                    kernel: kernel_id(guard.output),
                    first_block: blocks as u32,
                };
                blocks += count.div_ceil(GUARDED_PER_BLOCK);
                params.count += 1;
            }
            self.launch(&self.functions().map()?.guard, [blocks, 1], &params)?;
        }
        Ok(())
    }
}
