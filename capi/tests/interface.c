// Loads, runs, restores and follows through C, and compares the outputs with PyTorch's.
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "support.h"

static const char *const VARIABLES[] = {"0.weight", "0.bias", "2.weight",
                                        "2.bias",   "4.weight", "4.bias"};

static sg_model *cartpole(const sg_options *options) {
  sg_model *model;
  OK(sg_model_load(CARTPOLE, options, &model));
  return model;
}

static bool gives(const sg_model *model, const char *weights) {
  sg_session *session;
  sg_outputs outputs;
  sg_tensor_view observations = stored(OBSERVATIONS, "obs");
  OK(sg_model_session(model, &session));
  OK(sg_session_run(session, &observations, 1, &outputs));
  bool is_right = is_close(outputs.tensors[0], stored(LOGITS, weights));
  sg_session_free(session);
  return is_right;
}

static void describes_and_runs(void) {
  sg_model *model = cartpole(NULL);
  const sg_tensor_info *info;
  size_t count;
  OK(sg_model_inputs(model, &info, &count));
  CHECK(count == 1 && !strcmp(info->name, "obs") && info->dtype == SG_F32 && info->rank == 2);
  CHECK(info->shape[0] == -1 && !strcmp(info->sizes[0], "batch"));
  CHECK(info->shape[1] == 4 && info->sizes[1] == NULL);
  OK(sg_model_outputs(model, &info, &count));
  CHECK(count == 1 && !strcmp(info->name, "logits") && info->shape[1] == 2);
  OK(sg_model_variables(model, &info, &count));
  CHECK(count == 6);
  OK(sg_model_state(model, &info, &count));
  CHECK(count == 0);

  sg_session *session;
  sg_outputs outputs;
  OK(sg_model_session(model, &session));
  sg_model_free(model);
  sg_tensor_view all = stored(OBSERVATIONS, "obs"), expected = stored(LOGITS, "initial");
  for (size_t rows = 1; rows <= 37; rows += 18) {
    sg_tensor_view input = first_rows(all, rows);
    OK(sg_session_run(session, &input, 1, &outputs));
    CHECK(outputs.count == 1 && !strcmp(outputs.tensors->name, "logits"));
    CHECK(is_close(outputs.tensors[0], first_rows(expected, rows)));
    CHECK(outputs.version.sequence == 0 && !outputs.version.has_step);
    OK(sg_session_trim(session));
  }
  sg_session_free(session);
}

static void restores(void) {
  sg_model *model = cartpole(NULL);
  sg_restore_report report;
  OK(sg_model_restore(model, CHECKPOINTS, NULL, &report));
  CHECK(report.version.sequence == 1 && report.version.has_step && report.version.step == 20224);
  CHECK(strstr(report.summary, "6 of 6") && gives(model, "step-20224"));

  size_t size_bytes;
  const char *bytes = read_file(EARLY, &size_bytes);
  REFUSED(sg_model_restore_bytes(model, bytes, size_bytes - 1, NULL, NULL), SG_INCOMPLETE, "");
  REFUSED(sg_model_restore(model, LSTM "a.safetensors", NULL, NULL), SG_MISMATCH, "0.weight");
  REFUSED(sg_model_restore(model, "absent", NULL, NULL), SG_NOT_FOUND, "absent");
  CHECK(gives(model, "step-20224"));
  OK(sg_model_trim(model));
  OK(sg_model_restore_bytes(model, bytes, size_bytes, NULL, NULL));
  sg_version version;
  OK(sg_model_version(model, &version));
  CHECK(version.sequence == 2 && gives(model, "step-256"));
  sg_model_free(model);
}

// Checks that the tensors are refused without the binding and taken with it, and renews that.
static const char *needs(sg_binding **binding, sg_model *model, sg_tensor_view *given,
                         size_t count) {
  sg_restore_report report;
  CHECK(sg_model_assign(model, given, count, NULL, NULL) != SG_OK);
  OK(sg_model_assign(model, given, count, *binding, &report));
  sg_binding_free(*binding);
  OK(sg_binding_new(binding));
  return report.summary;
}

