// Matrix products, and convolutions, whose rows are windows that are read where they lie.
//
// The right operand is [k, pitch], with a pitch that is a multiple of four. A long depth is cut
// into parts along the grid's second dimension, which `finish_product` adds up in order.
//
// A thread waits at the first use of a load, so loads are issued in batches before any is used.
#include "epilogue.cuh"
#include "team.cuh"

// Along what four neighbours in the left operand are always an aligned vector.
enum Quads { NO_QUADS, ALONG_DEPTH, ALONG_ROWS };

struct Product {
  // The start of each row, and from there the offsets of its elements.
  View a, depth;
  const float* b;
  // The start of each row.
  View output;
  Epilogue epilogue;
  // [parts, batch * m, pitch], or null if the sums go straight to the output.
  float* partial_sums;
  Divisor m, quads_in_row, row_tiles, column_tiles;
  // It adds up the parts of one quad.
  Team team;
  u32 batch, k, n, column_step, parts, depth_per_part;
  u32 left_quads;
  // Whether four neighbours in the output and in the epilogue are always an aligned vector.
  u32 stores_quads;
};

INLINE u32 pitch_of(const Product& p) { return p.quads_in_row.value * 4; }

INLINE void add_scaled(float4& sums, float factor, float4 x) {
  sums = make_float4(fmaf(factor, x.x, sums.x), fmaf(factor, x.y, sums.y),
                     fmaf(factor, x.z, sums.z), fmaf(factor, x.w, sums.w));
}

// Four columns of the output, and their epilogue. Those past the end repeat the last one.
struct Columns {
  const Product& p;
  u32 first, last;
  float4 bias, scale, shift;

  INLINE float4 read(const float* row) const {
    const float* from = row + first;
    if (p.stores_quads) return *(const float4*)from;
    return make_float4(from[0], from[min(last, 1u)], from[min(last, 2u)], from[min(last, 3u)]);
  }

  INLINE void write(float* row, float4 x) const {
    float* to = row + first;
    if (p.stores_quads) {
      *(float4*)to = x;
      return;
    }
    to[0] = x.x;
    if (last > 0) to[1] = x.y;
    if (last > 1) to[2] = x.z;
    if (last > 2) to[3] = x.w;
  }

  // Adding -0 changes nothing, not even the sign of a zero.
  INLINE Columns(const Product& product, u32 matrix, u32 column)
      : p(product), first(column), last(product.n - 1 - column) {
    u32 start = matrix * p.column_step;
    bias = p.epilogue.bias ? read(p.epilogue.bias + start) : repeated(-0.f);
    scale = p.epilogue.scale ? read(p.epilogue.scale + start) : repeated(1);
    shift = p.epilogue.shift ? read(p.epilogue.shift + start) : repeated(-0.f);
  }

  INLINE float4 addend(u32 row) const {
    return p.epilogue.addend.start ? read(place_of(p.epilogue.addend, row)) : repeated(-0.f);
  }

  INLINE void finish(u32 row, float4 x, float4 addend) const {
    x = Sum()(x, bias);
    x = make_float4(fmaf(x.x, scale.x, shift.x), fmaf(x.y, scale.y, shift.y),
                    fmaf(x.z, scale.z, shift.z), fmaf(x.w, scale.w, shift.w));
    x = Sum()(x, addend);
    if (p.epilogue.activation != NO_OP) x = activate(p.epilogue.activation, x);
    write(place_of(p.output, row), x);
  }
};

INLINE float4* partial_quad(const Product& p, u32 part, u32 row, u32 column) {
  return (float4*)(p.partial_sums + (part * p.batch * p.m.value + row) * pitch_of(p) + column);
}

// A block's share of the work.
struct Tile {
  u32 matrix, row, column, first_depth, end_depth;
  const float* b;

  INLINE Tile(const Product& p, u32 rows, u32 columns) {
    matrix = blockIdx.x;
    column = split_off(matrix, p.column_tiles) * columns;
    row = split_off(matrix, p.row_tiles) * rows;
    first_depth = blockIdx.y * p.depth_per_part;
    end_depth = min(first_depth + p.depth_per_part, p.k);
    b = p.b + matrix * p.k * pitch_of(p) + column;
  }

  // Rows past the end repeat the last `count`, and are never stored.
  INLINE i32 row_offset(const Product& p, u32 own_row, u32 count = 1) const {
    return offset_of(p.a, matrix * p.m.value + min(row + own_row, p.m.value - count));
  }

  INLINE float4 right_quad(const Product& p, u32 depth, u32 own_column) const {
    bool exists = depth < end_depth && column + own_column < p.n;
    return exists ? __ldg((const float4*)(b + depth * pitch_of(p) + own_column)) : repeated(0);
  }

