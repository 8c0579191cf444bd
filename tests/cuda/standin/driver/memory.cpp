#include "driver/memory.h"

#include <algorithm>
#include <cstring>

#include "driver/settings.h"

namespace standin {

static auto& regions = *new std::map<Address, std::shared_ptr<Region>>;
// For each device, the size of the upload in flight to each address.
static auto* const uploads = new std::map<Address, size_t>[MOST_DEVICES];

void add_region(std::shared_ptr<Region> region) {
    regions[region->span.begin] = region;
    add_object(region);
}

void destroy_region(Region& region) {
    const Span span = region.span;
    auto& in_flight = uploads[region.device];
    in_flight.erase(in_flight.lower_bound(span.begin), in_flight.lower_bound(span.end()));
    destroy_object(region);
    regions.erase(span.begin);
}

std::shared_ptr<Region> region_at(Address address) {
    auto after = regions.upper_bound(address);
    if (after == regions.begin()) return nullptr;
    const auto& region = std::prev(after)->second;
    return region->span.contains(address) ? region : nullptr;
}

bool has_region_in(Span span) {
    return region_at(span.begin) ||
           regions.lower_bound(span.begin) != regions.lower_bound(span.end());
}

const char* describe(Address address) {
    if (const auto region = region_at(address)) {
        if (region->pinned) return "pinned host memory";
        return region->accessible ? "another device's memory" : "mapped without cuMemSetAccess";
    }
    if (is_reserved(address)) return "reserved but not mapped";
    return in_arena(address) ? "freed, or outside any allocation" : "not device memory";
}

void Footprint::add_device(Span span) {
    for (Address at = span.begin; at - span.begin < span.size;) {
        const auto region = region_at(at);
        REQUIRE(
            region && !region->pinned && region->accessible && region->device == current_device(),
            "the %zu bytes at %#lx include %#lx, which is %s", span.size, span.begin, at,
            describe(at));
        at = region->span.end();
        add(region);
    }
    if (span.size) spans.push_back(span);
}

void Footprint::add_pinned(Span span) {
    if (span.size == 0) return;
    const auto region = region_at(span.begin);
    REQUIRE(region && region->pinned && span.size <= region->span.end() - span.begin,
            "the %zu host bytes at %#lx are not within one pinned allocation", span.size,
            span.begin);
    add(region);
}

void Footprint::add_pointers_in(const void* argument, size_t size) {
    for (size_t offset = 0; offset + sizeof(Address) <= size; offset += sizeof(Address)) {
        Address word;
        std::memcpy(&word, static_cast<const char*>(argument) + offset, sizeof word);
        const auto region = in_arena(word) ? region_at(word) : nullptr;
        if (!region) continue;
        REQUIRE(region->pinned || region->device == current_device(),
                "byte %zu of the argument points to another device's memory", offset);
        add(region);
        spans.push_back({word, 1});
    }
}

bool Footprint::follow_remapping() {
    bool has_changed = false;
    for (size_t index = 0; index < objects.size(); index++) {
        const auto gone = objects[index]->handle ? nullptr : dynamic_cast<Region*>(&*objects[index]);
        if (!gone) continue;
        const auto is_lost = [&](Span span) { return !region_at(span.begin); };
        if (std::any_of(spans.begin(), spans.end(), is_lost)) break;
        objects.erase(objects.begin() + index--);
        for (Span span : spans) add(region_at(span.begin));
        has_changed = true;
    }
    return has_changed;
}

void Footprint::add(std::shared_ptr<Object> object) {
    if (!std::count(objects.begin(), objects.end(), object)) objects.push_back(std::move(object));
}

void Footprint::add(const Footprint& other) {
    for (const auto& object : other.objects) add(object);
    spans.insert(spans.end(), other.spans.begin(), other.spans.end());
}

void begin_upload(Span span) {
    if (span.size == 0) return;
    size_t& size = uploads[current_device()][span.begin];
    size = std::max(size, span.size);
}

void land_uploads() { uploads[current_device()].clear(); }

void require_landed(const Footprint& footprint) {
    for (const auto& [begin, size] : uploads[current_device()]) {
        for (const Span span : footprint.spans) {
            REQUIRE(!span.overlaps({begin, size}),
                    "a cuMemcpyHtoD from pageable memory to %#lx may still be in flight: wait for "
                    "the null stream first, or copy from pinned memory",
                    begin);
        }
    }
}

}  // namespace standin
