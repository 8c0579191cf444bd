// Primary contexts, and the objects that live in them.
#pragma once

#include <map>
#include <memory>

#include "driver/call.h"

namespace standin {

bool device_exists(int device);
// The device on top of this thread's context stack, or NO_DEVICE.
int pushed_device();
// The same, but it must be there and its context open.
int current_device();

Handle current_context();

// Queued work and graphs share ownership, so that they can tell when one has been destroyed.
struct Object {
    explicit Object(const char* kind) : kind(kind), device(current_device()) {}
    virtual ~Object() = default;

    // Requires that its context is the current one.
    void require_current() const;

    const char* const kind;
    const int device;
    Handle handle = 0;  // 0 once destroyed.
    int64_t pending_uses = 0;
};

const std::map<Handle, std::shared_ptr<Object>>& objects();
Handle add_object(std::shared_ptr<Object> object);
// Requires that no pending work refers to it.
void destroy_object(Object& object);

// Null unless the handle is that of a live T.
template <class T>
std::shared_ptr<T> find_object(Handle handle) {
    const auto found = objects().find(handle);
    return found == objects().end() ? nullptr : std::dynamic_pointer_cast<T>(found->second);
}

// Requires a live T of the current context.
template <class T>
std::shared_ptr<T> get_object(Handle handle) {
    auto object = find_object<T>(handle);
    REQUIRE(object, "%#lx is not a live %s: destroyed already, or never made", handle, T::KIND);
    object->require_current();
    return object;
}

}  // namespace standin
