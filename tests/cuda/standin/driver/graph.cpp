// Graphs: building, capturing, updating and replaying them.
#include <utility>

#include "driver/settings.h"
#include "driver/stream.h"

namespace standin {
namespace {

// A node's handle is its graph's, followed by its position in this many bits.
constexpr int POSITION_BITS = 24;

constexpr const char* ONLY_CHAINS =
    "only chains are modelled: a node must depend on just the one before";

struct Node {
    Work work;
    // 0 for a copy.
    Handle function = 0;
    bool is_upload = false;
    enum { NONE, FULL, PROGRAMMATIC } edge = FULL;
};

struct Graph : Object {
    static constexpr const char* KIND = "graph";
    Graph() : Object(KIND) {}

    Handle last_node() const { return handle << POSITION_BITS | nodes.size(); }

    Handle append(Node node, const Handle* dependencies, size_t count) {
        REQUIRE(count == 0 || (count == 1 && !nodes.empty() && *dependencies == last_node()), "%s",
                ONLY_CHAINS);
        node.edge = count == 0 && !nodes.empty() ? Node::NONE : Node::FULL;
        nodes.push_back(std::move(node));
        return last_node();
    }

    std::vector<Node> nodes;
};

// Kernels with programmatic edges between them may all start before the first has ended.
void run_chain(const std::vector<Node>& nodes) {
    for (size_t first = 0, end = 0; first < nodes.size(); first = end) {
        std::vector<uint64_t> digests;
        for (end++; end < nodes.size() && nodes[end].edge == Node::PROGRAMMATIC; end++) {
            digests.push_back(nodes[end].work.rehearse());
        }
        for (size_t index = first; index < end; index++) {
            REQUIRE(index == first || nodes[index].work.rehearse() == digests[index - first - 1],
                    "before its wait, node %zu reads what an earlier kernel writes", index);
            nodes[index].work.run();
        }
    }
}

struct Exec : Object {
    static constexpr const char* KIND = "graph exec";
    explicit Exec(const Graph& graph) : Object(KIND), graph(graph.handle), nodes(graph.nodes) {}

    // A whole graph is one piece of work. Launches that are pending keep the arguments that they had.
    const Work& work() {
        // A kernel's argument holds bare addresses, so other memory may be mapped there meanwhile.
        for (Node& node : nodes) {
            if (node.function && node.work.footprint.follow_remapping()) whole.reset();
        }
        if (whole) return *whole;
        whole.emplace();
        for (const Node& node : nodes) whole->footprint.add(node.work.footprint);
        whole->run = [shared = std::make_shared<std::vector<Node>>(nodes)] { run_chain(*shared); };
        return *whole;
    }

    void update(Handle handle, Node next) {
        REQUIRE(handle >> POSITION_BITS == graph, "the node is of another graph");
        REQUIRE(find_object<Graph>(graph), "the node has gone with its graph");
        Node& node = nodes.at(handle % (1 << POSITION_BITS) - 1);
        REQUIRE(node.function == next.function && node.is_upload == next.is_upload,
                "only updates that keep a node's function or direction are modelled");
        node.work = std::move(next.work);
        whole.reset();
    }

