// The arithmetic of every loss, on one tile of rows at a time.
// robustops/kernels/reference/cross_entropy.py defines the formulas.
#pragma once

#include <tuple>

#include "rows/row_inputs.h"
#include "step/passes.h"

namespace robustops {

// What the forward pass can save for the backward pass: the first three, or all.
enum Statistic { kMax, kRest, kOwn, kMass, kKept, kBiasMax, kBiasSum, kStatistics };

template <class T, class Layout>
class RowKernel : public RowInputs<T, Layout> {
  using Base = RowInputs<T, Layout>;
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;

 public:
  RowKernel(const Rows& rows, const ClassVectors<T>& vectors, int block_elements)
      : Base(rows, vectors, block_elements),
        curriculum_(T(rows.curriculum.value_or(1))),
        sharp_(T(1 - rows.label_smoothing)) {}

  NEVER_INLINE void compute_losses(T* losses, Saved<T> saved) {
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
    for (int s = 0; s < saved.count; ++s) {
      std::copy_n(&statistics_[s][0], count_, saved.values + s * rows_.shape.rows() + first_row_);
    }
    if (!has_ignored_ && !rows_.sample_weight) return;
    for_each_vector([&](int i) INLINE_LAMBDA {
      V loss = load(losses + i);
      if (rows_.sample_weight) loss *= load(&sample_weight_[i]);
      store(losses + i, load(&label_[i]) < 0 ? V{} : loss);
    });
  }

  // Also writes the gradient, a band at a time, while the band is in the first-level cache.
  void compute_both(T* losses, Saved<T> saved, const Matrix& gradient, const T* upstream) {
    for_each_band_alone([&](int slot) {
      PerRow<T> of_band;
      compute_losses(of_band, saved);
      std::copy_n(&of_band[0], count_, losses + slot);
      write_measured(gradient, upstream + slot, rows_are_one_block());
    });
  }

