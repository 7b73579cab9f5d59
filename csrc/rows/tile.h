// A tile of rows: its labels, its division into blocks, and the loops that move blocks about.
#pragma once

#include "rows/layouts.h"
#include "rows/rows.h"

namespace robustops {

template <class T, class Layout>
class Tile {
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;

 public:
  Tile(const Rows& rows, int block_elements)
      : rows_(rows), size_(Layout::block_size(rows.shape.classes, block_elements)) {}

  // Negative for an ignored row.
  const Int<T>* marks() const { return label_; }

  NEVER_INLINE void begin_tile(int64_t first_row, int count) {
    first_row_ = first_row;
    count_ = count;
    if (rows_.labels) {
      read_labels(rows_.labels, first_row, count, rows_.shape.classes, rows_.ignore_index,
                  &label_[0]);
    } else {
      // Counted, and equal to no class.
      std::fill_n(&label_[0], count, Int<T>(rows_.shape.classes));
      pad_with_ignored(&label_[0], count);
    }
    has_ignored_ = count_ignored(0, count) > 0;
  }

 protected:
  // Calls visit(the band's place in this tile) with each band as a tile of its own.
  template <class Visit>
  ALWAYS_INLINE void for_each_band_alone(Visit visit) {
    if (count_ <= size_.rows) return visit(0);
    const PerRow<Int<T>> labels = label_;
    const int64_t first_row = first_row_;
    const int count = count_;
    const bool has_ignored = has_ignored_;
    for (int slot = 0; slot < count; slot += size_.rows) {
      first_row_ = first_row + slot;
      count_ = std::min(size_.rows, count - slot);
      std::copy_n(&labels[slot], count_, &label_[0]);
      pad_with_ignored(&label_[0], count_);
      has_ignored_ = has_ignored && count_ignored(0, count_) > 0;
      visit(slot);
    }
    label_ = labels, first_row_ = first_row, count_ = count, has_ignored_ = has_ignored;
  }

  bool rows_are_one_block() const { return rows_.shape.classes <= size_.classes; }

  template <class Visit>
  ALWAYS_INLINE void for_each_vector(Visit visit) const {
    for (int i = 0, count = count_; i < count; i += W) visit(i);
  }

  int count_ignored(int slot, int rows) const {
    int ignored = 0;
    for (int i = slot; i < slot + rows; ++i) ignored += label_[i] < 0;
    return ignored;
  }

  // A band is the rows of one block, with all their classes.
  template <class Visit>
  void for_each_band(Visit visit) {
    for (int slot = 0; slot < count_; slot += size_.rows) {
      const int rows = std::min(size_.rows, count_ - slot);
      visit(Region{first_row_ + slot, slot, rows, 0, 0, size_.pitch},
            has_ignored_ ? count_ignored(slot, rows) : 0);
    }
  }

  template <class Visit>
  void for_each_counted_band(Visit visit) {
    for_each_band([&](Region band, int ignored) {
      if (ignored < band.rows) visit(band);
    });
  }

  template <class Visit>
  void for_each_block(Region region, Visit visit) {
    const int64_t classes = rows_.shape.classes;
    for (; region.first_class < classes; region.first_class += size_.classes) {
      region.classes = int(std::min<int64_t>(size_.classes, classes - region.first_class));
      visit(region);
    }
  }

  // Calls visit(the line's place in the block, its place in the tile).
  template <class Visit>
  static ALWAYS_INLINE void for_each_line(const Region& region, Visit visit) {
    for (int i = 0; i < region.rows; i += Layout::kLineRows) visit(i, region.slot + i);
  }

  template <class Stored>
  static ALWAYS_INLINE V at(Block<Stored> block, int i, int k) {
    return load_as<T>(block.data + Layout::offset(i, k, block.pitch));
  }

  template <class Stored>
  static ALWAYS_INLINE auto values_of(Block<Stored> block) {
    return [=](int i, int k) INLINE_LAMBDA { return at(block, i, k); };
  }

  template <class Value>
  static ALWAYS_INLINE void fill_line(const Region& region, int i, Scratch<T>& to, Value value) {
    Layout::for_each_step(region.classes, [&](int k, auto) INLINE_LAMBDA {
      store(to.values + Layout::offset(i, k, region.pitch), value(k));
    });
  }

  template <class Value>
  static ALWAYS_INLINE Block<T> fill(const Region& region, Scratch<T>& to, Value value) {
    for_each_line(region, [&](int i, int) INLINE_LAMBDA {
      fill_line(region, i, to, [&](int k) INLINE_LAMBDA { return value(i, k); });
    });
    return {to.values, region.pitch};
  }

