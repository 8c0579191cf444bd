// What all kernels share. Each kernel takes one struct, which src/backend/cuda/params.rs mirrors.
//
// The kernels use no library header, so that they also compile for a CPU, where the tests run them.
// The tests have their own version of the next block. Positions and offsets fit 31 bits, which the
// host checks.
#pragma once

#ifdef __CUDACC_RTC__
#define KERNEL(name, threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks) name
#define DYNAMIC_SHARED(type, name) extern __shared__ type name[]

__device__ __forceinline__ float from_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ __forceinline__ unsigned short to_f16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// In a graph, a kernel may start while those before it still run. Until its wait it may read only
// what no kernel of the run writes. These instructions are comments in the PTX, which the host
// turns on for a GPU that has them: see src/backend/cuda/ptx.rs.
__device__ __forceinline__ void let_next_start() {
  asm volatile("// early: griddepcontrol.launch_dependents;");
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("// early: prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void wait_for_inputs() {
  asm volatile("// early: griddepcontrol.wait;" ::: "memory");
}
#endif

#define INLINE __device__ __forceinline__

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

constexpr u32 THREAD_BITS = 8;
constexpr u32 THREADS = 1 << THREAD_BITS;
constexpr u32 WARP_BITS = 5;
constexpr u32 WARP = 1 << WARP_BITS;
constexpr u32 ALL_LANES = 0xffffffff;

// Every thread of a kernel has to wait, since the next kernel waits only for this one.
INLINE void start_after_inputs() {
  let_next_start();
  wait_for_inputs();
}

INLINE float infinity() { return __uint_as_float(0x7f800000); }
// A "vec4" is four neighbouring elements, which move as one float4 where they are aligned.
INLINE float4 splat(float x) { return make_float4(x, x, x, x); }

INLINE u32 thread_in_grid() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Fast division by a multiplication and a shift, for numerators below 2^31.
struct Divisor {
  u32 value, magic, shift;
};

// Returns the remainder, and leaves the quotient in `number`.
INLINE u32 divmod(u32& number, const Divisor& by) {
  u32 whole = number;
  number = (__umulhi(whole, by.magic) + whole) >> by.shift;
  return whole - number * by.value;
}

struct DeviceAxis {
  Divisor length;
  i32 stride;
};

// The offset of element `position`. There is at least one axis, and the innermost comes first.
INLINE i32 offset_along(const DeviceAxis* axes, u32 rank, u32 position) {
  i32 offset = 0;
#pragma unroll 1
  for (u32 axis = 0; axis + 1 < rank; axis++) {
    offset += (i32)divmod(position, axes[axis].length) * axes[axis].stride;
  }
  return offset + (i32)position * axes[rank - 1].stride;
}

// The offsets of COUNT positions that are `step` apart. Positions are clamped to `last`.
template <u32 COUNT>
INLINE void offsets_along(const DeviceAxis* axes, u32 rank, u32 first, u32 step, u32 last,
                          i32* offsets) {
  u32 positions[COUNT];
#pragma unroll
  for (u32 i = 0; i < COUNT; i++) {
    positions[i] = min(first + i * step, last);
    offsets[i] = 0;
  }
#pragma unroll 1
  for (u32 axis = 0; axis + 1 < rank; axis++) {
    const DeviceAxis along = axes[axis];
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
      offsets[i] += (i32)divmod(positions[i], along.length) * along.stride;
    }
  }
#pragma unroll
  for (u32 i = 0; i < COUNT; i++) offsets[i] += (i32)positions[i] * axes[rank - 1].stride;
}

struct DeviceView {
  float* start;
  u32 rank;
  DeviceAxis axes[8];
};

INLINE i32 offset_of(const DeviceView& view, u32 position) {
  return offset_along(view.axes, view.rank, position);
}

INLINE float* address_of(const DeviceView& view, u32 position) {
  return view.start + offset_of(view, position);
}

// One spatial axis of a sliding window. Threads cover the tensor that the kernel writes: a pool's
// output, or the gradient of its input.
struct WindowParams {
  // The axis's length in that tensor, and on the other side of the pool.
  Divisor written;
  i32 read, kernel, padding, step, dilation;
};

// What changes from run to run, and so cannot be an argument in a graph.
struct Status {
  u64 key;
  // 0, or one more than the output buffer of the first kernel that refused the run.
  u32 refused_by;
  u32 position;
  i64 value;
};

// Stands in `refused_by` for any guard. The upper half of `value` is then the complement of its id.
constexpr u32 SOME_GUARD = 0xffffffff;

INLINE void refuse(Status* status, u32 kernel, u32 position, i64 value) {
  if (atomicCAS(&status->refused_by, 0u, kernel) == 0) {
    status->position = position;
    status->value = value;
  }
}
