#include "driver/counters.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "driver/call.h"
#include "driver/settings.h"

namespace standin {
namespace {

// clang-format off
constexpr std::string_view QUANTITIES[] = {
    "device_bytes", "peak_device_bytes", "pinned_bytes", "address_bytes", "contexts", "objects",
    "graph_execs", "pending", "contexts_opened", "allocations", "calls", "calls_after_fork",
    "host_to_device_bytes", "device_to_host_bytes", "failures_injected",
};

constexpr std::string_view FUNCTIONS[] = {
    "cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuDeviceGetCount", "cuDeviceGet",
    "cuDeviceGetName", "cuDeviceTotalMem_v2", "cuDeviceGetAttribute", "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease_v2", "cuDevicePrimaryCtxGetState", "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2", "cuCtxGetCurrent", "cuCtxSynchronize", "cuModuleLoadData",
    "cuModuleGetFunction", "cuModuleUnload", "cuLaunchKernel", "cuStreamCreate",
    "cuStreamDestroy_v2", "cuStreamSynchronize", "cuEventCreate", "cuEventRecord",
    "cuEventSynchronize", "cuEventDestroy_v2", "cuStreamBeginCapture_v2", "cuStreamEndCapture",
    "cuGraphInstantiateWithFlags", "cuGraphLaunch", "cuGraphDestroy", "cuGraphExecDestroy",
    "cuMemGetInfo_v2", "cuMemAlloc_v2", "cuMemFree_v2", "cuMemHostAlloc", "cuMemFreeHost",
    "cuMemGetAllocationGranularity", "cuMemAddressReserve", "cuMemAddressFree", "cuMemCreate",
    "cuMemRelease", "cuMemMap", "cuMemUnmap", "cuMemSetAccess", "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2",
    "cuMemsetD8Async", "cublasCreate_v2", "cublasDestroy_v2", "cublasSetStream_v2",
    "cublasSetWorkspace_v2", "cublasSgemmStridedBatched", "cublasGetVersion_v2",
    "cuThreadExchangeStreamCaptureMode", "cuGraphCreate", "cuGraphAddKernelNode_v2",
    "cuGraphAddMemcpyNode", "cuDeviceGetUuid_v2", "cuMemExportToShareableHandle",
    "cuMemImportFromShareableHandle", "cuFuncSetAttribute", "cuStreamQuery", "cuStreamWaitEvent",
    "cuGraphAddDependencies_v2", "cuGraphExecKernelNodeSetParams_v2",
    "cuGraphExecMemcpyNodeSetParams",
};
// clang-format on

int64_t& counter(std::string_view name, int device) {
    using Table = std::unordered_map<std::string_view, std::array<int64_t, MOST_DEVICES + 1>>;
    static Table& table = *[] {
        auto* all = new Table;
        for (auto known : QUANTITIES) (*all)[known] = {};
        for (auto known : FUNCTIONS) (*all)[known] = {};
        return all;
    }();
    const auto found = table.find(name);
    REQUIRE(found != table.end(), "there is no counter named %s", name.data());
    REQUIRE(NO_DEVICE <= device && device < MOST_DEVICES, "there is no device %d", device);
    return found->second[device + 1];
}

}  // namespace

void tally(std::string_view name, int device, int64_t change) {
    counter(name, NO_DEVICE) += change;
    if (device != NO_DEVICE) counter(name, device) += change;
}

int64_t tallied(std::string_view name, int device) { return counter(name, device); }

bool is_function(std::string_view name) {
    return std::count(std::begin(FUNCTIONS), std::end(FUNCTIONS), name);
}

bool take_device_bytes(int device, uint64_t size) {
    const int64_t room = settings().capacity - tallied("device_bytes", device);
    if (room < 0 || size > uint64_t(room)) return false;
    tally("device_bytes", device, size);
    for (int scope : {device, NO_DEVICE}) {
        int64_t& peak = counter("peak_device_bytes", scope);
        peak = std::max(peak, tallied("device_bytes", scope));
    }
    return true;
}

extern "C" int64_t standin_count(const char* what, int device) {
    const std::lock_guard guard(driver_lock);
    return tallied(what, device);
}

}  // namespace standin
