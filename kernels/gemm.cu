// Matrix products in full f32, whose B is f32.
#include "gemm.cuh"

GEMM_KERNELS(gemm, StoredF32)
