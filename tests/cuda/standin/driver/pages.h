// The host pages behind device and pinned memory. All lie in one arena, whose unused parts fault.
#pragma once

#include "api.h"

namespace standin {

// Four of these are a NaN.
constexpr unsigned char POISON = 0xff;

struct Span {
    Address begin;
    size_t size;

    Address end() const { return begin + size; }
    bool contains(Address address) const { return address - begin < size; }
    bool overlaps(Span other) const { return begin < other.end() && other.begin < end(); }
    template <class T = char>
    T* data() const {
        return reinterpret_cast<T*>(begin);
    }
};

constexpr uint64_t round_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step * step;
}

bool is_poison(const void* bytes, size_t size);

void open_arena();
bool in_arena(Address address);

// Addresses with a gap on both sides, or 0. They come round again as late as possible.
Address claim_addresses(size_t size, size_t alignment);
void release_addresses(Address begin);

// Backs whole pages with poison, for one device or, with NO_DEVICE, for the host and all devices.
void back_pages(Span pages, int device);
// A file of poison, which stands for memory that processes can share.
int make_shared_file(size_t size);
void back_pages_with(int file, Span pages, int device, bool writable);
void drop_pages(Span pages);

// Lets this thread touch one device's pages. Without protection keys, every thread always can.
class DeviceAccess {
  public:
    explicit DeviceAccess(int device);
    ~DeviceAccess();

  private:
    int key;
};

}  // namespace standin
