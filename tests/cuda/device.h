// What TVM's CUDA source needs in order to compile with g++ and run on driver.cc.

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
template <typename T> T rsqrt(T x) { return 1 / std::sqrt(x); }
#define rsqrtf rsqrt<float>
#define CUDART_INF_F INFINITY
#define CUDART_INF double(INFINITY)
#define CUDART_NAN_F NAN
#define CUDART_NAN double(NAN)

using half = _Float16;
using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;
using std::isinf, std::isnan;
inline double __longlong_as_double(int64_t bits) { return std::bit_cast<double>(bits); }
inline half __float2half_rn(float x) { return x; }

#define VECTORS(name, T)                                                  \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                      \
  struct alignas(sizeof(T) > 2 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }              \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char)
VECTORS(uchar, uchar)
VECTORS(half, half)
VECTORS(int, int)
VECTORS(uint, uint)
VECTORS(float, float)
VECTORS(double, double)

template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T min(T a, T b) { return a < b ? a : b; }

extern "C" {
extern struct Index { unsigned x, y, z; } threadIdx, blockIdx;
void __syncthreads();
uint64_t emulated_shuffle(uint64_t value, unsigned bit);
void emulated_check(const void *pointer);
}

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

template <class T> T argument(void *place) {
  if constexpr (std::is_pointer_v<T>) emulated_check(*static_cast<T *>(place));
  return *static_cast<T *>(place);
}

template <class... T> void launch(void (*kernel)(T...), void **places) {
  [&]<size_t... i>(std::index_sequence<i...>) {
    kernel(argument<T>(places[i])...);
  }(std::index_sequence_for<T...>{});
}