    const Handle graph;
    std::vector<Node> nodes;
    std::optional<Work> whole;
};

Node node_of(const KernelNode& kernel) { return {kernel_work(kernel), kernel.function}; }

Node node_of(const CopyNode& copy, Handle context) {
    REQUIRE(context == current_context(), "wrong context: %#lx is not the current one", context);
    return {copy_work(copy), 0, copy.from.memory == MEMORY_HOST};
}

thread_local bool capturing, may_capture;
thread_local int thread_mode = CAPTURE_GLOBAL;
int global_captures;

void require_modelled(int mode) {
    REQUIRE(mode == CAPTURE_GLOBAL || mode == CAPTURE_THREAD_LOCAL,
            "only the global and thread-local modes are modelled");
}

void require_alive(const Work& work) {
    for (const auto& object : work.footprint.objects) {
        REQUIRE(object->handle, "the graph refers to a %s that has gone since it was made",
                object->kind);
    }
}

}  // namespace

void require_not_capturing() {
    REQUIRE(!capturing, "not allowed while this thread is capturing");
    REQUIRE(thread_mode != CAPTURE_GLOBAL || !global_captures,
            "not allowed in the global mode while another thread is capturing in it");
}

Status fail_on_stream(Handle handle, Status failure) {
    const auto stream = find_object<Stream>(handle);
    if (stream && stream->capture) stream->capture->invalidated = true;
    return failure;
}

extern "C" {

void standin_allow_capture() { may_capture = true; }

Status cuThreadExchangeStreamCaptureMode(int* mode) {
    ENTER();
    require_modelled(*mode);
    std::swap(*mode, thread_mode);
    return CUDA_SUCCESS;
}

Status cuStreamBeginCapture_v2(Handle handle, int mode) {
    ENTER();
    REQUIRE(std::exchange(may_capture, false),
            "a capture breaks other threads' waits for the device: build the graph node by node");
    require_not_capturing();
    require_modelled(mode);
    const auto stream = get_stream(handle);
    REQUIRE(!stream->capture, "another thread is capturing this stream");
    stream->capture = Capture{std::this_thread::get_id(), mode, {}};
    capturing = true;
    global_captures += mode == CAPTURE_GLOBAL;
    return CUDA_SUCCESS;
}

Status cuStreamEndCapture(Handle handle, Handle* graph) {
    const Call call(__func__);
    *graph = 0;
    const auto stream = call.refusal ? find_object<Stream>(handle) : get_stream(handle);
    if (!stream || !stream->capture || stream->capture->thread != std::this_thread::get_id()) {
        REQUIRE(call.refusal, "this thread is not capturing the stream");
        return call.refusal;
    }
    Capture capture = std::move(*stream->capture);
    stream->capture.reset();
    capturing = false;
    global_captures -= capture.mode == CAPTURE_GLOBAL;
    if (call.refusal) return call.refusal;
    if (capture.invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    tally("allocations", stream->device);
    const auto captured = std::make_shared<Graph>();
    for (Work& step : capture.steps) captured->nodes.push_back({std::move(step)});
    *graph = add_object(captured);
    return CUDA_SUCCESS;
}

Status cuGraphCreate(Handle* graph, unsigned flags) {
    ENTER();
    REQUIRE(flags == 0, "the flags must be 0");
    tally("allocations", current_device());
    *graph = add_object(std::make_shared<Graph>());
    return CUDA_SUCCESS;
}

Status cuGraphAddKernelNode_v2(Handle* node, Handle graph, const Handle* dependencies, size_t count,
                               const KernelNode* kernel) {
    ENTER();
    *node = get_object<Graph>(graph)->append(node_of(*kernel), dependencies, count);
    return CUDA_SUCCESS;
}

Status cuGraphAddMemcpyNode(Handle* node, Handle graph, const Handle* dependencies, size_t count,
                            const CopyNode* copy, Handle context) {
    ENTER();
    *node = get_object<Graph>(graph)->append(node_of(*copy, context), dependencies, count);
    return CUDA_SUCCESS;
}

Status cuGraphAddDependencies_v2(Handle handle, const Handle* from, const Handle* to,
                                 const Edge* edge, size_t count) {
    ENTER();
    REQUIRE(settings().driver_version >= 12030, "a driver before 12.3 lacks this function");
    REQUIRE(count == 1 && edge->type == EDGE_PROGRAMMATIC && edge->from_port == PORT_PROGRAMMATIC &&
                edge->to_port == 0,
            "only single programmatic edges are modelled");
    if (settings().compute_capability < 90) return CUDA_ERROR_NOT_SUPPORTED;
    const auto graph = get_object<Graph>(handle);
    auto& nodes = graph->nodes;
    REQUIRE(*to == graph->last_node() && *from + 1 == *to && nodes.back().edge == Node::NONE, "%s",
            ONLY_CHAINS);
    REQUIRE(nodes.end()[-2].function && nodes.back().function, "a programmatic edge joins kernels");
    REQUIRE(nodes.back().work.rehearse,
            "a kernel that starts early needs griddepcontrol.wait, and no ld.global.nc");
    nodes.back().edge = Node::PROGRAMMATIC;
    return CUDA_SUCCESS;
}

Status cuGraphInstantiateWithFlags(Handle* exec, Handle handle, uint64_t) {
    ENTER();
    require_not_capturing();
    const auto graph = get_object<Graph>(handle);
    // Nodes with no path between them would run at once.
    for (const Node& node : graph->nodes) REQUIRE(node.edge != Node::NONE, "%s", ONLY_CHAINS);
    const auto made = std::make_shared<Exec>(*graph);
    require_alive(made->work());
    tally("allocations", graph->device);
    tally("graph_execs", graph->device);
    *exec = add_object(made);
    return CUDA_SUCCESS;
}

Status cuGraphExecKernelNodeSetParams_v2(Handle exec, Handle node, const KernelNode* kernel) {
    ENTER();
    get_object<Exec>(exec)->update(node, node_of(*kernel));
    return CUDA_SUCCESS;
}

Status cuGraphExecMemcpyNodeSetParams(Handle exec, Handle node, const CopyNode* copy,
                                      Handle context) {
    ENTER();
    get_object<Exec>(exec)->update(node, node_of(*copy, context));
    return CUDA_SUCCESS;
}

Status cuGraphLaunch(Handle handle, Handle stream_handle) {
    ENTER_STREAM(stream_handle);
    const auto exec = get_object<Exec>(handle);
    const auto stream = get_stream(stream_handle);
    REQUIRE(!stream->capture, "a graph cannot be launched into a capture");
    require_alive(exec->work());
    return stream->submit(exec->work());
}

Status cuGraphDestroy(Handle graph) {
    ENTER();
    destroy_object(*get_object<Graph>(graph));
    return CUDA_SUCCESS;
}

// Launches that are pending still run, as they do on a GPU.
Status cuGraphExecDestroy(Handle exec) {
    ENTER();
    require_not_capturing();
    destroy_object(*get_object<Exec>(exec));
    tally("graph_execs", current_device(), -1);
    return CUDA_SUCCESS;
}
}

}  // namespace standin