  // One quad in each of COUNT rows, which `sums` gives.
  template <u32 COUNT, class Sums>
  INLINE void store(const Product& p, u32 own_row, u32 own_column, Sums sums) const {
    if (row + own_row >= p.m.value || column + own_column >= p.n) return;
    u32 at = matrix * p.m.value + row + own_row, count = p.m.value - row - own_row;
    if (p.partial_sums) {
#pragma unroll
      for (u32 i = 0; i < COUNT; i++) {
        if (i < count) *partial_quad(p, blockIdx.y, at + i, column + own_column) = sums(i);
      }
      return;
    }
    Columns columns(p, matrix, column + own_column);
    float4 addends[COUNT];
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) addends[i] = columns.addend(at + min(i, count - 1));
    // A loop cannot index registers, so they move up. Unrolled, it would spill.
#pragma unroll 1
    for (u32 i = 0; i < min(count, COUNT); i++) {
      columns.finish(at + i, sums(i), addends[0]);
#pragma unroll
      for (u32 later = 1; later < COUNT; later++) addends[later - 1] = addends[later];
    }
  }
};

// Few rows, where reading the right operand is all the work. A block takes 32 columns, and each
// quad of them has a team of 32 threads along the depth.
template <u32 ROWS, u32 BATCH>
INLINE void multiply_rows(const Product& p) {
  const Team team = {3, THREAD_BITS};
  Tile tile(p, ROWS, 32);
  u32 own_column = threadIdx.x % 8 * 4;
  i32 rows[ROWS];
  float4 sums[ROWS];
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    rows[row] = tile.row_offset(p, row);
    sums[row] = repeated(0);
  }
#pragma unroll 1
  for (u32 first = tile.first_depth + member_of(team); first < tile.end_depth; first += 32 * BATCH) {
    float4 right[BATCH];
    float left[BATCH][ROWS];
    i32 offsets[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) right[i] = tile.right_quad(p, first + 32 * i, own_column);
    offsets_along<BATCH>(p.depth.axes, p.depth.rank, first, 32, tile.end_depth - 1, offsets);
#pragma unroll
    for (u32 i = 0; i < BATCH * ROWS; i++) {
      bool exists = first + i / ROWS * 32 < tile.end_depth;
      left[i / ROWS][i % ROWS] = exists ? __ldg(p.a.start + rows[i % ROWS] + offsets[i / ROWS]) : 0;
    }
#pragma unroll
    for (u32 i = 0; i < BATCH * ROWS; i++) {
      add_scaled(sums[i % ROWS], left[i / ROWS][i % ROWS], right[i / ROWS]);
    }
  }
  float4 own = repeated(0);
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    float4 total = across(team, sums[row], Sum());
    if (row == member_of(team)) own = total;
  }
  if (member_of(team) < ROWS) {
    tile.store<1>(p, member_of(team), own_column, [=](u32) { return own; });
  }
}

// The threads form layers of DOWN x ACROSS, and each keeps TALL x WIDE squares of 4 x 4 sums in
// registers. While one slab of the depth is multiplied in shared memory, the next is on its way.
// The layers share out each slab, so that a small tile still has a whole block at work.
template <u32 DOWN, u32 ACROSS, u32 TALL, u32 WIDE, u32 SLAB>
struct Tiled {
  static constexpr u32 ROWS = DOWN * TALL * 4, COLUMNS = ACROSS * WIDE * 4;
  static constexpr u32 LAYER = DOWN * ACROSS, LAYERS = THREADS / LAYER;
  static constexpr u32 LEFT_QUADS = ROWS * SLAB / 4 / THREADS;
  static constexpr u32 DEPTHS_AT_ONCE = THREADS / (COLUMNS / 4);
  static constexpr u32 RIGHT_QUADS = (SLAB + DEPTHS_AT_ONCE - 1) / DEPTHS_AT_ONCE;

  struct Slab {
    // The extra quad spreads the transposing stores over the banks.
    float4 left[SLAB][ROWS / 4 + 1];
    float4 right[SLAB][COLUMNS / 4];
  };

  union Shared {
    Slab slabs[2];
    float4 results[4 * WIDE][THREADS];
  };

  const Product& p;
  Tile tile;
  i32 row_offsets[LEFT_QUADS];
  float4 left[LEFT_QUADS], right[RIGHT_QUADS], sums[TALL][4][WIDE];

