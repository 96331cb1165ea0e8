// What TVM's CUDA source needs in order to compile with g++ and run on the emulated GPU.

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "emulated.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
template <typename T> T rsqrt(T x) { return 1 / std::sqrt(x); }
#define rsqrtf rsqrt<float>
#ifdef FAST_MATH  // What nvcc's --use_fast_math makes of it.
#define powf(x, y) exp2f((y) * log2f(x))
#endif
#define CUDART_INF_F INFINITY
#define CUDART_INF double(INFINITY)
#define CUDART_NAN_F NAN
#define CUDART_NAN double(NAN)

using half = _Float16;
using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
using std::isinf, std::isnan;
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline double __longlong_as_double(int64_t bits) { return std::bit_cast<double>(bits); }
inline half __float2half_rn(float x) { return x; }

struct nv_bfloat16 {
  uint16_t bits;
  nv_bfloat16() = default;
  nv_bfloat16(float x) {
    uint all = std::bit_cast<uint>(x);
    bits = isnan(x) ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint(bits) << 16); }
};
#define __float2bfloat16_rn nv_bfloat16

#define VECTORS(name, T)                                                  \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                      \
  struct alignas(sizeof(T) > 2 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }              \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char)
VECTORS(uchar, uchar)
VECTORS(short, short)
VECTORS(ushort, ushort)
VECTORS(half, half)
VECTORS(int, int)
VECTORS(uint, uint)
VECTORS(longlong, int64_t)
VECTORS(ulonglong, uint64_t)
VECTORS(float, float)
VECTORS(double, double)

template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }

template <class T> T __shfl_xor_sync(unsigned, T value, int bit) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulated_shuffle(bits, bit);
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __activemask() { return ~0u; }

template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return __shfl_xor_sync(mask, value, threadIdx.x % width ^ lane % width);
}

template <class T> T __shfl_down_sync(unsigned mask, T value, int offset, int width = 32) {
  int lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane + offset < width ? lane + offset : lane, width);
}

// Inline PTX becomes a call: its opcode with underscores, and its operands in their order.
inline unsigned __cvta_generic_to_shared(const void *) { return 0; }
inline void cp_async_ca_shared_global(int to, const void *from, int size, int read) {
  emulated_copy(to, from, size, read);
}
#define cp_async_cg_shared_global cp_async_ca_shared_global
#define cp_async_commit_group emulated_commit
#define cp_async_wait_group emulated_wait
template <class... T> void st_shared_b32(int to, T... values) {
  unsigned words[] = {values...};
  emulated_store(to, words, sizeof...(T));
}
#define st_shared_v2_b32 st_shared_b32
#define st_shared_v4_b32 st_shared_b32
inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(uint &a, uint &b, uint &c, uint &d, int from) {
  unsigned words[4];
  emulated_ldmatrix(words, from);
  a = words[0], b = words[1], c = words[2], d = words[3];
}
template <Operand left, class T>
__attribute__((noinline)) void mma(T &d0, T &d1, T &d2, T &d3, uint a0, uint a1, uint a2, uint a3,
                                   uint b0, uint b1, T c0, T c1, T c2, T c3) {
  unsigned a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  double p[4];
  emulated_mma(left, a, b, p);
  d0 = c0 + p[0], d1 = c1 + p[1], d2 = c2 + p[2], d3 = c3 + p[3];
}
#define mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 mma<F16, float>
#define mma_sync_aligned_m16n8k32_row_col_s32_u8_s8_s32 mma<U8, int>
#define mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32 mma<S8, int>

template <class T> T argument(uint64_t *place) {
  if constexpr (std::is_pointer_v<T>) emulated_check(*reinterpret_cast<T *>(place), 0);
  return *reinterpret_cast<T *>(place);
}

template <auto kernel, class... T> constexpr Kernel launcher(void (*)(T...)) {
  auto run = [](uint64_t *places) {
    [&]<size_t... i>(std::index_sequence<i...>) {
      kernel(argument<T>(places + i)...);
    }(std::index_sequence_for<T...>{});
  };
  return {run, sizeof...(T), {sizeof(T)...}};
}
