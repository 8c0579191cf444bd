// steadygraph's C interface: load an ONNX model, run it, and replace its weights while it runs.
//
// - A function that can fail returns an `sg_status`, and `sg_last_error` then has the message.
// - Results come back through the last arguments. No pointer may be null unless its function says
//   so, or it is an array of length 0.
// - Each handle has a `_free` function, which accepts null. Handles may be freed in any order.
// - Texts end with a zero byte, and all but paths are UTF-8. The library keeps no pointer that it is
//   given, and the caller frees none that it gets, except handles.
// - Any threads may share a model or a follower. A session is for one thread at a time.

#ifndef STEADYGRAPH_H
#define STEADYGRAPH_H

// cbindgen made this file from capi/src. To renew it, run `scripts/check-c --write-header`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The most axes that a tensor may have.
#define SG_MAX_RANK 8

// How a call ended: `SG_OK`, or the kind of its error. Messages may change; these codes do not.
enum sg_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  SG_OK = 0,
  // An argument or option is null, or makes no sense.
  SG_INVALID_ARGUMENT = 1,
  // A model's file breaks a rule of shapes, types or names.
  SG_INVALID_GRAPH = 2,
  // A run's inputs have the wrong count, names, type or shape, or an index that is out of range.
  SG_INVALID_INPUT = 3,
  // The request is valid, but this release or this build cannot do it.
  SG_UNSUPPORTED = 4,
  // A checkpoint ends early or changed while it was read. Its writer may still be at work.
  SG_INCOMPLETE = 5,
  // A checkpoint is malformed or fails its checksums.
  SG_CORRUPT = 6,
  // A checkpoint's names, shapes or types are not the model's.
  SG_MISMATCH = 7,
  // A weight is NaN or infinite.
  SG_NON_FINITE = 8,
  // The model was exported in a way that would leave weights stale after a restore.
  SG_NOT_RESTORABLE = 9,
  // Someone else holds what is needed, such as a pinned version.
  SG_BUSY = 10,
  // The memory cannot be had.
  SG_OUT_OF_MEMORY = 11,
  // A GPU or its driver is missing, or has failed.
  SG_DEVICE = 12,
  // A file or folder does not exist.
  SG_NOT_FOUND = 13,
  // Any other failure of the operating system.
  SG_IO = 14,
  // The library has a bug. Free the handles that the call was given, and please report it.
  SG_PANIC = 15,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum sg_status sg_status;
#else
typedef uint32_t sg_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The answer to a wait for newer weights.
enum sg_follow_update
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // There are none yet.
  SG_FOLLOW_PENDING = 0,
  // They are being served.
  SG_FOLLOW_NEWER = 1,
  // None will come: the publisher has said so, or a later follower has replaced this one.
  SG_FOLLOW_FINISHED = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum sg_follow_update sg_follow_update;
#else
typedef uint32_t sg_follow_update;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The type of a tensor's elements. None is 0, so one that was left out is refused.
enum sg_dtype
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // One byte, 0 or 1.
  SG_BOOL = 1,
  SG_U8 = 2,
  SG_I32 = 3,
  SG_I64 = 4,
  SG_F16 = 5,
  SG_BF16 = 6,
  SG_F32 = 7,
  SG_F64 = 8,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum sg_dtype sg_dtype;
#else
typedef uint32_t sg_dtype;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Where a restore puts the new weights.
enum sg_restore_policy
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Into a second copy, which is then swapped in. Runs never wait. This is the default.
  SG_RESTORE_SWAP = 0,
  // Over the live ones, which halves their memory. Runs wait meanwhile.
  SG_RESTORE_IN_PLACE = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum sg_restore_policy sg_restore_policy;
#else
typedef uint32_t sg_restore_policy;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// What becomes of a session's state when the weights are replaced.
enum sg_on_swap
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // The new weights go on from the state that the old ones made. This is the default.
  SG_ON_SWAP_KEEP = 0,
  // The first run that finds new weights resets the state.
  SG_ON_SWAP_RESET = 1,
  // The session stays on its weights until its state is reset, it is unpinned, or it has made a
  // number of runs.
  SG_ON_SWAP_PIN = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum sg_on_swap sg_on_swap;
#else
typedef uint32_t sg_on_swap;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Rules for matching a checkpoint's keys to a model's variables. With none, every variable must be
// fed by a tensor of its name and shape, and every key must be used.
//
// A `name` in a rule is a whole name or a whole leading part of one, in which `*` is any text.
typedef struct sg_binding sg_binding;

// A background thread that restores each new checkpoint. Any threads may use it at once.
typedef struct sg_follower sg_follower;

