// Graphs that are built node by node.
#include "faults/harness.h"

namespace {

struct Chain {
    Chain() { OK(cuGraphCreate(&graph, 0)); }

    void increment(Address data) { kernel("increment", {data, 1}); }

    void kernel(const char* name, Toy argument, bool starts_early = false) {
        void* parameters[] = {&argument};
        const KernelNode node = node_of(name, parameters);
        const Handle before = last;
        OK(cuGraphAddKernelNode_v2(&last, graph, &before, before && !starts_early, &node));
        const Edge edge = {PORT_PROGRAMMATIC, 0, EDGE_PROGRAMMATIC, {}};
        if (starts_early) OK(cuGraphAddDependencies_v2(graph, &before, &last, &edge, 1));
        // The node has its own copy.
        argument = {};
    }

    static KernelNode node_of(const char* name, void** parameters) {
        KernelNode node = {0, {1, 1, 1}, {1, 1, 1}, 16, parameters, nullptr, 0, 0};
        OK(cuModuleGetFunction(&node.function, module, name));
        return node;
    }

    Handle instantiate() const {
        Handle exec;
        OK(cuGraphInstantiateWithFlags(&exec, graph, 0));
        return exec;
    }

    void update(Handle exec, const char* name, Toy argument) const {
        void* parameters[] = {&argument};
        const KernelNode node = node_of(name, parameters);
        OK(cuGraphExecKernelNodeSetParams_v2(exec, last, &node));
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

// Increments `data[0]`, and then starts a kernel early that copies `data[source]` before its wait.
void run_early(const char* kernel, int source, const std::string& body = "\tgriddepcontrol.wait;") {
    module = load(entry("increment") + entry(kernel, sizeof(Toy), 256, body), "sm_90");
    const Address data = zeros(2);
    Chain chain;
    chain.increment(data);
    chain.kernel(kernel, {data, source}, true);
    OK(cuGraphLaunch(chain.instantiate(), stream));
    OK(cuStreamSynchronize(stream));
}

}  // namespace

SOUND(a_built_graph_outlasts_its_description_and_reads_the_host_when_it_runs) {
    const Address data = zeros(1);
    float* host = pinned(1);
    Chain chain;
    chain.copy(host, data, true);
    chain.increment(data);
    OK(cuCtxSynchronize());
    chain.copy(host, data, false);
    const Handle exec = chain.instantiate();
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
    chain.instantiate();
}

SOUND(an_update_changes_later_launches_only) {
    const Address data = zeros(2);
    Chain chain;
    chain.increment(data);
    const Handle exec = chain.instantiate();
    OK(cuGraphLaunch(exec, stream));
    chain.update(exec, "increment", {data + sizeof(float), 1});
    for (int i = 0; i < 2; i++) OK(cuGraphLaunch(exec, stream));
    OK(cuStreamSynchronize(stream));
    EXPECT(peek(data, 2) == std::vector<float>({1, 2}));
}

static void replay_after_unmapping(bool maps_again) {
    const Address data = mapped(1);
    Chain chain;
    chain.kernel("touch", {data, 0});
    const Handle exec = chain.instantiate();
    OK(cuMemUnmap(data, GRANULE));
    if (maps_again) map(data, 1), grant(data, 1);
    OK(cuGraphLaunch(exec, stream));
    OK(cuStreamSynchronize(stream));
    EXPECT(peek(data, 1)[0] == 1);
}

SOUND(a_kernel_node_takes_whatever_is_mapped_at_its_address) { replay_after_unmapping(true); }
CASE(kernel_node_on_unmapped_memory, "gone since it was made") { replay_after_unmapping(false); }

CASE(update_without_the_graph, "gone with its graph") {
    Chain chain;
    chain.increment(zeros(1));
    const Handle exec = chain.instantiate();
    OK(cuGraphDestroy(chain.graph));
    chain.update(exec, "increment", {zeros(1), 1});
}

CASE(update_to_another_function, "keep a node's function") {
    Chain chain;
    chain.increment(zeros(1));
    chain.update(chain.instantiate(), "touch", {zeros(1), 0});
}

SOUND(early_read_of_a_constant) { run_early("read_early", 1); }
CASE(early_read_of_a_result, "what an earlier kernel writes") { run_early("read_early", 0); }
CASE(early_start_without_a_wait, "exits without its wait") { run_early("last_block", 0); }
CASE(early_start_with_the_wait_turned_off, "needs griddepcontrol.wait") {
    run_early("read_early", 1, "\t// early: griddepcontrol.wait;");
}

CASE(copy_node_of_no_rows, "one row") { Chain().copy(pinned(1), zeros(1), true, 0); }

CASE(copy_node_to_pageable_memory, "pinned allocation") {
    float value;
    Chain().copy(&value, zeros(1), false);
}
