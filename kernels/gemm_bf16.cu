// Matrix products in full f32, whose B is bf16.
#include "gemm.cuh"

GEMM_KERNELS(gemm_bf16, StoredBF16)
