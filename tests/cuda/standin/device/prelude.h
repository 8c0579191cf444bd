// CUDA C++ as plain C++, included ahead of each kernel file. As under NVRTC, there is no libc.
#pragma once

#include "instructions.h"

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define DYNAMIC_SHARED(type, name) type* const name = (type*)standin::dynamic_shared

#define STANDIN_PASTE(a, b) a##b
#define STANDIN_JOIN(a, b) STANDIN_PASTE(a, b)
#define STANDIN_SHARED_BEGIN STANDIN_JOIN(__start_, STANDIN_SECTION)
#define STANDIN_SHARED_END STANDIN_JOIN(__stop_, STANDIN_SECTION)
extern "C" __attribute__((weak)) char STANDIN_SHARED_BEGIN[], STANDIN_SHARED_END[];

// The parameter list that follows KERNEL(...) becomes the argument of STANDIN_PARAMETER.
#define KERNEL(name, threads, blocks)                                                      \
    const bool standin_declared_##name =                                                   \
        standin::declare_kernel(#name, threads, STANDIN_SHARED_BEGIN, STANDIN_SHARED_END); \
    STANDIN_PARAMETER
#define STANDIN_PARAMETER(parameter) \
    STANDIN_BODY(STANDIN_JOIN(StandinKernel, __COUNTER__), parameter)

// The body is a method of a struct that holds the parameter, which saves a copy for each thread.
#define STANDIN_BODY(Type, parameter)                                                         \
    struct Type {                                                                             \
        parameter;                                                                            \
        void standin_body() const __restrict__;                                               \
    };                                                                                        \
    const bool STANDIN_JOIN(Type, _defined) = standin::define_kernel(                         \
        sizeof(Type), [](const void* argument) { ((const Type*)argument)->standin_body(); }); \
    void Type::standin_body() const __restrict__

#define STANDIN_CALLER unsigned line = __builtin_LINE(), const char *file = __builtin_FILE()

// The kernels' own namespace, so that their overloads add to these instead of hiding them.
namespace {

constexpr const standin::Dim3& threadIdx = standin::thread_index;
constexpr const standin::Dim3& blockIdx = standin::block_index;
constexpr const standin::Dim3& blockDim = standin::block_size;
constexpr const standin::Dim3& gridDim = standin::grid_size;

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};

inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }

inline void __syncthreads(STANDIN_CALLER) {
    standin::wait_at({standin::Stop::BARRIER, line, file});
}

inline void __syncwarp(unsigned mask = ~0u, STANDIN_CALLER) {
    standin::sync_warp(mask, {standin::Stop::WARP_BARRIER, line, file});
}

template <class T>
T standin_shuffle(unsigned mask, T value, unsigned lane, unsigned line, const char* file) {
    unsigned long long bits = 0;
    static_assert(sizeof value <= sizeof bits);
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = standin::shuffle(mask, bits, lane, {standin::Stop::SHUFFLE, line, file});
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = standin::WARP, STANDIN_CALLER) {
    const unsigned group = threadIdx.x % standin::WARP & -width;
    return standin_shuffle(mask, value, group | (source & (width - 1)), line, file);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = standin::WARP, STANDIN_CALLER) {
    const unsigned own = threadIdx.x % standin::WARP;
    const unsigned other = (own ^ flip) % standin::WARP;
    const bool in_later_group = other > (own | (width - 1));
    return standin_shuffle(mask, value, in_later_group ? own : other, line, file);
}

inline unsigned atomicCAS(unsigned* address, unsigned expected, unsigned value) {
    const unsigned old = *address;
    if (old == expected) *address = value;
    return old;
}

inline unsigned long long atomicMax(unsigned long long* address, unsigned long long value) {
    const unsigned long long old = *address;
    if (value > old) *address = value;
    return old;
}

