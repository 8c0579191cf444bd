// Running kernels, and the limits of a launch.
#include <cmath>

#include "faults/harness.h"

SOUND(every_thread_runs_once_in_both_orders) {
    const Address data = zeros(1200);
    for (int backward : {0, 1}) {
        standin_set("backward", backward);
        run("increment", {data, 1200}, {50, 2, 3, 4});
        EXPECT(peek(data, 1200) == std::vector<float>(1200, backward + 1));
    }
}

SOUND(blocks_run_in_either_order) {
    const Address data = zeros(1);
    for (int backward : {0, 1}) {
        standin_set("backward", backward);
        run("last_block", {data, 0}, {1, 3});
        EXPECT(peek(data, 1)[0] == (backward ? 0 : 2));
    }
}

SOUND(shuffles_and_barriers_work) {
    for (int backward : {0, 1}) {
        standin_set("backward", backward);
        const Address data = zeros(96);
        run("rotate", {data, 64}, {96});
        const auto values = peek(data, 96);
        for (int i = 0; i < 96; i++) EXPECT(values[i] == (i < 64 ? i / 32 * 32 + (i + 1) % 32 : 0));
        run("sum", {data, 0}, {1024, 3});
        EXPECT(peek(data, 3) == std::vector<float>(3, 1024 + 1024 * 1023 / 2));
    }
}

SOUND(a_missing_barrier_shows_in_one_order) {
    const Address data = zeros(64);
    for (int backward : {0, 1}) {
        standin_set("backward", backward);
        run("race", {data, backward ? 0 : 63}, {64});
        EXPECT(std::isnan(peek(data, 64)[backward ? 63 : 0]));
    }
}

SOUND(shared_memory_starts_as_nan_in_each_block) {
    const Address data = zeros(4);
    run("stale_shared", {data, 1}, {32, 2, 1, 1, 8});
    const auto values = peek(data, 4);
    EXPECT(values[0] == 1 && values[1] == 1 && std::isnan(values[2]) && std::isnan(values[3]));
}

CASE(dynamic_shared_overrun, "past its 8 bytes") {
    run("stale_shared", {zeros(4), 2}, {32, 1, 1, 1, 8});
}
CASE(static_shared_overrun, "index 4 is out of bounds") {
    run("stale_shared", {zeros(4), 4}, {32, 1, 1, 1, 64});
}
CASE(misaligned_vector, "misaligned access") { run("vector_load", {zeros(8), 2}); }
SOUND(aligned_vector) { run("vector_load", {zeros(8), 4}); }

CASE(lanes_skip_a_barrier, "reach the __syncthreads") { run("partial_barrier", {0, 5}, {64}); }
CASE(a_warp_skips_a_barrier, "reach the __syncthreads") { run("partial_barrier", {0, 32}, {64}); }
CASE(a_warp_skips_a_barrier_backward, "reach the __syncthreads") {
    standin_set("backward", 1);
    run("partial_barrier", {0, 32}, {64});
}
CASE(two_barriers, "some are in the __syncthreads") { run("split_barrier", {0, 32}, {64}); }
CASE(lanes_skip_a_shuffle, "reach the shuffle") { run("rotate", {zeros(32), 5}, {32}); }
CASE(shuffle_from_absent_lane, "which the block lacks") { run("rotate", {zeros(32), 32}, {8}); }

CASE(too_many_threads, "over the bound") { launch("increment", {}, {257}); }
CASE(tall_grid, "too large") { launch("increment", {}, {1, 1, 65536}); }
CASE(deep_grid, "too large") { launch("increment", {}, {1, 1, 1, 65536}); }
CASE(empty_grid, "dimension of zero") { launch("increment", {}, {1, 0}); }
CASE(empty_block, "dimension of zero") { launch("increment", {}, {0}); }
SOUND(all_shared_memory) { OK(launch("race", {}, {1, 1, 1, 1, 47 << 10})); }
CASE(too_much_shared, "over 48 KiB") { launch("race", {}, {1, 1, 1, 1, (47 << 10) + 1}); }

static void launch_after_asking_for(int bytes, unsigned taken) {
    Handle function;
    OK(cuModuleGetFunction(&function, module, "increment"));
    OK(cuFuncSetAttribute(function, FUNCTION_MOST_DYNAMIC_BYTES, bytes));
    OK(launch("increment", {}, {1, 1, 1, 1, taken}));
}

SOUND(shared_memory_that_was_asked_for) { launch_after_asking_for(99 << 10, 99 << 10); }
CASE(more_shared_than_was_asked_for, "that it asked for") { launch_after_asking_for(64, 65); }

CASE(huge_argument, "over 4096 bytes") { launch("huge", {}); }

CASE(not_an_entry, "not an .entry") {
    module = load(entry("increment"));
    launch("touch", {});
}

CASE(entry_without_source, "no .cu file defines") {
    module = load(entry("absent"));
    launch("absent", {});
}

CASE(parameter_size_differs, "24 bytes in the PTX but 16") {
    module = load(entry("touch", 24));
    launch("touch", {});
}

CASE(thread_bound_differs, "128 threads in the PTX") {
    module = load(entry("touch", 16, 128));
    launch("touch", {});
}