  // A warp is 4 x 8. Pairs of lanes read the same quad of either operand, which halves the passes
  // that shared memory makes.
  static INLINE u32 layer() { return LAYERS == 1 ? 0 : threadIdx.x / LAYER; }
  static INLINE u32 across() { return threadIdx.x / WARP % (ACROSS / 8) * 8 + threadIdx.x / 2 % 8; }
  static INLINE u32 down() {
    return threadIdx.x % LAYER / (4 * ACROSS) * 4 + threadIdx.x / 16 % 2 * 2 + threadIdx.x % 2;
  }

  // Where a thread's quads of the left operand start, if they lie along the depth.
  static INLINE u32 left_row(u32 quad) { return (threadIdx.x / 4 + quad * THREADS / 4) % ROWS; }
  static INLINE u32 left_depth(u32 quad) {
    return threadIdx.x % 4 * 4 + (threadIdx.x / 4 / ROWS + quad * THREADS / 4 / ROWS) * 16;
  }

  // And if they lie along the rows.
  static INLINE u32 turned_row() { return threadIdx.x % (ROWS / 4) * 4; }
  static INLINE u32 turned_depth(u32 quad) { return threadIdx.x / (ROWS / 4) + quad * TURNED_STEP; }
  static constexpr u32 TURNED_STEP = THREADS / (ROWS / 4);

  static INLINE u32 right_column() { return threadIdx.x % (COLUMNS / 4) * 4; }
  static INLINE u32 right_depth(u32 quad) {
    return threadIdx.x / (COLUMNS / 4) + quad * DEPTHS_AT_ONCE;
  }

  INLINE void fetch_quads(u32 first, u32 step) {
    i32 offsets[LEFT_QUADS];
    offsets_along<LEFT_QUADS>(p.depth.axes, p.depth.rank, first, step, tile.end_depth - 1, offsets);
#pragma unroll
    for (u32 i = 0; i < LEFT_QUADS; i++) {
      const float4* quad = (const float4*)(p.a.start + (row_offsets[i] + offsets[i]));
      left[i] = first + i * step < tile.end_depth ? __ldg(quad) : repeated(0);
    }
  }

  INLINE void fetch_singly(u32 depth) {
    i32 offsets[4];
#pragma unroll
    for (u32 i = 0; i < LEFT_QUADS; i++) {
      u32 first = depth + left_depth(i);
      if (i == 0 || ROWS <= THREADS / 4) {
        offsets_along<4>(p.depth.axes, p.depth.rank, first, 1, tile.end_depth - 1, offsets);
      }
      auto element = [&](u32 lane) {
        return first + lane < tile.end_depth ? __ldg(p.a.start + (row_offsets[i] + offsets[lane])) : 0;
      };
      left[i] = make_float4(element(0), element(1), element(2), element(3));
    }
  }

  INLINE void fetch(u32 depth) {
#pragma unroll
    for (u32 i = 0; i < RIGHT_QUADS; i++) {
      u32 own = right_depth(i) < SLAB ? depth + right_depth(i) : tile.end_depth;
      right[i] = tile.right_quad(p, own, right_column());
    }
    if (p.left_quads == ALONG_DEPTH) {
      fetch_quads(depth + left_depth(0), THREADS / 4 / ROWS * 16);
    } else if (p.left_quads == ALONG_ROWS) {
      fetch_quads(depth + turned_depth(0), TURNED_STEP);
    } else {
      fetch_singly(depth);
    }
  }

  INLINE void share(Slab& slab) const {
#pragma unroll
    for (u32 i = 0; i < LEFT_QUADS; i++) {
      if (p.left_quads == ALONG_ROWS) {
        slab.left[turned_depth(i)][turned_row() / 4] = left[i];
      } else {
        ((float*)slab.left[left_depth(i)])[left_row(i)] = left[i].x;
        ((float*)slab.left[left_depth(i) + 1])[left_row(i)] = left[i].y;
        ((float*)slab.left[left_depth(i) + 2])[left_row(i)] = left[i].z;
        ((float*)slab.left[left_depth(i) + 3])[left_row(i)] = left[i].w;
      }
    }
#pragma unroll
    for (u32 i = 0; i < RIGHT_QUADS; i++) {
      if (right_depth(i) < SLAB) slab.right[right_depth(i)][right_column() / 4] = right[i];
    }
  }

  INLINE void multiply(const Slab& slab) {
#pragma unroll
    for (u32 step = 0; step < SLAB / LAYERS; step++) {
      u32 depth = layer() * (SLAB / LAYERS) + step;
#pragma unroll
      for (u32 i = 0; i < TALL; i++) {
        float4 a = slab.left[depth][i * DOWN + down()];
#pragma unroll
        for (u32 j = 0; j < WIDE; j++) {
          float4 b = slab.right[depth][j * ACROSS + across()];
          add_scaled(sums[i][0][j], a.x, b);
          add_scaled(sums[i][1][j], a.y, b);
          add_scaled(sums[i][2][j], a.z, b);
          add_scaled(sums[i][3][j], a.w, b);
        }
      }
    }
  }

