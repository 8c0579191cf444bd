// Pools and depthwise convolutions over [images, .., channels]. Neighbouring threads take
// neighbouring channels.
#include "epilogue.cuh"

struct PoolParams {
  const float* input;
  // [taps, channels], or null for a plain sum or maximum.
  const float* weights;
  float* output;
  EpilogueParams epilogue;
  WindowParams axes[3];
  Divisor channels;
  u32 count, takes_maximum;
};

// The taps (filter positions) of one window along one axis that are not padding.
struct Taps {
  i32 origin, first, end;

  INLINE Taps(const WindowParams& axis, u32& pixel) {
    origin = (i32)divmod(pixel, axis.written) * axis.step - axis.padding;
    first = taps_before(axis, 0);
    end = min(taps_before(axis, axis.read), axis.kernel);
  }

  INLINE i32 taps_before(const WindowParams& axis, i32 place) const {
    i32 distance = max(place - origin, 0);
    return axis.dilation == 1 ? distance : (distance + axis.dilation - 1) / axis.dilation;
  }
};

KERNEL(pool, THREADS, 4)(const PoolParams p) {
  start_after_inputs();
  u32 pixel = thread_in_grid();
  if (pixel >= p.count) return;
  u32 channel = divmod(pixel, p.channels), image = pixel;
  const WindowParams &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  Taps across(width, image), down(height, image), deep(depth, image);
  float total = p.takes_maximum ? -infinity() : 0;
#pragma unroll 1
  for (i32 z = deep.first; z < deep.end; z++) {
    i32 plane = image * depth.read + deep.origin + z * depth.dilation;
#pragma unroll 1
    for (i32 y = down.first; y < down.end; y++) {
      i32 line = plane * height.read + down.origin + y * height.dilation;
#pragma unroll 3
      for (i32 x = across.first; x < across.end; x++) {
        u32 place = line * width.read + across.origin + x * width.dilation;
        u32 tap = (z * height.kernel + y) * width.kernel + x;
        float value = __ldg(p.input + place * p.channels.value + channel);
        float weight = p.weights ? __ldg(p.weights + tap * p.channels.value + channel) : 1;
        total = p.takes_maximum ? larger(total, value) : fmaf(value, weight, total);
      }
    }
  }
  p.output[thread_in_grid()] = RowEpilogue(p.epilogue, pixel)(channel, total);
}
