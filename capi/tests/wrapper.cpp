// The C++ wrapper passes arguments and results through, throws errors, and frees its handles.
#include <steadygraph.hpp>
#include <vector>

#include "support.h"

template <class Work>
static sg_status thrown_by(Work work) {
  try {
    work();
    return SG_OK;
  } catch (const sg::Error& error) {
    CHECK(*error.what());
    return error.kind();
  }
}

void test_wrapper() {
  const char *inputs = LSTM "input.safetensors", *expected = LSTM "b.out.safetensors";
  const sg::Model model = sg::Model::load(LSTM "sg.onnx", sg::Options().threads(1).seed(1));
  CHECK(model.restore(LSTM "b.safetensors").version.sequence == 1 && model.inputs().size() == 3);

  const sg::Span<float> steps = sg::as_span<float>(stored(inputs, "x"));
  const std::vector<float> x(steps.begin(), steps.end());
  sg::Session first = model.session(), session = std::move(first);
  const sg::Outputs outputs =
      session.run({stored(inputs, "c"), stored(inputs, "h"), sg::view(x, {5, 7, 5}, "x")});
  CHECK(is_close(outputs.named("next_c"), stored(expected, "next_c")));
  CHECK(is_close(outputs.get(0), stored(expected, "y")) && outputs.version.sequence == 1);

  CHECK(thrown_by([&] { outputs.named("z"); }) == SG_INVALID_ARGUMENT);
  CHECK(thrown_by([&] { outputs.get(3); }) == SG_INVALID_ARGUMENT);
  CHECK(thrown_by([&] { sg::as_span<int64_t>(outputs.get(0)); }) == SG_INVALID_ARGUMENT);
  CHECK(thrown_by([&] { first.reset_state(); }) == SG_INVALID_ARGUMENT);
  CHECK(thrown_by([&] { sg::Model::load("absent.onnx"); }) == SG_NOT_FOUND);
  CHECK(thrown_by([&] { model.restore(EARLY, sg::Binding().ignore("4")); }) == SG_MISMATCH);
  const sg_tensor_view partly_named[] = {sg::view(x, {5, 7, 5}), stored(inputs, "h"),
                                         stored(inputs, "c")};
  CHECK(thrown_by([&] { session.run(partly_named); }) == SG_INVALID_INPUT);
}
