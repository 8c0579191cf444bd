#include "driver/context.h"

#include "driver/settings.h"

namespace standin {
namespace {

constexpr Handle FIRST_CONTEXT = 0xc0;
constexpr int DEEPEST_STACK = 1024;

int64_t references[MOST_DEVICES];
auto& table = *new std::map<Handle, std::shared_ptr<Object>>;
Handle next_handle = 0x1000;

// Not a vector, which would be destroyed before the callers' own thread-local destructors run.
thread_local int8_t stack[DEEPEST_STACK];
thread_local int depth;

}  // namespace

bool device_exists(int device) { return 0 <= device && device < settings().devices; }

int pushed_device() { return depth ? stack[depth - 1] : NO_DEVICE; }

int current_device() {
    const int device = pushed_device();
    REQUIRE(device != NO_DEVICE, "no context is current");
    REQUIRE(references[device], "the current context, of device %d, has been released", device);
    return device;
}

Handle current_context() { return FIRST_CONTEXT + current_device(); }

void Object::require_current() const {
    REQUIRE(device == current_device(), "wrong context: the %s is of device %d, but %d is current",
            kind, device, current_device());
}

const std::map<Handle, std::shared_ptr<Object>>& objects() { return table; }

Handle add_object(std::shared_ptr<Object> object) {
    tally("objects", object->device);
    object->handle = next_handle;
    table.emplace(next_handle, std::move(object));
    return next_handle++;
}

void destroy_object(Object& object) {
    REQUIRE(!object.pending_uses, "pending work refers to this %s", object.kind);
    tally("objects", object.device, -1);
    const Handle handle = object.handle;
    object.handle = 0;
    table.erase(handle);
}

extern "C" {

Status cuDevicePrimaryCtxRetain(Handle* context, int device) {
    ENTER_DEVICE(device);
    if (!device_exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    if (references[device]++ == 0) {
        tally("contexts", device);
        tally("contexts_opened", device);
    }
    *context = FIRST_CONTEXT + device;
    return CUDA_SUCCESS;
}

Status cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER_DEVICE(device);
    if (!device_exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    REQUIRE(references[device], "the context of device %d is not retained", device);
    if (--references[device]) return CUDA_SUCCESS;
    for (const auto& [handle, object] : table) {
        REQUIRE(object->device != device,
                "the last reference goes with %ld objects alive; the oldest: %s",
                tallied("objects", device), object->kind);
    }
    tally("contexts", device, -1);
    return CUDA_SUCCESS;
}

Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
    ENTER_DEVICE(device);
    if (!device_exists(device)) return CUDA_ERROR_INVALID_DEVICE;
    *flags = 0;
    *active = references[device] > 0;
    return CUDA_SUCCESS;
}

Status cuCtxPushCurrent_v2(Handle context) {
    const Handle device = context - FIRST_CONTEXT;
    ENTER_DEVICE(int(device));
    REQUIRE(device < MOST_DEVICES && references[device], "%#lx is not an open context", context);
    REQUIRE(depth < DEEPEST_STACK, "%d contexts were pushed and never popped", depth);
    stack[depth++] = device;
    return CUDA_SUCCESS;
}

Status cuCtxPopCurrent_v2(Handle* context) {
    ENTER();
    REQUIRE(depth, "no context is current");
    if (context) *context = FIRST_CONTEXT + pushed_device();
    depth--;
    return CUDA_SUCCESS;
}

Status cuCtxGetCurrent(Handle* context) {
    ENTER();
    *context = depth ? FIRST_CONTEXT + pushed_device() : 0;
    return CUDA_SUCCESS;
}
}

}  // namespace standin
