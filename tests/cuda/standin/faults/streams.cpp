// Contexts, streams, graphs, and the controls.
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "faults/harness.h"

static void on_another_thread(const std::function<void()>& steps) {
    std::thread([&] {
        push_device(0);
        steps();
    }).join();
}

SOUND(work_waits_to_be_waited_for) {
    const Address data = zeros(1);
    float* host = pinned(1);
    Handle event;
    OK(cuEventCreate(&event, 0));
    OK(cuMemcpyHtoDAsync_v2(data, host, 4, stream));
    OK(cuEventRecord(event, stream));
    OK(launch("increment", {data, 1}));
    *host = 5;
    OK(cuStreamSynchronize(new_stream()));
    EXPECT(peek(data, 1)[0] == 0 && count("pending") == 2);
    OK(cuEventSynchronize(event));
    EXPECT(peek(data, 1)[0] == 5 && count("pending") == 1);
    OK(cuCtxSynchronize());
    EXPECT(peek(data, 1)[0] == 6 && count("pending") == 0);
}

SOUND(graphs_replay) {
    const Address data = zeros(1);
    float* host = pinned(1);
    const Handle exec = capture([&] {
        OK(launch("increment", {data, 1}));
        on_another_thread([] { zeros(1); });
        OK(cuMemcpyDtoHAsync_v2(host, data, 4, stream));
    });
    for (int i = 0; i < 3; i++) OK(cuGraphLaunch(exec, stream));
    OK(cuGraphExecDestroy(exec));
    OK(cuStreamSynchronize(stream));
    EXPECT(*host == 3 && count("device_to_host_bytes") == 12 && count("graph_execs") == 0);
}

SOUND(threads_share_the_driver) {
    standin_set("slow_microseconds", 20);
    const auto work = [] {
        push_device(0);
        const Address data = zeros(1);
        for (int i = 1; i <= 200; i++) {
            run("sum", {zeros(1), 0}, {64});
            run("increment", {data, 1});
            EXPECT(peek(data, 1)[0] == i);
        }
    };
    std::thread threads[] = {std::thread(work), std::thread(work), std::thread(work)};
    for (std::thread& thread : threads) thread.join();
}

SOUND(memory_stays_flat) {
    const auto resident_pages_after = [](int cycles) {
        for (int i = 0; i < cycles; i++) {
            const Address base = mapped(1), plain = zeros(1);
            const Handle exec = capture([&] { OK(launch("sum", {base, 0}, {64})); });
            OK(cuGraphLaunch(exec, stream));
            OK(cuStreamSynchronize(stream));
            OK(cuGraphExecDestroy(exec));
            OK(cuMemFree_v2(plain));
            OK(cuMemUnmap(base, GRANULE));
            OK(cuMemAddressFree(base, 2048 * GRANULE));
        }
        long size, resident;
        std::ifstream("/proc/self/statm") >> size >> resident;
        return resident;
    };
    resident_pages_after(100);
    const long before = resident_pages_after(100);
    EXPECT(resident_pages_after(10000) < before + 32);
}

SOUND(injected_failures_have_no_effect) {
    Address address;
    standin_fail("cuMemAlloc_v2", 1, 2, 999);
    for (int expected : {0, 999, 999, 0}) EXPECT(cuMemAlloc_v2(&address, 8) == expected);
    EXPECT(count("device_bytes") == 16 && count("cuMemAlloc_v2") == 4 &&
           count("failures_injected") == 2);
    standin_fail(nullptr, 1, 1, 719);
    EXPECT(launch("touch", {address, 0}) == 719 && count("pending") == 0);
    EXPECT(standin_last_failed() == std::string("cuLaunchKernel"));
}

