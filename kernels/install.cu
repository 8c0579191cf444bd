// Checks new weights, converts them to their stored type and packs them, in one pass over memory.
//
// One launch takes a table of any number of matrices. A thread moves squares of 4 x 4 elements and
// transposes them in its registers, so it needs no barrier, and a warp still reads and writes whole
// sectors.
#include "stored.cuh"

// A dense matrix. A tensor that is not packed comes as rows of TILE elements, of which the last may
// be short.
struct InstallTask {
  const void* from;
  // It is aligned for a vec4, and each of its rows is padded with zeros to whole vec4s. With null, the
  // task only checks.
  void* to;
  Taps taps;
  Divisor column_tiles;
  u32 first_block, count, rows, columns, pitch;
  // What the verdict calls this tensor.
  u32 tensor;
  u8 from_dtype, to_dtype, transposes, allowed;
};

// A finite value that would be stored as an infinity is never allowed.
enum Allowed { FINITE, ALL_BUT_NAN, ALL };

struct InstallParams {
  const InstallTask* tasks;
  // The complement of the lowest `tensor` that was refused. It starts as 0.
  u64* verdict;
  u32 task_count;
};

constexpr u32 TILE = 64;
constexpr u32 TILES_PER_BLOCK = 4;

INLINE const InstallTask& task_of_block(const InstallParams& p) {
  u32 low = 0, high = p.task_count;
  while (high - low > 1) {
    u32 middle = (low + high) / 2;
    if (__ldg(&p.tasks[middle].first_block) <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return p.tasks[low];
}

INLINE void refuse_tensor(u64* verdict, u32 tensor) { atomicMax(verdict, ~(u64)tensor); }

// For rows that are short or not aligned, and for f64. The lanes from `lanes` on are zeros.
static __device__ __noinline__ float4 load_lanes(const void* from, u32 dtype, u32 offset, u32 lanes,
                                                 u64* verdict, u32 tensor) {
  float4 x = splat(0);
#pragma unroll 1
  while (lanes-- > 0) {
    float lane = float_of(load_word(from, dtype, offset + lanes));
    // Later an overflow of f32 would pass for an infinity that was given.
    if (dtype == F64 && fabsf(lane) == infinity() && lane != ((const double*)from)[offset + lanes]) {
      refuse_tensor(verdict, tensor);
    }
    x = make_float4(lane, x.x, x.y, x.z);
  }
  return x;
}

// Four rows of a vec4 each.
struct Square {
  float4 rows[4];

  // All loads are issued before one is widened.
  template <class Stored>
  INLINE void load_aligned(const InstallTask& task, u32 offset) {
    typedef typename Stored::Vec4 Vec4;
    auto from = (const typename Stored::Element*)task.from + offset;
    Vec4 loaded[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) loaded[i] = __ldg((const Vec4*)(from + i * task.columns));
#pragma unroll
    for (u32 i = 0; i < 4; i++) rows[i] = Stored::widen(loaded[i]);
  }

  // `height` rows exist.
  INLINE void load(const InstallTask& task, u32 row, u32 column, u32 height, u64* verdict) {
    u32 offset = row * task.columns + column;
    bool is_whole =
        task.columns % 4 == 0 && height == 4 && offset + 3 * task.columns + 4 <= task.count;
    u32 dtype = task.from_dtype, vec4_bytes = dtype == F32 ? 16 : 8;
    if (is_whole && ((u64)task.from & (vec4_bytes - 1)) == 0) {
      if (dtype == BF16) return load_aligned<StoredBF16>(task, offset);
      if (dtype == F16) return load_aligned<StoredF16>(task, offset);
      if (dtype == F32) return load_aligned<StoredF32>(task, offset);
    }
#pragma unroll
    for (u32 i = 0; i < 4; i++, offset += task.columns) {
      u32 lanes = i < height ? min(min(task.columns - column, task.count - offset), 4u) : 0;
      rows[i] = load_lanes(task.from, dtype, offset, lanes, verdict, task.tensor);
    }
  }

  // Without the sign, the bits of floats order as their sizes do, with the NaNs after infinity.
  INLINE bool is_refused(const InstallTask& task) const {
    constexpr u32 SIGN = 0x80000000, INFINITE = 0x7f800000;
    // The smallest size that rounds to infinity.
    u32 first = task.to_dtype == F16 ? 0x477ff000 : task.to_dtype == BF16 ? 0x7f7f8000 : INFINITE;
    u32 count = (task.allowed == ALL ? INFINITE : SIGN) - first;
    u32 exempt = task.allowed == FINITE ? 0 : INFINITE;
    auto is_bad = [=](float x) {
      u32 size = __float_as_uint(x) & ~SIGN;
      return (size - first < count) & (size != exempt);
    };
    bool any = false;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      any |= is_bad(rows[i].x) | is_bad(rows[i].y) | is_bad(rows[i].z) | is_bad(rows[i].w);
    }
    return any;
  }

  INLINE Square transposed() const {
    const float4 a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    return {{make_float4(a.x, b.x, c.x, d.x), make_float4(a.y, b.y, c.y, d.y),
             make_float4(a.z, b.z, c.z, d.z), make_float4(a.w, b.w, c.w, d.w)}};
  }

  template <class Stored>
  INLINE void store_as(void* to, const u32* offsets, u32 height) const {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      typename Stored::Element* start = (typename Stored::Element*)to + offsets[i];
      if (i < height) *(typename Stored::Vec4*)start = Stored::narrow(rows[i]);
    }
  }

  INLINE void store(const InstallTask& task, u32 row, u32 column, u32 height) const {
    u32 offsets[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) offsets[i] = by_tap(task.taps, row + i) * task.pitch + column;
    if (task.to_dtype == BF16) return store_as<StoredBF16>(task.to, offsets, height);
    if (task.to_dtype == F16) return store_as<StoredF16>(task.to, offsets, height);
    store_as<StoredF32>(task.to, offsets, height);
  }
};

