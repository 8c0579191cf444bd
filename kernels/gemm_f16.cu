// Matrix products in full f32, whose B is f16.
#include "gemm.cuh"

GEMM_KERNELS(gemm_f16, StoredF16)
