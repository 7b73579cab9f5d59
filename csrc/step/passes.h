// The two passes of a step, for any kernel that works on a tile of rows at a time. A kernel has
//
//   begin_tile(first row, rows), then marks(), negative for an ignored row, and read_counts(to);
//   compute_losses(losses, saved);
//   write_gradient(gradient, upstream, saved), given the gradient of each row's loss;
//   compute_both(losses, saved, gradient, upstream), which gives the same bits as those two.
#pragma once

#include "step/group_sums.h"
#include "step/heads.h"

namespace robustops {

// The first `count` statistics, each with a value for every row of the batch.
template <class T>
struct Saved {
  static constexpr int kMost = 7;
  T* values = nullptr;
  int count = 0;

  Saved() = default;
  Saved(const TensorView& saved, int64_t rows)
      : count(saved.ndim() ? int(std::min<int64_t>(saved.size(0), kMost)) : 0) {
    values = saved.values<T>(count * rows);
  }
};

// Calls visit(kernel, first row, rows) for every tile, in parallel.
template <class MakeKernel, class Visit>
void for_all_tiles(int64_t rows, MakeKernel make_kernel, int64_t chunk_rows, int threads,
                   Visit visit) {
  parallel_for(divide_up(rows, chunk_rows), threads, [&](int64_t chunk) {
    auto kernel = make_kernel();
    for_each_tile(chunk, chunk_rows, rows, [&](int64_t first, int count) {
      kernel.begin_tile(first, count);
      visit(kernel, first, count);
    });
  });
}

template <class T, class MakeKernel, class Gradient>
void write_all_gradients(int64_t rows, MakeKernel make_kernel, int64_t chunk_rows, int threads,
                         const RowGradients<T>& of_losses, Saved<T> saved,
                         const Gradient& gradient) {
  const pybind11::gil_scoped_release without_gil;
  for_all_tiles(rows, make_kernel, chunk_rows, threads,
                [&](auto& kernel, int64_t first, int count) {
                  PerRow<T> upstream;
                  of_losses.read(first, count, kernel.marks(), upstream);
                  kernel.write_gradient(gradient, upstream, saved);
                });
}

class ForwardPass {
 public:
  ForwardPass(int64_t rows, const Grouping& grouping, Object head, HeadKind kind, Object result,
              Object coefficient, Object saved, int threads)
      : rows_(rows),
        groups_(grouping.groups),
        grouping_(grouping),
        kind_(kind),
        head_(read_head(head, kind, groups_)),
        result_(result),
        coefficient_(TensorView(coefficient, "coefficient", Origin::Fresh).values<double>(groups_)),
        saved_(saved, "saved", Origin::Fresh),
        threads_(threads) {
    if ((groups_ == 0) != (kind == HeadKind::Rows) || (kind > HeadKind::Totals && !coefficient_)) {
      throw std::invalid_argument("the head does not fit the batch's groups");
    }
  }

  // If `gradient` is given, it takes the gradient for this value of the loss's own, `upstream`.
  template <class T, class MakeKernel, class Gradient>
  void run(MakeKernel make_kernel, int64_t chunk_rows, const Gradient& gradient, double upstream,
           bool counts_every_row) {
    const Saved<T> saved(saved_, rows_);
    const auto compute = [&](auto& kernel, int64_t, int, T* losses) {
      kernel.compute_losses(losses, saved);
    };
    if (kind_ == HeadKind::Rows) {
      T* const losses = TensorView(result_, "result", Origin::Fresh).required<T>(rows_);
      const pybind11::gil_scoped_release without_gil;
      return write_losses(make_kernel, chunk_rows, compute, losses);
    }
    const std::unique_ptr<double[]> totals(new double[2 * groups_]());
    const Array repeated{{&upstream, DType::Float64}, 0};
    const bool is_one_read = gradient && head_ && head_->needs() != Head::Needs::Sums;
    std::optional<RowGradients<T>> of_losses;
    if (is_one_read) {
      if (head_->needs() == Head::Needs::Counts) {
        count_rows<T>(make_kernel, grouping_, chunk_rows, totals.get());
      } else if (head_->needs() == Head::Needs::CountOfAll) {
        // The first group's count stands for that of all.
        double all[2] = {0, double(rows_)};
        if (!counts_every_row) count_rows<T>(make_kernel, Grouping{{}, 1, 1}, chunk_rows, all);
        totals[groups_] = all[1];
      }
      head_->foresee(totals.get(), coefficient_);
      of_losses.emplace(repeated, coefficient_, grouping_);
    }
    add_up<T>(make_kernel, chunk_rows, totals.get(),
              [&](auto& kernel, int64_t first, int count, T* losses) {
                if (!is_one_read) return compute(kernel, first, count, losses);
                PerRow<T> factors;
                of_losses->read(first, count, kernel.marks(), factors);
                kernel.compute_both(losses, saved, gradient, factors);
              });
    finish(totals.get());
    if (!gradient || is_one_read) return;
    of_losses.emplace(repeated, coefficient_, grouping_);
    write_all_gradients(rows_, make_kernel, chunk_rows, threads_, *of_losses, saved, gradient);
  }

