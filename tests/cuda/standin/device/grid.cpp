// Runs a grid, one thread at a time.
//
// The lanes of a warp take turns, each running to its next stop. A warp goes through all its
// shuffles up to a barrier before the next warp starts, so that warps are as far apart as they may
// be on a GPU. A thread that exits hands its fiber to the next, so a kernel without stops is a
// loop.
#include "device/grid.h"

#include <algorithm>
#include <cstring>

#include "device/fiber.h"
#include "device/instructions.h"
#include "driver/pages.h"
#include "driver/report.h"

namespace standin {

constexpr unsigned RED_ZONE = 1024;

Dim3 thread_index, block_index, block_size, grid_size;
alignas(1024) unsigned char dynamic_shared[MOST_SHARED_BYTES + RED_ZONE];
unsigned long long barriers_passed = 1;

namespace {

thread_local const Kernel* kernel_of_this_thread;

Launch launch;
const void* argument;
bool backward;
size_t blocks_started;

// The running warp's threads, in the order of their turns.
unsigned first_in_warp, last_in_warp;
// Where the first lane of this warp, and the first warp of this block, stopped.
Stop warp_stop, block_stop;
bool block_has_waited;

// Lanes read the values of the last round while they offer those of the next.
unsigned long long offers[2][WARP];
unsigned offering;

Fiber host;
Fiber* running;
Fiber* suspended[MOST_THREADS];
Fiber* idle[MOST_THREADS];
unsigned idle_count;

unsigned first_in_block() { return backward ? launch.threads - 1 : 0; }
unsigned last_in_block() { return backward ? 0 : launch.threads - 1; }
unsigned following(unsigned thread) { return backward ? thread - 1 : thread + 1; }

void enter_warp(unsigned thread) {
    thread_index.x = first_in_warp = thread;
    last_in_warp = backward ? thread / WARP * WARP : std::min(thread + WARP, launch.threads) - 1;
}

void poison_shared() {
    const Kernel& kernel = *launch.kernel;
    std::fill(kernel.shared_begin, kernel.shared_end, char(POISON));
    std::memset(dynamic_shared, POISON, launch.shared_bytes + RED_ZONE);
}

void check_red_zone() {
    REQUIRE(is_poison(dynamic_shared + launch.shared_bytes, RED_ZONE),
            "wrote past its %u bytes of dynamic shared memory", launch.shared_bytes);
}

// False when there is none left.
bool start_block() {
    const size_t row = launch.grid.x, plane = row * launch.grid.y, all = plane * launch.grid.z;
    // A block that never waited has hardly used shared memory, which saves checks and refills.
    if (block_has_waited || blocks_started == all) check_red_zone();
    if (blocks_started == all) return false;
    if (block_has_waited || blocks_started == 0) poison_shared();
    const size_t index = backward ? all - 1 - blocks_started : blocks_started;
    block_index = {unsigned(index % row), unsigned(index % plane / row), unsigned(index / plane)};
    blocks_started++;
    block_has_waited = false;
    enter_warp(first_in_block());
    return true;
}

[[noreturn]] void diverged(Stop mine, Stop theirs) {
    static const char* const NAMES[] = {"exit", "__syncthreads", "__syncwarp", "shuffle",
                                        "matrix instruction"};
    if (mine.kind == Stop::EXIT) std::swap(mine, theirs);
    if (theirs.kind == Stop::EXIT) {
        violation("not all threads reach the %s at %s:%u: some exit", NAMES[mine.kind], mine.file,
                  mine.line);
    }
    violation("not all threads reach the %s at %s:%u: some are in the %s at %s:%u",
              NAMES[mine.kind], mine.file, mine.line, NAMES[theirs.kind], theirs.file, theirs.line);
}

inline void agree(bool is_first, Stop& agreed, Stop stop) {
    if (is_first) {
        agreed = stop;
    } else if (stop.kind != agreed.kind || stop.line != agreed.line || stop.file != agreed.file) {
        diverged(stop, agreed);
    }
}

// The last lane has stopped, so the whole warp is at `stop`.
bool pass_from_warp(Stop stop) {
    if (stop.kind != Stop::BARRIER && stop.kind != Stop::EXIT) {
        offering ^= 1;
        thread_index.x = first_in_warp;
        return true;
    }
    agree(first_in_warp == first_in_block(), block_stop, stop);
    if (last_in_warp != last_in_block()) {
        enter_warp(following(last_in_warp));
    } else if (stop.kind == Stop::BARRIER) {
        barriers_passed++;
        enter_warp(first_in_block());
    } else {
        return start_block();
    }
    return true;
}

// Moves the indices to the thread whose turn is next. False when the grid is done.
inline bool pass_turn(Stop stop) {
    agree(thread_index.x == first_in_warp, warp_stop, stop);
    if (thread_index.x == last_in_warp) return pass_from_warp(stop);
    thread_index.x = following(thread_index.x);
    return true;
}

void switch_to(Fiber* next) {
    Fiber* previous = running;
    running = next;
    if (next != previous) standin_switch(previous, next);
}

// Null if the thread whose turn it is has yet to start.
Fiber* take_suspended() {
    Fiber* fiber = suspended[thread_index.x];
    suspended[thread_index.x] = nullptr;
    return fiber;
}

[[noreturn]] void run_threads() {
    for (;;) {
        launch.kernel->run_thread(argument);
        if (launch.shared_bytes) {
            require_no_copies_pending();
            require_no_wgmmas_pending();
        }
        if (Fiber* next = pass_turn({Stop::EXIT, 0, nullptr}) ? take_suspended() : &host) {
            idle[idle_count++] = running;
            switch_to(next);
        }
    }
}

Fiber* take_idle() { return idle_count ? idle[--idle_count] : new_fiber(run_threads); }

}  // namespace

unsigned dynamic_shared_bytes() { return launch.shared_bytes; }

void wait_at(Stop stop) {
    REQUIRE(!is_rehearsing, "%s:%u comes before the wait for inputs", stop.file, stop.line);
    block_has_waited = true;
    suspended[thread_index.x] = running;
    pass_turn(stop);
    Fiber* next = take_suspended();
    switch_to(next ? next : take_idle());
}

void sync_warp(unsigned mask, Stop stop) {
    REQUIRE(mask == ~0u, "only the full mask is modelled, at %s:%u", stop.file, stop.line);
    wait_at(stop);
}

unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned lane, Stop stop) {
    REQUIRE(thread_index.x / WARP * WARP + lane < launch.threads,
            "the shuffle at %s:%u reads lane %u, which the block lacks", stop.file, stop.line,
            lane);
    offers[offering][thread_index.x % WARP] = value;
    sync_warp(mask, stop);
    return offers[offering ^ 1][lane];
}

void* const* offer_to_warp(void* own, Stop stop) {
    static void* lanes[WARP];
    REQUIRE(launch.threads % WARP == 0, "a matrix instruction needs whole warps");
    agree(thread_index.x == first_in_warp, warp_stop, stop);
    lanes[thread_index.x % WARP] = own;
    return thread_index.x == last_in_warp ? lanes : nullptr;
}

void run_grid(const Launch& new_launch, const void* new_argument, bool run_backward) {
    launch = new_launch;
    argument = new_argument;
    backward = run_backward;
    grid_size = launch.grid;
    block_size = {launch.threads, 1, 1};
    blocks_started = 0;
    block_has_waited = false;
    kernel_of_this_thread = launch.kernel;
    start_block();
    running = &host;
    switch_to(take_idle());
    kernel_of_this_thread = nullptr;
}

const Kernel* running_kernel() { return kernel_of_this_thread; }

}  // namespace standin