  template <class Value>
  static ALWAYS_INLINE V line_sum(const Region& region, Value value) {
    V sum{};
    Layout::for_each_step(region.classes,
                          [&](int k, auto keep) INLINE_LAMBDA { sum += keep(value(k), V{}); });
    return Layout::line_sum(sum);
  }

  // Adds to per-row sums that start at 0 with a row's first block.
  static ALWAYS_INLINE void accumulate(const Region& region, T* sums, V addend) {
    Layout::set_rows(sums, region.first_class == 0 ? addend : Layout::of_rows(sums) + addend);
  }

  // Replaces each row's value v at its target by change(the row's place in the tile, v).
  template <class Change>
  ALWAYS_INLINE void change_targets(const Region& region, Scratch<T>& block, Change change) const {
    if (!rows_.labels) return;
    for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
      Layout::change_target(region, block.values, i, &label_[row], V{},
                            [&](V before) INLINE_LAMBDA { return change(row, before); });
    });
  }

  // A function of (line, k) that gives a class vector's values.
  static ALWAYS_INLINE auto by_class(const ClassVector<T>& values, const Region& region) {
    return [first = values.data() + region.first_class](int, int k)
               INLINE_LAMBDA { return Layout::of_classes(first + k); };
  }

  void look_up(const ClassVector<T>& by_class, T* to) const {
    for (int i = 0; i < count_; ++i) to[i] = by_class.data()[std::max<Int<T>>(label_[i], 0)];
  }

  Lookahead next_block(const Matrix& matrix, const Region& region) const {
    // An absent matrix gets an address that is mapped: a miss in the page tables is slow.
    if (!matrix) return {reinterpret_cast<uintptr_t>(this), 0, 0};
    return Layout::ahead_from(matrix, start_of_next(matrix, region, rows_.shape.classes), region);
  }

  // With few classes the ids weigh as much as the logits. A step covers a vector of rows.
  auto next_ids() const {
    const int64_t next = first_row_ + count_;
    const Array& groups = rows_.grouping.has_long_runs() ? rows_.labels : rows_.grouping.ids;
    return [labels = rows_.labels.ahead_from(next, 1, W / 2),
            groups = groups.ahead_from(next, 1, W / 2)](int i) {
      labels.touch(i, 0), labels.touch(i, 1), groups.touch(i, 0), groups.touch(i, 1);
    };
  }

  Block<T> read(const Matrix& matrix, const Region& region, Scratch<T>& to) {
    const Block<T> block = in_place<T, Layout>(matrix, region, Layout::overhang(region));
    if (block.data) return block;
    Layout::read(matrix, region, to.values, spare_.values);
    return {to.values, region.pitch};
  }

  // Writes line(its place in the block, its place in the tile)(k), straight to the matrix if it
  // can.
  template <class Line>
  ALWAYS_INLINE void write_block(const Matrix& matrix, const Region& region, const T* at_target,
                                 Line line) {
    const auto write_to = [&](auto destination) INLINE_LAMBDA {
      for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
        Layout::write_line(region, destination, i, &label_[row],
                           at_target ? at_target + row : nullptr, line(i, row));
      });
    };
#if defined(__AVX512F__)
    // Rounding by hand is faster in a pass of its own.
    if constexpr (std::is_same_v<T, float>) {
      const auto halves = in_place<NativeBFloat16, Layout>(matrix, region, 0);
      if (halves.data && has_native_bfloat16()) return write_to(halves);
    }
#endif
    const Block<T> direct = in_place<T, Layout>(matrix, region, 0);
    write_to(direct.data ? direct : Block<T>{output_.values, region.pitch});
    if (!direct.data) Layout::write(matrix, region, output_.values, spare_.values);
  }

  // A band of ignored rows is never read.
  template <class Prepare, class Write>
  void write_blocks(const Matrix& matrix, Prepare prepare, Write write) {
    for_each_band([&](Region band, int ignored) {
      if (ignored < band.rows) prepare(band);
      for_each_block(band, [&](Region region) {
        if (ignored < band.rows) return write(region);
        fill(region, output_, [](int, int) INLINE_LAMBDA { return V{}; });
        Layout::write(matrix, region, output_.values, spare_.values);
      });
    });
  }

  const Rows& rows_;
  const BlockSize size_;
  int64_t first_row_ = 0;
  int count_ = 0;
  bool has_ignored_ = false;
  PerRow<Int<T>> label_;
  // A block on its way out, and room for a transposition. Both are free between reads and writes.
  Scratch<T> output_, spare_;
};

}  // namespace robustops
