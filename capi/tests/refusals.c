// Null and wrong arguments get a code, and a message that names them.
#include <math.h>
#include <string.h>

#include "support.h"

#define INVALID(call, words) REFUSED(call, SG_INVALID_ARGUMENT, words)
#define IS_NULL(call, name) INVALID(call, "`" name "` is null")

static sg_options *options;
static sg_binding *binding;
static sg_model *model;
static sg_session *session;
static sg_follower *follower;

static void of_options(void) {
  IS_NULL(sg_options_new(NULL), "options");
  IS_NULL(sg_options_threads(NULL, 1), "options");
  IS_NULL(sg_options_carry(NULL, "h", "next_h"), "options");
  IS_NULL(sg_options_carry(options, "h", NULL), "output");
  IS_NULL(sg_options_capacity(options, NULL, 1), "size");
  IS_NULL(sg_options_size(options, NULL, 1), "size");
  IS_NULL(sg_options_device(options, NULL), "device");
  INVALID(sg_options_device(options, "tpu"), "tpu");
  INVALID(sg_options_precision(options, "fp4"), "fp4");
  INVALID(sg_options_dtype(options, 99), "99");
  INVALID(sg_options_restore_policy(options, 2), "sg_restore_policy");
  INVALID(sg_options_poll_interval(options, -1), "seconds");
  INVALID(sg_options_restore_timeout(options, NAN), "NaN");
  IS_NULL(sg_binding_new(NULL), "binding");
  IS_NULL(sg_binding_ignore(NULL, "critic"), "binding");
  IS_NULL(sg_binding_rename(binding, "", NULL), "variable_prefix");
  INVALID(sg_binding_only(binding, "\xff"), "UTF-8");
}

static void of_models(void) {
  sg_model *other = model;
  IS_NULL(sg_model_load(NULL, NULL, &other), "path");
  CHECK(other == NULL);
  IS_NULL(sg_model_load(CARTPOLE, NULL, NULL), "model");
  INVALID(sg_model_load("", NULL, &other), "empty");
  REFUSED(sg_model_load("absent.onnx", NULL, &other), SG_NOT_FOUND, "absent.onnx");
  IS_NULL(sg_model_load_bytes(NULL, 1, NULL, &other), "bytes");
  INVALID(sg_model_load_bytes("", SIZE_MAX, NULL, &other), "length");
  REFUSED(sg_model_load_bytes("no model", 8, NULL, &other), SG_INVALID_GRAPH, "");
  OK(sg_options_dtype(options, SG_I32));
  INVALID(sg_model_load(CARTPOLE, options, &other), "i32");
  OK(sg_options_follower_threads(options, 0));
  INVALID(sg_model_load(CARTPOLE, options, &other), "follower_threads");

  const sg_tensor_info *info;
  size_t count;
  IS_NULL(sg_model_inputs(NULL, &info, &count), "model");
  IS_NULL(sg_model_outputs(model, NULL, &count), "tensors");
  IS_NULL(sg_model_variables(model, &info, NULL), "count");
  IS_NULL(sg_model_version(model, NULL), "version");
  IS_NULL(sg_model_trim(NULL), "model");
  IS_NULL(sg_model_restore(NULL, EARLY, NULL, NULL), "model");
  IS_NULL(sg_model_restore(model, NULL, NULL, NULL), "checkpoint");
  IS_NULL(sg_model_restore_bytes(model, NULL, 1, NULL, NULL), "bytes");
  IS_NULL(sg_model_assign(model, NULL, 1, NULL, NULL), "tensors");
  IS_NULL(sg_model_assign(model, &(sg_tensor_view){0}, 1, NULL, NULL), "name");
  IS_NULL(sg_model_session(model, NULL), "session");

  INVALID(sg_model_restore(model, EARLY, (sg_binding *)options, NULL), "not an `sg_binding`");
  sg_model_free((sg_model *)session);
  CHECK(last_error_has("not an `sg_model`"));
}

#define RUN_WITH(change, status, words)                               \
  do {                                                                \
    sg_tensor_view input = good;                                      \
    change;                                                           \
    REFUSED(sg_session_run(session, &input, 1, &outputs), status, words); \
  } while (0)

