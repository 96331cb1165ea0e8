// Stands in for libcuda and libcudart, so that TVM's own CUDA runtime runs kernels on the CPU.
// A module is a shared library that g++ made of the CUDA source, with device.h.
//
// There are two GPUs. Memory starts as NaN and ends at a page that cannot be touched. A stream does
// its work as late as it may, when something waits for it, so a missing wait gives wrong results.

#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "emulated.h"

namespace {
constexpr size_t PAGE = 4096, HUGE = 1 << 30;
constexpr int GPUS = 2;
constexpr unsigned MOST_THREADS = 1024, DEFAULT_SHARED = 48 << 10, MOST_SHARED = 99 << 10;
using Work = std::function<void()>;
using Graph = std::vector<Work>;
struct Stream {
  int gpu;
  std::deque<Work> queue;
  size_t given, done;
  Graph *capture;
  bool is_destroyed;
};
struct Event {
  int gpu;
  Stream *stream;
  size_t place;
};
struct Allocation {
  size_t size;
  int gpu;
};

// They outlive everything that the process frees as it exits.
auto &mutex = *new std::recursive_mutex;
auto &allocations = *new std::map<uintptr_t, Allocation>;
auto &streams = *new std::vector<Stream *>{new Stream{0}, new Stream{1}};
thread_local int contexts[16], depth;
int running;
#define LOCKED std::lock_guard guard(mutex)

int &gpu() { return contexts[depth]; }

Stream &stream_of(void *handle) {
  Stream &stream = uintptr_t(handle) < 2 ? *streams[gpu()] : *static_cast<Stream *>(handle);
  if (stream.is_destroyed) emulated_fail("a stream is used after it was destroyed");
  return stream;
}

void finish(Stream &stream, size_t place) {
  while (stream.done < place) {
    running = stream.gpu;
    stream.queue.front()();
    stream.queue.pop_front(), stream.done++;
  }
}

CUresult give(void *handle, Work work) {
  LOCKED;
  Stream &stream = stream_of(handle);
  if (stream.gpu != gpu()) return CUDA_ERROR_INVALID_HANDLE;
  if (stream.capture) stream.capture->push_back(work);
  else stream.queue.push_back(work), stream.given++;
  return CUDA_SUCCESS;
}
}  // namespace

extern "C" {
// What the host has asked for so far.
unsigned emulated_allocations, emulated_waits, emulated_launches;
// To test a huge tensor: only so many of a grid's last blocks are run.
unsigned emulated_last_blocks = -1;

void emulated_fail(const char *what) {
  fprintf(stderr, "emulated GPU: %s\n", what);
  abort();
}

void emulated_check(const void *pointer, size_t size) {
  auto found = allocations.upper_bound(uintptr_t(pointer));
  if (found == allocations.begin() || (--found, uintptr_t(pointer) + size > found->first + found->second.size))
    emulated_fail("memory is used that was not allocated on a GPU");
  if (found->second.gpu != running) emulated_fail("another GPU's memory is used");
}

// Devices and contexts.
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = GPUS, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
           : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT   ? 132
                                                                     : 0;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return *context = CUcontext(uintptr_t(device + 1)), CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return contexts[++depth] = uintptr_t(context) - 1, CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext *) { return depth--, CUDA_SUCCESS; }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaGetDevice(int *device) { return *device = gpu(), 0; }
int cudaSetDevice(int device) { return gpu() = device, 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = gpu(), CUDA_SUCCESS; }
int cudaDeviceGetAttribute(int *value, CUdevice_attribute attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}
CUresult cuGetErrorName(CUresult, const char **name) { return *name = "emulated", CUDA_SUCCESS; }
int cudaPeekAtLastError() { return 0; }
int cudaGetLastError() { return 0; }

