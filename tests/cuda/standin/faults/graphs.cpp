// Graphs that are built node by node.
#include "faults/harness.h"

namespace {

struct Chain {
    Chain() { OK(cuGraphCreate(&graph, 0)); }

    void increment(Address data) {
        Toy argument = {data, 1};
        void* parameters[] = {&argument};
        KernelNode node = {0, {1, 1, 1}, {1, 1, 1}, 0, parameters, nullptr, 0, 0};
        OK(cuModuleGetFunction(&node.function, module, "increment"));
        OK(cuGraphAddKernelNode_v2(&last, graph, &last, last != 0, &node));
        // The node has its own copy.
        argument = {};
    }

    void copy(float* host, Address device, bool is_upload, size_t height = 1) {
        CopyEnd on_host = {}, on_device = {};
        on_host.memory = MEMORY_HOST;
        on_host.host = host;
        on_device.memory = MEMORY_DEVICE;
        on_device.device = device;
        CopyNode node = {on_device, on_host, sizeof *host, height, 1};
        if (is_upload) std::swap(node.from, node.to);
        Handle context;
        OK(cuCtxGetCurrent(&context));
        OK(cuGraphAddMemcpyNode(&last, graph, &last, last != 0, &node, context));
    }

    Handle graph, last = 0;
};

}  // namespace

SOUND(a_built_graph_outlasts_its_description_and_reads_the_host_when_it_runs) {
    const Address data = zeros(1);
    float* host = pinned(1);
    Chain chain;
    chain.copy(host, data, true);
    chain.increment(data);
    OK(cuCtxSynchronize());
    chain.copy(host, data, false);
    Handle exec;
    OK(cuGraphInstantiateWithFlags(&exec, chain.graph, 0));
    OK(cuGraphDestroy(chain.graph));
    *host = 5;
    for (int i = 0; i < 2; i++) OK(cuGraphLaunch(exec, stream));
    EXPECT(*host == 5);
    OK(cuStreamSynchronize(stream));
    EXPECT(*host == 7);
}

CASE(capture_without_leave, "node by node") { cuStreamBeginCapture_v2(stream, CAPTURE_GLOBAL); }

CASE(second_capture_on_one_leave, "node by node") {
    capture([] {});
    cuStreamBeginCapture_v2(stream, CAPTURE_THREAD_LOCAL);
}

CASE(node_without_its_dependency, "only chains") {
    Chain chain;
    chain.increment(zeros(1));
    chain.last = 0;
    chain.increment(zeros(1));
}

CASE(copy_node_of_no_rows, "one row") { Chain().copy(pinned(1), zeros(1), true, 0); }

CASE(copy_node_to_pageable_memory, "pinned allocation") {
    float value;
    Chain().copy(&value, zeros(1), false);
}