static void obeys_each_rule(void) {
  sg_model *model = cartpole(NULL);
  sg_binding *binding;
  sg_tensor_view given[7];
  OK(sg_binding_new(&binding));
  for (size_t i = 0; i < 6; i++) given[i] = stored(LATE, VARIABLES[i]);

  OK(sg_binding_only(binding, "0"));
  CHECK(strstr(needs(&binding, model, given, 2), "2 of 6"));
  OK(sg_binding_keep(binding, "0"));
  CHECK(strstr(needs(&binding, model, given + 2, 4), "4 of 6") && gives(model, "step-20224"));

  for (size_t i = 0; i < 6; i++) given[i] = stored(EARLY, VARIABLES[i]);
  given[6] = given[5];
  given[6].name = "critic.bias";
  OK(sg_binding_ignore(binding, "critic"));
  CHECK(strstr(needs(&binding, model, given, 7), "1 ignored") && gives(model, "step-256"));
  OK(sg_binding_tie(binding, "critic.bias", "4.bias"));
  CHECK(strstr(needs(&binding, model, given, 7), "1 tied"));
  given[5].name = "head.bias";
  OK(sg_binding_rename(binding, "head.", "4."));
  needs(&binding, model, given, 6);
  given[5].name = "4.bias";

  float kernel[64][2];
  for (size_t i = 0; i < 128; i++) kernel[i % 64][i / 64] = ((const float *)given[4].data)[i];
  given[4] = (sg_tensor_view){"4.weight", SG_F32, kernel, sizeof kernel, 2, {64, 2}};
  OK(sg_binding_transpose(binding, "4.weight"));
  CHECK(strstr(needs(&binding, model, given, 6), "1 transposed") && gives(model, "step-256"));

  const float infinite[2] = {0, INFINITY};
  sg_tensor_view bias = {"ema.4.bias", SG_F32, infinite, sizeof infinite, 1, {2}};
  OK(sg_binding_select(binding, "ema"));
  OK(sg_binding_only(binding, "4.bias"));
  REFUSED(sg_model_assign(model, &bias, 1, binding, NULL), SG_NON_FINITE, "4.bias");
  OK(sg_binding_allow_infinite(binding, "4.bias"));
  CHECK(strstr(needs(&binding, model, &bias, 1), "branch `ema`"));
  sg_binding_free(binding);
  sg_model_free(model);
}

static void obeys_options(void) {
  sg_options *options;
  sg_session *session;
  sg_outputs outputs;
  sg_version pinned;
  OK(sg_options_new(&options));
  OK(sg_options_device(options, "cpu"));
  OK(sg_options_initial_weights(options, false));
  OK(sg_options_restore_timeout(options, 0.01));
  OK(sg_options_restore_policy(options, SG_RESTORE_IN_PLACE));
  sg_model *model = cartpole(options);
  sg_options_free(options);
  OK(sg_model_session(model, &session));
  sg_tensor_view input = stored(OBSERVATIONS, "obs");
  CHECK(sg_session_run(session, &input, 1, &outputs) != SG_OK && last_error_has("restore"));
  OK(sg_model_restore(model, EARLY, NULL, NULL));
  OK(sg_session_pin(session, &pinned));
  CHECK(pinned.step == 256);
  // Only in place does a pin hold up the first restore.
  REFUSED(sg_model_restore(model, LATE, NULL, NULL), SG_BUSY, "session");
  OK(sg_session_unpin(session));
  OK(sg_model_restore(model, LATE, NULL, NULL));
  CHECK(gives(model, "step-20224"));
  sg_session_free(session);
  sg_model_free(model);
}

static bool is_zero(sg_tensor_view state, size_t environment) {
  return ((const float *)state.data)[environment * state.shape[2]] == 0;
}

static void fixes_a_size(void) {
  sg_options *options;
  const sg_tensor_info *info;
  size_t count;
  OK(sg_options_new(&options));
  OK(sg_options_size(options, "batch", 8));
  sg_model *model = cartpole(options);
  OK(sg_model_inputs(model, &info, &count));
  CHECK(info->shape[0] == 8 && info->sizes[0] == NULL);
  sg_model_free(model);
  OK(sg_options_size(options, "time", 8));
  CHECK(sg_model_load(CARTPOLE, options, &model) == SG_INVALID_ARGUMENT);
  sg_options_free(options);
}

