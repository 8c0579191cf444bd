#include "driver/stream.h"

#include "driver/settings.h"

namespace standin {
namespace {

struct Event : Object {
    static constexpr const char* KIND = "event";
    Event() : Object(KIND) {}

    std::shared_ptr<Stream> stream;  // Null until recorded.
    uint64_t count = 0;
};

// The null stream's handle, and CU_STREAM_LEGACY.
bool is_null_stream(Handle stream) { return stream <= 1; }

}  // namespace

Status Stream::submit(Work work) {
    if (capture) {
        REQUIRE(capture->thread == std::this_thread::get_id(),
                "another thread is capturing this stream");
        if (capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        capture->steps.push_back(std::move(work));
        return CUDA_SUCCESS;
    }
    require_landed(work.footprint);
    for (const auto& object : work.footprint.objects) object->pending_uses++;
    queue.push_back(std::move(work));
    tally("pending", device);
    return CUDA_SUCCESS;
}

void Stream::run_until(uint64_t count) {
    for (; finished < count; finished++) {
        const DeviceAccess access(device);
        queue.front().run();
        for (const auto& object : queue.front().footprint.objects) object->pending_uses--;
        queue.pop_front();
        tally("pending", device, -1);
    }
}

std::shared_ptr<Stream> get_stream(Handle stream) {
    REQUIRE(!is_null_stream(stream), "work on the null stream is not modelled");
    return get_object<Stream>(stream);
}

void linger() {
    const std::chrono::microseconds pause(settings().slow_microseconds);
    if (pause.count() == 0) return;
    driver_lock.unlock();
    std::this_thread::sleep_for(pause);
    driver_lock.lock();
}

extern "C" {

Status cuStreamCreate(Handle* stream, unsigned flags) {
    ENTER();
    REQUIRE(flags == STREAM_NON_BLOCKING, "only non-blocking streams are modelled");
    tally("allocations", current_device());
    *stream = add_object(std::make_shared<Stream>());
    return CUDA_SUCCESS;
}

Status cuStreamDestroy_v2(Handle handle) {
    ENTER();
    const auto stream = get_stream(handle);
    REQUIRE(stream->queue.empty(), "the stream has work pending");
    REQUIRE(!stream->capture, "the stream is being captured");
    destroy_object(*stream);
    return CUDA_SUCCESS;
}

Status cuStreamSynchronize(Handle handle) {
    ENTER();
    require_not_capturing();
    if (is_null_stream(handle)) {
        land_uploads();
        return CUDA_SUCCESS;
    }
    const auto stream = get_stream(handle);
    REQUIRE(!stream->capture, "another thread is capturing this stream");
    const uint64_t count = stream->submitted();
    linger();
    stream->run_until(count);
    return CUDA_SUCCESS;
}

Status cuStreamQuery(Handle handle) {
    ENTER();
    require_not_capturing();
    if (is_null_stream(handle)) {
        land_uploads();
        return CUDA_SUCCESS;
    }
    const auto stream = get_stream(handle);
    REQUIRE(!stream->capture, "another thread is capturing this stream");
    return stream->queue.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

Status cuStreamWaitEvent(Handle stream, Handle handle, unsigned flags) {
    ENTER_STREAM(stream);
    REQUIRE(flags == 0, "the flags must be 0");
    Work work;
    work.run = [event = *get_object<Event>(handle)] {
        if (event.stream) event.stream->run_until(event.count);
    };
    return get_stream(stream)->submit(std::move(work));
}

Status cuCtxSynchronize() {
    ENTER();
    require_not_capturing();
    const int device = current_device();
    std::vector<std::pair<std::shared_ptr<Stream>, uint64_t>> waits;
    for (const auto& [handle, object] : objects()) {
        const auto stream = std::dynamic_pointer_cast<Stream>(object);
        if (!stream || stream->device != device) continue;
        // This waits for the captured stream too, which no capture mode allows.
        REQUIRE(!stream->capture, "another thread is capturing a stream of this context");
        waits.emplace_back(stream, stream->submitted());
    }
    land_uploads();
    linger();
    for (const auto& [stream, count] : waits) stream->run_until(count);
    return CUDA_SUCCESS;
}

Status cuEventCreate(Handle* event, unsigned) {
    ENTER();
    tally("allocations", current_device());
    *event = add_object(std::make_shared<Event>());
    return CUDA_SUCCESS;
}

Status cuEventRecord(Handle handle, Handle stream) {
    ENTER_STREAM(stream);
    const auto event = get_object<Event>(handle);
    event->stream = get_stream(stream);
    REQUIRE(!event->stream->capture, "an event recorded during capture cannot be waited for");
    event->count = event->stream->submitted();
    return CUDA_SUCCESS;
}

Status cuEventSynchronize(Handle handle) {
    ENTER();
    require_not_capturing();
    // A copy, since the event may be recorded again while this thread lingers.
    const Event event = *get_object<Event>(handle);
    linger();
    if (event.stream) event.stream->run_until(event.count);
    return CUDA_SUCCESS;
}

Status cuEventDestroy_v2(Handle event) {
    ENTER();
    destroy_object(*get_object<Event>(event));
    return CUDA_SUCCESS;
}
}

}  // namespace standin
