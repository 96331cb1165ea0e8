// What the parts of the emulated GPU share: driver.cc, threads.cc and each module's device.h.

#include <cstddef>
#include <cstdint>

extern "C" {
extern struct Index { unsigned x, y, z; } threadIdx, blockIdx;

// What a module has for each kernel, as launch_NAME.
struct Kernel {
  void (*run)(uint64_t *arguments);
  unsigned count;
  unsigned char sizes[256];  // Of its arguments.
  unsigned allowed_shared;   // Dynamic shared memory. 0 until the driver is asked for more.
};

[[noreturn]] void emulated_fail(const char *what);
// Fails unless those bytes are in one allocation, on the GPU that is running.
void emulated_check(const void *pointer, size_t size);
void emulated_block(const Kernel *kernel, uint64_t *arguments, Index threads, unsigned shared);

void __syncthreads();
uint64_t emulated_shuffle(uint64_t value, unsigned bit);
void emulated_copy(unsigned address, const void *source, unsigned size, unsigned read);
void emulated_store(unsigned address, const unsigned *words, unsigned count);
void emulated_commit();
void emulated_wait(unsigned pending);
void emulated_ldmatrix(unsigned *words, unsigned address);
enum Operand { F16, U8, S8 };
void emulated_mma(Operand left, const unsigned *a, const unsigned *b, double *products);
}
