#include "driver/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "driver/counters.h"
#include "driver/report.h"
#include "driver/settings.h"

namespace standin {
namespace {

constexpr size_t ARENA_BYTES = size_t{16} << 40;
// The same addresses in every run, where the host allows it.
constexpr Address ARENA_HINT = 0x2345'8000'0000;
constexpr int UNBACKED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
constexpr int NO_KEY = -1;

Span arena;
Address cursor;
auto& claimed = *new std::map<Address, size_t>;
// One granule of poison. Private mappings of it take no memory until they are written.
int poison_file;
int keys[MOST_DEVICES];

Address first_fit(Address from, size_t size, size_t alignment) {
    Address begin = round_up(from + GRANULE, alignment);
    auto next = claimed.upper_bound(begin);
    if (next != claimed.begin()) --next;
    for (; next != claimed.end() && next->first < begin + size + GRANULE; ++next) {
        begin = std::max(begin, round_up(next->first + next->second + GRANULE, alignment));
    }
    return begin + size + GRANULE <= arena.end() ? begin : 0;
}

}  // namespace

bool is_poison(const void* bytes, size_t size) {
    const auto* first = static_cast<const unsigned char*>(bytes);
    return size == 0 || (*first == POISON && std::memcmp(first, first + 1, size - 1) == 0);
}

void open_arena() {
    void* begin =
        mmap(reinterpret_cast<void*>(ARENA_HINT), ARENA_BYTES, PROT_NONE, UNBACKED, -1, 0);
    REQUIRE(begin != MAP_FAILED, "the host refuses %zu bytes of addresses: %m", ARENA_BYTES);
    arena = {reinterpret_cast<Address>(begin), ARENA_BYTES};
    cursor = arena.begin;

    const std::vector<unsigned char> poison(GRANULE, POISON);
    poison_file = memfd_create("standin-poison", MFD_CLOEXEC);
    REQUIRE(write(poison_file, poison.data(), GRANULE) == ssize_t(GRANULE), "memfd: %m");

    for (int& key : keys) key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
}

bool in_arena(Address address) { return arena.contains(address); }

Address claim_addresses(size_t size, size_t alignment) {
    if (size > ARENA_BYTES || alignment > ARENA_BYTES) return 0;
    alignment = std::max(alignment, GRANULE);
    Address begin = first_fit(cursor, size, alignment);
    if (!begin) begin = first_fit(arena.begin, size, alignment);
    if (!begin) return 0;
    claimed[begin] = size;
    cursor = begin + size;
    return begin;
}

void release_addresses(Address begin) {
    // Dropping the gaps too lets the host free the page tables around them.
    drop_pages({begin - GRANULE, round_up(claimed.at(begin), GRANULE) + 2 * GRANULE});
    claimed.erase(begin);
}

void back_pages(Span pages, int device) {
    constexpr int READ_WRITE = PROT_READ | PROT_WRITE;
    for (size_t done = 0; done < pages.size; done += GRANULE) {
        void* mapped = mmap(pages.data() + done, std::min(GRANULE, pages.size - done), READ_WRITE,
                            MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, poison_file, 0);
        REQUIRE(mapped != MAP_FAILED, "the host refuses a mapping: %m");
    }
    if (device == NO_DEVICE || keys[device] == NO_KEY) return;
    REQUIRE(pkey_mprotect(pages.data(), pages.size, READ_WRITE, keys[device]) == 0,
            "pkey_mprotect: %m");
}

int make_shared_file(size_t size) {
    const int file = memfd_create("standin-shared", MFD_CLOEXEC);
    const std::vector<unsigned char> poison(GRANULE, POISON);
    for (size_t done = 0; done < size; done += GRANULE) {
        REQUIRE(write(file, poison.data(), GRANULE) == ssize_t(GRANULE), "memfd: %m");
    }
    return file;
}

void back_pages_with(int file, Span pages, int device, bool writable) {
    const int access = writable ? PROT_READ | PROT_WRITE : PROT_READ;
    void* mapped = mmap(pages.data(), pages.size, access, MAP_SHARED | MAP_FIXED, file, 0);
    REQUIRE(mapped != MAP_FAILED, "the host refuses a mapping: %m");
    if (keys[device] == NO_KEY) return;
    REQUIRE(pkey_mprotect(pages.data(), pages.size, access, keys[device]) == 0,
            "pkey_mprotect: %m");
}

void drop_pages(Span pages) {
    void* mapped = mmap(pages.data(), pages.size, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0);
    REQUIRE(mapped != MAP_FAILED, "the host refuses a mapping: %m");
}

DeviceAccess::DeviceAccess(int device) : key(keys[device]) {
    if (key != NO_KEY) pkey_set(key, 0);
}

DeviceAccess::~DeviceAccess() {
    if (key != NO_KEY) pkey_set(key, PKEY_DISABLE_ACCESS);
}

}  // namespace standin