// A compiled graph with its weights. Any threads may use it at once.
typedef struct sg_model sg_model;

// Settings for `sg_model_load`, which checks that they fit together.
typedef struct sg_options sg_options;

// What one thread needs to run a model: the memory for its activations, its state and its seed.
typedef struct sg_session sg_session;

// Settings for `sg_model_follow`. Zeros are the defaults.
typedef struct {
  // The rules for the checkpoints' names, or null.
  const sg_binding *binding;
  // If it is not 0, following fails unless a first checkpoint is restored within this time.
  double wait_seconds;
  // Holds the weights once for all of this user's processes that follow the location so.
  bool shared;
} sg_follow_options;

// One set of a model's weights.
typedef struct {
  // 0 for the file's own weights, and one more with each restore.
  uint64_t sequence;
  // The training step if `has_step`, and otherwise 0.
  uint64_t step;
  // The generation of the publisher that wrote the weights if `has_generation`, and otherwise 0.
  uint64_t generation;
  bool has_step;
  bool has_generation;
} sg_version;

// How a follower is doing.
typedef struct {
  // The version that is being served, whoever restored it.
  sg_version version;
  // Checkpoints restored.
  uint64_t restores;
  // Checkpoints refused. A half-written one counts only if it stays that way.
  uint64_t refused;
  // For how long it has been unable to serve the newest checkpoint, or to look for it.
  double stale_seconds;
  // Why it is stale, or `SG_OK`.
  sg_status last_error;
  // That error's message, or "". It lasts until this thread's next `sg_follower_status`.
  const char *last_error_message;
  // How long ago the served checkpoint was written. It is NaN for the file's own weights.
  double age_seconds;
  // How long the last restore took. It is NaN before the first.
  double restore_seconds;
  // The step at which the location is held if `has_held_step`, and otherwise 0.
  uint64_t held_step;
  bool has_held_step;
  // The publisher has finished, and nothing is left to restore.
  bool finished;
  // With `shared`, the id of the process that restores for all, and otherwise 0.
  uint32_t restorer;
  // With `shared`, how many processes have kept replaced weights for over a second.
  size_t straggler_count;
} sg_follow_status;

// An input, an output, a part of the state or a variable.
typedef struct {
  const char *name;
  sg_dtype dtype;
  // The number of axes.
  size_t rank;
  // The length of each axis, or -1 where it varies.
  int64_t shape[SG_MAX_RANK];
  // For each axis that varies, its size, such as "batch" or "past + seq". The others have null.
  const char *sizes[SG_MAX_RANK];
} sg_tensor_info;

// What a restore did.
typedef struct {
  // The version that it made.
  sg_version version;
  // For people: the file, and what was tied, converted, ignored and kept. The text lasts until
  // this thread's next restore.
  const char *summary;
} sg_restore_report;

// A borrowed, dense, row-major tensor in the host's memory.
typedef struct {
  // A run's inputs and a state may leave all their names null, and then go by position.
  const char *name;
  sg_dtype dtype;
  // The elements, aligned for their type.
  const void *data;
  // The size of `data`, which must be what the type and the shape need.
  size_t size_bytes;
  // The number of axes.
  size_t rank;
  // The length of each axis. Entries past `rank` are not read.
  size_t shape[SG_MAX_RANK];
} sg_tensor_view;

// The results of a run. The tensors last until the session is next run, reserved, trimmed or freed.
typedef struct {
  // The outputs with their names, in the order of `sg_model_outputs`.
  const sg_tensor_view *tensors;
  size_t count;
  // The one version of the weights that all of them came from.
  sg_version version;
  // The oldest version that the session's state rests on. With no state, it is `version`.
  sg_version state_version;
} sg_outputs;

// A named size, such as "batch", with its length.
typedef struct {
  const char *name;
  size_t length;
} sg_size;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes a binding with no rules.
sg_status sg_binding_new(sg_binding **binding);

// Frees a binding. A follower that was given it has its own copy.
void sg_binding_free(sg_binding *binding);

// Takes one branch of a nested checkpoint, such as "ema", and ignores the rest.
sg_status sg_binding_select(sg_binding *binding, const char *branch);

// Replaces a prefix of the checkpoint's keys. Either may be empty. With a `*` in each, they are whole
// names.
sg_status sg_binding_rename(sg_binding *binding,
                            const char *key_prefix,
                            const char *variable_prefix);

// Declares that a key is another name for a variable.
sg_status sg_binding_tie(sg_binding *binding, const char *key, const char *variable);

