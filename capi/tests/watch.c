#define _GNU_SOURCE
#include "watch.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "support.h"

#ifdef __x86_64__
#define RESULT_REGISTER(registers) (registers)->gregs[REG_RAX]
#else
#define RESULT_REGISTER(registers) (registers)->regs[0]
#endif

static _Thread_local bool is_watched;
static volatile Counts counts;
static pthread_t thread;
static void (*watched_work)(void);

// A program's own allocator replaces glibc's in all libraries. This one counts, and calls glibc's.
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
void __libc_free(void *);

static void *counted(void *block) {
  if (is_watched) counts.allocations++;
  return block;
}

void *malloc(size_t size) { return counted(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size)); }
void *realloc(void *block, size_t size) { return counted(__libc_realloc(block, size)); }
void free(void *block) { __libc_free(counted(block)); }
int posix_memalign(void **block, size_t alignment, size_t size) {
  *block = counted(__libc_memalign(alignment, size));
  return *block ? 0 : ENOMEM;
}

static void on_signal(int number, siginfo_t *info, void *context) {
  mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
  if (number == SIGSYS) {
    // The call was not made, so it must seem to have failed.
    RESULT_REGISTER(registers) = -ENOSYS;
    counts.system_calls++;
    counts.last_system_call = info->si_syscall;
    return;
  }
#if CAN_STEP
  const uint8_t *next = (const uint8_t *)registers->gregs[REG_RIP];
  // Prefixes for the operand's size and for a segment may come first.
  while (*next >= 0x64 && *next <= 0x67) next++;
  counts.locks += *next == 0xf0;
  counts.stepped_instructions++;
#endif
}

void set_stepping(bool is_on) {
#if CAN_STEP
  const uint64_t trap_flag = 0x100, flags = __builtin_ia32_readeflags_u64();
  __builtin_ia32_writeeflags_u64(is_on ? flags | trap_flag : flags & ~trap_flag);
#else
  (void)is_on;
#endif
}

static void *run_watched(void *unused) {
  // The thread may only return from a signal and end. Any other call raises SIGSYS instead.
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigreturn, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  // glibc sets up a thread's heap with system calls, which must not fail if the work allocates.
  __libc_free(__libc_malloc(1));
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
  is_watched = true;
  watched_work();
  // Returning would make glibc clean up with system calls.
  syscall(SYS_exit, 0);
  return unused;
}

void start_watched(void (*work)(void)) {
  const struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
  CHECK(sigaction(SIGSYS, &action, NULL) == 0 && sigaction(SIGTRAP, &action, NULL) == 0);
  counts = (Counts){0};
  watched_work = work;
  CHECK(pthread_create(&thread, NULL, run_watched, NULL) == 0);
}

Counts join_watched(void) {
  CHECK(pthread_join(thread, NULL) == 0);
  return counts;
}
