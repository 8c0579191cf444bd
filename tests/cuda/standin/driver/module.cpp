// Modules and launches. The PTX says which kernels exist, and their C++ twins run.
#include <cstring>

#include "device/grid.h"
#include "driver/counters.h"
#include "driver/ptx.h"
#include "driver/settings.h"
#include "driver/stream.h"

namespace standin {
namespace {

constexpr size_t MOST_ARGUMENT_BYTES = 4096;
// PTX 8 came with CUDA 12.
constexpr size_t CUDA_MINUS_PTX_VERSION = 4;
// A function's handle is its module's, followed by an index of this many bits.
constexpr int INDEX_BITS = 16;

struct Function {
    const Kernel* kernel;
    const Entry* entry;
    // What the kernel has asked for, if anything.
    std::optional<size_t> most_dynamic_bytes;
};

struct Module : Object {
    static constexpr const char* KIND = "module";
    explicit Module(Ptx ptx) : Object(KIND), ptx(std::move(ptx)) {}

    const Ptx ptx;
    std::vector<Function> functions;
};

// Aligned as any member of an argument may need.
struct alignas(16) ArgumentChunk {
    char bytes[16];
};

void require_same(const Kernel& kernel, const Entry& entry) {
    REQUIRE(entry.parameter_sizes.size() == 1, "%s must take exactly one parameter", kernel.name);
    REQUIRE(entry.parameter_sizes[0] == kernel.argument_size,
            "the parameter of %s has %zu bytes in the PTX but %u in the source", kernel.name,
            entry.parameter_sizes[0], kernel.argument_size);
    REQUIRE(entry.most_threads == kernel.most_threads,
            "%s is bound to %zu threads in the PTX but %u in the source", kernel.name,
            entry.most_threads, kernel.most_threads);
}

void require_within_limits(const Launch& launch, const Function& function) {
    const size_t static_shared = function.entry->shared_bytes;
    const Kernel& kernel = *launch.kernel;
    const auto [x, y, z] = launch.grid;
    REQUIRE(x && y && z && launch.threads, "%s is launched with a dimension of zero", kernel.name);
    REQUIRE(x <= INT32_MAX && y <= 65535 && z <= 65535,
            "the grid of %s, (%u, %u, %u), is too large", kernel.name, x, y, z);
    REQUIRE(launch.threads <= kernel.most_threads && launch.threads <= MOST_THREADS,
            "%u threads are over the bound of %s", launch.threads, kernel.name);
    if (const auto most = function.most_dynamic_bytes) {
        REQUIRE(launch.shared_bytes <= *most, "%s takes over the %zu shared bytes that it asked for",
                kernel.name, *most);
    } else {
        REQUIRE(static_shared + launch.shared_bytes <= DEFAULT_SHARED_BYTES,
                "%s takes over 48 KiB of shared memory: %zu static and %u dynamic bytes",
                kernel.name, static_shared, launch.shared_bytes);
    }
    REQUIRE(kernel.argument_size <= MOST_ARGUMENT_BYTES, "the argument of %s is over 4096 bytes",
            kernel.name);
}

Function& get_function(Handle function) {
    auto& functions = get_object<Module>(function >> INDEX_BITS)->functions;
    const size_t index = function % (1 << INDEX_BITS);
    REQUIRE(index < functions.size(), "%#lx is not a function", function);
    return functions[index];
}

// `copy_each` may have the host's pinned memory at either end, and counts as the copies do.
void count_transfers(const Launch& launch, const void* argument, int device) {
    struct Copy {
        Address from, to, bytes;
    };
    if (std::strcmp(launch.kernel->name, "copy_each")) return;
    for (unsigned index = 0; index < launch.grid.y; index++) {
        Copy copy;
        std::memcpy(&copy, static_cast<const char*>(argument) + index * sizeof copy, sizeof copy);
        if (region_at(copy.from)->pinned) tally("host_to_device_bytes", device, copy.bytes);
        if (region_at(copy.to)->pinned) tally("device_to_host_bytes", device, copy.bytes);
    }
}

}  // namespace

Work kernel_work(const KernelNode& node) {
    const auto& [function, grid, block, shared_bytes, parameters, extra, library_kernel, context] =
        node;
    REQUIRE(!library_kernel && !context, "only a module's functions are modelled");
    const Function& known = get_function(function);
    const Kernel* kernel = known.kernel;
    const Launch launch = {kernel, {grid[0], grid[1], grid[2]}, block[0], shared_bytes};
    require_within_limits(launch, known);
    REQUIRE(block[1] == 1 && block[2] == 1, "only one-dimensional blocks are modelled");
    REQUIRE(parameters && !extra, "only arguments in kernelParams are modelled");

    std::vector<ArgumentChunk> argument(kernel->argument_size / sizeof(ArgumentChunk) + 1);
    std::memcpy(argument.data(), parameters[0], kernel->argument_size);
    Work work;
    work.footprint.add(get_object<Module>(function >> INDEX_BITS));
    work.footprint.add_pointers_in(argument.data(), kernel->argument_size);
    if (known.entry->may_start_early) {
        work.rehearse = [launch, argument] { return rehearse(launch, argument.data()); };
    }
    work.run = [launch, argument = std::move(argument), device = current_device()] {
        run_grid(launch, argument.data(), settings().backward);
        count_transfers(launch, argument.data(), device);
    };
    return work;
}

extern "C" {

Status cuModuleLoadData(Handle* module, const void* image) {
    ENTER();
    require_not_capturing();
    const int device = current_device();
    Ptx ptx = parse_ptx(static_cast<const char*>(image));
    REQUIRE(ptx.major_version && ptx.target, "the image is not PTX");
    if (ptx.major_version + CUDA_MINUS_PTX_VERSION > size_t(settings().driver_version / 1000)) {
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    }
    const size_t capability = settings().compute_capability;
    if (ptx.is_specific ? ptx.target != capability : ptx.target > capability) {
        return CUDA_ERROR_INVALID_PTX;
    }
    for (const auto& [name, entry] : ptx.entries) {
        if (entry.may_start_early && ptx.target < 90) return CUDA_ERROR_INVALID_PTX;
    }
    tally("allocations", device);
    *module = add_object(std::make_shared<Module>(std::move(ptx)));
    return CUDA_SUCCESS;
}

Status cuModuleGetFunction(Handle* function, Handle handle, const char* name) {
    ENTER();
    const auto module = get_object<Module>(handle);
    const auto entry = module->ptx.entries.find(name);
    REQUIRE(entry != module->ptx.entries.end(), "%s is not an .entry of this module", name);
    const Kernel& kernel = find_kernel(name);
    require_same(kernel, entry->second);
    auto& functions = module->functions;
    size_t index = 0;
    while (index < functions.size() && functions[index].kernel != &kernel) index++;
    if (index == functions.size()) functions.push_back({&kernel, &entry->second, {}});
    *function = handle << INDEX_BITS | index;
    return CUDA_SUCCESS;
}

Status cuFuncSetAttribute(Handle handle, int attribute, int value) {
    ENTER();
    REQUIRE(attribute == FUNCTION_MOST_DYNAMIC_BYTES, "attribute %d is not modelled", attribute);
    Function& function = get_function(handle);
    const size_t most =
        settings().compute_capability >= 80 ? MOST_SHARED_BYTES : DEFAULT_SHARED_BYTES;
    if (function.entry->shared_bytes + value > most) return CUDA_ERROR_INVALID_VALUE;
    function.most_dynamic_bytes = value;
    return CUDA_SUCCESS;
}

Status cuModuleUnload(Handle module) {
    ENTER();
    require_not_capturing();
    destroy_object(*get_object<Module>(module));
    return CUDA_SUCCESS;
}

Status cuLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Handle stream, void** parameters, void** extra) {
    ENTER_STREAM(stream);
    Work work = kernel_work({function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                             shared_bytes, parameters, extra, 0, 0});
    return get_stream(stream)->submit(std::move(work));
}
}

}  // namespace standin