// Declares keys that the model does not use, such as a critic's.
sg_status sg_binding_ignore(sg_binding *binding, const char *name);

// Reads tensors from TensorFlow's order of axes into PyTorch's.
sg_status sg_binding_transpose(sg_binding *binding, const char *name);

// Restores just the variables under this name and any others given so.
sg_status sg_binding_only(sg_binding *binding, const char *name);

// Declares variables that keep their values.
sg_status sg_binding_keep(sg_binding *binding, const char *name);

// Lets variables hold infinities, as masks do. NaN is always refused.
sg_status sg_binding_allow_infinite(sg_binding *binding, const char *name);

// Restores the newest checkpoint of a folder, or a file that is rewritten, and keeps doing so until
// the follower is freed. The location need not exist yet, and `options` may be null.
//
// It fails if the checkpoint that is there does not fit the model. Later errors go to the status.
sg_status sg_model_follow(const sg_model *model,
                          const char *location,
                          const sg_follow_options *options,
                          sg_follower **follower);

// Stops the following, and frees the follower. Nothing is restored once this has returned.
void sg_follower_free(sg_follower *follower);

// Says what the follower serves, and why it is behind if it is. It takes a lock, and may allocate.
sg_status sg_follower_status(const sg_follower *follower, sg_follow_status *status);

// Waits until a version with a higher `sequence` is being served, the publisher has finished, or the
// time is up. The timeout may be 0 or `INFINITY`.
sg_status sg_follower_wait_newer(const sg_follower *follower,
                                 uint64_t sequence,
                                 double timeout_seconds,
                                 sg_follow_update *update);

// As `sg_follower_wait_newer`, until this training step or a higher one is being served.
sg_status sg_follower_wait_for(const sg_follower *follower,
                               uint64_t step,
                               double timeout_seconds,
                               sg_follow_update *update);

// Compiles an ONNX file, with its own weights as version 0. `options` may be null.
sg_status sg_model_load(const char *path, const sg_options *options, sg_model **model);

// As `sg_model_load`, from the bytes of an ONNX file that has no external data.
sg_status sg_model_load_bytes(const void *bytes,
                              size_t size_bytes,
                              const sg_options *options,
                              sg_model **model);

// Frees the handle. The weights stay for as long as a session or a follower uses them.
void sg_model_free(sg_model *model);

// Describes the inputs, in the order of a run. The list lasts until `sg_model_free`.
sg_status sg_model_inputs(const sg_model *model, const sg_tensor_info **tensors, size_t *count);

// Describes the outputs, as `sg_model_inputs` does.
sg_status sg_model_outputs(const sg_model *model, const sg_tensor_info **tensors, size_t *count);

// Describes the state that sessions keep, as `sg_model_inputs` does.
sg_status sg_model_state(const sg_model *model, const sg_tensor_info **tensors, size_t *count);

// Describes the weights, as `sg_model_inputs` does.
sg_status sg_model_variables(const sg_model *model, const sg_tensor_info **tensors, size_t *count);

// Gives the version that a run which starts now will use.
sg_status sg_model_version(const sg_model *model, sg_version *version);

// Gives back the memory that only restores need. The next restore takes it again.
sg_status sg_model_trim(const sg_model *model);

// Makes options with the defaults.
sg_status sg_options_new(sg_options **options);

// Frees options. A model that was loaded with them has its own copy.
void sg_options_free(sg_options *options);

// The most threads that a run or a restore uses, the caller's included. The default is one per core.
// A real-time loop wants 1.
sg_status sg_options_threads(sg_options *options,
                             size_t threads);

// The most threads that a follower's restore uses. On the CPU the default is 1.
sg_status sg_options_follower_threads(sg_options *options, size_t threads);

// Where the model runs: "cpu" (the default), "cuda" or "cuda:N". Inputs and outputs stay on the host.
sg_status sg_options_device(sg_options *options,
                            const char *device);

// What a GPU rounds the operands of products to: "f32" (the default), "tf32" or "bf16".
sg_status sg_options_precision(sg_options *options, const char *precision);

// The type in which large weights are stored: `SG_F32` (the default), `SG_BF16` or `SG_F16`.
sg_status sg_options_dtype(sg_options *options, sg_dtype dtype);

// Where a restore puts the new weights.
sg_status sg_options_restore_policy(sg_options *options, sg_restore_policy policy);

// How long a restore waits for sessions that still use the previous version. The default is 10 s.
sg_status sg_options_restore_timeout(sg_options *options, double seconds);

// How often a follower looks for a checkpoint. The default is 0.02 s, and 1 s on S3.
sg_status sg_options_poll_interval(sg_options *options, double seconds);

