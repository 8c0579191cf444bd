// Copies and fills. Bytes are counted when they move, so each replay of a graph counts.
#include <cstring>

#include "driver/stream.h"

namespace standin {
namespace {

Span host_span(const void* pointer, size_t size) {
    return {reinterpret_cast<Address>(pointer), size};
}

Work upload(Span to, const void* from) {
    Work work;
    work.footprint.add_device(to);
    work.run = [to, from, device = current_device()] {
        std::memcpy(to.data(), from, to.size);
        tally("host_to_device_bytes", device, to.size);
    };
    return work;
}

Work download(void* to, Span from) {
    Work work;
    work.footprint.add_device(from);
    work.run = [to, from, device = current_device()] {
        std::memcpy(to, from.data(), from.size);
        tally("device_to_host_bytes", device, from.size);
    };
    return work;
}

// Does not wait for any non-blocking stream.
void run_now(Work work, Span host) {
    require_not_capturing();
    if (in_arena(host.begin)) work.footprint.add_pinned(host);
    const DeviceAccess access(current_device());
    work.run();
}

}  // namespace

Work copy_work(const CopyNode& node) {
    const auto& [from, to, width, height, depth] = node;
    REQUIRE(width && height == 1 && depth == 1, "only copies of one row of bytes are modelled");
    for (const CopyEnd& end : {from, to}) {
        REQUIRE(!end.level && !end.reserved, "a reserved field is not 0");
        REQUIRE(!end.x && !end.y && !end.z && !end.array, "offsets and arrays are not modelled");
        REQUIRE(!end.pitch || end.pitch >= width, "a pitch is less than the width");
    }
    const bool is_upload = from.memory == MEMORY_HOST && to.memory == MEMORY_DEVICE;
    REQUIRE(is_upload || (from.memory == MEMORY_DEVICE && to.memory == MEMORY_HOST),
            "only copies between the host and the device are modelled");
    Work work =
        is_upload ? upload({to.device, width}, from.host) : download(to.host, {from.device, width});
    work.footprint.add_pinned(host_span(is_upload ? from.host : to.host, width));
    return work;
}

extern "C" {

Status cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t size, Handle stream) {
    ENTER_STREAM(stream);
    Work work = upload({to, size}, from);
    work.footprint.add_pinned(host_span(from, size));
    return get_stream(stream)->submit(std::move(work));
}

Status cuMemcpyDtoHAsync_v2(void* to, Address from, size_t size, Handle stream) {
    ENTER_STREAM(stream);
    Work work = download(to, {from, size});
    // To pageable memory the driver may block, but need not, so this too waits to be waited for.
    const Span host = host_span(to, size);
    if (in_arena(host.begin) || get_stream(stream)->capture) work.footprint.add_pinned(host);
    return get_stream(stream)->submit(std::move(work));
}

Status cuMemcpyDtoDAsync_v2(Address to, Address from, size_t size, Handle stream) {
    ENTER_STREAM(stream);
    const Span target = {to, size}, source = {from, size};
    REQUIRE(!target.overlaps(source), "the source and the target overlap");
    Work work;
    work.footprint.add_device(target);
    work.footprint.add_device(source);
    work.run = [target, source] { std::memcpy(target.data(), source.data(), target.size); };
    return get_stream(stream)->submit(std::move(work));
}

Status cuMemsetD8Async(Address to, unsigned char value, size_t size, Handle stream) {
    ENTER_STREAM(stream);
    const Span target = {to, size};
    Work work;
    work.footprint.add_device(target);
    work.run = [target, value] { std::memset(target.data(), value, target.size); };
    return get_stream(stream)->submit(std::move(work));
}

Status cuMemcpyHtoD_v2(Address to, const void* from, size_t size) {
    ENTER();
    linger();
    const Span host = host_span(from, size);
    run_now(upload({to, size}, from), host);
    if (in_arena(host.begin)) {
        land_uploads();
    } else {
        begin_upload({to, size});
    }
    return CUDA_SUCCESS;
}

Status cuMemcpyDtoH_v2(void* to, Address from, size_t size) {
    ENTER();
    linger();
    run_now(download(to, {from, size}), host_span(to, size));
    land_uploads();
    return CUDA_SUCCESS;
}
}

}  // namespace standin