static void keeps_state(void) {
  sg_options *options;
  sg_model *model;
  sg_session *session;
  sg_outputs outputs;
  size_t count;
  OK(sg_options_new(&options));
  OK(sg_options_carry(options, "h", "next_h"));
  OK(sg_options_carry(options, "c", "next_c"));
  const char *bytes = read_file(LSTM "sg.onnx", &count);
  OK(sg_model_load_bytes(bytes, count, options, &model));
  sg_options_free(options);
  OK(sg_model_restore(model, LSTM "a.safetensors", NULL, NULL));
  OK(sg_model_session(model, &session));

  const sg_tensor_view *state;
  OK(sg_session_state(session, &state, &count));
  CHECK(count == 0);
  const char *inputs = LSTM "input.safetensors", *expected = LSTM "a.out.safetensors";
  // The two have one shape, so only their names put them in order.
  sg_tensor_view x = stored(inputs, "x"), start[] = {stored(inputs, "c"), stored(inputs, "h")};
  OK(sg_session_set_state(session, start, 2));
  OK(sg_session_run(session, &x, 1, &outputs));
  CHECK(outputs.count == 1 && is_close(outputs.tensors[0], stored(expected, "y")));
  OK(sg_session_state(session, &state, &count));
  CHECK(count == 2 && !strcmp(state[0].name, "h"));
  CHECK(is_close(state[0], stored(expected, "next_h")));
  CHECK(is_close(state[1], stored(expected, "next_c")));

  const bool done[5] = {false, false, false, true, false};
  OK(sg_session_set_state(session, state, count));
  OK(sg_session_reset_state_of(session, 1));
  OK(sg_session_reset_state_where(session, done, 5));
  REFUSED(sg_session_reset_state_of(session, 5), SG_INVALID_ARGUMENT, "no environment 5");
  OK(sg_session_state(session, &state, &count));
  for (size_t i = 0; i < 5; i++) CHECK(is_zero(state[0], i) == (i == 1 || i == 3));

  const struct { sg_on_swap policy; uint64_t weights_lag, state_lag; } cases[] = {
      {SG_ON_SWAP_KEEP, 0, 1}, {SG_ON_SWAP_RESET, 0, 0}, {SG_ON_SWAP_PIN, 1, 1}};
  for (size_t i = 0; i < 3; i++) {
    sg_restore_report report;
    OK(sg_session_reset_state(session));
    OK(sg_session_on_swap(session, cases[i].policy, 10));
    OK(sg_session_run(session, &x, 1, &outputs));
    OK(sg_model_restore(model, LSTM "b.safetensors", NULL, &report));
    OK(sg_session_run(session, &x, 1, &outputs));
    CHECK(report.version.sequence - outputs.version.sequence == cases[i].weights_lag);
    CHECK(report.version.sequence - outputs.state_version.sequence == cases[i].state_lag);
  }
  OK(sg_session_set_state(session, NULL, 0));
  OK(sg_session_state(session, &state, &count));
  CHECK(count == 0);
  sg_session_free(session);
  sg_model_free(model);
}

static void follows(void) {
  sg_model *model = cartpole(NULL);
  sg_follower *follower;
  sg_follow_status status;
  sg_follow_update update;
  sg_follow_options briefly = {.wait_seconds = 0.01};
  REFUSED(sg_model_follow(model, "run", &briefly, &follower), SG_NOT_FOUND, "within");
  OK(sg_model_follow(model, "run", NULL, &follower));
  OK(sg_follower_status(follower, &status));
  CHECK(status.restores == 0 && isnan(status.age_seconds) && isnan(status.restore_seconds));
  OK(sg_follower_wait_newer(follower, 0, 0, &update));
  CHECK(update == SG_FOLLOW_PENDING);

  publish(EARLY, "run", 1);
  OK(sg_follower_wait_newer(follower, 0, 60, &update));
  CHECK(update == SG_FOLLOW_NEWER && gives(model, "step-256"));
  publish(LSTM "a.safetensors", "run", 2);
  for (int tries = 0; status.refused == 0; tries++) {
    CHECK(tries < 6000 && usleep(10000) == 0);
    OK(sg_follower_status(follower, &status));
  }
  CHECK(status.last_error == SG_MISMATCH && strstr(status.last_error_message, "step-2"));
  CHECK(status.version.step == 1 && status.stale_seconds > 0 && gives(model, "step-256"));

  publish(LATE, "run", 3);
  OK(sg_follower_wait_for(follower, 3, 60, &update));
  OK(sg_follower_status(follower, &status));
  CHECK(update == SG_FOLLOW_NEWER && status.restores == 2 && gives(model, "step-20224"));
  CHECK(status.last_error == SG_OK && !*status.last_error_message && !status.finished);
  CHECK(status.age_seconds >= 0 && status.restore_seconds > 0 && !status.has_held_step);

  sg_model_free(model);
  write_file("run/.finished", "", 0);
  OK(sg_follower_wait_for(follower, 4, 60, &update));
  OK(sg_follower_status(follower, &status));
  CHECK(update == SG_FOLLOW_FINISHED && status.finished);
  sg_follower_free(follower);
}

int main(void) {
  describes_and_runs();
  restores();
  obeys_each_rule();
  obeys_options();
  fixes_a_size();
  keeps_state();
  follows();
  test_refusals();
  test_wrapper();
}
