// Reserved addresses, physical memory, and the mappings between them.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver/settings.h"
#include "driver/stream.h"

namespace standin {
namespace {

struct Reservation : Object {
    explicit Reservation(Span span) : Object("reservation"), span(span) {}

    const Span span;
};

// Its handle and its mapping each keep it, and the bytes go back with the last of them.
struct Physical : Object {
    static constexpr const char* KIND = "physical handle";
    explicit Physical(size_t size, int file = -1, bool imported = false)
        : Object(KIND), size(size), file(file), imported(imported) {}
    ~Physical() override {
        if (!imported) tally("device_bytes", device, -int64_t(size));
        if (file >= 0) close(file);
    }

    const size_t size;
    // Only memory that may be exported has one.
    const int file;
    const bool imported;
    bool mapped = false;
};

struct Mapping : Region {
    Mapping(Span span, std::shared_ptr<Physical> physical)
        : Region("mapping", span), physical(std::move(physical)) {
        accessible = false;
    }

    std::shared_ptr<Physical> physical;
};

auto& reservations = *new std::map<Address, std::shared_ptr<Reservation>>;

std::shared_ptr<Reservation> reservation_at(Address address) {
    const auto after = reservations.upper_bound(address);
    if (after == reservations.begin()) return nullptr;
    const auto& reservation = std::prev(after)->second;
    return reservation->span.contains(address) ? reservation : nullptr;
}

void require_granules(Span span) {
    REQUIRE(span.size && span.size % GRANULE == 0 && span.begin % GRANULE == 0,
            "%zu bytes at %#lx are not whole granules", span.size, span.begin);
}

void require_device_memory(const AllocationProperties& properties) {
    REQUIRE(properties.type == ALLOCATION_PINNED && properties.location.type == LOCATION_DEVICE &&
                device_exists(properties.location.id),
            "the properties do not describe memory on a device");
}

std::vector<std::shared_ptr<Mapping>> whole_mappings(Span span) {
    std::vector<std::shared_ptr<Mapping>> mappings;
    Address at = span.begin;
    do {
        const auto mapping = std::dynamic_pointer_cast<Mapping>(region_at(at));
        REQUIRE(mapping, "%#lx is not mapped", at);
        REQUIRE(mapping->span.begin == at && mapping->span.end() <= span.end(),
                "the range covers only part of the mapping of %zu bytes at %#lx",
                mapping->span.size, mapping->span.begin);
        mapping->require_current();
        mappings.push_back(mapping);
        at = mapping->span.end();
    } while (at < span.end());
    return mappings;
}

}  // namespace

bool is_reserved(Address address) { return reservation_at(address) != nullptr; }

extern "C" {

Status cuMemGetAllocationGranularity(size_t* size, const AllocationProperties* properties, int) {
    ENTER_DEVICE(properties->location.id);
    if (!settings().virtual_memory) return CUDA_ERROR_NOT_SUPPORTED;
    require_device_memory(*properties);
    *size = GRANULE;
    return CUDA_SUCCESS;
}

// The real driver may ignore the hint too.
Status cuMemAddressReserve(Address* address, size_t size, size_t alignment, Address hint,
                           uint64_t flags) {
    ENTER();
    if (!settings().virtual_memory) return CUDA_ERROR_NOT_SUPPORTED;
    require_not_capturing();
    require_granules({hint, size});
    REQUIRE(flags == 0, "the flags must be 0");
    REQUIRE((alignment & (alignment - 1)) == 0, "the alignment must be a power of two");
    const Address begin = claim_addresses(size, alignment);
    if (!begin) return CUDA_ERROR_OUT_OF_MEMORY;
    add_object(reservations[begin] = std::make_shared<Reservation>(Span{begin, size}));
    tally("address_bytes", current_device(), size);
    tally("allocations", current_device());
    *address = begin;
    return CUDA_SUCCESS;
}

Status cuMemAddressFree(Address address, size_t size) {
    ENTER();
    require_not_capturing();
    const auto reservation = reservation_at(address);
    REQUIRE(reservation && reservation->span.begin == address && reservation->span.size == size,
            "%zu bytes at %#lx are not one whole live reservation", size, address);
    reservation->require_current();
    REQUIRE(!has_region_in(reservation->span), "part of the reservation is still mapped");
    destroy_object(*reservation);
    reservations.erase(address);
    release_addresses(address);
    tally("address_bytes", reservation->device, -int64_t(size));
    return CUDA_SUCCESS;
}

Status cuMemCreate(Handle* memory, size_t size, const AllocationProperties* properties,
                   uint64_t flags) {
    ENTER();
    if (!settings().virtual_memory) return CUDA_ERROR_NOT_SUPPORTED;
    require_not_capturing();
    require_device_memory(*properties);
    require_granules({0, size});
    REQUIRE(flags == 0, "the flags must be 0");
    const int device = properties->location.id;
    REQUIRE(device == current_device(), "wrong context: the memory is for device %d", device);
    if (!take_device_bytes(device, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    tally("allocations", device);
    const int file = properties->handle_types == HANDLE_DESCRIPTOR ? make_shared_file(size) : -1;
    *memory = add_object(std::make_shared<Physical>(size, file));
    return CUDA_SUCCESS;
}

Status cuMemExportToShareableHandle(int* descriptor, Handle memory, int type, uint64_t flags) {
    ENTER();
    REQUIRE(type == HANDLE_DESCRIPTOR && flags == 0, "only descriptors are modelled");
    const auto physical = get_object<Physical>(memory);
    REQUIRE(physical->file >= 0, "the memory was not created to be exported");
    *descriptor = dup(physical->file);
    return CUDA_SUCCESS;
}

Status cuMemImportFromShareableHandle(Handle* memory, void* descriptor, int type) {
    ENTER();
    REQUIRE(type == HANDLE_DESCRIPTOR, "only descriptors are modelled");
    const int file = fcntl(int(reinterpret_cast<intptr_t>(descriptor)), F_DUPFD_CLOEXEC, 0);
    struct stat status;
    REQUIRE(file >= 0 && fstat(file, &status) == 0, "the descriptor is not open");
    *memory = add_object(std::make_shared<Physical>(status.st_size, file, true));
    return CUDA_SUCCESS;
}

Status cuMemRelease(Handle memory) {
    ENTER();
    require_not_capturing();
    destroy_object(*get_object<Physical>(memory));
    return CUDA_SUCCESS;
}

Status cuMemMap(Address address, size_t size, size_t offset, Handle memory, uint64_t flags) {
    ENTER();
    require_not_capturing();
    const Span span = {address, size};
    require_granules(span);
    REQUIRE(flags == 0, "the flags must be 0");
    const auto physical = get_object<Physical>(memory);
    REQUIRE(offset == 0 && size == physical->size, "a handle must be mapped whole");
    REQUIRE(!physical->mapped, "mapping one handle twice is not modelled");
    const auto reservation = reservation_at(address);
    REQUIRE(reservation && span.end() <= reservation->span.end(), "the range is not reserved");
    reservation->require_current();
    REQUIRE(!has_region_in(span), "part of the range is mapped already");
    physical->mapped = true;
    add_region(std::make_shared<Mapping>(span, physical));
    return CUDA_SUCCESS;
}

Status cuMemUnmap(Address address, size_t size) {
    ENTER();
    require_not_capturing();
    for (const auto& mapping : whole_mappings({address, size})) {
        destroy_region(*mapping);
        drop_pages(mapping->span);
        mapping->physical->mapped = false;
        mapping->physical.reset();
    }
    return CUDA_SUCCESS;
}

Status cuMemSetAccess(Address address, size_t size, const AccessDescription* access, size_t count) {
    ENTER();
    require_not_capturing();
    REQUIRE(count == 1 && access->location.type == LOCATION_DEVICE &&
                access->location.id == current_device(),
            "only access by the current device is modelled");
    const bool writable = access->flags == ACCESS_READ_WRITE;
    for (const auto& mapping : whole_mappings({address, size})) {
        const int file = mapping->physical->file;
        REQUIRE(writable || (access->flags == ACCESS_READ && file >= 0),
                "read-only access is modelled only for shared memory");
        if (file >= 0) back_pages_with(file, mapping->span, mapping->device, writable);
        if (file < 0 && !mapping->accessible) back_pages(mapping->span, mapping->device);
        mapping->accessible = true;
    }
    return CUDA_SUCCESS;
}
}

}  // namespace standin
