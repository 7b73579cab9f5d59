// The arithmetic of every loss, on one tile of rows at a time.
// robustops/kernels/reference/cross_entropy.py defines the formulas.
#pragma once

#include <tuple>

#include "layouts.h"
#include "rows.h"

namespace robustops {

// What the forward pass can save for the backward pass: the first three, or all.
enum Statistic { kMax, kRest, kOwn, kMass, kKept, kBiasMax, kBiasSum, kStatistics };

// The first `count` statistics, each with a value for every row of the batch.
template <class T>
struct Saved {
  T* values;
  int count;
};

template <class T, class Layout>
class RowKernel {
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;

 public:
  RowKernel(const Rows& rows, const ClassVectors<T>& vectors, int block_elements)
      : rows_(rows),
        vectors_(vectors),
        size_(Layout::block_size(rows.shape.classes, block_elements)),
        curriculum_(T(rows.curriculum.value_or(1))),
        sharp_(T(1 - rows.label_smoothing)),
        spread_(T(rows.label_smoothing / double(rows.shape.classes))) {}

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

  void read_class_weights(T* to) const { look_up(vectors_.weight, to); }

  NEVER_INLINE void compute_losses(T* losses) {
    read_row_options();
    if (rows_.is_binary) {
      std::fill_n(losses, round_up(count_, W), T(0));
      for_each_counted_band([&](Region band) {
        for_each_block(band, [&](Region region) { add_binary_loss(region, losses); });
      });
    } else {
      measure_softmax();
      finish_softmax_loss(losses);
    }
    if (!has_ignored_ && !rows_.sample_weight) return;
    for_each_vector([&](int i) INLINE_LAMBDA {
      V loss = load(losses + i);
      if (rows_.sample_weight) loss *= load(&sample_weight_[i]);
      store(losses + i, load(&label_[i]) < 0 ? V{} : loss);
    });
  }

  void save_statistics(Saved<T> saved) const {
    for (int s = 0; s < saved.count; ++s) {
      std::copy_n(&statistics_[s][0], count_, saved.values + s * rows_.shape.rows() + first_row_);
    }
  }

  // `upstream` is the gradient of each row's loss. Without saved statistics, measures them again.
  NEVER_INLINE void write_gradient(const Matrix& gradient, T* upstream, Saved<T> saved) {
    read_row_options();
    if (rows_.sample_weight) {
      for_each_vector([&](int i) INLINE_LAMBDA {
        store(upstream + i, load(upstream + i) * load(&sample_weight_[i]));
      });
    }
    for (int s = 0; s < saved.count; ++s) {
      std::copy_n(saved.values + s * rows_.shape.rows() + first_row_, count_, &statistics_[s][0]);
    }
    if (!rows_.is_binary) {
      if (saved.count == 0) measure_softmax();
      prepare_softmax_gradient(upstream);
    }
    write_blocks(gradient, [](Region) {}, [&](Region region) {
      rows_.is_binary ? write_binary_gradient(gradient, region, upstream)
                      : write_softmax_gradient(gradient, region);
    });
  }

  void write_pseudo_labels(const Matrix& output) {
    const auto measure = [&](Region band) {
      if (rows_.is_debiased() && !rows_.is_binary) measure_bias(band);
    };
    write_blocks(output, measure, [&](Region region) {
      const Block<T> labels =
          pseudo_labels(region, read_targets(region), next_block(output, region), !rows_.is_binary);
      write_block(output, region, nullptr, [=](int i, int) INLINE_LAMBDA {
        return [=](int k) INLINE_LAMBDA { return at(labels, i, k); };
      });
    });
  }

 private:
  // A softmax's largest logit, its sum over all classes but the target, and the target's logit.
  // Leaving the target out keeps a confident prediction's tiny loss and gradient exact.
  struct Softmax {
    T* max;
    T* rest;
    T* picked;
  };

  // The sums of c and of c (max - z) over the classes, for coefficients c.
  struct Weighted {
    T* mass;
    T* gap;
  };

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
    return [first = values.data() + region.first_class](int, int k) INLINE_LAMBDA {
      return Layout::of_classes(first + k);
    };
  }

  template <class Use>
  ALWAYS_INLINE void with_class_weights(const Region& region, Use use) const {
    if (rows_.weight) return use(by_class(vectors_.weight, region));
    use([](int, int) INLINE_LAMBDA { return splat(T(1)); });
  }

