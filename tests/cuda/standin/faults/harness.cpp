#include "faults/harness.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

Handle stream, module;

namespace {

constexpr int SKIPPED = 77;

struct Registered {
    std::string name;
    const char* violation;
    void (*run)();
};

std::vector<Registered>& cases() {
    static std::vector<Registered> all;
    return all;
}

void set_up() {
    OK(cuInit(0));
    push_device(0);
    stream = new_stream();
    std::string entries = entry("huge", 4100) + entry("sum", sizeof(Toy), 1024) +
                          entry("race", sizeof(Toy), 256, "\t.shared .align 4 .b8 values[1024];\n");
    for (const char* name : {"increment", "touch", "follow", "last_block", "vector_load", "rotate",
                             "stale_shared", "partial_barrier", "split_barrier", "copy_late",
                             "recorded_mma", "recorded_ldmatrix", "ones_by_wgmma"}) {
        entries += entry(name);
    }
    module = load(entries);
}

// Gives the wait status, and what the case printed.
std::pair<int, std::string> run_apart(const Registered& test) {
    int ends[2], status;
    EXPECT(pipe(ends) == 0);
    const pid_t child = fork();
    if (child == 0) {
        const rlimit no_core = {0, 0};
        setrlimit(RLIMIT_CORE, &no_core);
        alarm(60);
        dup2(ends[1], STDERR_FILENO);
        set_up();
        test.run();
        _exit(0);
    }
    close(ends[1]);
    std::string output;
    char buffer[256];
    for (ssize_t size; (size = read(ends[0], buffer, sizeof buffer)) > 0;)
        output.append(buffer, size);
    close(ends[0]);
    EXPECT(waitpid(child, &status, 0) == child);
    return {status, output};
}

}  // namespace

Case::Case(const char* name, const char* violation, void (*run)()) {
    cases().push_back({name, violation, run});
}

void expect(bool holds, const char* what, int line) {
    if (holds) return;
    std::fprintf(stderr, "line %d: expected %s\n", line, what);
    _exit(1);
}

void need_protection_keys() {
    if (pkey_alloc(0, 0) < 0) _exit(SKIPPED);
}

void push_device(int device) {
    Handle context;
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxPushCurrent_v2(context));
}

Handle new_stream() {
    Handle made;
    OK(cuStreamCreate(&made, STREAM_NON_BLOCKING));
    return made;
}

Handle load(const std::string& entries, const std::string& target) {
    Handle loaded;
    OK(cuModuleLoadData(&loaded, (".version 8.0\n.target " + target + "\n" + entries).c_str()));
    return loaded;
}

std::string entry(const std::string& name, int parameter_bytes, int threads,
                  const std::string& body) {
    return ".visible .entry " + name + "(\n\t.param .align 8 .b8 p[" +
           std::to_string(parameter_bytes) + "]\n)\n.maxntid " + std::to_string(threads) +
           ", 1, 1\n{\n" + body + "\n}\n";
}

Address zeros(size_t floats) {
    Address address;
    OK(cuMemAlloc_v2(&address, floats * sizeof(float)));
    OK(cuMemcpyHtoD_v2(address, std::vector<float>(floats).data(), floats * sizeof(float)));
    OK(cuStreamSynchronize(0));
    return address;
}

float* pinned(size_t floats) {
    void* pointer;
    OK(cuMemHostAlloc(&pointer, floats * sizeof(float), 0));
    return static_cast<float*>(pointer);
}

Address reserve(size_t granules) {
    Address address;
    OK(cuMemAddressReserve(&address, granules * GRANULE, 0, 0, 0));
    return address;
}

void map(Address address, size_t granules) {
    Handle memory;
    OK(cuMemCreate(&memory, granules * GRANULE, &ON_DEVICE_0, 0));
    OK(cuMemMap(address, granules * GRANULE, 0, memory, 0));
    OK(cuMemRelease(memory));
}

void grant(Address address, size_t granules) {
    const AccessDescription access = {ON_DEVICE_0.location, ACCESS_READ_WRITE};
    OK(cuMemSetAccess(address, granules * GRANULE, &access, 1));
}

Address mapped(size_t granules) {
    const Address address = reserve(2048);
    map(address, granules);
    grant(address, granules);
    return address;
}

Status launch(const char* kernel, Toy argument, Shape shape) {
    Handle function;
    OK(cuModuleGetFunction(&function, module, kernel));
    void* parameters[] = {&argument};
    return cuLaunchKernel(function, shape.x, shape.y, shape.z, shape.threads, 1, 1,
                          shape.shared_bytes, stream, parameters, nullptr);
}

void run(const char* kernel, Toy argument, Shape shape) {
    OK(launch(kernel, argument, shape));
    OK(cuStreamSynchronize(stream));
}

std::vector<float> peek(Address address, size_t floats) {
    std::vector<float> values(floats);
    OK(cuMemcpyDtoH_v2(values.data(), address, floats * sizeof(float)));
    return values;
}

void begin_capture(int mode) {
    standin_allow_capture();
    OK(cuStreamBeginCapture_v2(stream, mode));
}

Handle capture(const std::function<void()>& steps) {
    Handle graph, exec;
    begin_capture();
    steps();
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiateWithFlags(&exec, graph, 0));
    OK(cuGraphDestroy(graph));
    return exec;
}

int main(int argc, char** argv) {
    int passed = 0, failed = 0, skipped = 0;
    for (const Registered& test : cases()) {
        if (argc > 1 && !std::count(argv + 1, argv + argc, test.name)) continue;
        const auto [status, output] = run_apart(test);
        const bool aborted = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
        if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED) {
            skipped++;
        } else if (test.violation ? aborted && output.find(test.violation) != output.npos
                                  : status == 0) {
            passed++;
        } else {
            failed++;
            std::fprintf(stderr, "FAILED %s: wanted %s, got wait status %#x\n%s", test.name.c_str(),
                         test.violation ? test.violation : "success", status, output.c_str());
        }
    }
    std::printf("%d passed, %d failed, %d skipped for want of protection keys\n", passed, failed,
                skipped);
    return failed || !passed;
}
