// Fused elementwise code, an optimizer's whole update included, in one pass over memory.
//
// The code is interpreted, since compiling it would need a toolkit. All threads take the same
// branches, each for vec4s of neighbouring elements, and their registers lie in shared memory. A
// launch costs more than a small task, so one launch takes several.
#include "scalar.cuh"

enum Opcode { LOAD, STORE, NUMBER, POSITION, RANDOM, UNARY, BINARY, SELECT, CAST };

// How the four elements of a vec4 lie in memory.
enum Access { SCATTERED, ALIGNED_VEC4, REPEATED };

struct Instr {
  // An address, a number, or a stream of random draws.
  u64 immediate;
  // For a load or a store, `op` is the access, `b` the first of its axes and `c` their number.
  u8 opcode, op, dtype, operand_dtype;
  u8 result, a, b, c;
};

union CodeCell {
  Instr instr;
  DeviceAxis axis;
};

// Tasks that have the same block run in order.
struct MapTask {
  u32 count, first_block, blocks;
  u16 first_instr, end_instr;
};

struct MapParams {
  Status* status;
  u32 task_count, register_count;
  // A launch that writes variables does nothing once the run has been refused.
  u32 writes_variables;
  MapTask tasks[16];
  CodeCell cells[238];
};

// The registers of one vec4. The upper halves of 64-bit words, if any, follow all the lower ones.
struct Registers {
  float4* first;
  u32 stride, count;

  INLINE float4& vec4(u32 index) const { return first[index * stride]; }
  INLINE i32& half(u32 index, u32 lane) const { return ((i32*)&vec4(index))[lane]; }

  INLINE i64 get(u32 index, u32 dtype, u32 lane) const {
    i32 low = half(index, lane);
    return dtype == I64 ? (i64)((u64)half(index + count, lane) << 32 | (u32)low) : low;
  }

  INLINE void set(u32 index, u32 dtype, u32 lane, i64 word) const {
    half(index, lane) = (i32)word;
    if (dtype == I64) half(index + count, lane) = (i32)(word >> 32);
  }
};

