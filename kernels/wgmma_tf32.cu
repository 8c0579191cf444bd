// Matrix products of operands that are rounded to tf32, with Hopper's wgmma.
// architecture: compute_90a
#include "tensor_gemm.cuh"

TENSOR_GEMM_KERNELS(wgmma_tf32, WgmmaCore, TF32_OPERANDS)
