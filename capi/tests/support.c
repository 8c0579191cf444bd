#include "support.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

void fail(const char *file, int line, const char *condition) {
  fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, condition, sg_last_error());
  _Exit(1);
}

bool last_error_has(const char *words) { return strstr(sg_last_error(), words) != NULL; }

const char *read_file(const char *path, size_t *size_bytes) {
  static _Alignas(8) char pool[8 << 20];
  static size_t used;
  FILE *file = fopen(path, "rb");
  CHECK(file);
  char *bytes = pool + used;
  *size_bytes = fread(bytes, 1, sizeof pool - used, file);
  CHECK(feof(file) && fclose(file) == 0);
  used += (*size_bytes + 8) / 8 * 8;
  return bytes;
}

void write_file(const char *path, const void *bytes, size_t size_bytes) {
  FILE *file = fopen("unfinished", "wb");
  CHECK(file && fwrite(bytes, 1, size_bytes, file) == size_bytes && fclose(file) == 0);
  CHECK(rename("unfinished", path) == 0);
}

void publish(const char *checkpoint, const char *folder, uint64_t step) {
  char path[256];
  size_t size_bytes;
  const char *bytes = read_file(checkpoint, &size_bytes);
  mkdir(folder, 0700);
  snprintf(path, sizeof path, "%s/step-%" PRIu64 ".safetensors", folder, step);
  write_file(path, bytes, size_bytes);
}

sg_tensor_view stored(const char *path, const char *name) {
  size_t size_bytes, header_bytes, start, end;
  const char *bytes = read_file(path, &size_bytes);
  memcpy(&header_bytes, bytes, 8);
  char key[128];
  snprintf(key, sizeof key, "\"%s\":{\"dtype\":\"F32\",\"shape\":", name);
  char *at = strstr(bytes + 8, key);
  CHECK(at);
  sg_tensor_view tensor = {.name = name, .dtype = SG_F32};
  for (at += strlen(key); *at != ']';) tensor.shape[tensor.rank++] = strtoul(at + 1, &at, 10);
  CHECK(sscanf(at, "],\"data_offsets\":[%zu,%zu]", &start, &end) == 2);
  tensor.data = bytes + 8 + header_bytes + start;
  tensor.size_bytes = end - start;
  return tensor;
}

sg_tensor_view first_rows(sg_tensor_view tensor, size_t rows) {
  tensor.size_bytes = tensor.size_bytes / tensor.shape[0] * rows;
  tensor.shape[0] = rows;
  return tensor;
}

bool is_close(sg_tensor_view got, sg_tensor_view expected) {
  bool is_same = got.dtype == SG_F32 && got.rank == expected.rank && got.size_bytes > 0 &&
                 got.size_bytes == expected.size_bytes;
  for (size_t axis = 0; is_same && axis < got.rank; axis++) {
    is_same = got.shape[axis] == expected.shape[axis];
  }
  const float *ours = got.data, *theirs = expected.data;
  for (size_t i = 0; is_same && i < got.size_bytes / sizeof(float); i++) {
    is_same = ours[i] - theirs[i] < 1e-4f && theirs[i] - ours[i] < 1e-4f;
  }
  return is_same;
}