SOUND(failures_spoil_or_end_a_capture) {
    Handle graph;
    begin_capture();
    standin_fail("cuLaunchKernel", 0, 1, 999);
    EXPECT(launch("increment", {}) == 999);
    EXPECT(launch("increment", {}) == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    EXPECT(cuStreamEndCapture(stream, &graph) == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED && !graph);
    begin_capture();
    standin_fail(nullptr, 0, 1, 999);
    EXPECT(cuStreamEndCapture(stream, &graph) == 999 && !graph);
    run("increment", {});
}

SOUND(settings_change_the_machine) {
    Address address;
    standin_set("virtual_memory", 0);
    EXPECT(cuMemAddressReserve(&address, GRANULE, 0, 0, 0) == CUDA_ERROR_NOT_SUPPORTED);
    standin_set("capacity", 100);
    EXPECT(cuMemAlloc_v2(&address, 101) == CUDA_ERROR_OUT_OF_MEMORY);
    const char* ptx = ".version 8.0\n.target sm_61\n";
    standin_set("compute_capability", 52);
    EXPECT(cuModuleLoadData(&module, ptx) == CUDA_ERROR_INVALID_PTX);
    standin_set("driver_version", 11080);
    EXPECT(cuModuleLoadData(&module, ptx) == CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
    standin_set("devices", 0);
    EXPECT(cuInit(0) == CUDA_ERROR_NO_DEVICE);
}

SOUND(a_forked_child_is_refused) {
    if (fork() == 0) {
        EXPECT(cuInit(0) == CUDA_ERROR_NOT_INITIALIZED &&
               cuCtxSynchronize() == CUDA_ERROR_NOT_INITIALIZED);
        _exit(count("calls_after_fork") != 2);
    }
    int status;
    EXPECT(wait(&status) > 0 && status == 0);
    OK(cuCtxSynchronize());
}

SOUND(a_context_closes_when_empty) {
    OK(cuModuleUnload(module));
    OK(cuStreamDestroy_v2(stream));
    OK(cuCtxPopCurrent_v2(nullptr));
    OK(cuDevicePrimaryCtxRelease_v2(0));
    EXPECT(count("objects") == 0 && count("contexts") == 0 && count("contexts_opened") == 1);
}

CASE(unknown_counter, "no counter named") { count("bytes"); }
CASE(unknown_setting, "no setting named") { standin_set("bytes", 1); }
CASE(unknown_function, "no function named") { standin_fail("cuMemAlloc", 0, 1, 2); }

CASE(no_context, "no context is current") { std::thread(new_stream).join(); }
CASE(release_with_objects, "2 objects alive") { cuDevicePrimaryCtxRelease_v2(0); }
CASE(release_unretained, "not retained") { cuDevicePrimaryCtxRelease_v2(1); }

CASE(wrong_context, "wrong context") {
    push_device(1);
    cuStreamSynchronize(stream);
}

CASE(destroy_busy_stream, "work pending") {
    OK(launch("increment", {}));
    cuStreamDestroy_v2(stream);
}

CASE(unload_busy_module, "pending work refers") {
    OK(launch("increment", {}));
    cuModuleUnload(module);
}

CASE(destroy_stream_twice, "not a live stream") {
    OK(cuStreamDestroy_v2(stream));
    cuStreamDestroy_v2(stream);
}

CASE(wait_during_capture, "this thread is capturing") {
    capture([] { cuStreamSynchronize(new_stream()); });
}
CASE(allocate_during_capture, "this thread is capturing") {
    capture([] { pinned(1); });
}

CASE(free_during_capture, "this thread is capturing") {
    const Address data = zeros(1);
    capture([&] { cuMemFree_v2(data); });
}

static void wait_beside_a_global_capture(int mode) {
    begin_capture(CAPTURE_GLOBAL);
    on_another_thread([&] {
        OK(cuThreadExchangeStreamCaptureMode(&mode));
        EXPECT(mode == CAPTURE_GLOBAL);
        OK(cuStreamSynchronize(new_stream()));
    });
}

SOUND(a_thread_local_thread_ignores_other_captures) {
    wait_beside_a_global_capture(CAPTURE_THREAD_LOCAL);
}

CASE(global_wait_beside_a_global_capture, "in the global mode") {
    wait_beside_a_global_capture(CAPTURE_GLOBAL);
}

CASE(context_wait_beside_a_capture, "another thread is capturing") {
    capture([] { on_another_thread(cuCtxSynchronize); });
}

CASE(launch_into_a_foreign_capture, "another thread is capturing") {
    capture([] { on_another_thread([] { launch("increment", {}); }); });
}

CASE(replay_after_remapping, "gone since it was made") {
    const Address base = mapped(1);
    const Handle exec = capture([&] { OK(launch("touch", {base, 0})); });
    OK(cuMemUnmap(base, GRANULE));
    map(base, 1);
    grant(base, 1);
    cuGraphLaunch(exec, stream);
}

CASE(free_under_a_replay, "pending work refers") {
    const Address data = zeros(1);
    OK(cuGraphLaunch(capture([&] { OK(launch("touch", {data, 0})); }), stream));
    cuMemFree_v2(data);
}

SOUND(a_stream_that_waits_for_an_event_runs_the_work_before_it) {
    const Address data = zeros(1);
    Handle event, other = new_stream();
    OK(cuEventCreate(&event, 0));
    OK(launch("increment", {data, 1}));
    EXPECT(cuStreamQuery(stream) == CUDA_ERROR_NOT_READY);
    OK(cuEventRecord(event, stream));
    OK(cuStreamWaitEvent(other, event, 0));
    OK(cuStreamSynchronize(other));
    OK(cuStreamQuery(stream));
    EXPECT(peek(data, 1)[0] == 1);
}