struct PatchParams {
  // Each has a new 16-bit word in its low bits, and the index of its place in the bank above them.
  const u64* patches;
  u16* bank;
  u32 count;
};

// Writes a delta's changes, which the host has checked and converted.
KERNEL(patch, THREADS, 4)(const PatchParams p) {
  if (thread_in_grid() >= p.count) return;
  u64 patch = p.patches[thread_in_grid()];
  p.bank[patch >> 16] = (u16)patch;
}

KERNEL(install, THREADS, 3)(const InstallParams p) {
  const InstallTask task = task_of_block(p);
  // A warp is 16 squares wide. To transpose, it is 4 wide and 8 high, so that both sides coalesce.
  u32 across = threadIdx.x % 16, down = threadIdx.x / 16;
  if (task.transposes) {
    across = threadIdx.x / WARP % 4 * 4 + threadIdx.x % 4;
    down = threadIdx.x / (4 * WARP) * 8 + threadIdx.x % WARP / 4;
  }
  bool is_refused = false;
#pragma unroll 1
  for (u32 turn = 0; turn < TILES_PER_BLOCK; turn++) {
    u32 tile = (blockIdx.x - task.first_block) * TILES_PER_BLOCK + turn;
    u32 column = divmod(tile, task.column_tiles) * TILE + across * 4, row = tile * TILE + down * 4;
    if (row >= task.rows || column >= task.columns) continue;
    // The last row may end before this column.
    u32 rows = task.rows - ((task.rows - 1) * task.columns + column >= task.count);
    u32 height = min(rows - row, 4u);
    Square square;
    square.load(task, row, column, height, p.verdict);
    is_refused |= square.is_refused(task);
    if (!task.to) continue;
    if (task.transposes) square = square.transposed();
    square.store(task, task.transposes ? column : row, task.transposes ? row : column,
                 task.transposes ? min(task.columns - column, 4u) : height);
  }
  if (is_refused) refuse_tensor(p.verdict, task.tensor);
}
