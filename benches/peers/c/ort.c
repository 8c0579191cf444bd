// ONNX Runtime's C API: with a new output for each run, with one that is reused, or with a binding.
#include <onnxruntime_c_api.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "contestant.h"

static const OrtApi *api;
static OrtSession *session;
static OrtValue *input, *result;
static OrtIoBinding *binding;
static char *input_name, *output_name;
static bool reuses_result;

static void check(OrtStatus *status) {
  if (!status) return;
  fprintf(stderr, "%s\n", api->GetErrorMessage(status));
  exit(1);
}

static void open_session(const Task *task) {
  OrtEnv *environment;
  OrtSessionOptions *options;
  OrtAllocator *allocator;
  check(api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "peers", &environment));
  check(api->CreateSessionOptions(&options));
  check(api->SetIntraOpNumThreads(options, task->threads));
  check(api->SetSessionGraphOptimizationLevel(options, ORT_ENABLE_ALL));
  check(api->CreateSession(environment, task->frozen, options, &session));
  check(api->GetAllocatorWithDefaultOptions(&allocator));
  check(api->SessionGetInputName(session, 0, allocator, &input_name));
  check(api->SessionGetOutputName(session, 0, allocator, &output_name));
}

void prepare(const Task *task) {
  api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  // It has said on standard error that the header is newer than the library.
  if (!api) exit(1);
  open_session(task);
  OrtMemoryInfo *host;
  const int64_t shape[] = {task->rows, task->columns};
  check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &host));
  check(api->CreateTensorWithDataAsOrtValue(host, (void *)task->input,
                                            task->rows * task->columns * sizeof(float), shape, 2,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  call();
  // The checked calls must compute their own outputs.
  size_t count;
  float *values = (float *)output(&count);
  memset(values, 0, count * sizeof(float));
  reuses_result = strcmp(task->convention, "plain") != 0;
  if (strcmp(task->convention, "bound") == 0) {
    check(api->CreateIoBinding(session, &binding));
    check(api->BindInput(binding, input_name, input));
    check(api->BindOutput(binding, output_name, result));
  }
}

void call(void) {
  if (binding) {
    check(api->RunWithBinding(session, NULL, binding));
    return;
  }
  if (!reuses_result) {
    api->ReleaseValue(result);
    result = NULL;
  }
  check(api->Run(session, NULL, (const char *const *)&input_name, (const OrtValue *const *)&input,
                 1, (const char *const *)&output_name, 1, &result));
}

const float *output(size_t *count) {
  OrtTensorTypeAndShapeInfo *info;
  void *values;
  check(api->GetTensorTypeAndShape(result, &info));
  check(api->GetTensorShapeElementCount(info, count));
  api->ReleaseTensorTypeAndShapeInfo(info);
  check(api->GetTensorMutableData(result, &values));
  return values;
}
