// Adds rows up by group, and hands each group's gradient back to its rows.
//
// Rows are cut into chunks by their number alone, and the chunks' sums are added in order, so the
// result has the same bits at every thread count.
#pragma once

#include <memory>
#include <vector>

#include "tensor/ids.h"

namespace robustops {

constexpr int64_t kMostChunks = 256;
// Less work than this, in elements, is not worth waking a thread for.
constexpr int64_t kChunkWork = 16384;

inline int64_t rows_per_chunk(int64_t rows, int64_t work_per_row) {
  const int64_t size = std::max(divide_up(kChunkWork, work_per_row), divide_up(rows, kMostChunks));
  // An even number of equal chunks keeps two threads equally busy.
  const int64_t chunks = rows < 2 * size ? 1 : rows / size / 2 * 2;
  const int64_t share = std::max<int64_t>(1, divide_up(rows, chunks));
  return share < 256 ? share : round_up(share, 64);
}

// A chunk pays for a table of all the groups, which keeps the tables far smaller than the rows.
inline int64_t least_rows_per_table(int64_t groups) { return groups == 1 ? 1 : 8 * groups; }

template <class Visit>
ALWAYS_INLINE void for_each_tile(int64_t chunk, int64_t chunk_rows, int64_t rows, Visit visit) {
  const int64_t end = std::min(rows, (chunk + 1) * chunk_rows);
  for (int64_t first = chunk * chunk_rows; first < end; first += kTileRows) {
    visit(first, int(std::min<int64_t>(kTileRows, end - first)));
  }
}

// A tile's rows. Those with a negative mark are ignored.
template <class T>
struct GroupedRows {
  PerRow<T> value;
  PerRow<T> count;
  const Int<T>* marks;
};

// A sum and a count, which one instruction adds together.
using Total = Vec<double, 2>;

template <class T>
class GroupTable {
 public:
  GroupTable(Total* totals, const Grouping& grouping)
      : totals_(totals), grouping_(grouping), groups_(grouping.groups) {
    std::fill(totals - 1, totals + groups_, Total{});
    if (has_copies()) std::fill(copies_, copies_ + (groups_ + 1) * kCopies, Total{});
  }

  // Only a single group may have counts other than 1.
  NEVER_INLINE void add(const GroupedRows<T>& tile, int64_t first, int rows) {
    if (grouping_.has_long_runs()) return add_by_run(tile, first, rows);
    grouping_.read(first, rows, tile.marks, &group_[0]);
    if (groups_ <= kMaskedGroups) return add_by_mask(tile, rows);
    if (!has_copies()) {
      for (int i = 0; i < rows; ++i) totals_[group_[i]] += Total{tile.value[i], 1};
      return;
    }
    // Neighbouring rows use different copies, so that a common group does not wait on itself.
    for (int i = 0; i < rows; i += kCopies) {
#pragma GCC unroll 4
      for (int copy = 0; copy < kCopies; ++copy) {
        copies_[(group_[i + copy] + 1) * kCopies + copy] += Total{tile.value[i + copy], 1};
      }
    }
  }

  void finish() {
    if (!has_copies()) return;
    for (int64_t i = kCopies; i < (groups_ + 1) * kCopies; ++i) {
      totals_[i / kCopies - 1] += copies_[i];
    }
  }

 private:
  static constexpr int kMaskedGroups = kLanes<T> / 2;
  static constexpr int kCopies = std::min(4, kLanes<T>);
  static constexpr int kCopiedGroups = 255;

  bool has_copies() const {
    return groups_ > kMaskedGroups && groups_ <= kCopiedGroups && !grouping_.has_long_runs();
  }

  // The total of the rows that is_member(a vector's first row) picks, between two multiples of W.
  template <class IsMember>
  static ALWAYS_INLINE Total total_of(const GroupedRows<T>& tile, int begin, int end,
                                      IsMember is_member) {
    Vec<T> sum{}, count{};
    for (int i = begin; i < end; i += kLanes<T>) {
      const auto picked = is_member(i);
      sum = picked ? sum + load(&tile.value[i]) : sum;
      count = picked ? count + load(&tile.count[i]) : count;
    }
    const auto both = sum_pairs(sum, count);
    return Total{both[0], both[1]};
  }

  void add_by_mask(const GroupedRows<T>& tile, int rows) {
    for (Int<T> id = 0; id < groups_; ++id) {
      totals_[id] +=
          total_of(tile, 0, rows, [&](int i) INLINE_LAMBDA { return load(&group_[i]) == id; });
    }
  }

