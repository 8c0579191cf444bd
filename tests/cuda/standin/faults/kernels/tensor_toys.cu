// Sound and faulty uses of asynchronous copies and of the tensor cores' instructions.

struct Toy {
    float* data;
    int n;
};

KERNEL(read_early, 256, 1)(const Toy p) {
    DYNAMIC_SHARED(float, shared);
    copy_async<4>(shared_address(shared), p.data + p.n, true);
    wait_for_inputs();
    commit_copies();
    wait_for_copies<0>();
}

// Copies data[0] and a zero in two groups, and shows both after each wait. With `n` it omits the last.
KERNEL(copy_late, 256, 1)(const Toy p) {
    DYNAMIC_SHARED(float, shared);
    for (int i = 0; i < 2; i++) {
        shared[i] = 7;
        copy_async<4>(shared_address(shared + i), p.data, i == 0);
        commit_copies();
    }
    p.data[1] = shared[0];
    wait_for_copies<1>();
    p.data[2] = shared[0];
    p.data[3] = shared[1];
    if (!p.n) wait_for_copies<0>();
    p.data[4] = shared[1];
}

// The data are each lane's registers of A, then of B, and then of the sums. `n` is the type.
KERNEL(recorded_mma, 256, 1)(const Toy p) {
    const auto& a = ((unsigned (*)[4])p.data)[threadIdx.x];
    const unsigned* b = (unsigned*)p.data + 128 + 2 * threadIdx.x;
    float* sums = p.data + 192 + 4 * threadIdx.x;
    if (p.n == TF32_OPERANDS) return mma<TF32_OPERANDS>(sums, a, b[0], b[1]);
    mma<BF16_OPERANDS>(sums, a, b[0], b[1]);
}

// The data are the first element of each lane's row, and then room for its registers.
KERNEL(recorded_ldmatrix, 256, 1)(const Toy p) {
    DYNAMIC_SHARED(unsigned short, elements);
    for (unsigned i = threadIdx.x; i < 256; i += 32) elements[i] = i;
    __syncthreads();
    unsigned* words = (unsigned*)p.data;
    load_matrices(((unsigned (*)[4])(words + 32))[threadIdx.x],
                  shared_address(elements + words[threadIdx.x]));
}

// Multiplies ones over 8 of k. `n` names the step that it leaves out, as in faults/tensor_cores.cpp.
KERNEL(ones_by_wgmma, 256, 1)(const Toy p) {
    enum { NONE, PROXY_FENCE, BARRIER, BEGIN, WAIT, LAST_BARRIER };
    DYNAMIC_SHARED(float, shared);
    auto fill = [&](float value) {
        for (unsigned i = threadIdx.x; i < 64 * 32; i += 128) shared[i] = value;
    };
    fill(1);
    if (p.n != PROXY_FENCE) fence_shared_for_wgmma();
    if (p.n != BARRIER) __syncthreads();
    float sums[16] = {};
    const unsigned long long matrix = shared_address(shared) >> 4 | 64ull << 32 | 1ull << 62;
    if (p.n != BEGIN) begin_wgmmas();
    wgmma<TF32_OPERANDS>(sums, matrix, matrix);
    commit_wgmmas();
    p.data[threadIdx.x] = sums[15];
    if (p.n == LAST_BARRIER) fill(2);
    if (p.n != WAIT) wait_for_wgmmas();
    p.data[128 + threadIdx.x] = sums[15];
}
