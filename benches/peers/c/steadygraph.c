// steadygraph, through its shared library, with weights that came from a restore.
#include <stdio.h>
#include <stdlib.h>
#include <steadygraph.h>

#include "contestant.h"

static sg_session *session;
static sg_tensor_view input;
static sg_outputs outputs;

static void check(sg_status status) {
  if (status == SG_OK) return;
  fprintf(stderr, "%s\n", sg_last_error());
  exit(1);
}

void prepare(const Task *task) {
  sg_options *options;
  sg_model *model;
  check(sg_options_new(&options));
  check(sg_options_threads(options, task->threads));
  check(sg_model_load(task->reloadable, options, &model));
  check(sg_model_restore(model, task->weights, NULL, NULL));
  check(sg_model_session(model, &session));
  const size_t size_bytes = task->rows * task->columns * sizeof(float);
  input = (sg_tensor_view){NULL, SG_F32, task->input, size_bytes, 2, {task->rows, task->columns}};
}

void call(void) { check(sg_session_run(session, &input, 1, &outputs)); }

const float *output(size_t *count) {
  *count = outputs.tensors[0].size_bytes / sizeof(float);
  return outputs.tensors[0].data;
}