INLINE u64 mix(u64 key, u64 position) {
  u64 bits = key + (position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

INLINE float uniform(u64 key, u32 position) {
  return ((float)(u32)(mix(key, position) >> 41) + 0.5f) / (1 << 23);
}

INLINE i32 offset_in(const MapParams& p, const Instr& instr, u32 position) {
  return offset_along(&p.cells[instr.b].axis, instr.c, position);
}

// Executes any instruction for one element.
INLINE void execute_scalar(const MapParams& p, const Instr& instr, Registers r, u32 position,
                           u32 lane) {
  i64 word;
  switch (instr.opcode) {
    case LOAD:
      word = load_word((void*)instr.immediate, instr.dtype, offset_in(p, instr, position));
      break;
    case STORE:
      word = r.get(instr.a, instr.dtype, lane);
      return store_word((void*)instr.immediate, instr.dtype, offset_in(p, instr, position), word);
    case NUMBER: word = instr.immediate; break;
    case POSITION: word = position; break;
    case RANDOM: word = word_of(uniform(mix(p.status->key, instr.immediate), position)); break;
    case UNARY: word = word_of(on_float(instr.op, float_of(r.half(instr.a, lane)))); break;
    case BINARY:
      word = on_words(instr.op, instr.operand_dtype, r.get(instr.a, instr.operand_dtype, lane),
                      r.get(instr.b, instr.operand_dtype, lane));
      break;
    case SELECT: word = r.get(r.half(instr.a, lane) ? instr.b : instr.c, instr.dtype, lane); break;
    default:
      word = cast_word(r.get(instr.a, instr.operand_dtype, lane), instr.operand_dtype, instr.dtype);
  }
  r.set(instr.result, instr.dtype, lane, word);
}

template <u32 OP>
INLINE float4 on_vec4s(float4 a, float4 b) {
  return make_float4(float_of(on_floats(OP, a.x, b.x)), float_of(on_floats(OP, a.y, b.y)),
                     float_of(on_floats(OP, a.z, b.z)), float_of(on_floats(OP, a.w, b.w)));
}

// One thread's vec4s of a task, which lie a block's width apart. Past the end they repeat the last
// element, and are not stored.
template <u32 VEC4S>
struct ThreadWork {
  const MapParams& p;
  float4* shared;
  u32 first, count;

  INLINE u32 position(u32 vec4) const { return first + vec4 * 4 * blockDim.x; }

  INLINE float4& at(u32 index, u32 vec4) const {
    return shared[(index * VEC4S + vec4) * blockDim.x];
  }

  INLINE bool takes_whole_vec4s(const Instr& instr) const {
    return instr.op != SCATTERED && (count % 4 == 0 || position(VEC4S - 1) + 4 <= count);
  }

  INLINE void find_vec4s(const Instr& instr, i32* offsets) const {
    offsets_along<VEC4S>(&p.cells[instr.b].axis, instr.c, first, 4 * blockDim.x, count - 4, offsets);
  }

  INLINE void find_lanes(const Instr& instr, u32 vec4, i32* offsets) const {
    offsets_along<4>(&p.cells[instr.b].axis, instr.c, position(vec4), 1, count - 1, offsets);
  }

  // All results are computed before one is written, so that their loads overlap.
  template <class Compute>
  INLINE bool fill(const Instr& instr, Compute compute) const {
    float4 results[VEC4S];
#pragma unroll
    for (u32 vec4 = 0; vec4 < VEC4S; vec4++) results[vec4] = compute(vec4);
#pragma unroll
    for (u32 vec4 = 0; vec4 < VEC4S; vec4++) at(instr.result, vec4) = results[vec4];
    return true;
  }

  INLINE bool load(const Instr& instr) const {
    const float* start = (const float*)instr.immediate;
    if (takes_whole_vec4s(instr)) {
      i32 offsets[VEC4S];
      find_vec4s(instr, offsets);
      if (instr.op == REPEATED) return fill(instr, [&](u32 vec4) { return splat(start[offsets[vec4]]); });
      return fill(instr, [&](u32 vec4) { return *(const float4*)(start + offsets[vec4]); });
    }
#pragma unroll 1
    for (u32 vec4 = 0; vec4 < VEC4S && position(vec4) < count; vec4++) {
      i32 lanes[4];
      find_lanes(instr, vec4, lanes);
      at(instr.result, vec4) =
          make_float4(start[lanes[0]], start[lanes[1]], start[lanes[2]], start[lanes[3]]);
    }
    return true;
  }

  INLINE bool store(const Instr& instr) const {
    float* start = (float*)instr.immediate;
    if (takes_whole_vec4s(instr) && instr.op == ALIGNED_VEC4) {
      i32 offsets[VEC4S];
      find_vec4s(instr, offsets);
#pragma unroll
      for (u32 vec4 = 0; vec4 < VEC4S; vec4++) {
        if (position(vec4) < count) *(float4*)(start + offsets[vec4]) = at(instr.a, vec4);
      }
      return true;
    }
#pragma unroll 1
    for (u32 vec4 = 0; vec4 < VEC4S && position(vec4) < count; vec4++) {
      i32 lanes[4];
      find_lanes(instr, vec4, lanes);
      float4 x = at(instr.a, vec4);
      start[lanes[0]] = x.x;
      if (position(vec4) + 1 < count) start[lanes[1]] = x.y;
      if (position(vec4) + 2 < count) start[lanes[2]] = x.z;
      if (position(vec4) + 3 < count) start[lanes[3]] = x.w;
    }
    return true;
  }

  template <u32 OP>
  INLINE bool combine(const Instr& instr) const {
    return fill(instr, [&](u32 vec4) { return on_vec4s<OP>(at(instr.a, vec4), at(instr.b, vec4)); });
  }

  INLINE bool select(const Instr& instr) const {
    return fill(instr, [&](u32 vec4) {
      float4 flags = at(instr.a, vec4), b = at(instr.b, vec4), c = at(instr.c, vec4);
      return make_float4(word_of(flags.x) ? b.x : c.x, word_of(flags.y) ? b.y : c.y,
                         word_of(flags.z) ? b.z : c.z, word_of(flags.w) ? b.w : c.w);
    });
  }

  // Executes the common instructions on floats for whole vec4s. Returns false for any other.
  INLINE bool execute_vector(const Instr& instr) const {
    if (instr.opcode == BINARY && is_float(instr.operand_dtype)) {
      switch (instr.op) {
        case ADD: return combine<ADD>(instr);
        case SUB: return combine<SUB>(instr);
        case MUL: return combine<MUL>(instr);
        case DIV: return combine<DIV>(instr);
        case MAX: return combine<MAX>(instr);
        case MIN: return combine<MIN>(instr);
        case EQUAL: return combine<EQUAL>(instr);
        case LESS: return combine<LESS>(instr);
        case LESS_EQUAL: return combine<LESS_EQUAL>(instr);
        default: return false;
      }
    }
    if (instr.dtype != F32) return false;
    switch (instr.opcode) {
      case LOAD: return load(instr);
      case STORE: return store(instr);
      case NUMBER: return fill(instr, [&](u32) { return splat(float_of(instr.immediate)); });
      case UNARY: return fill(instr, [&](u32 vec4) { return activate(instr.op, at(instr.a, vec4)); });
      case SELECT: return select(instr);
      default: return false;
    }
  }

  INLINE void execute(const Instr& instr) const {
    if (execute_vector(instr)) return;
#pragma unroll 1
    for (u32 lane = 0; lane < 4 * VEC4S && position(lane / 4) + lane % 4 < count; lane++) {
      Registers registers = {&at(0, lane / 4), VEC4S * blockDim.x, p.register_count};
      execute_scalar(p, instr, registers, position(lane / 4) + lane % 4, lane % 4);
    }
  }
};

template <u32 VEC4S>
INLINE void interpret(const MapParams& p) {
  DYNAMIC_SHARED(float4, shared);
  start_after_inputs();
  if (p.writes_variables && p.status->refused_by) return;
#pragma unroll 1
  for (u32 index = 0; index < p.task_count; index++) {
    const MapTask task = p.tasks[index];
    u32 block = blockIdx.x - task.first_block, width = 4 * VEC4S * blockDim.x;
    if (block >= task.blocks) continue;
    if (index > 0) __syncthreads();
    ThreadWork<VEC4S> work = {p, shared + threadIdx.x, block * width + 4 * threadIdx.x, task.count};
#pragma unroll 1
    for (; work.first < task.count; work.first += task.blocks * width) {
#pragma unroll 1
      for (u32 i = task.first_instr; i < task.end_instr; i++) work.execute(Instr(p.cells[i].instr));
    }
  }
}

KERNEL(map, THREADS, 4)(const MapParams p) { interpret<1>(p); }
KERNEL(map_wide, THREADS, 3)(const MapParams p) { interpret<4>(p); }

struct GuardedTensor {
  const float* values;
  u32 count, kernel, first_block;
};

struct GuardParams {
  Status* status;
  u32 count;
  // A value must be smaller than this.
  float limit;
  GuardedTensor each[64];
};

// The guards run concurrently, and the status names the first of those that refuse.
KERNEL(guard, THREADS, 4)(const GuardParams p) {
  start_after_inputs();
  constexpr u32 BATCH = 16;
  u32 index = 0;
  for (u32 step = 32; step > 0; step /= 2) {
    if (index + step < p.count && p.each[index + step].first_block <= blockIdx.x) index += step;
  }
  const GuardedTensor own = p.each[index];
  u32 first = (blockIdx.x - own.first_block) * BATCH * THREADS + threadIdx.x;
  float refused = 0;
#pragma unroll
  for (u32 i = 0; i < BATCH; i++) {
    float x = __ldg(own.values + min(first + i * THREADS, own.count - 1));
    if (!(fabsf(x) < p.limit)) refused = x;
  }
  if (refused == 0) return;
  u32 earlier = atomicCAS(&p.status->refused_by, 0u, SOME_GUARD);
  if (earlier == 0 || earlier == SOME_GUARD) {
    atomicMax((u64*)&p.status->value, (u64)~own.kernel << 32 | word_of(refused));
  }
}
