// The gradient of a max pool over [images, .., channels]. Each element adds up, in order, the
// gradients of the windows in which it is the first to equal the result.
#include "common.cuh"

struct UnpoolParams {
  const float *x, *y, *dy;
  float* dx;
  WindowParams axes[3];
  Divisor channels;
  u32 count;
};

// One axis of an element, and the windows that span it.
struct Spanned {
  const WindowParams& axis;
  i32 place, first, end;

  INLINE Spanned(const WindowParams& of, u32& pixel) : axis(of), place(divmod(pixel, of.written)) {
    i32 padded = place + axis.padding, reach = (axis.kernel - 1) * axis.dilation;
    first = max(padded - reach + axis.step - 1, 0) / axis.step;
    end = min(padded / axis.step + 1, axis.read);
  }

  INLINE i32 origin(i32 window) const { return window * axis.step - axis.padding; }
  INLINE bool is_in(i32 window) const {
    return axis.dilation == 1 || (place - origin(window)) % axis.dilation == 0;
  }

  // The place of a tap, or a negative number in the padding.
  INLINE i32 tap(i32 window, i32 index) const {
    i32 at = origin(window) + index * axis.dilation;
    return at < (i32)axis.written.value ? at : -1;
  }
};

KERNEL(unpool, THREADS, 4)(const UnpoolParams p) {
  start_after_inputs();
  const u32 own = thread_in_grid();
  if (own >= p.count) return;
  u32 image = own;
  const u32 channel = divmod(image, p.channels);
  const Spanned across(p.axes[2], image), down(p.axes[1], image), deep(p.axes[0], image);
  const float value = __ldg(p.x + own);

  auto first_equal = [&](i32 z, i32 y, i32 x) {
#pragma unroll 1
    for (i32 i = 0; i < deep.axis.kernel; i++) {
#pragma unroll 1
      for (i32 j = 0; j < down.axis.kernel; j++) {
#pragma unroll 1
        for (i32 k = 0; k < across.axis.kernel; k++) {
          i32 plane = deep.tap(z, i), line = down.tap(y, j), column = across.tap(x, k);
          if ((plane | line | column) < 0) continue;
          u32 at = (image * deep.axis.written.value + plane) * down.axis.written.value + line;
          at = (at * across.axis.written.value + column) * p.channels.value + channel;
          if (at == own || __ldg(p.x + at) == value) return at;
        }
      }
    }
    return own;
  };

  float total = 0;
#pragma unroll 1
  for (i32 z = deep.first; z < deep.end; z++) {
#pragma unroll 1
    for (i32 y = down.first; y < down.end; y++) {
#pragma unroll 1
      for (i32 x = across.first; x < across.end; x++) {
        u32 window = ((image * deep.axis.read + z) * down.axis.read + y) * across.axis.read + x;
        u32 at = window * p.channels.value + channel;
        bool is_in = deep.is_in(z) && down.is_in(y) && across.is_in(x);
        if (is_in && __ldg(p.y + at) == value && first_equal(z, y, x) == own) total += __ldg(p.dy + at);
      }
    }
  }
  p.dx[own] = total;
}
