// What each op means for one element, as in src/graph/scalar.rs. The enums follow those in Rust.
//
// A word holds an element of any type: an integer, or the bits of a float that is widened to f32.
#pragma once
#include "common.cuh"

enum DType { BOOL, U8, I32, I64, F16, BF16, F32, F64, DTYPE_COUNT };
static_assert(DTYPE_COUNT == 8, "`is_float` and the switches here would take a new type for a float");
enum Unary {
  NEG, ABS, RELU, FLOOR, ROUND, SQRT, EXP, LOG, LOG1P, TANH, SIGMOID, ERF, GELU, SIN, COS, ELU
};
enum Binary { ADD, SUB, MUL, DIV, REM, POW, MAX, MIN, EQUAL, LESS, LESS_EQUAL };
constexpr u32 NO_OP = 255;

constexpr i64 HIGHEST_WORD = 0x7fffffffffffffff;
constexpr i64 LOWEST_WORD = -HIGHEST_WORD - 1;

INLINE bool is_float(u32 dtype) { return dtype >= F16; }
INLINE i64 word_of(float x) { return __float_as_uint(x); }
INLINE float float_of(i64 word) { return __uint_as_float((u32)word); }

// Drops the low `count` bits, rounding to the nearest and a tie to even.
INLINE u32 round_off(u32 bits, u32 count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

INLINE u16 to_bf16(float x) { return x != x ? 0x7fc0 : round_off(__float_as_uint(x), 16); }
INLINE float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }

INLINE i64 load_word(const void* start, u32 dtype, i32 offset) {
  switch (dtype) {
    case BOOL:
    case U8: return ((const u8*)start)[offset];
    case I32: return ((const i32*)start)[offset];
    case I64: return ((const i64*)start)[offset];
    case F16: return word_of(from_f16(((const u16*)start)[offset]));
    case BF16: return word_of(from_bf16(((const u16*)start)[offset]));
    case F32: return ((const u32*)start)[offset];
    default: return word_of((float)((const double*)start)[offset]);
  }
}

INLINE void store_word(void* start, u32 dtype, i32 offset, i64 word) {
  switch (dtype) {
    case BOOL:
    case U8: ((u8*)start)[offset] = (u8)word; break;
    case I32:
    case F32: ((u32*)start)[offset] = (u32)word; break;
    case I64: ((i64*)start)[offset] = word; break;
    case F16: ((u16*)start)[offset] = to_f16(float_of(word)); break;
    case BF16: ((u16*)start)[offset] = to_bf16(float_of(word)); break;
    default: ((double*)start)[offset] = float_of(word);
  }
}

INLINE i64 wrap_to(u32 dtype, i64 value) {
  return dtype == BOOL ? value != 0 : dtype == U8 ? (u8)value : dtype == I32 ? (i32)value : value;
}

INLINE i64 cast_word(i64 word, u32 from, u32 to) {
  if (!is_float(from) && !is_float(to)) return wrap_to(to, word);
  float x = is_float(from) ? float_of(word) : (float)word;
  if (to == BOOL) return x != 0;
  if (is_float(to)) {
    return word_of(to == F16 ? from_f16(to_f16(x)) : to == BF16 ? from_bf16(to_bf16(x)) : x);
  }
  constexpr float BEYOND = (float)HIGHEST_WORD;
  return wrap_to(to, x != x ? 0 : x >= BEYOND ? HIGHEST_WORD : x <= -BEYOND ? LOWEST_WORD : (i64)x);
}

// These pass a NaN on.
INLINE float larger(float a, float b) { return a > b || a != a ? a : b; }
INLINE float smaller(float a, float b) { return a < b || a != a ? a : b; }

INLINE float elu(float x) { return x <= 0 ? expf(x) - 1 : x; }

// One copy for all its callers, which keeps their loops in the instruction cache.
static __device__ __noinline__ float on_float(u32 op, float x) {
  switch (op) {
    case NEG: return -x;
    case ABS: return fabsf(x);
    case RELU: return larger(0, x);
    case FLOOR: return floorf(x);
    case ROUND: return rintf(x);
    case SQRT: return sqrtf(x);
    case EXP: return expf(x);
    case LOG: return logf(x);
    case LOG1P: return log1pf(x);
    case TANH: return tanhf(x);
    case SIGMOID: return 1 / (1 + expf(-x));
    case ERF: return erff(x);
    case GELU: return 0.5f * x * erfcf(x * -0.70710678f);
    case ELU: return elu(x);
    case SIN: return sinf(x);
    default: return cosf(x);
  }
}

INLINE float activate(u32 op, float x) { return op == RELU ? larger(0, x) : on_float(op, x); }

INLINE float4 activate(u32 op, float4 x) {
  if (op == RELU) return make_float4(larger(0, x.x), larger(0, x.y), larger(0, x.z), larger(0, x.w));
  if (op == ELU) return make_float4(elu(x.x), elu(x.y), elu(x.z), elu(x.w));
  return make_float4(on_float(op, x.x), on_float(op, x.y), on_float(op, x.z), on_float(op, x.w));
}

INLINE i64 power_of(i64 base, i64 exponent) {
  if (exponent < 0 || exponent > 0xffffffff) {
    return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1;
  }
  u64 result = 1;
  for (u64 square = base; exponent > 0; exponent >>= 1, square *= square) {
    if (exponent & 1) result *= square;
  }
  return result;
}

// Overflow wraps, and division by zero gives 0.
INLINE i64 on_ints(u32 op, i64 a, i64 b) {
  bool is_undefined = b == 0 || (a == LOWEST_WORD && b == -1);
  switch (op) {
    case ADD: return (u64)a + (u64)b;
    case SUB: return (u64)a - (u64)b;
    case MUL: return (u64)a * (u64)b;
    case DIV: return is_undefined ? 0 : a / b;
    case REM: return is_undefined ? 0 : a % b;
    case POW: return power_of(a, b);
    case MAX: return a > b ? a : b;
    case MIN: return a < b ? a : b;
    case EQUAL: return a == b;
    case LESS: return a < b;
    default: return a <= b;
  }
}

// A comparison gives the word 0 or 1.
INLINE i64 on_floats(u32 op, float a, float b) {
  switch (op) {
    case ADD: return word_of(a + b);
    case SUB: return word_of(a - b);
    case MUL: return word_of(a * b);
    case DIV: return word_of(a / b);
    case REM: return word_of(fmodf(a, b));
    case POW: return word_of(powf(a, b));
    case MAX: return word_of(larger(a, b));
    case MIN: return word_of(smaller(a, b));
    case EQUAL: return a == b;
    case LESS: return a < b;
    default: return a <= b;
  }
}

INLINE i64 on_words(u32 op, u32 dtype, i64 a, i64 b) {
  if (is_float(dtype)) return on_floats(op, float_of(a), float_of(b));
  return wrap_to(dtype, on_ints(op, a, b));
}
