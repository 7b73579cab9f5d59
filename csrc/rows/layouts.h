// The two ways to lay a block of rows x classes onto vectors.
//
// Blocks are staged in the first-level cache, in the type being computed in, so that the arithmetic
// is written once for every stored type and stride. It sees a block as lines, each a sequence of
// vectors: a line is one row in AlongClasses, and a vector's width of rows in AcrossRows.
#pragma once

#include "simd/transpose.h"
#include "tensor/operands.h"
#include "tensor/parallel.h"

namespace robustops {

// The largest block. A pass that keeps more blocks in the first-level cache takes smaller ones.
constexpr int kBlockElements = 4096;

template <class T>
struct alignas(64) Scratch {
  // Beyond the one vector that a transposition needs, so that blocks do not lie 4 KiB apart.
  T values[kBlockElements + 13 * kLanes<T>];
};

struct BlockSize {
  int rows, classes, pitch;
};

// The part of a matrix that one block covers.
struct Region {
  int64_t first_row;
  int slot;  // The first row's place in its tile.
  int rows;
  int64_t first_class;
  int classes;
  int pitch;
};

template <class T>
struct Block {
  T* data;
  int64_t pitch;
};

// Where the block after `region` starts: further along its rows, or else in the rows after them.
inline int64_t start_of_next(const Matrix& matrix, const Region& region, int64_t classes) {
  const int64_t next_class = region.first_class + region.classes;
  return next_class < classes ? matrix.offset_of(region.first_row, next_class)
                              : matrix.offset_of(region.first_row + region.rows, 0);
}

// The block where it lies, or no data if it is not of this type or cannot be used from there.
template <class Stored, class Layout>
ALWAYS_INLINE Block<Stored> in_place(const Matrix& matrix, const Region& region, int overhang) {
  const int64_t pitch = Layout::direct_pitch(matrix, region);
  if (matrix.dtype != kTypeCode<Stored> || !pitch ||
      !matrix.is_one_run(region.first_row, region.rows)) {
    return {};
  }
  const int64_t start = matrix.offset_of(region.first_row, region.first_class);
  const int64_t last =
      (region.rows - 1) * matrix.row_stride + (region.classes - 1) * matrix.class_stride;
  if (start + last + overhang >= matrix.extent) return {};
  return {static_cast<Stored*>(matrix.data) + start, pitch};
}

template <class T>
struct AlongClasses {
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;
  static constexpr int kLineRows = 1;

  static BlockSize block_size(int64_t classes, int elements) {
    const int64_t even_share = divide_up(classes, divide_up(classes, kBlockElements));
    const int pitch = int(round_up(even_share, W));
    return {std::clamp(elements / pitch, 1, kTileRows), pitch, pitch};
  }

  static ALWAYS_INLINE int64_t offset(int line, int k, int64_t pitch) { return line * pitch + k; }

  template <class U>
  static ALWAYS_INLINE Vec<U> of_rows(const U* values) {
    return splat(*values);
  }
  static ALWAYS_INLINE void set_rows(T* values, V result) { *values = result[0]; }
  static ALWAYS_INLINE V of_classes(const T* values) { return load(values); }
  static ALWAYS_INLINE V line_sum(V values) { return sum_lanes(values); }
  static ALWAYS_INLINE std::pair<V, V> line_sums(V first, V second) {
    const V both = sum_pairs(first, second);
    return {both, splat(both[1])};
  }

  static Lookahead ahead_from(const Matrix& matrix, int64_t start, const Region&) {
    return matrix.ahead_from(start, matrix.row_stride, matrix.class_stride);
  }

  // Takes a vector per line, at offset(line, 0, W), and leaves each row's result at `values + row`.
  // Folding many lines at once takes a third of the shuffles, and none waits for another.
  template <class Combine>
  static ALWAYS_INLINE void fold_lines(T* values, int rows, Combine combine) {
    int row = 0;
    for (; rows - row > W / 4; row += W) store(values + row, fold_each(values + row * W, combine));
    for (; row < rows; ++row) values[row] = fold_one(load(values + row * W), combine);
  }

