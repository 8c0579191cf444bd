// Matrix products of operands that are rounded to bf16, with mma.sync.
// architecture: compute_80
#include "tensor_gemm.cuh"

TENSOR_GEMM_KERNELS(mma_bf16, MmaCore, BF16_OPERANDS)