  // The sums pass through shared memory, where the layers add them up and share out their rows.
  INLINE void store(Shared& shared) {
    constexpr u32 COUNT = 4 / LAYERS;
    static_assert(TALL <= 2, "only the last squares move up");
#pragma unroll 1
    for (u32 i = 0; i < TALL; i++) {
      if (i == 0 || LAYERS > 1) __syncthreads();
#pragma unroll
      for (u32 quad = 0; quad < 4 * WIDE; quad++) {
        shared.results[quad][threadIdx.x] = sums[0][quad % 4][quad / 4];
        sums[0][quad % 4][quad / 4] = sums[TALL - 1][quad % 4][quad / 4];
      }
      if (LAYERS > 1) __syncthreads();
#pragma unroll 1
      for (u32 j = 0; j < WIDE; j++) {
        auto totals = [&](u32 row) {
          const float4* parts = shared.results[j * 4 + layer() * COUNT + row] + threadIdx.x % LAYER;
          float4 total = parts[0];
#pragma unroll
          for (u32 other = 1; other < LAYERS; other++) total = Sum()(total, parts[other * LAYER]);
          return total;
        };
        u32 row = (i * DOWN + down()) * 4 + layer() * COUNT;
        tile.store<COUNT>(p, row, (j * ACROSS + across()) * 4, totals);
      }
    }
  }

  INLINE explicit Tiled(const Product& product) : p(product), tile(product, ROWS, COLUMNS) {
    bool is_turned = p.left_quads == ALONG_ROWS;
#pragma unroll
    for (u32 i = 0; i < LEFT_QUADS; i++) {
      row_offsets[i] = tile.row_offset(p, is_turned ? turned_row() : left_row(i), is_turned ? 4 : 1);
    }
#pragma unroll
    for (u32 i = 0; i < TALL * 4 * WIDE; i++) sums[i / WIDE / 4][i / WIDE % 4][i % WIDE] = repeated(0);
  }

  INLINE void run() {
    __shared__ Shared shared;
    fetch(tile.first_depth);
#pragma unroll 1
    for (u32 depth = tile.first_depth; depth < tile.end_depth; depth += SLAB) {
      Slab& slab = shared.slabs[depth / SLAB % 2];
      share(slab);
      __syncthreads();
      fetch(depth + SLAB);
      multiply(slab);
    }
    store(shared);
  }
};

KERNEL(product_1x32, THREADS, 3)(const Product p) { multiply_rows<1, 8>(p); }
KERNEL(product_4x32, THREADS, 3)(const Product p) { multiply_rows<4, 4>(p); }
KERNEL(product_32x32, THREADS, 3)(const Product p) { Tiled<8, 8, 1, 1, 64>(p).run(); }
KERNEL(product_128x32, THREADS, 3)(const Product p) { Tiled<32, 8, 1, 1, 16>(p).run(); }
KERNEL(product_64x64, THREADS, 3)(const Product p) { Tiled<16, 16, 1, 1, 16>(p).run(); }
KERNEL(product_128x64, THREADS, 2)(const Product p) { Tiled<16, 16, 2, 1, 16>(p).run(); }
KERNEL(product_128x128, THREADS, 2)(const Product p) { Tiled<16, 16, 2, 2, 16>(p).run(); }

// Adds up the parts and applies the epilogue. Without parts, cuBLAS has left the sums in the output.
KERNEL(finish_product, THREADS, 4)(const Product p) {
  u32 row = number_of(p.team);
  u32 column = split_off(row, p.quads_in_row) * 4, matrix = row;
  split_off(matrix, p.m);
  // Teams past the end still meet the barriers.
  bool exists = matrix < p.batch;
  if (!exists) row = matrix = 0;
  Columns columns(p, matrix, column);
  float4 addend = columns.addend(row), sums = repeated(0);
  if (p.partial_sums) {
#pragma unroll 4
    for (u32 part = member_of(p.team); part < p.parts; part += size_of(p.team)) {
      sums = Sum()(sums, __ldg(partial_quad(p, part, row, column)));
    }
    sums = across(p.team, sums, Sum());
  } else if (exists) {
    sums = columns.read(place_of(p.output, row));
  }
  if (exists && member_of(p.team) == 0) columns.finish(row, sums, addend);
}
