// What the tests share. They run in a scratch folder that has links to `examples` and `fixtures`.
#ifndef SUPPORT_H
#define SUPPORT_H

#include <steadygraph.h>

#define CARTPOLE "examples/cartpole/policy.onnx"
#define CHECKPOINTS "examples/cartpole/checkpoints"
#define EARLY CHECKPOINTS "/step-256.safetensors"
#define LATE CHECKPOINTS "/step-20224.safetensors"
#define OBSERVATIONS "fixtures/cartpole/input.safetensors"
#define LOGITS "fixtures/cartpole/expected.safetensors"
#define LSTM "fixtures/models/lstm/"
#define GPT2 "fixtures/models/gpt2/"

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == SG_OK)
#define REFUSED(call, status, words) CHECK((call) == (status) && last_error_has(words))

#ifdef __cplusplus
extern "C" {
#endif

void fail(const char *file, int line, const char *condition);
bool last_error_has(const char *words);

// A file's bytes, which last until the program ends.
const char *read_file(const char *path, size_t *size_bytes);
void write_file(const char *path, const void *bytes, size_t size_bytes);
// Adds a copy of a checkpoint to a folder, as a trainer would.
void publish(const char *checkpoint, const char *folder, uint64_t step);

// An f32 tensor of a safetensors file, such as an output that PyTorch computed.
sg_tensor_view stored(const char *path, const char *name);
// The first rows of a tensor.
sg_tensor_view first_rows(sg_tensor_view tensor, size_t rows);
// Whether two f32 tensors have one shape, and values within 1e-4. It calls nothing.
bool is_close(sg_tensor_view got, sg_tensor_view expected);

void test_refusals(void);
void test_wrapper(void);

#ifdef __cplusplus
}
#endif

#endif