  // `upstream` is the gradient of each row's loss. Without saved statistics, measures them again.
  NEVER_INLINE void write_gradient(const Matrix& gradient, const T* upstream, Saved<T> saved) {
    if (saved.count == 0 && !rows_.is_binary) {
      return for_each_band_alone([&](int slot) {
        read_row_options();
        measure_softmax();
        write_measured(gradient, upstream + slot, rows_are_one_block());
      });
    }
    read_row_options();
    for (int s = 0; s < saved.count; ++s) {
      std::copy_n(saved.values + s * rows_.shape.rows() + first_row_, count_, &statistics_[s][0]);
    }
    write_measured(gradient, upstream, false);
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
  using Base::accumulate, Base::at, Base::by_class, Base::fill, Base::fill_line, Base::first_bias,
      Base::for_each_band_alone, Base::rows_are_one_block, Base::for_each_block,
      Base::for_each_counted_band, Base::for_each_line, Base::for_each_vector, Base::line_sum,
      Base::next_block, Base::next_ids, Base::read_bias, Base::read_logits, Base::read_row_options,
      Base::read_targets, Base::values_of, Base::with_class_weights, Base::with_logits,
      Base::write_block, Base::write_blocks;
  using Base::class_weight_, Base::count_, Base::first_row_, Base::has_ignored_, Base::label_,
      Base::output_, Base::rows_, Base::sample_weight_, Base::spare_, Base::spread_, Base::targets_,
      Base::vectors_;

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

  // With `is_at_hand` the tile is one block, and its terms and labels are as measuring left them.
  NEVER_INLINE void write_measured(const Matrix& gradient, const T* upstream, bool is_at_hand) {
    PerRow<T> factors;
    std::copy_n(upstream, count_, &factors[0]);
    std::fill(&factors[count_], &factors[round_up(count_, W)], T(0));
    if (rows_.sample_weight) {
      for_each_vector([&](int i) INLINE_LAMBDA {
        store(&factors[i], load(&factors[i]) * load(&sample_weight_[i]));
      });
    }
    if (!rows_.is_binary) prepare_softmax_gradient(factors);
    write_blocks(
        gradient, [](Region) {},
        [&](Region region) {
          rows_.is_binary ? write_binary_gradient(gradient, region, factors, is_at_hand)
                          : write_softmax_gradient(gradient, region, is_at_hand);
        });
  }

  // Reading soft targets may need spare_.
  Scratch<T>& terms() { return rows_.scores ? terms_ : spare_; }

  // The comparisons are arranged so that NaN passes through. Straight after measure_bias, a row
  // that is one block still has its exponentials in output_.
  NEVER_INLINE Block<T> pseudo_labels(Region region, Block<T> y, Lookahead ahead,
                                      bool follows_measure_bias = false) {
    if (!rows_.is_debiased()) return y;
    const bool has_terms =
        follows_measure_bias && rows_.scores && region.classes == rows_.shape.classes;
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
          return rounded(at(bias, i, k) * scale);
        });
      }
      fill_with(i, [&](int k) INLINE_LAMBDA {
        ahead.touch(i, k);
        // Soft scores are mostly 0, where b does not matter. The product still passes NaN on.
        if (is_all_zero(at(y, i, k))) return scale * T(0);
        return rounded(exp_nonpositive(at(bias, i, k) - top) * scale);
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
      const V own = exp_nonpositive(Layout::of_rows(softmax.picked + row) -
                                    Layout::of_rows(softmax.max + row));
      Layout::set_rows(softmax.rest + row, rest + own);
      Layout::set_rows(&statistics_[kKept][row], (rest + (1 - curriculum_) * own) / (rest + own));
    });
  }

  // Smoothing is scaled by the share of the target that de-biasing kept.
  bool needs_kept_share() const { return rows_.scores && rows_.is_debiased() && spread_ > 0; }

  void measure_block(Region region) {
    const auto measure = [&](auto logits) INLINE_LAMBDA {
      normalise(region, logits, {statistics_[kMax], statistics_[kRest], picked_}, terms(),
                rows_.input);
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
    measured_labels_ = labels;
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
      V spread = splat(spread_ * vectors_.total_weight);
      if (needs_kept_share()) {
        const V before = load(&target_sum_[i]), after = load(&statistics_[kKept][i]);
        const V kept = before == T(0) ? splat(T(1)) : after / before;
        store(&statistics_[kKept][i], kept);
        spread *= kept;
      }
      // A row of -inf logits that nothing points at has loss 0, not log 0.
      const V rest = load(&statistics_[kRest][i]);
      const V empty = rest - negative_magnitude(load(&statistics_[kMass][i])) + spread;
      store(&statistics_[kRest][i], empty == T(0) ? splat(T(1)) : rest);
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

  NEVER_INLINE void write_softmax_gradient(const Matrix& gradient, Region region, bool is_at_hand) {
    // The target weights that differ from class to class, other than a class id's own.
    Block<T> labels{};
    if (rows_.scores && is_at_hand && !rows_.weight) {
      labels = measured_labels_;
    } else if (rows_.scores) {
      labels = pseudo_labels(region, read_targets(region), next_block(first_bias(), region));
    }
    const bool is_weighted = rows_.weight && (rows_.scores || spread_ > 0);
    if (is_weighted) {
      const auto weight = by_class(vectors_.weight, region);
      labels = fill(region, targets_, [&](int i, int k) INLINE_LAMBDA {
        V share = Layout::of_rows(&spread_factor_[region.slot + i]);
        if (labels.data)
          share += Layout::of_rows(&score_factor_[region.slot + i]) * at(labels, i, k);
        return share * weight(i, k);
      });
    }
    const Lookahead ahead = next_block(rows_.input, region), beyond = next_block(gradient, region);
    // exponential(i, k, the row's largest logit) gives a softmax's term.
    const auto write = [&](auto exponential, auto less) INLINE_LAMBDA {
      write_block(gradient, region, at_target_, [&](int i, int row) INLINE_LAMBDA {
        const V top = Layout::of_rows(&statistics_[kMax][row]);
        const V factor = Layout::of_rows(&exp_factor_[row]);
        const V spread = is_weighted ? V{} : Layout::of_rows(&spread_factor_[row]);
        const V of_label = is_weighted ? splat(T(1)) : Layout::of_rows(&score_factor_[row]);
        return [=](int k) INLINE_LAMBDA {
          beyond.touch(i, k);
          return factor * exponential(i, k, top) - less(i, k, spread, of_label);
        };
      });
    };
    const auto from_logits = [&](auto logits_at) INLINE_LAMBDA {
      return [=](int i, int k, V top) INLINE_LAMBDA {
        ahead.touch(i, k);
        return exp_nonpositive(logits_at(i, k) - top);
      };
    };
    const auto from_terms = [block = Block<T>{terms().values, region.pitch}](int i, int k, V)
                                INLINE_LAMBDA { return at(block, i, k); };
    if (labels.data) {
      const auto less = [=, next = next_block(rows_.scores, region)](int i, int k, V spread,
                                                                     V of_label) INLINE_LAMBDA {
        next.touch(i, k);
        return spread + of_label * at(labels, i, k);
      };
      if (is_at_hand) return write(from_terms, less);
      return write(from_logits(values_of(read_logits(region))), less);
    }
    const auto less = [](int, int, V spread, V) INLINE_LAMBDA { return spread; };
    if (is_at_hand) return write(from_terms, less);
    with_logits(region, [&](auto logits_at) INLINE_LAMBDA { write(from_logits(logits_at), less); });
  }

  Block<T> binary_labels(Region region) {
    return pseudo_labels(region, read_targets(region), next_block(rows_.scores, region));
  }

  void add_binary_loss(Region region, T* losses) {
    const Block<T> labels = measured_labels_ = binary_labels(region);
    const Block<T> z = measured_logits_ = read_logits(region);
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

  NEVER_INLINE void write_binary_gradient(const Matrix& gradient, Region region, const T* upstream,
                                          bool is_at_hand) {
    const Block<T> labels = is_at_hand ? measured_labels_ : binary_labels(region);
    const Block<T> z = is_at_hand ? measured_logits_ : read_logits(region);
    const Lookahead ahead = next_block(rows_.input, region), beyond = next_block(gradient, region);
    write_block(gradient, region, nullptr, [&](int i, int row) INLINE_LAMBDA {
      return [=, factor = Layout::of_rows(upstream + row)](int k) INLINE_LAMBDA {
        ahead.touch(i, k), beyond.touch(i, k);
        return factor * (sigmoid(at(z, i, k)) - at(labels, i, k));
      };
    });
  }

  const T curriculum_, sharp_;
  // Zeroed, because the unused ones are saved too.
  PerRow<T> statistics_[kStatistics]{}, picked_{};
  PerRow<T> rise_, gap_, smooth_mass_, smooth_gap_, target_sum_;
  PerRow<T> exp_factor_, at_target_, spread_factor_, score_factor_;
  Block<T> measured_labels_{}, measured_logits_{};
  Scratch<T> by_line_, terms_;
};

}  // namespace robustops
