// What rust/src/bin/c_caller.rs asks of a contestant. A function that fails ends the process.
#include <stddef.h>

typedef struct {
  const char *frozen, *reloadable, *weights, *convention;
  size_t threads;
  const float *input;
  size_t rows, columns;
} Task;

void prepare(const Task *task);
// This is what is timed.
void call(void);
// The last call's first output.
const float *output(size_t *count);
