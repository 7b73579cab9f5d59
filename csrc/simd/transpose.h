// Turns dense rows of a few classes into one array per class, and back, within registers.
#pragma once

#include <array>

#include "simd/vectors.h"

namespace robustops {
namespace detail {

constexpr int power_of_two_at_least(int size) {
  return size <= 1 ? 1 : 2 * power_of_two_at_least((size + 1) / 2);
}

// Respaces the rows in a vector from `From` lanes each to `To` lanes each.
template <int From, int To, int Lanes>
struct Respace {
  static constexpr int source(int lane) { return (lane / To * From + lane % To) % Lanes; }
};

template <int Half>
struct Unzip {
  static constexpr int source(int lane) { return 2 * lane + Half; }
};

template <int Half, int Lanes>
struct Zip {
  static constexpr int source(int lane) { return Half * Lanes / 2 + lane / 2 + lane % 2 * Lanes; }
};

// Rows are padded to a power of two, P. Then log2(P) rounds of unzipping separate the classes.
// Both directions handle whole vectors of rows, and touch up to one vector beyond them.
template <class T, int Classes>
struct Transposer {
  static constexpr int W = kLanes<T>;
  static constexpr int P = power_of_two_at_least(Classes);
  static constexpr int kStep = W / P * Classes;

  static void to_classes(const T* dense, int rows, T* by_class, int64_t pitch) {
    for (int row = 0; row < rows; row += W, dense += W * Classes) {
      Vec<T> now[P], next[P];
#pragma GCC unroll 16
      for (int j = 0; j < P; ++j) {
        const Vec<T> packed = load(dense + j * kStep);
        now[j] = P == W ? packed : shuffle<Respace<Classes, P, W>>(packed, packed);
      }
#pragma GCC unroll 4
      for (int round = 1; round < P; round *= 2) {
#pragma GCC unroll 8
        for (int j = 0; j < P / 2; ++j) {
          next[j] = shuffle<Unzip<0>>(now[2 * j], now[2 * j + 1]);
          next[j + P / 2] = shuffle<Unzip<1>>(now[2 * j], now[2 * j + 1]);
        }
#pragma GCC unroll 16
        for (int j = 0; j < P; ++j) now[j] = next[j];
      }
#pragma GCC unroll 16
      for (int k = 0; k < Classes; ++k) store(by_class + k * pitch + row, now[k]);
    }
  }

  static void to_rows(const T* by_class, int rows, T* dense, int64_t pitch) {
    for (int row = 0; row < rows; row += W, dense += W * Classes) {
      Vec<T> now[P], next[P];
#pragma GCC unroll 16
      for (int k = 0; k < P; ++k) now[k] = load(by_class + k % Classes * pitch + row);
#pragma GCC unroll 4
      for (int round = 1; round < P; round *= 2) {
#pragma GCC unroll 8
        for (int j = 0; j < P / 2; ++j) {
          next[2 * j] = shuffle<Zip<0, W>>(now[j], now[j + P / 2]);
          next[2 * j + 1] = shuffle<Zip<1, W>>(now[j], now[j + P / 2]);
        }
#pragma GCC unroll 16
        for (int j = 0; j < P; ++j) now[j] = next[j];
      }
      // Each store overwrites the unused lanes of the one before it.
#pragma GCC unroll 16
      for (int j = 0; j < P; ++j) {
        store(dense + j * kStep, P == W ? now[j] : shuffle<Respace<P, Classes, W>>(now[j], now[j]));
      }
    }
  }
};

}  // namespace detail

template <class T>
struct Transposition {
  void (*to_classes)(const T* dense, int rows, T* by_class, int64_t pitch);
  void (*to_rows)(const T* by_class, int rows, T* dense, int64_t pitch);
};

namespace detail {

template <class T, size_t... Index>
constexpr std::array<Transposition<T>, kLanes<T>> transpositions(std::index_sequence<Index...>) {
  return {{{Transposer<T, Index + 1>::to_classes, Transposer<T, Index + 1>::to_rows}...}};
}

}  // namespace detail

// Lane i of the result combines the lanes of the i-th vector at `vectors`.
template <class T, class Combine, int Count = kLanes<T>>
ALWAYS_INLINE Vec<T> fold_each(const T* vectors, Combine combine) {
  if constexpr (Count == 1) {
    return load(vectors);
  } else {
    const Vec<T> low = fold_each<T, Combine, Count / 2>(vectors, combine);
    const Vec<T> high = fold_each<T, Combine, Count / 2>(vectors + Count / 2 * kLanes<T>, combine);
    return combine(shuffle<detail::Unzip<0>>(low, high), shuffle<detail::Unzip<1>>(low, high));
  }
}

// As one lane of `fold_each`, and in its order, so that a row's sum does not depend on its band.
template <class V, class Combine, int Distance = 1>
ALWAYS_INLINE Element<V> fold_one(V values, Combine combine) {
  if constexpr (Distance == kLanes<Element<V>>) {
    return values[0];
  } else {
    values = combine(values, shuffle<detail::Swap<Distance>>(values, values));
    return fold_one<V, Combine, 2 * Distance>(values, combine);
  }
}

// For 1 <= classes <= kLanes<T>.
template <class T>
const Transposition<T>& transposition(int64_t classes) {
  static constexpr auto all = detail::transpositions<T>(std::make_index_sequence<kLanes<T>>{});
  return all[classes - 1];
}

}  // namespace robustops