  // Calls step(k, keep), where keep(values, neutral) blanks the lanes past the last class.
  template <class Step>
  static ALWAYS_INLINE void for_each_step(int classes, Step step) {
    int k = 0;
#pragma GCC unroll 2
    for (; k + W <= classes; k += W) step(k, [](V values, V) INLINE_LAMBDA { return values; });
    if (k == classes) return;
    step(k, [&](V values, V neutral)
                INLINE_LAMBDA { return lane_numbers<Int<T>>() < classes - k ? values : neutral; });
  }

  // Replaces the target's value v by change(v). Returns v, or `otherwise` if it is in another
  // block.
  template <class Change>
  static ALWAYS_INLINE V change_target(const Region& region, T* block, int line,
                                       const Int<T>* label, V otherwise, Change change) {
    const int64_t k = *label - region.first_class;
    if (k < 0 || k >= region.classes) return otherwise;
    T* target = block + line * region.pitch + k;
    const V before = splat(*target);
    *target = change(before)[0];
    return before;
  }

  // Writes value(k) along a line, but `at_target` at the target, and zeros in an ignored row.
  template <class Stored, class Value>
  static ALWAYS_INLINE void write_line(const Region& region, Block<Stored> to, int line,
                                       const Int<T>* label, const T* at_target, Value value) {
    Stored* const row = to.data + line * to.pitch;
    const int classes = region.classes;
    if (*label < 0) return void(std::memset(row, 0, classes * sizeof(Stored)));
    int k = 0;
#pragma GCC unroll 2
    for (; k + W <= classes; k += W) store_as(row + k, value(k));
    if (k < classes) store_first(row + k, value(k), classes - k);
    const int64_t target = *label - region.first_class;
    if (at_target && target >= 0 && target < classes)
      store_first(row + target, splat(*at_target), 1);
  }

  // How far the last vector of a line reaches past its classes.
  static int overhang(const Region& region) { return -region.classes & (W - 1); }

  // The pitch of a block that can be used where it lies, or 0.
  static int64_t direct_pitch(const Matrix& matrix, const Region&) {
    return matrix.class_stride == 1 ? matrix.row_stride : 0;
  }

  NEVER_INLINE static void read(const Matrix& matrix, Region region, T* scratch, T* /* spare */) {
    const int64_t start = region.first_class * matrix.class_stride;
    matrix.for_each_run(region.first_row, region.rows, [&](auto* run, int done, int rows) {
      for (int i = 0; i < rows; ++i) {
        read_run(run + start + i * matrix.row_stride, matrix.class_stride, region.classes,
                 scratch + (done + i) * region.pitch);
      }
    });
  }

  NEVER_INLINE static void write(const Matrix& matrix, Region region, const T* scratch,
                                 T* /* spare */) {
    const int64_t start = region.first_class * matrix.class_stride;
    matrix.for_each_run(region.first_row, region.rows, [&](auto* run, int done, int rows) {
      for (int i = 0; i < rows; ++i) {
        write_run(run + start + i * matrix.row_stride, matrix.class_stride, region.classes,
                  scratch + (done + i) * region.pitch);
      }
    });
  }
};

template <class T>
struct AcrossRows {
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;
  static constexpr int kLineRows = W;

  // Few classes would leave most lanes of a row idle, and channel-first images have dense columns.
  static bool suits(const Matrix& matrix, const Shape& shape) {
    return shape.classes <= W || (matrix.row_stride == 1 && matrix.class_stride != 1);
  }

  static BlockSize block_size(int64_t classes, int /* elements */) {
    // Long runs of rows suit the prefetcher where the classes lie far apart.
    const int rows = classes > 8 && classes <= 32 ? 128 : kTileRows;
    return {rows, kBlockElements / rows, rows};
  }

  static ALWAYS_INLINE int64_t offset(int line, int k, int64_t pitch) { return k * pitch + line; }

  template <class U>
  static ALWAYS_INLINE Vec<U> of_rows(const U* values) {
    return load(values);
  }
  static ALWAYS_INLINE void set_rows(T* values, V result) { store(values, result); }
  static ALWAYS_INLINE V of_classes(const T* values) { return splat(*values); }
  static ALWAYS_INLINE V line_sum(V values) { return values; }
  static ALWAYS_INLINE std::pair<V, V> line_sums(V first, V second) { return {first, second}; }
  template <class Combine>
  static ALWAYS_INLINE void fold_lines(T*, int, Combine) {}

