// Reads targets and group ids, and refuses any that is out of range before it is used as an index.
#pragma once

#include <string>

#include "tensor/operands.h"
#include "tensor/parallel.h"

namespace robustops {

// Marks a row that is ignored, or that pads a tile to whole vectors.
constexpr int kIgnored = -1;

[[noreturn]] inline void refuse_id(const char* name, int64_t id, int64_t limit) {
  throw std::out_of_range(std::string(name) + " holds " + std::to_string(id) +
                          ", outside the valid range [0, " + std::to_string(limit - 1) + "]");
}

template <class I>
ALWAYS_INLINE void pad_with_ignored(I* ids, int rows) {
  std::fill(ids + rows, ids + round_up(rows, kLanes<I>), I(kIgnored));
}

// Copies `rows` ids, with kIgnored in place of those that is_ignored(row, id) picks.
template <class I, class Stored, class IsIgnored>
ALWAYS_INLINE void copy_ids(const char* name, const Stored* __restrict from, int rows,
                            int64_t limit, IsIgnored is_ignored, I* __restrict to) {
  // A negative id is the largest of all when unsigned.
  uint64_t largest = 0;
  for (int i = 0; i < rows; ++i) {
    const int64_t id = from[i];
    const int64_t blank = -int64_t(is_ignored(i, id));
    largest = std::max(largest, uint64_t(id & ~blank));
    to[i] = I(id | blank);
  }
  if (largest >= uint64_t(limit)) refuse_id(name, int64_t(largest), limit);
  pad_with_ignored(to, rows);
}

template <class I>
void read_labels(const Array& target, int64_t first, int rows, int64_t classes,
                 int64_t ignore_index, I* labels) {
  with_integer_type(target.dtype, [&](auto stored) {
    const auto* from = static_cast<const decltype(stored)*>(target.data) + first;
    copy_ids(
        "target", from, rows, classes, [=](int, int64_t id) { return id == ignore_index; }, labels);
  });
}

// The group of each row. Without ids, every row is in group 0.
struct Grouping {
  Array ids;
  int64_t groups;
  int64_t rows_per_id;

  // Whether so many neighbouring rows share a group that they are better handled together.
  bool has_long_runs() const { return !ids || rows_per_id >= 16; }

  // Calls visit(the id, unchecked; the run's first row in the tile; its end).
  template <class Visit>
  ALWAYS_INLINE void for_each_run(int64_t first, int rows, Visit visit) const {
    if (!ids) return visit(int64_t(0), 0, rows);
    with_integer_type(ids.dtype, [&](auto stored) INLINE_LAMBDA {
      const auto* id = static_cast<const decltype(stored)*>(ids.data) + first / rows_per_id;
      for (int64_t begin = 0, end = rows_per_id - first % rows_per_id; begin < rows; ++id) {
        visit(int64_t(*id), int(begin), int(std::min<int64_t>(end, rows)));
        begin = std::exchange(end, end + rows_per_id);
      }
    });
  }

  bool contains(int64_t id) const { return uint64_t(id) < uint64_t(groups); }

  // A row is ignored where `marks` is negative, and its id is then not checked.
  template <class I>
  void read(int64_t first, int rows, const I* marks, I* to) const {
    const auto is_ignored = [=](int i, int64_t) { return marks[i] < 0; };
    if (rows_per_id == 1) {
      return with_integer_type(ids.dtype, [&](auto stored) {
        const auto* from = static_cast<const decltype(stored)*>(ids.data) + first;
        copy_ids("group", from, rows, groups, is_ignored, to);
      });
    }
    // A stray id becomes `groups`, and is looked up again only if a row that counts has it.
    fill_runs(first, rows, marks, I(kIgnored), to,
              [&](int64_t id) INLINE_LAMBDA { return I(contains(id) ? id : groups); });
    pad_with_ignored(to, rows);
    Vec<I> strays{};
    for (int i = 0; i < rows; i += kLanes<I>) strays |= load(to + i) == I(groups);
    if (is_all_zero(strays)) return;
    for_each_run(first, rows, [&](int64_t id, int begin, int end) {
      if (std::count(to + begin, to + end, I(groups))) refuse_id("group", id, groups);
    });
  }

  // Gives each row value_of(its id), or `blank` if it is ignored, in whole vectors.
  template <class I, class T, class ValueOf>
  ALWAYS_INLINE void fill_runs(int64_t first, int rows, const I* marks, T blank, T* to,
                               ValueOf value_of) const {
    // Each store may reach into the next run, which then overwrites it.
    T values[kTileRows + kLanes<T>];
    for_each_run(first, rows, [&](int64_t id, int begin, int end) INLINE_LAMBDA {
      const Vec<T> value = splat(value_of(id));
      for (int i = begin; i < end; i += kLanes<T>) store(values + i, value);
    });
    store(values + rows, splat(blank));
    for (int i = 0; i < rows; i += kLanes<T>) {
      store(to + i, load(marks + i) < 0 ? splat(blank) : load(values + i));
    }
  }
};

}  // namespace robustops