  Lookahead next_block(const Matrix& matrix, const Region& region) const {
    // An absent matrix gets an address that is mapped: a miss in the page tables is slow.
    if (!matrix) return {reinterpret_cast<uintptr_t>(this), 0, 0};
    return Layout::ahead_from(matrix, start_of_next(matrix, region, rows_.shape.classes), region);
  }

  const Matrix& first_bias() const {
    return rows_.bias_logits.empty() ? rows_.prior : rows_.bias_logits[0];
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

  void look_up(const ClassVector<T>& by_class, T* to) const {
    for (int i = 0; i < count_; ++i) to[i] = by_class.data()[std::max<Int<T>>(label_[i], 0)];
  }

  void read_row_options() {
    if (rows_.sample_weight) rows_.sample_weight.read(first_row_, count_, &sample_weight_[0]);
    if (rows_.target_margin) look_up(vectors_.target_margin, margin_);
    if (rows_.weight && rows_.labels) read_class_weights(class_weight_);
  }

  Block<T> read(const Matrix& matrix, const Region& region, Scratch<T>& to) {
    const Block<T> block = in_place<T, Layout>(matrix, region, Layout::overhang(region));
    if (block.data) return block;
    Layout::read(matrix, region, to.values, spare_.values);
    return {to.values, region.pitch};
  }

  // Where the offset is the only option, the passes add it as they go, which saves one of its own.
  bool defers_offset() const {
    return rows_.logit_offset && rows_.labels && !rows_.target_margin && spread_ == 0;
  }

  // Calls use(a function of (line, k) that gives the logits, with all their options).
  template <class Use>
  ALWAYS_INLINE void with_logits(const Region& region, Use use) {
    if constexpr (std::is_same_v<T, float>) {
      const bool is_plain = rows_.logit_scale == 1 && !rows_.target_margin &&
                            (!rows_.logit_offset || defers_offset());
      const auto z = in_place<BFloat16, Layout>(rows_.input, region, Layout::overhang(region));
      if (is_plain && z.data) return with_offset(defers_offset(), region, z, use);
    }
    with_offset(defers_offset(), region, read_logits(region), use);
  }

  template <class Stored, class Use>
  ALWAYS_INLINE void with_offset(bool adds_offset, const Region& region, Block<Stored> z, Use use) const {
    if (!adds_offset) return use(values_of(z));
    const auto offset = by_class(vectors_.logit_offset, region);
    use([=](int i, int k) INLINE_LAMBDA { return at(z, i, k) + offset(i, k); });
  }

  NEVER_INLINE Block<T> read_logits(Region region) {
    Block<T> z = read(rows_.input, region, logits_);
    if (rows_.logit_scale != 1) {
      const T scale = T(rows_.logit_scale);
      z = fill(region, logits_, [&](int i, int k) INLINE_LAMBDA { return at(z, i, k) * scale; });
    }
    if (rows_.logit_offset && !defers_offset()) {
      with_offset(true, region, z, [&](auto logits) INLINE_LAMBDA { z = fill(region, logits_, logits); });
    }
    if (rows_.target_margin) {
      if (z.data != logits_.values) z = fill(region, logits_, values_of(z));
      change_targets(region, logits_, [&](int row, V logit) INLINE_LAMBDA {
        return logit - Layout::of_rows(&margin_[row]);
      });
    }
    return z;
  }

  NEVER_INLINE Block<T> read_targets(Region region) {
    if (rows_.scores) return read(rows_.scores, region, targets_);
    fill(region, targets_, [](int, int) INLINE_LAMBDA { return V{}; });
    change_targets(region, targets_, [](int, V) INLINE_LAMBDA { return splat(T(1)); });
    return {targets_.values, region.pitch};
  }

  // The biased ensemble: its summed logits under softmax, its summed probabilities under sigmoid.
  NEVER_INLINE Block<T> read_bias(Region region) {
    Block<T> sum{nullptr, 0};
    const auto add = [&](auto term) INLINE_LAMBDA {
      sum = !sum.data ? fill(region, bias_, term)
                      : fill(region, bias_, [&](int i, int k) INLINE_LAMBDA {
                          return at(sum, i, k) + term(i, k);
                        });
    };
    const auto add_matrix = [&](const Matrix& matrix, bool convert, auto conversion) {
      const Block<T> term = read(matrix, region, sum.data ? output_ : bias_);
      if (convert) {
        return add([&, ahead = next_block(matrix, region)](int i, int k) INLINE_LAMBDA {
          ahead.touch(i, k);
          return conversion(at(term, i, k));
        });
      }
      if (sum.data) return add([&](int i, int k) INLINE_LAMBDA { return at(term, i, k); });
      sum = term;
    };
    for (const Matrix& logits : rows_.bias_logits) {
      add_matrix(logits, rows_.is_binary, [](V h) INLINE_LAMBDA { return sigmoid(h); });
    }
    if (!vectors_.shared_prior.empty()) {
      add(by_class(vectors_.shared_prior, region));
    } else if (rows_.prior) {
      add_matrix(rows_.prior, !rows_.is_binary, [](V p) INLINE_LAMBDA { return log_nonnegative(p); });
    }
    return sum;
  }

  // The comparisons are arranged so that NaN passes through.
  NEVER_INLINE Block<T> pseudo_labels(Region region, Block<T> y, Lookahead ahead,
                                      bool follows_measure_bias = false) {
    if (!rows_.is_debiased()) return y;
    const bool has_terms = follows_measure_bias && rows_.scores && region.classes == rows_.shape.classes;
    const Block<T> bias = has_terms ? Block<T>{output_.values, region.pitch} : read_bias(region);
    const V one = splat(T(1)), lambda = splat(curriculum_);
    const auto fill_with = [&](int i, auto biased) INLINE_LAMBDA {
      if (rows_.curriculum) {
        fill_line(region, i, targets_,
                  [&](int k) INLINE_LAMBDA { return at(y, i, k) * (one - lambda * biased(k)); });
      } else {
        fill_line(region, i, targets_, [&](int k) INLINE_LAMBDA {
          const V residual = max(V{}, at(y, i, k) - biased(k));
          return residual > one ? one : residual;
        });
      }
    };
    for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
      if (rows_.is_binary) {
        return fill_with(i, [&](int k) INLINE_LAMBDA {
          ahead.touch(i, k);
          return at(bias, i, k) > one ? one : at(bias, i, k);
        });
      }
      const V top = Layout::of_rows(&statistics_[kBiasMax][row]);
      const V scale = one / Layout::of_rows(&statistics_[kBiasSum][row]);
      if (has_terms) {
        return fill_with(i, [&](int k) INLINE_LAMBDA {
          ahead.touch(i, k);
          return at(bias, i, k) * scale;
        });
      }
      fill_with(i, [&](int k) INLINE_LAMBDA {
        ahead.touch(i, k);
        // Soft scores are mostly 0, where b does not matter. The product still passes NaN on.
        if (is_all_zero(at(y, i, k))) return scale * T(0);
        return exp_nonpositive(at(bias, i, k) - top) * scale;
      });
    });
    return {targets_.values, region.pitch};
  }

  Block<T> apply_class_weights(Region region, Block<T> labels) {
    if (!rows_.weight) return labels;
    const auto weight = by_class(vectors_.weight, region);
    return fill(region, targets_,
                [&](int i, int k) INLINE_LAMBDA { return at(labels, i, k) * weight(i, k); });
  }

  // Folds one more block into a running softmax, and leaves in rise_ how far its maximum rose,
  // and in `terms` the block's exponentials, with 0 for a class id's own.
  template <class Logits>
  NEVER_INLINE void normalise(Region region, Logits logits_at, Softmax softmax, Scratch<T>& terms,
                              const Matrix& source) {
    const Lookahead ahead = next_block(source, region), also = next_block(rows_.scores, region);
    // Finite, so that a block of -inf logits gives exp(-inf), not NaN.
    const V lowest = splat(std::numeric_limits<T>::lowest());
    const V nothing = splat(-kInfinity<T>);
    const bool is_first = region.first_class == 0;
    // A copy, aligned, in which the target and the lanes past the last class are -inf.
    T* const others = terms.values;
    T* const by_line = by_line_.values;
    for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
      // Two chains hide the latency of max.
      V top = is_first ? lowest : Layout::of_rows(softmax.max + row), other = top;
      Layout::for_each_step(region.classes, [&](int k, auto keep) INLINE_LAMBDA {
        const V logits = keep(logits_at(i, k), nothing);
        store(others + Layout::offset(i, k, region.pitch), logits);
        other = std::exchange(top, max(logits, other));
      });
      store(by_line + Layout::offset(i, 0, W), max(top, other));
    });
    Layout::fold_lines(by_line, region.rows, [](V a, V b) INLINE_LAMBDA { return max(a, b); });
    for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
      const V top = Layout::of_rows(by_line + i);
      V picked = nothing;
      if (!is_first) {
        const V rise = top - Layout::of_rows(softmax.max + row);
        Layout::set_rows(&rise_[row], rise);
        Layout::set_rows(softmax.rest + row,
                         Layout::of_rows(softmax.rest + row) * exp_nonpositive(-rise));
        picked = Layout::of_rows(softmax.picked + row);
      }
      Layout::set_rows(softmax.max + row, top);
      Layout::set_rows(softmax.picked + row,
                       Layout::change_target(region, others, i, &label_[row], picked,
                                             [&](V) INLINE_LAMBDA { return nothing; }));
    });
    for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
      const V top = Layout::of_rows(softmax.max + row);
      V rest{};
      Layout::for_each_step(region.classes, [&](int k, auto) INLINE_LAMBDA {
        ahead.touch(i, k), also.touch(i, k);
        T* const term = others + Layout::offset(i, k, region.pitch);
        const V exponential = exp_nonpositive(load(term) - top);
        store(term, exponential);
        rest += exponential;
      });
      store(by_line + Layout::offset(i, 0, W), rest);
    });
    Layout::fold_lines(by_line, region.rows, [](V a, V b) INLINE_LAMBDA { return a + b; });
    for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
      accumulate(region, softmax.rest + row, Layout::of_rows(by_line + i));
    });
  }

  // A zero coefficient contributes 0 even on a -inf logit.
  static ALWAYS_INLINE V times_unless_zero(V coefficient, V value) {
    return coefficient == T(0) ? V{} : coefficient * value;
  }

  template <class Coefficient>
  ALWAYS_INLINE void add_weighted(const Region& region, Block<T> z, Weighted sums,
                                  Coefficient coefficient) {
    for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
      const V top = Layout::of_rows(&statistics_[kMax][row]);
      V mass{}, gap{};
      Layout::for_each_step(region.classes, [&](int k, auto keep) INLINE_LAMBDA {
        const V c = keep(coefficient(i, k), V{});
        mass += c;
        gap += times_unless_zero(c, top - at(z, i, k));
      });
      std::tie(mass, gap) = Layout::line_sums(mass, gap);
      if (region.first_class > 0) {
        gap += times_unless_zero(Layout::of_rows(sums.mass + row), Layout::of_rows(&rise_[row]));
      }
      accumulate(region, sums.gap + row, gap);
      accumulate(region, sums.mass + row, mass);
    });
  }

  void add_row_sums(Region region, Block<T> block, T* sums) {
    for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
      accumulate(region, sums + row,
                 line_sum(region, [&](int k) INLINE_LAMBDA { return at(block, i, k); }));
    });
  }

  NEVER_INLINE void measure_bias(Region band) {
    const Softmax softmax{statistics_[kBiasMax], statistics_[kBiasSum], picked_};
    for_each_block(band, [&](Region region) {
      normalise(region, values_of(read_bias(region)), softmax, output_, first_bias());
    });
    if (!rows_.labels) return;
    for_each_line(band, [&](int, int row) INLINE_LAMBDA {
      const V rest = Layout::of_rows(softmax.rest + row);
      const V own =
          exp_nonpositive(Layout::of_rows(softmax.picked + row) - Layout::of_rows(softmax.max + row));
      Layout::set_rows(softmax.rest + row, rest + own);
      Layout::set_rows(&statistics_[kKept][row], (rest + (1 - curriculum_) * own) / (rest + own));
    });
  }

  // Smoothing is scaled by the share of the target that de-biasing kept.
  bool needs_kept_share() const { return rows_.scores && rows_.is_debiased() && spread_ > 0; }

  void measure_block(Region region) {
    const auto measure = [&](auto logits) INLINE_LAMBDA {
      normalise(region, logits, {statistics_[kMax], statistics_[kRest], picked_}, spare_, rows_.input);
    };
    if (spread_ == 0 && !rows_.scores) return with_logits(region, measure);
    const Block<T> z = read_logits(region);
    measure(values_of(z));
    if (spread_ > 0) {
      with_class_weights(region, [&](auto weight) INLINE_LAMBDA {
        add_weighted(region, z, {smooth_mass_, smooth_gap_}, weight);
      });
    }
    if (!rows_.scores) return;
    Block<T> labels = read_targets(region);
    if (needs_kept_share()) add_row_sums(region, labels, target_sum_);
    labels = pseudo_labels(region, labels, next_block(first_bias(), region), true);
    if (needs_kept_share()) add_row_sums(region, labels, statistics_[kKept]);
    labels = apply_class_weights(region, labels);
    add_weighted(region, z, {statistics_[kMass], gap_},
                 [&](int i, int k) INLINE_LAMBDA { return at(labels, i, k); });
  }

  NEVER_INLINE void measure_softmax() {
    for_each_counted_band([&](Region band) {
      if (rows_.is_debiased()) measure_bias(band);
      for_each_block(band, [&](Region region) { measure_block(region); });
    });
    for_each_vector([&](int i) INLINE_LAMBDA {
      const V own = exp_nonpositive(load(&picked_[i]) - load(&statistics_[kMax][i]));
      store(&statistics_[kOwn][i], own);
    });
    if (!rows_.scores) return;
    for_each_vector([&](int i) INLINE_LAMBDA {
      // A row of -inf logits that nothing points at has loss 0, not log 0.
      const V rest = load(&statistics_[kRest][i]);
      const V empty = rest - negative_magnitude(load(&statistics_[kMass][i])) + spread_;
      store(&statistics_[kRest][i], empty == T(0) ? splat(T(1)) : rest);
      if (!needs_kept_share()) return;
      const V before = load(&target_sum_[i]), after = load(&statistics_[kKept][i]);
      store(&statistics_[kKept][i], before == T(0) ? splat(T(1)) : after / before);
    });
  }

  // The weights of a row's own target, and of the smoothing on each class before its class weight.
  auto target_weights() const {
    const bool is_soft = bool(rows_.scores), is_weighted = bool(rows_.weight);
    const bool is_reduced = is_soft ? needs_kept_share() : rows_.is_debiased();
    return [=, sharp = sharp_, spread = spread_](int i) INLINE_LAMBDA {
      const V kept = is_reduced ? load(&statistics_[kKept][i]) : splat(T(1));
      const V mass = is_soft       ? load(&statistics_[kMass][i])
                     : is_weighted ? kept * load(&class_weight_[i])
                                   : kept;
      return std::pair{sharp * mass, spread * kept};
    };
  }

  void finish_softmax_loss(T* losses) {
    const auto weights = target_weights();
    const bool is_soft = bool(rows_.scores), is_smoothed = spread_ > 0;
    const auto touch_ids = next_ids();
    for_each_vector([&](int i) INLINE_LAMBDA {
      touch_ids(i);
      const auto [sharp, spread] = weights(i);
      const V log_sum = log_of_sum(load(&statistics_[kOwn][i]), load(&statistics_[kRest][i]));
      V loss = is_soft ? times_unless_zero(splat(sharp_), load(&gap_[i]))
                       : times_unless_zero(sharp, load(&statistics_[kMax][i]) - load(&picked_[i]));
      loss += sharp * log_sum;
      if (is_smoothed) {
        loss += times_unless_zero(spread, load(&smooth_gap_[i]) + load(&smooth_mass_[i]) * log_sum);
      }
      store(losses + i, loss);
    });
  }

  // With total target weight T, the gradient is T softmax(z) less each class's target weight.
  void prepare_softmax_gradient(const T* upstream) {
    const auto weights = target_weights();
    const T total_weight = vectors_.total_weight, scale = T(rows_.logit_scale);
    const bool is_weighted = rows_.weight && rows_.labels && spread_ > 0;
    const auto touch_ids = next_ids();
    for_each_vector([&](int i) INLINE_LAMBDA {
      touch_ids(i);
      const auto [sharp, spread] = weights(i);
      const V own = load(&statistics_[kOwn][i]), rest = load(&statistics_[kRest][i]);
      const V smooth = spread * total_weight, up = load(upstream + i) * scale;
      const V share = up / (own + rest);
      store(&exp_factor_[i], share * (sharp + smooth));
      const V own_spread = is_weighted ? up * spread * load(&class_weight_[i]) : up * spread;
      store(&at_target_[i], share * (smooth * own - sharp * rest) - own_spread);
      store(&spread_factor_[i], up * spread);
      store(&score_factor_[i], up * sharp_);
    });
  }

  NEVER_INLINE void write_softmax_gradient(const Matrix& gradient, Region region) {
    // The target weights that differ from class to class, other than a class id's own.
    Block<T> labels{};
    if (rows_.scores) {
      labels = pseudo_labels(region, read_targets(region), next_block(first_bias(), region));
    }
    const bool is_weighted = rows_.weight && (rows_.scores || spread_ > 0);
    if (is_weighted) {
      const auto weight = by_class(vectors_.weight, region);
      labels = fill(region, targets_, [&](int i, int k) INLINE_LAMBDA {
        V share = Layout::of_rows(&spread_factor_[region.slot + i]);
        if (labels.data) share += Layout::of_rows(&score_factor_[region.slot + i]) * at(labels, i, k);
        return share * weight(i, k);
      });
    }
    const Lookahead ahead = next_block(rows_.input, region), beyond = next_block(gradient, region);
    const auto write = [&](auto logits_at, auto less) INLINE_LAMBDA {
      write_block(gradient, region, at_target_, [&](int i, int row) INLINE_LAMBDA {
        const V top = Layout::of_rows(&statistics_[kMax][row]);
        const V factor = Layout::of_rows(&exp_factor_[row]);
        const V spread = is_weighted ? V{} : Layout::of_rows(&spread_factor_[row]);
        const V of_label = is_weighted ? splat(T(1)) : Layout::of_rows(&score_factor_[row]);
        return [=](int k) INLINE_LAMBDA {
          ahead.touch(i, k), beyond.touch(i, k);
          return factor * exp_nonpositive(logits_at(i, k) - top) - less(i, k, spread, of_label);
        };
      });
    };
    if (labels.data) {
      const Lookahead next_scores = next_block(rows_.scores, region);
      return write(values_of(read_logits(region)),
                   [=](int i, int k, V spread, V of_label) INLINE_LAMBDA {
                     next_scores.touch(i, k);
                     return spread + of_label * at(labels, i, k);
                   });
    }
    with_logits(region, [&](auto logits_at) INLINE_LAMBDA {
      write(logits_at, [](int, int, V spread, V) INLINE_LAMBDA { return spread; });
    });
  }

  Block<T> binary_labels(Region region) {
    return pseudo_labels(region, read_targets(region), next_block(rows_.scores, region));
  }

  void add_binary_loss(Region region, T* losses) {
    const Block<T> labels = binary_labels(region), z = read_logits(region);
    const Lookahead ahead = next_block(rows_.input, region);
    for_each_line(region, [&](int i, int row) INLINE_LAMBDA {
      // The sum of log(1 + e) is the log of a product, kept here less 1 so that tiny terms count.
      V excess{}, curved{};
      int factors = 0;
      const auto take_log = [&]() INLINE_LAMBDA {
        curved += log_of_sum(splat(T(1)), std::exchange(excess, V{}));
      };
      V linear{};
      Layout::for_each_step(region.classes, [&](int k, auto keep) INLINE_LAMBDA {
        ahead.touch(i, k);
        const V x = at(z, i, k), t = at(labels, i, k);
        const V small = keep(exp_nonpositive(negative_magnitude(x)), V{});
        excess = excess * small + (excess + small);
        linear += keep(times_unless_zero(x < T(0) ? -t : T(1) - t, x), V{});
        // Each factor is at most 2, so this many cannot overflow.
        if (++factors % 64 == 0) take_log();
      });
      take_log();
      accumulate(region, losses + row, Layout::line_sum(linear + curved));
    });
  }

  NEVER_INLINE void write_binary_gradient(const Matrix& gradient, Region region, const T* upstream) {
    const Block<T> labels = binary_labels(region), z = read_logits(region);
    const Lookahead ahead = next_block(rows_.input, region), beyond = next_block(gradient, region);
    write_block(gradient, region, nullptr, [&](int i, int row) INLINE_LAMBDA {
      return [=, factor = Layout::of_rows(upstream + row)](int k) INLINE_LAMBDA {
        ahead.touch(i, k), beyond.touch(i, k);
        return factor * (sigmoid(at(z, i, k)) - at(labels, i, k));
      };
    });
  }

  // Writes line(its place in the block, its place in the tile)(k), straight to the matrix if it can.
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
  const ClassVectors<T>& vectors_;
  const BlockSize size_;
  const T curriculum_, sharp_, spread_;

  int64_t first_row_ = 0;
  int count_ = 0;
  bool has_ignored_ = false;
  PerRow<Int<T>> label_;
  // Zeroed, because the unused ones are saved too.
  PerRow<T> statistics_[kStatistics]{}, picked_{};
  PerRow<T> sample_weight_, class_weight_, margin_;
  PerRow<T> rise_, gap_, smooth_mass_, smooth_gap_, target_sum_;
  PerRow<T> exp_factor_, at_target_, spread_factor_, score_factor_;
  Scratch<T> logits_, targets_, bias_, output_, spare_, by_line_;
};

}  // namespace robustops
