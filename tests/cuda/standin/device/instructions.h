// The instructions of kernels/tensor_instructions.cuh. Kernels see this file, so it includes no libc.
#pragma once

#include "grid.h"

#pragma GCC visibility push(hidden)
namespace standin {

enum OperandType { TF32_OPERANDS, BF16_OPERANDS };

unsigned shared_address(const void* pointer);
// The bytes at such an address, which must be aligned to their number.
unsigned char* shared_bytes_at(unsigned address, unsigned bytes);

void copy_async(unsigned to, const void* from, unsigned bytes, bool exists);
void commit_copies();
void wait_for_copies(unsigned pending_groups);
void require_no_copies_pending();

void load_matrices(unsigned* words, unsigned row, Stop stop);
void mma(OperandType type, float* sums, const unsigned* a, unsigned b0, unsigned b1, Stop stop);

void fence_shared_for_wgmma();
void begin_wgmmas();
void wgmma(OperandType type, unsigned columns, float* sums, unsigned long long a,
           unsigned long long b, Stop stop);
void commit_wgmmas(Stop stop);
void wait_for_wgmmas(Stop stop);
void require_no_wgmmas_pending();

}  // namespace standin
#pragma GCC visibility pop