static void of_runs(void) {
  const float values[9] = {0};
  const sg_tensor_view good = {NULL, SG_F32, values, 32, 2, {2, 4}};
  sg_outputs outputs;
  OK(sg_session_run(session, &good, 1, &outputs));
  IS_NULL(sg_session_run(NULL, &good, 1, &outputs), "session");
  IS_NULL(sg_session_run(session, NULL, 1, &outputs), "inputs");
  IS_NULL(sg_session_run(session, &good, 1, NULL), "outputs");
  INVALID(sg_session_run((sg_session *)model, &good, 1, &outputs), "not an `sg_session`");
  REFUSED(sg_session_run(session, NULL, 0, &outputs), SG_INVALID_INPUT, "[obs], and got 0");
  RUN_WITH(input.data = NULL, SG_INVALID_ARGUMENT, "`obs`: `data` is null");
  RUN_WITH(input.data = (const char *)values + 1, SG_INVALID_ARGUMENT, "aligned");
  RUN_WITH(input.dtype = 0, SG_INVALID_ARGUMENT, "sg_dtype");
  RUN_WITH(input.rank = 9, SG_INVALID_ARGUMENT, "rank");
  RUN_WITH(input.size_bytes = 8, SG_INVALID_ARGUMENT, "do not fill");
  RUN_WITH(input.shape[0] = SIZE_MAX / 4 + 3, SG_INVALID_ARGUMENT, "do not fill");
  RUN_WITH(input.name = "observation", SG_INVALID_INPUT, "none is named `obs`");
  RUN_WITH((input = first_rows(good, 1), input.data = outputs.tensors->data), SG_INVALID_INPUT,
           "copy it first");
  RUN_WITH(input.dtype = SG_I32, SG_INVALID_INPUT, "i32");
  RUN_WITH((input.shape[0] = 4, input.shape[1] = 2), SG_INVALID_INPUT, "obs");
  OK(sg_session_run(session, &good, 1, &outputs));

  size_t count;
  const uint8_t not_a_bool = 2;
  IS_NULL(sg_session_reserve(session, &(sg_size){NULL, 1}, 1), "name");
  CHECK(sg_session_reserve(session, &(sg_size){"bach", 1}, 1) != SG_OK && last_error_has("bach"));
  CHECK(sg_session_reserve(session, &(sg_size){"batch", SIZE_MAX}, 1) != SG_OK);
  CHECK(!last_error_has("panic"));
  INVALID(sg_session_on_swap(session, 3, 1), "sg_on_swap");
  INVALID(sg_session_on_swap(session, SG_ON_SWAP_PIN, 0), "runs");
  INVALID(sg_session_reset_state_where(session, (const bool *)&not_a_bool, 1), "neither 0 nor 1");
  IS_NULL(sg_session_reset_state_where(session, NULL, 1), "done");
  IS_NULL(sg_session_state(session, NULL, &count), "tensors");
  IS_NULL(sg_session_set_state(session, NULL, 1), "tensors");
  IS_NULL(sg_session_reset_state(NULL), "session");
  IS_NULL(sg_session_reset_state_of(NULL, 0), "session");
  IS_NULL(sg_session_seed(NULL, 0), "session");
  IS_NULL(sg_session_pin(NULL, NULL), "session");
  IS_NULL(sg_session_unpin(NULL), "session");
  IS_NULL(sg_session_trim(NULL), "session");
}

static void of_followers(void) {
  sg_follower *other;
  sg_follow_status status;
  sg_follow_update update;
  IS_NULL(sg_model_follow(NULL, CHECKPOINTS, NULL, &other), "model");
  IS_NULL(sg_model_follow(model, NULL, NULL, &other), "location");
  IS_NULL(sg_model_follow(model, CHECKPOINTS, NULL, NULL), "follower");
  INVALID(sg_model_follow(model, CHECKPOINTS, &(sg_follow_options){.wait_seconds = -1}, &other),
          "wait_seconds");
  IS_NULL(sg_follower_status(NULL, &status), "follower");
  IS_NULL(sg_follower_status(follower, NULL), "status");
  IS_NULL(sg_follower_wait_for(follower, 1, 0, NULL), "update");
  INVALID(sg_follower_wait_newer(follower, 1, NAN, &update), "timeout_seconds");
  OK(sg_follower_wait_newer(follower, 0, INFINITY, &update));
}

void test_refusals(void) {
  OK(sg_options_new(&options));
  OK(sg_binding_new(&binding));
  OK(sg_options_poll_interval(options, INFINITY));
  OK(sg_options_restore_timeout(options, INFINITY));
  OK(sg_model_load(CARTPOLE, options, &model));
  OK(sg_model_session(model, &session));
  sg_follow_options patiently = {.wait_seconds = INFINITY};
  OK(sg_model_follow(model, CHECKPOINTS, &patiently, &follower));
  of_options();
  of_models();
  of_runs();
  of_followers();
  CHECK(!strcmp(sg_status_name(SG_NON_FINITE), "NonFinite"));
  CHECK(!strcmp(sg_status_name(1000), "Unknown"));
  for (int round = 0; round < 2; round++) {
    sg_options_free(round ? NULL : options);
    sg_binding_free(round ? NULL : binding);
    sg_model_free(round ? NULL : model);
    sg_session_free(round ? NULL : session);
    sg_follower_free(round ? NULL : follower);
  }
}
