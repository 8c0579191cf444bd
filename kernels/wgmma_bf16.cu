// Matrix products of operands that are rounded to bf16, with Hopper's wgmma.
// architecture: compute_90a
#include "tensor_gemm.cuh"

TENSOR_GEMM_KERNELS(wgmma_bf16, WgmmaCore, BF16_OPERANDS)
