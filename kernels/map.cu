// Fused elementwise code, an optimizer's whole update included, in one pass over memory.
//
// The code is interpreted, since compiling it would need a toolkit. All threads take the same
// branches, each for quads of neighbouring elements, and their registers lie in shared memory.
// A launch costs more than a small job, so it takes several.
#include "scalar.cuh"

enum Kind { LOAD, STORE, NUMBER, POSITION, RANDOM, UNARY, BINARY, SELECT, CAST };

// How the four elements of a quad lie in memory.
enum Access { SCATTERED, ALIGNED_QUAD, REPEATED };

struct Step {
  // An address, a number, or a stream of random draws.
  u64 datum;
  // For a load or a store, `op` is the access, `b` the first of its axes and `c` their number.
  u8 kind, op, dtype, operand_dtype;
  u8 result, a, b, c;
};

union Cell {
  Step step;
  Axis axis;
};

// Jobs that have the same block run in order.
struct Job {
  u32 count, first_block, blocks;
  u16 first_step, end_step;
};

struct Map {
  Status* status;
  u32 job_count, register_count;
  // It writes variables, which a refused run must leave alone.
  u32 commits;
  Job jobs[16];
  Cell cells[238];
};

// Those of one quad. The upper halves of 64-bit words follow all the lower ones, if there are any.
struct Registers {
  float4* first;
  u32 stride, count;

  INLINE float4& quad(u32 index) const { return first[index * stride]; }
  INLINE i32& half(u32 index, u32 lane) const { return ((i32*)&quad(index))[lane]; }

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

INLINE i32 offset_in(const Map& p, const Step& step, u32 position) {
  return offset_along(&p.cells[step.b].axis, step.c, position);
}

// Any step, for one element.
INLINE void step_alone(const Map& p, const Step& step, Registers r, u32 position, u32 lane) {
  i64 word;
  switch (step.kind) {
    case LOAD: word = load_word((void*)step.datum, step.dtype, offset_in(p, step, position)); break;
    case STORE:
      word = r.get(step.a, step.dtype, lane);
      return store_word((void*)step.datum, step.dtype, offset_in(p, step, position), word);
    case NUMBER: word = step.datum; break;
    case POSITION: word = position; break;
    case RANDOM: word = word_of(uniform(mix(p.status->key, step.datum), position)); break;
    case UNARY: word = word_of(on_float(step.op, float_of(r.half(step.a, lane)))); break;
    case BINARY:
      word = on_words(step.op, step.operand_dtype, r.get(step.a, step.operand_dtype, lane),
                      r.get(step.b, step.operand_dtype, lane));
      break;
    case SELECT: word = r.get(r.half(step.a, lane) ? step.b : step.c, step.dtype, lane); break;
    default:
      word = cast_word(r.get(step.a, step.operand_dtype, lane), step.operand_dtype, step.dtype);
  }
  r.set(step.result, step.dtype, lane, word);
}

template <u32 OP>
INLINE float4 on_quads(float4 a, float4 b) {
  return make_float4(float_of(on_floats(OP, a.x, b.x)), float_of(on_floats(OP, a.y, b.y)),
                     float_of(on_floats(OP, a.z, b.z)), float_of(on_floats(OP, a.w, b.w)));
}

// One thread's quads of a job, which lie a block's width apart. Past the end they repeat the last
// element, and are not stored.
template <u32 QUADS>
struct Share {
  const Map& p;
  float4* shared;
  u32 first, count;

  INLINE u32 position(u32 quad) const { return first + quad * 4 * blockDim.x; }

  INLINE float4& at(u32 index, u32 quad) const {
    return shared[(index * QUADS + quad) * blockDim.x];
  }

  INLINE bool takes_whole_quads(const Step& step) const {
    return step.op != SCATTERED && (count % 4 == 0 || position(QUADS - 1) + 4 <= count);
  }

  INLINE void find_quads(const Step& step, i32* offsets) const {
    offsets_along<QUADS>(&p.cells[step.b].axis, step.c, first, 4 * blockDim.x, count - 4, offsets);
  }

  INLINE void find_lanes(const Step& step, u32 quad, i32* offsets) const {
    offsets_along<4>(&p.cells[step.b].axis, step.c, position(quad), 1, count - 1, offsets);
  }

  // All are computed before one is written, so that their loads overlap.
  template <class Compute>
  INLINE bool fill(const Step& step, Compute compute) const {
    float4 results[QUADS];
#pragma unroll
    for (u32 quad = 0; quad < QUADS; quad++) results[quad] = compute(quad);
#pragma unroll
    for (u32 quad = 0; quad < QUADS; quad++) at(step.result, quad) = results[quad];
    return true;
  }

  INLINE bool load(const Step& step) const {
    const float* start = (const float*)step.datum;
    if (takes_whole_quads(step)) {
      i32 offsets[QUADS];
      find_quads(step, offsets);
      if (step.op == REPEATED) return fill(step, [&](u32 quad) { return repeated(start[offsets[quad]]); });
      return fill(step, [&](u32 quad) { return *(const float4*)(start + offsets[quad]); });
    }
#pragma unroll 1
    for (u32 quad = 0; quad < QUADS && position(quad) < count; quad++) {
      i32 lanes[4];
      find_lanes(step, quad, lanes);
      at(step.result, quad) =
          make_float4(start[lanes[0]], start[lanes[1]], start[lanes[2]], start[lanes[3]]);
    }
    return true;
  }