 private:
  template <class T, class MakeKernel, class Compute>
  void write_losses(MakeKernel make_kernel, int64_t chunk_rows, Compute compute,
                    T* all_losses) const {
    for_all_tiles(rows_, make_kernel, chunk_rows, threads_,
                  [&](auto& kernel, int64_t first, int count) {
                    PerRow<T> losses;
                    compute(kernel, first, count, &losses[0]);
                    write_run(all_losses + first, 1, count, &losses[0]);
                  });
  }

  // With many groups a chunk is too short to pay for a table, so the sums get their own pass.
  bool has_short_chunks(int64_t chunk_rows) const {
    return chunk_rows < std::min(least_rows_per_table(groups_), rows_);
  }

  // read(kernel, first row, rows, losses) fills a tile's losses.
  template <class T, class MakeKernel, class Read>
  void sum_tiles(MakeKernel make_kernel, const Grouping& grouping, int64_t chunk_rows,
                 double* totals, Read read) const {
    if (grouping.groups > 1 && has_short_chunks(chunk_rows))
      chunk_rows = rows_per_table(rows_, groups_);
    sum_by_group<T>(rows_, grouping, chunk_rows, threads_, totals, [&] {
      return [&, kernel = make_kernel()](int64_t first, int count, GroupedRows<T>& tile) mutable {
        kernel.begin_tile(first, count);
        tile.marks = kernel.marks();
        kernel.read_counts(tile.count);
        read(kernel, first, count, &tile.value[0]);
      };
    });
  }

  template <class T, class MakeKernel>
  void count_rows(MakeKernel make_kernel, const Grouping& grouping, int64_t chunk_rows,
                  double* totals) const {
    const pybind11::gil_scoped_release without_gil;
    sum_tiles<T>(make_kernel, grouping, chunk_rows, totals,
                 [](auto&, int64_t, int count, T* losses) { std::fill_n(losses, count, T(0)); });
  }

  template <class T, class MakeKernel, class Compute>
  void add_up(MakeKernel make_kernel, int64_t chunk_rows, double* totals, Compute compute) const {
    const pybind11::gil_scoped_release without_gil;
    std::unique_ptr<T[]> all_losses;
    if (has_short_chunks(chunk_rows)) {
      all_losses.reset(new T[rows_]);
      write_losses(make_kernel, chunk_rows, compute, all_losses.get());
    }
    sum_tiles<T>(make_kernel, grouping_, chunk_rows, totals,
                 [&](auto& kernel, int64_t first, int count, T* losses) {
                   all_losses ? read_run(&all_losses[first], 1, count, losses)
                              : compute(kernel, first, count, losses);
                 });
  }

  void finish(double* totals) const {
    if (kind_ == HeadKind::Totals) return write_result(result_, 2 * groups_, totals);
    if (kind_ == HeadKind::Groups) return summarise(totals, groups_, result_, coefficient_);
    const double loss = head_->apply(totals, coefficient_);
    write_result(result_, 1, &loss);
  }

  const int64_t rows_, groups_;
  const Grouping& grouping_;
  const HeadKind kind_;
  const std::unique_ptr<Head> head_;
  const Object result_;
  double* const coefficient_;
  const TensorView saved_;
  const int threads_;
};

class BackwardPass {
 public:
  BackwardPass(int64_t rows, const Grouping& grouping, Object saved, Object upstream,
               Object coefficient, int threads)
      : rows_(rows),
        grouping_(grouping),
        saved_(saved, "saved"),
        upstream_(
            TensorView(upstream, "upstream").strided(grouping.groups ? grouping.groups : rows)),
        coefficient_(
            TensorView(coefficient, "coefficient", Origin::Fresh).values<double>(grouping.groups)),
        threads_(threads) {}

  template <class T, class MakeKernel, class Gradient>
  void run(MakeKernel make_kernel, int64_t chunk_rows, const Gradient& gradient) const {
    const RowGradients<T> of_losses(upstream_, coefficient_, grouping_);
    write_all_gradients(rows_, make_kernel, chunk_rows, threads_, of_losses,
                        Saved<T>(saved_, rows_), gradient);
  }

 private:
  const int64_t rows_;
  const Grouping& grouping_;
  const TensorView saved_;
  const Array upstream_;
  const double* const coefficient_;
  const int threads_;
};

}  // namespace robustops
