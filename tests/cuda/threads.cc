// Runs one block of a kernel. Each thread is a coroutine, which runs until it waits for the others,
// so a missing barrier gives wrong results. In the shared memory that PTX reaches, it is an error.

#include <cstdlib>
#include <cstring>
#include <vector>

#include "emulated.h"

namespace {
constexpr size_t STACK = 64 << 10;
constexpr unsigned WARP = 32, MOST_THREADS = 1024, SHARED_WORDS = 64 << 10;
struct Barrier {
  unsigned waiting, round;
};
struct Copy {
  unsigned address, size, group;
  unsigned char bytes[16];
};
struct Thread {
  void *stack_pointer;
  bool done;
  uint64_t offered;
  unsigned groups;
  std::vector<Copy> copies;
};
// Times are the numbers of the barriers that the block has passed, from 1.
struct Word {
  unsigned value, written, read;
  bool is_in_flight;
};

Thread threads[MOST_THREADS];
Barrier in_block, in_warp[MOST_THREADS / WARP];
Word shared[SHARED_WORDS];
void *scheduler;
uint64_t *arguments;
const Kernel *kernel;
unsigned current, block_size, shared_size;
bool progress;

extern "C" void switch_stacks(void **from, void *to);
asm("switch_stacks: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

void wait_at(Barrier &barrier, unsigned count) {
  unsigned round = barrier.round;
  progress = true;
  if (++barrier.waiting == count) barrier = {0, round + 1};
  while (barrier.round == round) switch_stacks(&threads[current].stack_pointer, scheduler);
}

void wait_for_warp() { wait_at(in_warp[current / WARP], WARP); }

void thread_main() {
  kernel->run(arguments);
  threads[current].done = progress = true;
  switch_stacks(&threads[current].stack_pointer, scheduler);
}

Word *words_at(unsigned address, unsigned size) {
  if (address % size) emulated_fail("an access to shared memory is not aligned");
  if (address >= shared_size) emulated_fail("an access is past the end of shared memory");
  return shared + address / 4;
}

Word *to_write(unsigned address, unsigned size) {
  Word *words = words_at(address, size);
  for (Word *w = words; w < words + size / 4; w++)
    if (w->is_in_flight || w->read == in_block.round || w->written == in_block.round)
      emulated_fail("shared memory is overwritten with no barrier since its last use");
  return words;
}
}  // namespace

extern "C" {
Index threadIdx, blockIdx;
unsigned emulated_bank_conflicts;

void emulated_block(const Kernel *function, uint64_t *given, Index size, unsigned shared_bytes) {
  static char *stacks = static_cast<char *>(aligned_alloc(4096, MOST_THREADS * STACK));
  kernel = function, arguments = given, shared_size = shared_bytes;
  block_size = size.x * size.y * size.z, in_block = {0, 1};
  memset(shared, 0, shared_bytes / 4 * sizeof(Word));
  for (unsigned i = 0; i < block_size; i++) {
    // Six registers and a return address. The offset spreads the stacks over the cache.
    void **top = reinterpret_cast<void **>(stacks + (i + 1) * STACK - i % 64 * 64) - 8;
    top[6] = reinterpret_cast<void *>(thread_main);
    threads[i].stack_pointer = top, threads[i].done = false;
  }
  for (bool running = true; running;) {
    running = progress = false;
    for (current = 0; current < block_size; current++) {
      if (threads[current].done) continue;
      threadIdx = {current % size.x, current / size.x % size.y, current / size.x / size.y};
      switch_stacks(&scheduler, threads[current].stack_pointer);
      running |= !threads[current].done;
      if (threads[current].done && !threads[current].copies.empty())
        emulated_fail("a thread ends with copies in flight");
    }
    if (running && !progress) emulated_fail("some threads wait for others that never come");
  }
}

void __syncthreads() { wait_at(in_block, block_size); }

// Each thread gets the value of the thread whose number is its own, xor `bit`.
uint64_t emulated_shuffle(uint64_t value, unsigned bit) {
  if (bit >= WARP) emulated_fail("a shuffle leaves its warp");
  threads[current].offered = value;
  wait_for_warp();
  value = threads[current ^ bit].offered;
  wait_for_warp();
  return value;
}

// A copy arrives as late as it may: when its thread waits for its group.
void emulated_copy(unsigned address, const void *source, unsigned size, unsigned read) {
  Copy copy{address, size, threads[current].groups, {}};
  if (read) {
    if (uintptr_t(source) % size) emulated_fail("the source of a copy is not aligned");
    emulated_check(source, read);
    memcpy(copy.bytes, source, read);
  }
  Word *words = to_write(address, size);
  for (unsigned i = 0; i < size / 4; i++) words[i].is_in_flight = true;
  threads[current].copies.push_back(copy);
}

void emulated_store(unsigned address, const unsigned *values, unsigned count) {
  Word *words = to_write(address, 4 * count);
  for (unsigned i = 0; i < count; i++) words[i] = {values[i], in_block.round};
}

void emulated_commit() { threads[current].groups++; }

void emulated_wait(unsigned pending) {
  std::erase_if(threads[current].copies, [&](const Copy &copy) {
    if (copy.group + pending >= threads[current].groups) return false;
    for (unsigned i = 0; i < copy.size / 4; i++) {
      Word &word = shared[copy.address / 4 + i] = {0, in_block.round};
      memcpy(&word.value, copy.bytes + 4 * i, 4);
    }
    return true;
  });
}

void emulated_ldmatrix(unsigned *values, unsigned address) {
  threads[current].offered = address;
  wait_for_warp();
  Thread *warp = threads + current / WARP * WARP;
  unsigned lane = current % WARP;
  for (unsigned i = lane / 8 * 8; i < lane; i++)
    emulated_bank_conflicts += (warp[i].offered ^ address) % 128 == 0;
  for (unsigned matrix = 0; matrix < 4; matrix++) {
    Word &word = words_at(warp[8 * matrix + lane / 4].offered, 16)[lane % 4];
    if (word.is_in_flight || !word.written || word.written == in_block.round)
      emulated_fail("shared memory is read before a barrier has followed its arrival");
    word.read = in_block.round, values[matrix] = word.value;
  }
  wait_for_warp();
}

// Where each thread's elements lie is from CUTLASS's `MMA_Traits` for m16n8k16 and m16n8k32, as
// places in column-major matrices: 16 by K, 8 by K and 16 by 8.
void emulated_mma(Operand left, const unsigned *a, const unsigned *b, double *products) {
  static float matrices[MOST_THREADS / WARP][2][(16 + 8) * 32];
  float *A = matrices[current / WARP][in_warp[current / WARP].round % 2], *B = A + 16 * 32;
  unsigned n = left == F16 ? 2 : 4, t0 = current % 4, t1 = current % WARP / 4;
  auto element = [](Operand kind, const unsigned *words, unsigned i) -> float {
    if (kind == F16) return reinterpret_cast<const _Float16 *>(words)[i];
    if (kind == U8) return reinterpret_cast<const uint8_t *>(words)[i];
    return reinterpret_cast<const int8_t *>(words)[i];
  };
  for (unsigned v = 0; v < 4 * n; v++)
    A[t0 * 16 * n + t1 + v % n * 16 + v / n % 2 * 8 + v / n / 2 * 64 * n] = element(left, a, v);
  for (unsigned v = 0; v < 2 * n; v++)
    B[t0 * 8 * n + t1 + v % n * 8 + v / n * 32 * n] = element(left == F16 ? F16 : S8, b, v);
  wait_for_warp();
  for (unsigned v = 0; v < 4; v++) {
    unsigned place = t0 * 32 + t1 + v % 2 * 16 + v / 2 * 8;
    double sum = 0;
    for (unsigned k = 0; k < 8 * n; k++) sum += A[16 * k + place % 16] * B[8 * k + place / 16];
    products[v] = sum;
  }
}
}
