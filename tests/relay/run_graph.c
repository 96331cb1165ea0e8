/* Stands in for TVM's graph executor on a board. It reads the memory of all tensors from stdin,
   makes the calls in "calls.h", and writes that memory to stdout. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  void *data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t offset;
} Tensor;
typedef struct {
  void *sync;
  int32_t tasks;
} Group;

static void *allocate(int type, int id, uint64_t size, int code, int bits) {
  return aligned_alloc(64, (size + 63) / 64 * 64);
}
static int release(int type, int id, void *memory) { return free(memory), 0; }
static void fail(const char *message) { fputs(message, stderr), exit(1); }
/* Three shares, one after another. */
static int launch(int (*work)(int, Group *, void *), void *data, int tasks) {
  Group group = {NULL, 3};
  return work(0, &group, data) || work(1, &group, data) || work(2, &group, data);
}
void *__TVMBackendAllocWorkspace = allocate, *__TVMBackendFreeWorkspace = release;
void *__TVMBackendParallelLaunch = launch, *__TVMAPISetLastError = fail;

typedef int Function(void **, int *, int, void *, int *, void *);
static void call(Function *function, int count, Tensor *tensors) {
  void *values[count], *result;
  int codes[count], code;
  for (int i = 0; i < count; i++) values[i] = tensors + i, codes[i] = 7; /* kTVMDLTensorHandle */
  if (function(values, codes, count, &result, &code, NULL)) fail("a kernel failed");
}
#define TENSOR(start, rank, ...) {memory + start, 1, 0, rank, 2, 32, 1, (int64_t[]){__VA_ARGS__}}
#define CALL(name, count, ...) \
  extern Function name;        \
  call(name, count, (Tensor[]){__VA_ARGS__});

int main(int argc, char **argv) {
  size_t size = atol(argv[1]);
  char *memory = allocate(1, 0, size, 0, 0);
  if (fread(memory, 1, size, stdin) != size) fail("too little input");
#include "calls.h"
  return fwrite(memory, 1, size, stdout) != size;
}
