// How weights lie in a bank: their types, a vec4 at a time, and the order of a packed matrix's rows.
#pragma once
#include "scalar.cuh"

struct StoredF32 {
  typedef float Element;
  typedef float4 Vec4;

  static INLINE float4 zeros() { return splat(0); }
  static INLINE float4 widen(float4 x) { return x; }
  static INLINE float4 narrow(float4 x) { return x; }
};

struct Stored16 {
  typedef u16 Element;
  typedef uint2 Vec4;

  static INLINE uint2 zeros() { return make_uint2(0, 0); }
  static INLINE u32 pair(u32 low, u32 high) { return low | high << 16; }
};

struct StoredBF16 : Stored16 {
  static INLINE float4 widen(uint2 bits) {
    return make_float4(from_bf16(bits.x), __uint_as_float(bits.x & 0xffff0000), from_bf16(bits.y),
                       __uint_as_float(bits.y & 0xffff0000));
  }

  static INLINE uint2 narrow(float4 x) {
    return make_uint2(pair(to_bf16(x.x), to_bf16(x.y)), pair(to_bf16(x.z), to_bf16(x.w)));
  }
};

struct StoredF16 : Stored16 {
  static INLINE float4 widen(uint2 bits) {
    return make_float4(from_f16(bits.x), from_f16(bits.x >> 16), from_f16(bits.y),
                       from_f16(bits.y >> 16));
  }

  static INLINE uint2 narrow(float4 x) {
    return make_uint2(pair(to_f16(x.x), to_f16(x.y)), pair(to_f16(x.z), to_f16(x.w)));
  }
};

// A convolution's rows come as [channels, taps], and are packed as [taps, channels].
struct Taps {
  Divisor count;
  u32 channels;
};

INLINE u32 by_tap(const Taps& taps, u32 row) {
  u32 tap = divmod(row, taps.count);
  return tap * taps.channels + row;
}