  template <class Step>
  static ALWAYS_INLINE void for_each_step(int classes, Step step) {
    for (int k = 0; k < classes; ++k) step(k, [](V values, V) INLINE_LAMBDA { return values; });
  }

  template <class Change>
  static ALWAYS_INLINE V change_target(const Region& region, T* block, int line,
                                       const Int<T>* label, V otherwise, Change change) {
    auto distance = load(label) - Int<T>(region.first_class);
    for (int k = 0; k < region.classes; ++k, distance -= 1) {
      T* values = block + k * region.pitch + line;
      const V before = load(values);
      otherwise = distance == 0 ? before : otherwise;
      store(values, distance == 0 ? change(before) : before);
    }
    return otherwise;
  }

  template <class Stored, class Value>
  static ALWAYS_INLINE void write_line(const Region& region, Block<Stored> to, int line,
                                       const Int<T>* label, const T* at_target, Value value) {
    const auto is_ignored = load(label) < 0;
    const V replacement = at_target ? load(at_target) : V{};
    auto distance = at_target ? load(label) - Int<T>(region.first_class) : splat(Int<T>(-1));
    for (int k = 0, classes = region.classes; k < classes; ++k, distance -= 1) {
      const V result = distance == 0 ? replacement : value(k);
      store_as(to.data + k * to.pitch + line, is_ignored ? V{} : result);
    }
  }

  static int overhang(const Region&) { return 0; }

  static int64_t direct_pitch(const Matrix& matrix, const Region& region) {
    return matrix.row_stride == 1 && region.rows % W == 0 ? matrix.class_stride : 0;
  }

  static bool is_transposable(const Matrix& matrix, const Region& region) {
    return matrix.class_stride == 1 && matrix.row_stride == region.classes && region.classes <= W;
  }

  static Lookahead ahead_from(const Matrix& matrix, int64_t start, const Region& region) {
    const int64_t class_step = is_transposable(matrix, region) ? W : matrix.class_stride;
    return matrix.ahead_from(start, matrix.row_stride, class_step);
  }

  NEVER_INLINE static void read(const Matrix& matrix, Region region, T* scratch, T* spare) {
    const int64_t start = region.first_class * matrix.class_stride;
    const bool transpose = is_transposable(matrix, region);
    const T* dense = spare;
    matrix.for_each_run(region.first_row, region.rows, [&](auto* run, int done, int rows) {
      if (!transpose) {
        for (int k = 0; k < region.classes; ++k) {
          read_run(run + start + k * matrix.class_stride, matrix.row_stride, rows,
                   scratch + k * region.pitch + done);
        }
        return;
      }
      if constexpr (std::is_same_v<decltype(run), T*>) {
        // Transpose from where it lies, if all that this touches is inside the tensor.
        const int64_t end =
            run - static_cast<T*>(matrix.data) + start + round_up(rows, W) * region.classes + W;
        if (rows == region.rows && end <= matrix.extent) {
          dense = run + start;
          return;
        }
      }
      read_run(run + start, 1, rows * region.classes, spare + done * region.classes);
    });
    if (transpose) {
      transposition<T>(region.classes).to_classes(dense, region.rows, scratch, region.pitch);
    }
  }

  NEVER_INLINE static void write(const Matrix& matrix, Region region, const T* scratch, T* spare) {
    const int64_t start = region.first_class * matrix.class_stride;
    const bool transpose = is_transposable(matrix, region);
    if (transpose) {
      transposition<T>(region.classes).to_rows(scratch, region.rows, spare, region.pitch);
    }
    matrix.for_each_run(region.first_row, region.rows, [&](auto* run, int done, int rows) {
      if (transpose) {
        return write_run(run + start, 1, rows * region.classes, spare + done * region.classes);
      }
      for (int k = 0; k < region.classes; ++k) {
        write_run(run + start + k * matrix.class_stride, matrix.row_stride, rows,
                  scratch + k * region.pitch + done);
      }
    });
  }
};

}  // namespace robustops