  void add_by_run(const GroupedRows<T>& tile, int64_t first, int rows) {
    grouping_.for_each_run(first, rows, [&](int64_t id, int begin, int end) INLINE_LAMBDA {
      const int aligned = begin / kLanes<T> * kLanes<T>;
      const Total total = total_of(tile, aligned, end, [&](int i) INLINE_LAMBDA {
        const auto row = lane_numbers<Int<T>>() + i;
        return (load(tile.marks + i) | (row - begin) | (end - 1 - row)) >= 0;
      });
      if (grouping_.contains(id)) {
        totals_[id] += total;
      } else if (total[1] != 0) {
        refuse_id("group", id, groups_);
      }
    });
  }

  Total* totals_;  // Ignored rows land in the entry before the first.
  const Grouping& grouping_;
  int64_t groups_;
  PerRow<Int<T>> group_;
  Total copies_[(kCopiedGroups + 1) * kCopies];
};

// Writes each group's sum, and after them each group's count, to `totals`.
// Each chunk calls make_reader() once, and reader(first row, rows, tile) for each of its tiles.
template <class T, class MakeReader>
void sum_by_group(int64_t rows, const Grouping& grouping, int64_t chunk_rows, int threads,
                  double* totals, MakeReader make_reader) {
  const int64_t groups = grouping.groups;
  const int64_t chunks = divide_up(rows, chunk_rows);
  const int64_t pitch = groups + 4;  // Keeps the threads' tables off each other's cache lines.
  const std::unique_ptr<Total[]> tables(new Total[chunks * pitch]);
  parallel_for(chunks, threads, [&](int64_t chunk) {
    GroupTable<T> table(&tables[chunk * pitch + 1], grouping);
    GroupedRows<T> tile;
    std::fill_n(&tile.count[0], kTileRows, T(1));
    auto reader = make_reader();
    for_each_tile(chunk, chunk_rows, rows, [&](int64_t first, int count) {
      reader(first, count, tile);
      table.add(tile, first, count);
    });
    table.finish();
  });
  std::fill(totals, totals + 2 * groups, 0.0);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    for (int64_t group = 0; group < groups; ++group) {
      totals[group] += tables[chunk * pitch + 1 + group][0];
      totals[groups + group] += tables[chunk * pitch + 1 + group][1];
    }
  }
}

inline int64_t rows_per_table(int64_t rows, int64_t groups) {
  return std::max(rows_per_chunk(rows, 2), least_rows_per_table(groups));
}

// The gradient that reaches each row's loss: upstream[row] without groups, and otherwise
// upstream[group] * coefficient[group], where a missing coefficient is 1.
template <class T>
class RowGradients {
 public:
  RowGradients(const Array& upstream, const double* coefficient, const Grouping& grouping)
      : upstream_(upstream), grouping_(grouping), by_group_(grouping.groups + 1) {
    const int64_t groups = grouping.groups;
    T* factors = by_group_.data() + 1;
    if (upstream.stride == 0 && groups > 0) {
      upstream.read(0, 1, factors);
      std::fill_n(factors, groups, T(factors[0]));
    } else {
      upstream.read(0, groups, factors);
    }
    if (coefficient == nullptr) return;
    for (int64_t g = 0; g < groups; ++g) factors[g] = T(factors[g] * coefficient[g]);
  }

  // A row is ignored where `marks` is negative. With groups, its gradient is then 0.
  void read(int64_t first, int rows, const Int<T>* marks, T* __restrict to) const {
    if (grouping_.groups == 0) return upstream_.read(first, rows, to);
    const T* factors = by_group_.data() + 1;
    if (!grouping_.ids || grouping_.rows_per_id > 1) {
      // The sums refuse any stray id of a counted row.
      return grouping_.fill_runs(first, rows, marks, T(0), to, [&](int64_t id) INLINE_LAMBDA {
        return grouping_.contains(id) ? factors[id] : T(0);
      });
    }
    PerRow<Int<T>> group;
    grouping_.read(first, rows, marks, &group[0]);
    if (grouping_.groups > kLanes<T> / 2) {
      for (int i = 0; i < rows; ++i) to[i] = factors[group[i]];
      return;
    }
    for (int i = 0; i < rows; i += kLanes<T>) {
      Vec<T> chosen{};
      for (Int<T> g = 0; g < grouping_.groups; ++g) {
        chosen = load(&group[i]) == g ? splat(factors[g]) : chosen;
      }
      store(to + i, chosen);
    }
  }

 private:
  Array upstream_;
  Grouping grouping_;
  std::vector<T> by_group_;  // Ignored rows read the 0 before the first group.
};

}  // namespace robustops
