// What can be asked without a context.
#include <cstdio>
#include <utility>

#include "driver/context.h"
#include "driver/settings.h"

namespace standin {

#define NAMED(error) {error, #error}
constexpr std::pair<int, const char*> ERROR_NAMES[] = {
    NAMED(CUDA_SUCCESS),
    NAMED(CUDA_ERROR_INVALID_VALUE),
    NAMED(CUDA_ERROR_OUT_OF_MEMORY),
    NAMED(CUDA_ERROR_NOT_INITIALIZED),
    NAMED(CUDA_ERROR_NO_DEVICE),
    NAMED(CUDA_ERROR_INVALID_DEVICE),
    NAMED(CUDA_ERROR_INVALID_PTX),
    NAMED(CUDA_ERROR_UNSUPPORTED_PTX_VERSION),
    NAMED(CUDA_ERROR_NOT_READY),
    NAMED(CUDA_ERROR_NOT_SUPPORTED),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
    // These arise only when injected.
    {4, "CUDA_ERROR_DEINITIALIZED"},
    {34, "CUDA_ERROR_STUB_LIBRARY"},
    {46, "CUDA_ERROR_DEVICE_UNAVAILABLE"},
    {201, "CUDA_ERROR_INVALID_CONTEXT"},
    {700, "CUDA_ERROR_ILLEGAL_ADDRESS"},
    {701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"},
    {719, "CUDA_ERROR_LAUNCH_FAILED"},
    {803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"},
    {999, "CUDA_ERROR_UNKNOWN"},
};

extern "C" {

Status cuInit(unsigned flags) {
    ENTER();
    REQUIRE(flags == 0, "the flags must be 0");
    if (settings().devices == 0) return CUDA_ERROR_NO_DEVICE;
    initialize();
    return CUDA_SUCCESS;
}

Status cuDriverGetVersion(int* version) {
    ENTER();
    *version = settings().driver_version;
    return CUDA_SUCCESS;
}

Status cuGetErrorName(int error, const char** name) {
    const std::lock_guard guard(driver_lock);
    tally(__func__, pushed_device());
    *name = nullptr;
    for (const auto& [code, text] : ERROR_NAMES) {
        if (code == error) *name = text;
    }
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

Status cuDeviceGetCount(int* count) {
    ENTER();
    *count = settings().devices;
    return CUDA_SUCCESS;
}

Status cuDeviceGet(int* device, int ordinal) {
    ENTER_DEVICE(ordinal);
    if (!device_exists(ordinal)) return CUDA_ERROR_INVALID_DEVICE;
    *device = ordinal;
    return CUDA_SUCCESS;
}

Status cuDeviceGetName(char* name, int length, int device) {
    ENTER_DEVICE(device);
    if (!device_exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    REQUIRE(length > 0, "the name has no room");
    std::snprintf(name, length, "CPU stand-in %d", device);
    return CUDA_SUCCESS;
}

Status cuDeviceGetUuid_v2(char* uuid, int device) {
    ENTER_DEVICE(device);
    if (!device_exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    std::snprintf(uuid, 16, "stand-in %06d", device % 1000);
    return CUDA_SUCCESS;
}

Status cuDeviceTotalMem_v2(size_t* bytes, int device) {
    ENTER_DEVICE(device);
    if (!device_exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    *bytes = settings().capacity;
    return CUDA_SUCCESS;
}

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
    ENTER_DEVICE(device);
    if (!device_exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    switch (attribute) {
        case ATTRIBUTE_MULTIPROCESSORS:
            *value = 4;
            break;
        case ATTRIBUTE_CAPABILITY_MAJOR:
            *value = settings().compute_capability / 10;
            break;
        case ATTRIBUTE_CAPABILITY_MINOR:
            *value = settings().compute_capability % 10;
            break;
        case ATTRIBUTE_VIRTUAL_MEMORY:
        case ATTRIBUTE_EXPORTS_DESCRIPTORS:
            *value = settings().virtual_memory;
            break;
        default:
            violation("attribute %d is not modelled", attribute);
    }
    return CUDA_SUCCESS;
}
}

}  // namespace standin
