// Counts one thread's allocations, system calls and locks. It needs glibc, on x86-64 or aarch64.
#ifndef WATCH_H
#define WATCH_H

#include <stdbool.h>

// Locks are found by stepping through the instructions, which only x86-64 lets a thread do itself.
#ifdef __x86_64__
#define CAN_STEP true
#else
#define CAN_STEP false
#endif

typedef struct {
  // Calls of malloc, free and their kin.
  long allocations;
  long system_calls, last_system_call;
  // Instructions with the `lock` prefix, with which Rust's and glibc's locks are all taken.
  long locks;
  long stepped_instructions;
} Counts;

// Starts a thread that runs `work` with every system call blocked.
void start_watched(void (*work)(void));
// Waits for that thread, and gives what it did.
Counts join_watched(void);
// Makes the watched thread examine each of its instructions, which is slow, or stop doing so.
void set_stepping(bool is_on);

#endif
