// Matrix products whose B is bf16. They are a module of their own, so that only a model with such
// weights waits for the driver to compile them.
#include "gemm.cuh"

GEMM_KERNELS(gemm_bf16, StoredBF16)
