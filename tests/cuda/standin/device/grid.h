// What kernels and the driver know of the scheduler. Kernels see this file, so it includes nothing.
#pragma once

#pragma GCC visibility push(hidden)
namespace standin {

struct Dim3 {
    unsigned x, y, z;
};

struct Kernel {
    const char* name;
    unsigned most_threads;
    unsigned argument_size;
    void (*run_thread)(const void* argument);
    // The __shared__ variables of the kernel's whole file.
    char* shared_begin;
    char* shared_end;
};

struct Launch {
    const Kernel* kernel;
    Dim3 grid;
    unsigned threads;
    unsigned shared_bytes;
};

// A place at which threads wait for each other.
struct Stop {
    enum Kind : unsigned { EXIT, BARRIER, WARP_BARRIER, SHUFFLE, MATRIX } kind;
    unsigned line;
    const char* file;
};

constexpr unsigned WARP = 32;
constexpr unsigned MOST_THREADS = 1024;
// A kernel has to ask for more than the first. The second is the least that any GPU since Ampere grants.
constexpr unsigned DEFAULT_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 99 << 10;

// Plain globals will do, since the driver's lock lets one kernel run at a time.
extern Dim3 thread_index, block_index, block_size, grid_size;
extern unsigned char dynamic_shared[];
// It counts those of all blocks so far.
extern unsigned long long barriers_passed;
extern bool is_rehearsing;

unsigned dynamic_shared_bytes();

// A kernel's name and its type reach KERNEL in two steps, so it registers in two.
bool declare_kernel(const char* name, unsigned most_threads, char* shared_begin, char* shared_end);
bool define_kernel(unsigned argument_size, void (*run_thread)(const void*));
const Kernel& find_kernel(const char* name);

void run_grid(const Launch& launch, const void* argument, bool backward);
// Null unless the calling host thread is inside run_grid.
const Kernel* running_kernel();

void wait_at(Stop stop);
void sync_warp(unsigned mask, Stop stop);
unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned lane, Stop stop);
// Gives the warp's last lane what all have offered, and the others null. Each must then wait.
void* const* offer_to_warp(void* own, Stop stop);

// Gives a digest of what the kernel reads before its wait.
unsigned long long rehearse(const Launch& launch, const void* argument);
// True in a rehearsal, where a read has no other effect.
bool rehearses_read(const void* from, unsigned bytes);
void wait_for_inputs();

}  // namespace standin
#pragma GCC visibility pop