template <class T>
T __ldg(const T* address) {
    return *address;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
// The product is rounded by itself, and never joins a multiply-add.
inline float __fmul_rn(float x, float y) {
    volatile float product = x * y;
    return product;
}
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

#define STANDIN_MIN_MAX(Result, A, B)                                     \
    inline Result min(A a, B b) { return (Result)a < (Result)b ? a : b; } \
    inline Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
STANDIN_MIN_MAX(int, int, int)
STANDIN_MIN_MAX(unsigned, unsigned, unsigned)
STANDIN_MIN_MAX(unsigned, unsigned, int)
STANDIN_MIN_MAX(unsigned, int, unsigned)
STANDIN_MIN_MAX(long long, long long, long long)
STANDIN_MIN_MAX(unsigned long long, unsigned long long, unsigned long long)

#define STANDIN_UNARY(name) \
    inline float name(float x) { return __builtin_##name(x); }
STANDIN_UNARY(ceilf)
STANDIN_UNARY(cosf)
STANDIN_UNARY(erfcf)
STANDIN_UNARY(erff)
STANDIN_UNARY(exp2f)
STANDIN_UNARY(expf)
STANDIN_UNARY(expm1f)
STANDIN_UNARY(fabsf)
STANDIN_UNARY(floorf)
STANDIN_UNARY(log1pf)
STANDIN_UNARY(logf)
STANDIN_UNARY(rintf)
STANDIN_UNARY(sinf)
STANDIN_UNARY(sqrtf)
STANDIN_UNARY(tanhf)
STANDIN_UNARY(truncf)

#define STANDIN_BINARY(name) \
    inline float name(float x, float y) { return __builtin_##name(x, y); }
STANDIN_BINARY(copysignf)
STANDIN_BINARY(fmaxf)
STANDIN_BINARY(fminf)
STANDIN_BINARY(fmodf)
STANDIN_BINARY(powf)

inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }

// PTX's `cvt` to and from f16, which gives one NaN for all.
constexpr unsigned F16_BIAS_GAP = (127 - 15) << 23;
constexpr float F16_STEPS_IN_ONE = 1 << 24;

inline unsigned short to_f16(float x) {
    const unsigned sign = __float_as_uint(x) >> 16 & 0x8000;
    const float size = fabsf(x);
    if (x != x) return 0x7fff;
    if (size >= 65520.0f) return sign | 0x7c00;
    if (size < 1024 / F16_STEPS_IN_ONE) return sign | unsigned(rintf(size * F16_STEPS_IN_ONE));
    const unsigned bits = __float_as_uint(size) - F16_BIAS_GAP;
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline float from_f16(unsigned short bits) {
    const unsigned size = bits & 0x7fff;
    if (size > 0x7c00) return __uint_as_float(0x7fffffff);
    const unsigned wide = size < 0x400    ? __float_as_uint(size / F16_STEPS_IN_ONE)
                          : size < 0x7c00 ? (size << 13) + F16_BIAS_GAP
                                          : 0x7f800000;
    return __uint_as_float(wide | (bits & 0x8000u) << 16);
}

using standin::wait_for_inputs;
inline void let_next_start() {}
// A prefetch never faults.
inline void prefetch(const void*) {}

using standin::OperandType, standin::TF32_OPERANDS, standin::BF16_OPERANDS;
using standin::shared_address, standin::commit_copies;
using standin::fence_shared_for_wgmma, standin::begin_wgmmas;

inline unsigned to_bf16_pair(float low, float high) {
    auto rounded = [](float x) {
        const unsigned bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
}

template <unsigned BYTES>
void copy_async(unsigned to, const void* from, bool exists) {
    standin::copy_async(to, from, BYTES, exists);
}

template <unsigned PENDING>
void wait_for_copies() {
    standin::wait_for_copies(PENDING);
}

inline void load_matrices(unsigned (&words)[4], unsigned row, STANDIN_CALLER) {
    standin::load_matrices(words, row, {standin::Stop::MATRIX, line, file});
}

template <OperandType TYPE>
void mma(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1, STANDIN_CALLER) {
    standin::mma(TYPE, sums, a, b0, b1, {standin::Stop::MATRIX, line, file});
}

template <OperandType TYPE, unsigned COUNT>
void wgmma(float (&sums)[COUNT], unsigned long long a, unsigned long long b, STANDIN_CALLER) {
    standin::wgmma(TYPE, 2 * COUNT, sums, a, b, {standin::Stop::MATRIX, line, file});
}

inline void commit_wgmmas(STANDIN_CALLER) {
    standin::commit_wgmmas({standin::Stop::MATRIX, line, file});
}

inline void wait_for_wgmmas(STANDIN_CALLER) {
    standin::wait_for_wgmmas({standin::Stop::MATRIX, line, file});
}

inline void pin_register(float&) {}

}  // namespace
