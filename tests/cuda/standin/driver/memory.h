// Which memory lies at which address, and what a piece of work refers to.
#pragma once

#include <vector>

#include "driver/context.h"
#include "driver/pages.h"

namespace standin {

// A plain allocation, a pinned one, or a mapping.
struct Region : Object {
    Region(const char* kind, Span span) : Object(kind), span(span) {}

    const Span span;
    bool pinned = false;
    bool accessible = true;
};

void add_region(std::shared_ptr<Region> region);
void destroy_region(Region& region);
// Null where there is none.
std::shared_ptr<Region> region_at(Address address);
bool has_region_in(Span span);

bool is_reserved(Address address);
// Why the current device cannot touch an address.
const char* describe(Address address);

// Each method requires that the current device may touch what it is given.
struct Footprint {
    void add_device(Span span);
    void add_pinned(Span span);
    // Takes each aligned word that points into a region for a pointer.
    void add_pointers_in(const void* argument, size_t size);
    void add(std::shared_ptr<Object> object);
    void add(const Footprint& other);
    // Takes what is now mapped at each pointer in place of memory that has gone. Says whether any had.
    bool follow_remapping();

    std::vector<std::shared_ptr<Object>> objects;
    std::vector<Span> spans;
};

// cuMemcpyHtoD may return from pageable memory before the data has reached the device, and
// non-blocking streams do not wait for it. The copy has landed once the null stream is waited for.
void begin_upload(Span span);
void land_uploads();
void require_landed(const Footprint& footprint);

}  // namespace standin
