// What a kernel that starts early reads before its wait.
//
// Two of its threads run up to the wait, once before the kernels ahead of it and once after them.
// If their asynchronous copies find other bytes the second time, a GPU may give either.
#include <csetjmp>

#include "device/grid.h"
#include "driver/report.h"

namespace standin {
namespace {

std::jmp_buf at_the_wait;
unsigned long long digest;

void run_to_the_wait(const Kernel& kernel, const void* argument) {
    if (setjmp(at_the_wait)) return;
    kernel.run_thread(argument);
    violation("a thread of %s, which starts early, exits without its wait", kernel.name);
}

}  // namespace

bool is_rehearsing;

void wait_for_inputs() {
    if (is_rehearsing) std::longjmp(at_the_wait, 1);
}

bool rehearses_read(const void* from, unsigned bytes) {
    for (unsigned i = 0; is_rehearsing && i < bytes; i++) {
        digest = (digest + static_cast<const unsigned char*>(from)[i] + 1) * 0x9e3779b97f4a7c15;
    }
    return is_rehearsing;
}

unsigned long long rehearse(const Launch& launch, const void* argument) {
    grid_size = launch.grid;
    block_size = {launch.threads, 1, 1};
    block_index = {};
    digest = 0;
    is_rehearsing = true;
    for (unsigned thread = 0; thread < launch.threads; thread += (launch.threads + 1) / 2) {
        thread_index.x = thread;
        run_to_the_wait(*launch.kernel, argument);
    }
    is_rehearsing = false;
    return digest;
}

}  // namespace standin
