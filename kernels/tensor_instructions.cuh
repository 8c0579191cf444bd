// One wrapper for each instruction that the products on tensor cores use. The tests have their own
// version of the next block, which works from each instruction's layout of registers.
//
// An address in shared memory is a u32.
#pragma once
#include "common.cuh"

#ifdef __CUDACC_RTC__
enum OperandType { TF32_OPERANDS, BF16_OPERANDS };

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Rounds to the nearest, and a tie to even.
INLINE u32 to_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Starts a copy from global to shared memory. Unless the source `exists`, it reads nothing and
// writes zeros.
template <u32 BYTES>
INLINE void copy_async(u32 to, const void* from, bool exists) {
  u32 read = exists ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES),
                 "r"(read)
                 : "memory");
  }
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the last PENDING.
template <u32 PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four matrices of 8 rows of 16 bytes. Lane 8i + r gives the address of row r of matrix i, and
// lane 4r + w gets word w of that row of each.
INLINE void load_matrices(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

#define SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS16(i) SUMS4(i), SUMS4(i + 4), SUMS4(i + 8), SUMS4(i + 12)
#define SUMS32(i) SUMS16(i), SUMS16(i + 16)
#define SUMS64(i) SUMS32(i), SUMS32(i + 32)

// Adds the product of 16 rows and 8 columns, over 32 bytes of k, to a warp's four sums a lane.
template <OperandType TYPE>
INLINE void mma(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(shape)                                                                        \
  asm("mma.sync.aligned." shape " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : SUMS4(0)                                                                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (TYPE == TF32_OPERANDS) {
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  } else {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  }
}

// Lets wgmma see what this thread has written to shared memory, once a barrier has followed.
INLINE void fence_shared_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void wait_for_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving a use of the sum ahead of the wait before this.
INLINE void pin_register(float& sum) { asm volatile("" : "+f"(sum)); }

#define LIST16 "%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18"
#define LIST32 LIST16 ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34"
#define LIST64                                                                \
  LIST32 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50" \
         ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define WGMMA(N, COUNT, kind, tail)                                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #N kind \
               " {" LIST##COUNT "}, %0, %1, p, 1, 1" tail "; }"                                  \
               : "+l"(a), "+l"(b), "+r"(adds), SUMS##COUNT(0))

// Starts adding the product of 64 rows and N columns, over 32 bytes of k, to the sums of four
// warps. `a` and `b` are descriptors of matrices in shared memory.
#define WGMMA_OF_WIDTH(N, COUNT)                               \
  template <OperandType TYPE>                                  \
  INLINE void wgmma(float (&sums)[COUNT], u64 a, u64 b) {      \
    u32 adds = 1;                                              \
    if constexpr (TYPE == TF32_OPERANDS) {                     \
      WGMMA(N, COUNT, "k8.f32.tf32.tf32", "");                 \
    } else {                                                   \
      WGMMA(N, COUNT, "k16.f32.bf16.bf16", ", 0, 0");          \
    }                                                          \
  }
WGMMA_OF_WIDTH(32, 16)
WGMMA_OF_WIDTH(64, 32)
WGMMA_OF_WIDTH(128, 64)
#endif
