// Stands in for libcuda and libcudart, so that TVM's own CUDA runtime runs kernels on the CPU.
// A module is a shared library that g++ made of the CUDA source, with device.h. Each thread of a
// block is a coroutine, which runs until it waits for the others: a missing barrier gives wrong
// results. Memory starts as NaN and ends at a page that cannot be touched.

#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

namespace {
constexpr size_t PAGE = 4096, STACK = 64 << 10, HUGE = 1 << 30;
constexpr unsigned WARP = 32, MOST_THREADS = 1024;
using Kernel = void (*)(void **);
struct Barrier {
  unsigned waiting, round;
};
struct Thread {
  void *stack_pointer;
  bool done;
  uint64_t offered;
};

std::map<uintptr_t, size_t> allocations;
Thread threads[MOST_THREADS];
Barrier in_block, in_warp[MOST_THREADS / WARP];
void *scheduler, **arguments;
Kernel kernel;
unsigned block_size;
bool progress;

[[noreturn]] void fail(const char *what) {
  fprintf(stderr, "emulated GPU: %s\n", what);
  abort();
}
}  // namespace

extern "C" {
struct Index {
  unsigned x, y, z;
} threadIdx, blockIdx;

void switch_stacks(void **from, void *to);
asm("switch_stacks: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

static unsigned current;

static void wait_at(Barrier &barrier, unsigned count) {
  unsigned round = barrier.round;
  progress = true;
  if (++barrier.waiting == count) barrier = {0, round + 1};
  while (barrier.round == round) switch_stacks(&threads[current].stack_pointer, scheduler);
}

static void thread_main() {
  kernel(arguments);
  threads[current].done = progress = true;
  switch_stacks(&threads[current].stack_pointer, scheduler);
}

void __syncthreads() { wait_at(in_block, block_size); }

// Each thread gets the value of the thread whose number is its own, xor `bit`.
uint64_t emulated_shuffle(uint64_t value, unsigned bit) {
  if (bit >= WARP) fail("a shuffle leaves its warp");
  threads[current].offered = value;
  wait_at(in_warp[current / WARP], WARP);
  value = threads[current ^ bit].offered;
  wait_at(in_warp[current / WARP], WARP);
  return value;
}

void emulated_check(const void *pointer) {
  auto after = allocations.upper_bound(uintptr_t(pointer));
  if (after == allocations.begin() || (--after, uintptr_t(pointer) > after->first + after->second))
    fail("a kernel was given the host's memory");
}

static void run_block(unsigned x, unsigned y) {
  static char *stacks = static_cast<char *>(aligned_alloc(PAGE, MOST_THREADS * STACK));
  for (unsigned i = 0; i < block_size; i++) {
    // Six registers and a return address. The offset spreads the stacks over the cache.
    void **top = reinterpret_cast<void **>(stacks + (i + 1) * STACK - i % 64 * 64) - 8;
    top[6] = reinterpret_cast<void *>(thread_main);
    threads[i] = {top, false, 0};
  }
  for (bool running = true; running;) {
    running = progress = false;
    for (current = 0; current < block_size; current++) {
      if (threads[current].done) continue;
      threadIdx = {current % x, current / x % y, current / x / y};
      switch_stacks(&scheduler, threads[current].stack_pointer);
      running |= !threads[current].done;
    }
    if (running && !progress) fail("some threads wait for others that never come");
  }
}

// To test a huge tensor: only so many of a grid's last blocks are run.
unsigned emulated_last_blocks = -1;

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **given, void **) {
  kernel = reinterpret_cast<Kernel>(function), arguments = given;
  block_size = c->blockDimX * c->blockDimY * c->blockDimZ;
  if (block_size > MOST_THREADS || c->gridDimX >> 31) return CUDA_ERROR_INVALID_VALUE;
  unsigned first = c->gridDimX > emulated_last_blocks ? c->gridDimX - emulated_last_blocks : 0;
  for (blockIdx.z = 0; blockIdx.z < c->gridDimZ; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < c->gridDimY; blockIdx.y++)
      for (blockIdx.x = first; blockIdx.x < c->gridDimX; blockIdx.x++)
        run_block(c->blockDimX, c->blockDimY);
  return CUDA_SUCCESS;
}

// An image is "file:" and the library's path.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = static_cast<CUmodule>(dlopen(static_cast<const char *>(image) + 5, RTLD_NOW));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = static_cast<CUfunction>(dlsym(module, (std::string("launch_") + name).c_str()));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char **name) { return *name = "emulated", CUDA_SUCCESS; }

// TVM links these, and nothing here calls them.
#define UNUSED(name) CUresult name##_stub() asm(#name); CUresult name##_stub() { fail(#name); }
UNUSED(cuDeviceGetName)
UNUSED(cuFuncSetAttribute)
UNUSED(cuGetErrorString)
UNUSED(cuTensorMapEncodeTiled)

int cudaMalloc(void **pointer, size_t size) {
  size = (size + 63) / 64 * 64;
  size_t pages = (size + PAGE - 1) / PAGE * PAGE;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = static_cast<char *>(mmap(0, pages + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0));
  mprotect(start + pages, PAGE, PROT_NONE);
  *pointer = start + pages - size;
  if (size < HUGE) memset(*pointer, 0xff, size);
  allocations[uintptr_t(*pointer)] = size;
  return 0;
}
int cudaFree(void *pointer) {
  uintptr_t at = uintptr_t(pointer), start = at / PAGE * PAGE;
  munmap(reinterpret_cast<void *>(start), at - start + allocations.at(at) + PAGE);
  return allocations.erase(at), 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *) {
  if (kind & 1) emulated_check(to);
  if (kind & 2) emulated_check(from);
  return memmove(to, from, size), 0;
}
int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
int cudaGetDevice(int *device) { return *device = 0, 0; }
int cudaDeviceGetAttribute(int *value, int attribute, int) {
  return *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, 0;
}
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = HUGE, 0; }
int cudaSetDevice(int) { return 0; }
int cudaStreamSynchronize(void *) { return 0; }
int cudaPeekAtLastError() { return 0; }
int cudaGetLastError() { return 0; }
}
