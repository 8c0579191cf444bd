// Graphs: building, capturing and replaying them.
#include <utility>

#include "driver/stream.h"

namespace standin {
namespace {

// A node's handle is its graph's, followed by its position in this many bits.
constexpr int POSITION_BITS = 24;

struct Graph : Object {
    static constexpr const char* KIND = "graph";
    explicit Graph(std::vector<Work> nodes = {}) : Object(KIND), nodes(std::move(nodes)) {}

    Handle last_node() const { return handle << POSITION_BITS | nodes.size(); }

    // Nodes with no path between them would run at once.
    Handle append(Work work, const Handle* dependencies, size_t count) {
        REQUIRE(nodes.empty() ? count == 0 : count == 1 && *dependencies == last_node(),
                "only chains are modelled: a node must depend on just the one before");
        nodes.push_back(std::move(work));
        return last_node();
    }

    std::vector<Work> nodes;
};

// A whole graph is one piece of work.
struct Exec : Object {
    static constexpr const char* KIND = "graph exec";
    explicit Exec(Work work) : Object(KIND), work(std::move(work)) {}

    const Work work;
};

thread_local bool capturing, may_capture;
thread_local int thread_mode = CAPTURE_GLOBAL;
int global_captures;

void require_modelled(int mode) {
    REQUIRE(mode == CAPTURE_GLOBAL || mode == CAPTURE_THREAD_LOCAL,
            "only the global and thread-local modes are modelled");
}

Work join(std::vector<Work> steps) {
    Work whole;
    for (const Work& step : steps) whole.footprint.add(step.footprint);
    whole.run = [shared = std::make_shared<std::vector<Work>>(std::move(steps))] {
        for (const Work& step : *shared) step.run();
    };
    return whole;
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
    *graph = add_object(std::make_shared<Graph>(std::move(capture.steps)));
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
    *node = get_object<Graph>(graph)->append(kernel_work(*kernel), dependencies, count);
    return CUDA_SUCCESS;
}

Status cuGraphAddMemcpyNode(Handle* node, Handle graph, const Handle* dependencies, size_t count,
                            const CopyNode* copy, Handle context) {
    ENTER();
    REQUIRE(context == current_context(), "wrong context: %#lx is not the current one", context);
    *node = get_object<Graph>(graph)->append(copy_work(*copy), dependencies, count);
    return CUDA_SUCCESS;
}

Status cuGraphInstantiateWithFlags(Handle* exec, Handle handle, uint64_t) {
    ENTER();
    require_not_capturing();
    const auto graph = get_object<Graph>(handle);
    Work whole = join(graph->nodes);
    require_alive(whole);
    tally("allocations", graph->device);
    tally("graph_execs", graph->device);
    *exec = add_object(std::make_shared<Exec>(std::move(whole)));
    return CUDA_SUCCESS;
}

Status cuGraphLaunch(Handle handle, Handle stream_handle) {
    ENTER_STREAM(stream_handle);
    const auto exec = get_object<Exec>(handle);
    const auto stream = get_stream(stream_handle);
    REQUIRE(!stream->capture, "a graph cannot be launched into a capture");
    require_alive(exec->work);
    return stream->submit(exec->work);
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
