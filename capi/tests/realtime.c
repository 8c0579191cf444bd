// Warm runs allocate nothing, take no lock and make no system call, while a follower swaps weights.
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "support.h"
#include "watch.h"

enum { SWAPS = 10 };

typedef struct {
  const char *name, *model, *checkpoints[2];
  void (*configure)(sg_options *, sg_follow_options *);
  sg_size sizes[2];
  // Makes the run of this number, and says whether it went well.
  bool (*run)(size_t number);
} Case;

static const Case *current;
static sg_model *model;
static sg_session *session;
static sg_outputs outputs;
static sg_tensor_view observations, logits[2], sequences;
static atomic_ulong step_in_use, runs, bad_runs;
static atomic_bool should_step, is_stepping;

static void one_thread(sg_options *options, sg_follow_options *following) {
  following->wait_seconds = 60;
  OK(sg_options_threads(options, 1));
}

static void two_threads(sg_options *options, sg_follow_options *following) {
  one_thread(options, following);
  OK(sg_options_threads(options, 2));
}

static void shared_bf16(sg_options *options, sg_follow_options *following) {
  one_thread(options, following);
  OK(sg_options_dtype(options, SG_BF16));
  following->shared = true;
}

static void recurrent(sg_options *options, sg_follow_options *following) {
  one_thread(options, following);
  OK(sg_options_carry(options, "h", "next_h"));
  OK(sg_options_carry(options, "c", "next_c"));
}

static void cached(sg_options *options, sg_follow_options *following) {
  one_thread(options, following);
  OK(sg_options_carry(options, "past.*", "present.*"));
  OK(sg_options_capacity(options, "past", 8));
}

// The batch changes with each run.
static bool run_cartpole(size_t number) {
  sg_tensor_view input = first_rows(observations, number % 5 + 1);
  return sg_session_run(session, &input, 1, &outputs) == SG_OK;
}

static bool run_cartpole_exactly(size_t number) {
  return run_cartpole(number) &&
         is_close(outputs.tensors[0], first_rows(logits[outputs.version.step % 2], number % 5 + 1));
}

static bool run_lstm(size_t number) {
  sg_tensor_view input = {"x", SG_F32, sequences.data, 5 * sizeof(float), 3, {1, 1, 5}};
  return (number % 3 || sg_session_reset_state(session) == SG_OK) &&
         sg_session_run(session, &input, 1, &outputs) == SG_OK;
}

static bool run_gpt2(size_t number) {
  const int64_t token = number % 37;
  sg_tensor_view input = {NULL, SG_I64, &token, sizeof token, 2, {1, 1}};
  return (number % 8 || sg_session_reset_state(session) == SG_OK) &&
         sg_session_run(session, &input, 1, &outputs) == SG_OK;
}

static const Case CASES[] = {
    {"cartpole", CARTPOLE, {EARLY, LATE}, one_thread, {{"batch", 5}}, run_cartpole_exactly},
    {"small-with-pool", CARTPOLE, {EARLY, LATE}, two_threads, {{"batch", 5}}, run_cartpole_exactly},
    {"shared-bf16", CARTPOLE, {EARLY, LATE}, shared_bf16, {{"batch", 5}}, run_cartpole},
    {"lstm", LSTM "sg.onnx", {LSTM "a.safetensors", LSTM "b.safetensors"}, recurrent,
     {{"batch", 1}, {"seq", 1}}, run_lstm},
    {"kv-cache", GPT2 "sg.onnx", {GPT2 "a.safetensors", GPT2 "b.safetensors"}, cached,
     {{"batch", 1}, {"seq", 1}}, run_gpt2},
};

// Even the first run is watched, since `reserve` has made it warm.
static void run_until_last_swap(void) {
  while (step_in_use < SWAPS && bad_runs == 0) {
    const size_t number = runs;
    is_stepping = should_step;
    set_stepping(is_stepping);
    const bool is_good = current->run(number);
    set_stepping(false);
    runs++;
    bad_runs += !is_good;
    step_in_use = outputs.version.step;
  }
}

static void wait_briefly(int *tries) { CHECK(bad_runs == 0 && ++*tries < 60000 && !usleep(1000)); }

static void watch(const Case *subject) {
  sg_options *options;
  sg_follower *follower;
  sg_follow_options following = {0};
  OK(sg_options_new(&options));
  OK(sg_options_poll_interval(options, 0.002));
  subject->configure(options, &following);
  OK(sg_model_load(subject->model, options, &model));
  publish(subject->checkpoints[0], subject->name, 0);
  OK(sg_model_follow(model, subject->name, &following, &follower));
  OK(sg_model_session(model, &session));
  OK(sg_session_reserve(session, subject->sizes, subject->sizes[1].name ? 2 : 1));

  current = subject;
  step_in_use = runs = 0;
  should_step = is_stepping = false;
  start_watched(run_until_last_swap);
  for (uint64_t step = 1; step <= SWAPS; step++) {
    int tries = 0;
    // The runs before, during and after the last swap are stepped through.
    should_step = step == SWAPS;
    while (step_in_use < step - 1 || is_stepping != should_step) wait_briefly(&tries);
    publish(subject->checkpoints[step % 2], subject->name, step);
    while (step_in_use < step) wait_briefly(&tries);
  }
  const Counts counts = join_watched();
  printf("%s: %lu runs over %d swaps: %ld allocations, %ld system calls, "
         "%ld locks in %ld instructions\n",
         subject->name, (unsigned long)runs, SWAPS, counts.allocations, counts.system_calls,
         counts.locks, counts.stepped_instructions);
  if (counts.system_calls) printf("the last system call was number %ld\n", counts.last_system_call);
  fflush(stdout);
  CHECK(bad_runs == 0 && counts.allocations == 0 && counts.system_calls == 0 && counts.locks == 0);
  CHECK(!CAN_STEP || counts.stepped_instructions > 1000);

  sg_follower_free(follower);
  sg_session_free(session);
  sg_model_free(model);
  sg_options_free(options);
}

// A cold run would not do here, since it may abort when its system calls fail.
static void do_all_three(void) {
  sg_options *options = NULL;
  set_stepping(true);
  bad_runs += sg_options_new(&options) != SG_OK;
  set_stepping(false);
  sg_options_free(options);
  getppid();
}

// An allocation in the library, a locked instruction and a system call would each be seen.
static void sees_each(void) {
  start_watched(do_all_three);
  const Counts counts = join_watched();
  CHECK(counts.allocations > 0 && counts.system_calls > 0 && (counts.locks > 0 || !CAN_STEP));
}

int main(void) {
  observations = stored(OBSERVATIONS, "obs");
  logits[0] = stored(LOGITS, "step-256");
  logits[1] = stored(LOGITS, "step-20224");
  sequences = stored(LSTM "input.safetensors", "x");
  for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) watch(&CASES[i]);
  sees_each();
}
