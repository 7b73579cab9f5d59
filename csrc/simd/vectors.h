// Vectors as wide as the instruction set being compiled for, on the compiler's vector extensions.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE __attribute__((noinline))
#define INLINE_LAMBDA __attribute__((always_inline))

namespace robustops {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;

// The integers as wide as T, which line up with it lane for lane.
template <class T>
using Int = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
template <class T>
using Bits = std::make_unsigned_t<Int<T>>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class To, class From>
ALWAYS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
ALWAYS_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T, int Lanes = kLanes<T>>
ALWAYS_INLINE Vec<T, Lanes> load(const T* from) {
  typedef T Unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned*>(from);
}

// Not memcpy: a store of bytes could alias anything, and loops would reload all their pointers.
template <class V>
ALWAYS_INLINE void store(Element<V>* to, V values) {
  typedef Element<V> Unaligned __attribute__((vector_size(sizeof(V)), aligned(sizeof(*to))));
  *reinterpret_cast<Unaligned*>(to) = values;
}

namespace detail {

template <class T, size_t... Lane>
ALWAYS_INLINE Vec<T> lane_numbers(std::index_sequence<Lane...>) {
  return Vec<T>{T(Lane)...};
}

template <class Pattern, class V, size_t... Lane>
ALWAYS_INLINE V shuffle_lanes(V first, V second, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(first, second, Pattern::source(Lane)...);
#else
  return __builtin_shuffle(first, second, Vec<Int<Element<V>>>{Pattern::source(Lane)...});
#endif
}

// One lane of each neighbouring pair, from the two vectors in turn.
template <int Side, int Lanes>
struct Pair {
  static constexpr int source(int lane) { return lane / 2 * 2 + Side + lane % 2 * Lanes; }
};

template <int Distance>
struct Swap {
  static constexpr int source(int lane) { return lane ^ Distance; }
};

}  // namespace detail

template <class T>
ALWAYS_INLINE Vec<T> lane_numbers() {
  return detail::lane_numbers<T>(std::make_index_sequence<kLanes<T>>{});
}

// Lane i of the result is lane Pattern::source(i) of the two vectors laid end to end.
template <class Pattern, class V>
ALWAYS_INLINE V shuffle(V first, V second) {
  const std::make_index_sequence<kLanes<Element<V>>> lanes;
  return detail::shuffle_lanes<Pattern>(first, second, lanes);
}

// Gives `second` if either is NaN.
template <class V>
ALWAYS_INLINE V max(V first, V second) {
#if defined(__AVX512F__)
  // GCC spends a comparison and a blend on the plain form.
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_maskz_max_ps(0xFFFF, first, second);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(first, second);
#endif
  return first > second ? first : second;
}

// Keeps a product from fusing with the sum that uses it, where two loops must round alike.
template <class V>
ALWAYS_INLINE V rounded(V values) {
#if defined(__AVX2__)
  asm("" : "+v"(values));
#elif defined(__aarch64__)
  asm("" : "+w"(values));
#endif
  return values;
}

// Whether no bit is set.
template <class V>
ALWAYS_INLINE bool is_all_zero(V values) {
  const auto bits = bit_cast<Vec<uint64_t>>(values);
#if defined(__AVX512F__)
  return _mm512_test_epi64_mask(bit_cast<__m512i>(bits), bit_cast<__m512i>(bits)) == 0;
#elif defined(__AVX2__)
  return _mm256_testz_si256(bit_cast<__m256i>(bits), bit_cast<__m256i>(bits));
#else
  return (bits[0] | bits[1]) == 0;
#endif
}

// Combines the lanes that lie a multiple of `Least` apart, and leaves the result in each of them.
template <class V, class Combine, int Distance = kLanes<Element<V>> / 2, int Least = 1>
ALWAYS_INLINE V fold_lanes(V values, Combine combine) {
  if constexpr (Distance < Least) {
    return values;
  } else {
    values = combine(values, shuffle<detail::Swap<Distance>>(values, values));
    return fold_lanes<V, Combine, Distance / 2, Least>(values, combine);
  }
}

template <class V>
ALWAYS_INLINE V sum_lanes(V values) {
  return fold_lanes(values, [](V a, V b) INLINE_LAMBDA { return a + b; });
}

// Leaves the sum of `first` in lane 0 and that of `second` in lane 1, for the price of one sum.
template <class V>
ALWAYS_INLINE V sum_pairs(V first, V second) {
  constexpr int W = kLanes<Element<V>>;
  const V both =
      shuffle<detail::Pair<0, W>>(first, second) + shuffle<detail::Pair<1, W>>(first, second);
  const auto add = [](V a, V b) INLINE_LAMBDA { return a + b; };
  return fold_lanes<V, decltype(add), W / 2, 2>(both, add);
}

template <class V>
ALWAYS_INLINE V max_lanes(V values) {
  return fold_lanes(values, [](V a, V b) INLINE_LAMBDA { return max(a, b); });
}

}  // namespace robustops