// Streams, events and graphs. No stream but the default one waits for the default one.
CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
  LOCKED;
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_NOT_SUPPORTED;
  return *handle = CUstream(streams.emplace_back(new Stream{gpu()})), CUDA_SUCCESS;
}
CUresult cuStreamDestroy(CUstream handle) {
  return stream_of(handle).is_destroyed = true, CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream handle) {
  LOCKED;
  Stream &stream = stream_of(handle);
  if (stream.capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return emulated_waits++, finish(stream, stream.given), CUDA_SUCCESS;
}
CUresult cuCtxSynchronize() {
  LOCKED;
  for (Stream *stream : streams)
    if (stream->gpu == gpu()) finish(*stream, stream->given);
  return emulated_waits++, CUDA_SUCCESS;
}
int cudaStreamCreateWithFlags(CUstream *handle, unsigned flags) { return cuStreamCreate(handle, flags); }
int cudaStreamDestroy(CUstream handle) { return cuStreamDestroy(handle); }
int cudaStreamSynchronize(CUstream handle) { return cuStreamSynchronize(handle); }

CUresult cuEventCreate(CUevent *event, unsigned) {
  return *event = CUevent(new Event{gpu()}), CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { return delete (Event *)event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  LOCKED;
  Event &event = *(Event *)handle;
  Stream &stream = stream_of(stream_handle);
  if (event.gpu != stream.gpu || stream.capture) return CUDA_ERROR_INVALID_HANDLE;
  return event = {event.gpu, &stream, stream.given}, CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned) {
  LOCKED;
  Event event = *(Event *)handle;
  return give(stream, [=] { if (event.stream) finish(*event.stream, event.place); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode) {
  if (uintptr_t(handle) < 2) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return stream_of(handle).capture = new Graph, CUDA_SUCCESS;
}
CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
  return *status = CUstreamCaptureStatus(stream_of(handle).capture != nullptr), CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
  *graph = CUgraph(stream_of(handle).capture);
  return stream_of(handle).capture = nullptr, CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long) {
  return *made = CUgraphExec(new Graph(*(Graph *)graph)), CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return delete (Graph *)graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return delete (Graph *)graph, CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
  emulated_launches++;
  return give(stream, [graph = *(Graph *)handle] { for (const Work &work : graph) work(); });
}

// Modules and kernels. An image is "file:" and the library's path.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = static_cast<CUmodule>(dlopen(static_cast<const char *>(image) + 5, RTLD_NOW));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = static_cast<CUfunction>(dlsym(module, (std::string("launch_") + name).c_str()));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > MOST_SHARED)
    return CUDA_ERROR_INVALID_VALUE;
  return ((Kernel *)function)->allowed_shared = value, CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **places, void **) {
  Kernel *kernel = (Kernel *)function;
  Index grid{c->gridDimX, c->gridDimY, c->gridDimZ}, size{c->blockDimX, c->blockDimY, c->blockDimZ};
  unsigned shared = c->sharedMemBytes, threads = size.x * size.y * size.z;
  bool is_grid = grid.x && grid.y && grid.z && !(grid.x >> 31) && !((grid.y | grid.z) >> 16);
  if (!is_grid || !threads || threads > MOST_THREADS ||
      shared > std::max(DEFAULT_SHARED, kernel->allowed_shared))
    return CUDA_ERROR_INVALID_VALUE;
  std::vector<uint64_t> arguments(kernel->count);
  for (unsigned i = 0; i < kernel->count; i++) memcpy(&arguments[i], places[i], kernel->sizes[i]);
  unsigned first = grid.x > emulated_last_blocks ? grid.x - emulated_last_blocks : 0;
  emulated_launches++;
  return give(c->hStream, [=]() mutable {
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
      for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
        for (blockIdx.x = first; blockIdx.x < grid.x; blockIdx.x++)
          emulated_block(kernel, arguments.data(), size, shared);
  });
}

// Memory.
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = HUGE, 0; }
int cudaMalloc(void **pointer, size_t size) {
  LOCKED;
  size = (size + 63) / 64 * 64;
  size_t pages = (size + PAGE - 1) / PAGE * PAGE;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = static_cast<char *>(mmap(0, pages + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0));
  mprotect(start + pages, PAGE, PROT_NONE);
  *pointer = start + pages - size;
  if (size < HUGE) memset(*pointer, 0xff, size);
  allocations[uintptr_t(*pointer)] = {size, gpu()};
  return emulated_allocations++, 0;
}
int cudaFree(void *pointer) {
  LOCKED;
  cuCtxSynchronize();
  uintptr_t at = uintptr_t(pointer), start = at / PAGE * PAGE;
  munmap(reinterpret_cast<void *>(start), at - start + allocations.at(at).size + PAGE);
  return allocations.erase(at), 0;
}
// A copy from the host has read its source when it returns, and one to the host is done.
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, CUstream stream) {
  bool to_gpu = kind & 1, from_gpu = kind & 2;
  std::string staged(static_cast<const char *>(from), from_gpu ? 0 : size);
  CUresult status = give(stream, [=] {
    if (to_gpu) emulated_check(to, size);
    if (from_gpu) emulated_check(from, size);
    memmove(to, from_gpu ? from : staged.data(), size);
  });
  return status || to_gpu ? status : cuStreamSynchronize(stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return CUresult(cudaMemcpyAsync((void *)to, (void *)from, size, 3, stream));
}

// TVM links these, and nothing here calls them.
#define UNUSED(name) CUresult name##_stub() asm(#name); CUresult name##_stub() { emulated_fail(#name); }
UNUSED(cuDeviceGetName)
UNUSED(cuGetErrorString)
UNUSED(cuTensorMapEncodeTiled)
}