// Makes the random draws repeat. By default they differ in each session.
sg_status sg_options_seed(sg_options *options, uint64_t seed);

// With false, the file's weights are not read, and runs are refused until the first restore.
sg_status sg_options_initial_weights(sg_options *options, bool has_them);

// Fixes one of the inputs' named sizes. A file needs this if it branches on that size.
sg_status sg_options_size(sg_options *options, const char *size, size_t length);

// Makes an input a part of each session's state, with an output as its next value. Runs then neither
// take nor give that pair. A `*` in both names stands for the same text.
sg_status sg_options_carry(sg_options *options,
                           const char *input,
                           const char *output);

// Sets the most that a growing size of the state may reach, such as a KV cache's length.
sg_status sg_options_capacity(sg_options *options, const char *size, size_t most);

// Replaces the weights from a checkpoint, or from a folder's newest. Runs go on meanwhile, and a
// refused restore changes nothing. `binding` and `report` may be null.
sg_status sg_model_restore(const sg_model *model,
                           const char *checkpoint,
                           const sg_binding *binding,
                           sg_restore_report *report);

// As `sg_model_restore`, from the bytes of a checkpoint.
sg_status sg_model_restore_bytes(const sg_model *model,
                                 const void *bytes,
                                 size_t size_bytes,
                                 const sg_binding *binding,
                                 sg_restore_report *report);

// As `sg_model_restore`, from named tensors in memory.
sg_status sg_model_assign(const sg_model *model,
                          const sg_tensor_view *tensors,
                          size_t count,
                          const sg_binding *binding,
                          sg_restore_report *report);

// Makes a session. Make one for each thread, and keep it.
sg_status sg_model_session(const sg_model *model, sg_session **session);

// Frees a session, with its outputs and its state.
void sg_session_free(sg_session *session);

// Runs the model on its live weights. The inputs go by name, or in the order of `sg_model_inputs`.
// A refused run leaves the state as it was, and does not write `outputs`.
//
// A run is warm if it is no larger than an earlier one or than was reserved. On the CPU, with
// `sg_options_threads(options, 1)` and `SG_RESTORE_SWAP`, a warm run that succeeds allocates nothing,
// takes no lock and makes no system call, even during a restore.
sg_status sg_session_run(sg_session *session,
                         const sg_tensor_view *inputs,
                         size_t count,
                         sg_outputs *outputs);

// Takes the memory for runs up to these sizes now, so that all of them are warm.
sg_status sg_session_reserve(sg_session *session, const sg_size *sizes, size_t count);

// Gives the memory for activations back. The next run takes what it needs.
sg_status sg_session_trim(sg_session *session);

// Restarts the random draws: they depend on the seed and on the runs since.
sg_status sg_session_seed(sg_session *session, uint64_t seed);

// Keeps the session on the live version until `sg_session_unpin`. One restore can go ahead meanwhile,
// and the one after it times out. `version` may be null.
sg_status sg_session_pin(sg_session *session,
                         sg_version *version);

// Lets runs use the live version again.
sg_status sg_session_unpin(sg_session *session);

// Chooses what a restore does to the state. Only `SG_ON_SWAP_PIN` reads `runs`.
sg_status sg_session_on_swap(sg_session *session, sg_on_swap policy, uint64_t runs);

// Starts the state again from zeros. The next run may have another batch size.
sg_status sg_session_reset_state(sg_session *session);

// Zeroes one environment's part of the state, as when its episode ends.
sg_status sg_session_reset_state_of(sg_session *session, size_t environment);

// Zeroes the state of each environment whose flag is set. There must be one flag for each.
sg_status sg_session_reset_state_where(sg_session *session, const bool *done, size_t count);

// Copies the state, in the order of `sg_model_state`. The copy lasts until this is next called for the
// session, or that is freed. Before the first run after a reset, `count` is 0.
sg_status sg_session_state(sg_session *session,
                           const sg_tensor_view **tensors,
                           size_t *count);

// Replaces the state, by name or in the order of `sg_model_state`. With a `count` of 0 it is reset, so
// whatever `sg_session_state` gave can be set again.
sg_status sg_session_set_state(sg_session *session,
                               const sg_tensor_view *tensors,
                               size_t count);

// The message of this thread's last failed call, or "". It lasts until the thread's next failure.
const char *sg_last_error(void);

// The name that the code has in Rust and Python, such as "NotFound", or else "Unknown".
const char *sg_status_name(sg_status status);

// The release of the library, such as "0.1.0".
const char *sg_library_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* STEADYGRAPH_H */
