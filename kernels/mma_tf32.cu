// Matrix products of operands that are rounded to tf32, with mma.sync.
// architecture: compute_80
#include "tensor_gemm.cuh"

TENSOR_GEMM_KERNELS(mma_tf32, MmaCore, TF32_OPERANDS)
