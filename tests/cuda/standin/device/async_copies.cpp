// cp.async. A copy spoils its target when it starts, and lands only at the wait that covers it.
#include <cstdint>
#include <cstring>
#include <vector>

#include "device/instructions.h"
#include "driver/pages.h"
#include "driver/report.h"

namespace standin {
namespace {

// As on a GPU, the first KiB of shared memory is the system's.
constexpr unsigned FIRST_ADDRESS = 1024;

struct Copy {
    unsigned char* to;
    const void* from;  // Null for zeros.
    unsigned bytes, group;
};

struct Copies {
    std::vector<Copy> pending;
    unsigned committed_groups;
};

Copies& own() {
    static Copies* const all = new Copies[MOST_THREADS]();
    return all[thread_index.x];
}

}  // namespace

unsigned shared_address(const void* pointer) {
    return FIRST_ADDRESS + (static_cast<const unsigned char*>(pointer) - dynamic_shared);
}

unsigned char* shared_bytes_at(unsigned address, unsigned bytes) {
    REQUIRE(address >= FIRST_ADDRESS && address - FIRST_ADDRESS + bytes <= dynamic_shared_bytes(),
            "%#x is outside the block's dynamic shared memory", address);
    REQUIRE(address % bytes == 0, "misaligned access to %u shared bytes at %#x", bytes, address);
    return dynamic_shared + (address - FIRST_ADDRESS);
}

void copy_async(unsigned to, const void* from, unsigned bytes, bool exists) {
    REQUIRE(reinterpret_cast<uintptr_t>(from) % bytes == 0, "misaligned access to %p", from);
    if (rehearses_read(from, exists ? bytes : 0)) return;
    unsigned char* target = shared_bytes_at(to, bytes);
    std::memset(target, POISON, bytes);
    own().pending.push_back({target, exists ? from : nullptr, bytes, own().committed_groups});
}

void commit_copies() { own().committed_groups++; }

void wait_for_copies(unsigned pending_groups) {
    auto& [pending, committed_groups] = own();
    auto copy = pending.begin();
    for (; copy != pending.end() && committed_groups - copy->group > pending_groups; copy++) {
        if (copy->from) {
            std::memcpy(copy->to, copy->from, copy->bytes);
        } else {
            std::memset(copy->to, 0, copy->bytes);
        }
    }
    pending.erase(pending.begin(), copy);
}

void require_no_copies_pending() {
    REQUIRE(own().pending.empty(), "a thread exits without waiting for its copies");
}

}  // namespace standin