  INLINE bool store(const Step& step) const {
    float* start = (float*)step.datum;
    if (takes_whole_quads(step) && step.op == ALIGNED_QUAD) {
      i32 offsets[QUADS];
      find_quads(step, offsets);
#pragma unroll
      for (u32 quad = 0; quad < QUADS; quad++) {
        if (position(quad) < count) *(float4*)(start + offsets[quad]) = at(step.a, quad);
      }
      return true;
    }
#pragma unroll 1
    for (u32 quad = 0; quad < QUADS && position(quad) < count; quad++) {
      i32 lanes[4];
      find_lanes(step, quad, lanes);
      float4 x = at(step.a, quad);
      start[lanes[0]] = x.x;
      if (position(quad) + 1 < count) start[lanes[1]] = x.y;
      if (position(quad) + 2 < count) start[lanes[2]] = x.z;
      if (position(quad) + 3 < count) start[lanes[3]] = x.w;
    }
    return true;
  }

  template <u32 OP>
  INLINE bool combine(const Step& step) const {
    return fill(step, [&](u32 quad) { return on_quads<OP>(at(step.a, quad), at(step.b, quad)); });
  }

  INLINE bool select(const Step& step) const {
    return fill(step, [&](u32 quad) {
      float4 flags = at(step.a, quad), b = at(step.b, quad), c = at(step.c, quad);
      return make_float4(word_of(flags.x) ? b.x : c.x, word_of(flags.y) ? b.y : c.y,
                         word_of(flags.z) ? b.z : c.z, word_of(flags.w) ? b.w : c.w);
    });
  }

  // The common steps on floats, for whole quads. False if this is none of them.
  INLINE bool step_together(const Step& step) const {
    if (step.kind == BINARY && is_float(step.operand_dtype)) {
      switch (step.op) {
        case ADD: return combine<ADD>(step);
        case SUB: return combine<SUB>(step);
        case MUL: return combine<MUL>(step);
        case DIV: return combine<DIV>(step);
        case MAX: return combine<MAX>(step);
        case MIN: return combine<MIN>(step);
        case EQUAL: return combine<EQUAL>(step);
        case LESS: return combine<LESS>(step);
        case LESS_EQUAL: return combine<LESS_EQUAL>(step);
        default: return false;
      }
    }
    if (step.dtype != F32) return false;
    switch (step.kind) {
      case LOAD: return load(step);
      case STORE: return store(step);
      case NUMBER: return fill(step, [&](u32) { return repeated(float_of(step.datum)); });
      case UNARY: return fill(step, [&](u32 quad) { return activate(step.op, at(step.a, quad)); });
      case SELECT: return select(step);
      default: return false;
    }
  }

  INLINE void take(const Step& step) const {
    if (step_together(step)) return;
#pragma unroll 1
    for (u32 lane = 0; lane < 4 * QUADS && position(lane / 4) + lane % 4 < count; lane++) {
      Registers registers = {&at(0, lane / 4), QUADS * blockDim.x, p.register_count};
      step_alone(p, step, registers, position(lane / 4) + lane % 4, lane % 4);
    }
  }
};

template <u32 QUADS>
INLINE void interpret(const Map& p) {
  DYNAMIC_SHARED(float4, shared);
  if (p.commits && p.status->refused_by) return;
#pragma unroll 1
  for (u32 index = 0; index < p.job_count; index++) {
    const Job job = p.jobs[index];
    u32 block = blockIdx.x - job.first_block, width = 4 * QUADS * blockDim.x;
    if (block >= job.blocks) continue;
    if (index > 0) __syncthreads();
    Share<QUADS> share = {p, shared + threadIdx.x, block * width + 4 * threadIdx.x, job.count};
#pragma unroll 1
    for (; share.first < job.count; share.first += job.blocks * width) {
#pragma unroll 1
      for (u32 step = job.first_step; step < job.end_step; step++) share.take(Step(p.cells[step].step));
    }
  }
}

KERNEL(map, THREADS, 4)(const Map p) { interpret<1>(p); }
KERNEL(map_wide, THREADS, 3)(const Map p) { interpret<4>(p); }

struct Guarded {
  const float* values;
  u32 count, kernel, first_block;
};

struct Guards {
  Status* status;
  u32 count;
  // A value must be smaller than this.
  float limit;
  Guarded each[64];
};

// The guards run at once, and the first of those that refuse is the one that is named.
KERNEL(guard, THREADS, 4)(const Guards p) {
  constexpr u32 BATCH = 16;
  u32 index = 0;
  for (u32 step = 32; step > 0; step /= 2) {
    if (index + step < p.count && p.each[index + step].first_block <= blockIdx.x) index += step;
  }
  const Guarded own = p.each[index];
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

struct Check {
  Status* status;
  const void* values;
  u32 dtype, count, allows_infinite;
};

KERNEL(check, THREADS, 4)(const Check p) {
#pragma unroll 4
  for (u32 position = thread_in_grid(); position < p.count; position += gridDim.x * THREADS) {
    float x = float_of(load_word(p.values, p.dtype, position));
    if (x != x || (fabsf(x) == infinity() && !p.allows_infinite)) {
      return refuse(p.status, 1, position, word_of(x));
    }
  }
}
