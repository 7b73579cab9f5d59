// From the groups' totals to the loss. robustops/kernels/reference/heads.py defines the formulas.
#include "step/heads.h"

#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "simd/maths.h"

namespace robustops {
namespace {

using V = Vec<double>;
constexpr int W = kLanes<double>;
constexpr double kMemory = 0.9, kAbsenceMemory = 0.97;

// A double per group, read and written a vector at a time.
struct PerGroup {
  double* data;
  int64_t groups;

  PerGroup row(int number) const { return {data + number * groups, groups}; }
  double& operator[](int64_t g) const { return data[g]; }
  ALWAYS_INLINE V at(int64_t g) const {
    return g + W <= groups ? load(data + g) : load_some<double>(data + g, groups - g);
  }
  ALWAYS_INLINE void set(int64_t g, V values) const {
    g + W <= groups ? store(data + g, values) : store_some(data + g, values, groups - g);
  }
};

// The first row of a head's tensor, with no data if it is None and `Optional`.
template <bool Optional = false>
PerGroup per_group(Object head, int place, const char* name, int64_t groups, int rows = 1) {
  const TensorView tensor(field(head, place), name);
  return {Optional ? tensor.values<double>(rows * groups) : tensor.required<double>(rows * groups),
          groups};
}

double ratio(double numerator, double denominator) {
  return denominator > 0 ? numerator / denominator : 0;
}

struct Batch {
  int64_t groups;
  PerGroup sum, count;

  Batch(double* totals, int64_t groups) : groups(groups), sum{totals, groups}, count(sum.row(1)) {}

  // Lanes past the last group read as a group that is absent and has no training example.
  template <class Visit>
  ALWAYS_INLINE void for_each(Visit visit) const {
    for (int64_t g = 0; g < groups; g += W) visit(g);
  }

  template <class Value>
  ALWAYS_INLINE double total(Value value) const {
    V result{};
    for_each([&](int64_t g) INLINE_LAMBDA { result += value(g); });
    return sum_lanes(result)[0];
  }

  template <class Value>
  ALWAYS_INLINE double largest(const PerGroup& where_positive, Value value) const {
    V result = splat(std::numeric_limits<double>::lowest());
    for_each([&](int64_t g) INLINE_LAMBDA {
      result = where_positive.at(g) > 0.0 ? max(value(g), result) : result;
    });
    return max_lanes(result)[0];
  }

  ALWAYS_INLINE V per_row(int64_t g, V value) const {
    return count.at(g) > 0.0 ? value / count.at(g) : V{};
  }
  ALWAYS_INLINE V mean(int64_t g) const { return per_row(g, sum.at(g)); }

  double total_of(const PerGroup& values) const {
    return total([&](int64_t g) { return values.at(g); });
  }

  ALWAYS_INLINE V if_present(int64_t g, V value) const { return count.at(g) > 0.0 ? value : V{}; }

  void refuse_strays(const PerGroup& training_count) const {
    if (total([&](int64_t g) { return training_count.at(g) > 0.0 ? V{} : count.at(g); }) == 0)
      return;
    int64_t g = 0;
    while (g < groups - 1 && (count[g] == 0 || training_count[g] > 0)) ++g;
    throw std::invalid_argument("group holds " + std::to_string(g) +
                                ", but group_counts gives that group no training example");
  }
};

class TotalHead : public Head {
 public:
  TotalHead(Object head, int64_t groups)
      : groups_(groups),
        is_mean_(field(head, 0).cast<bool>()),
        weights_(per_group<true>(head, 1, "group_weights", groups)) {}

  Needs needs() const override { return is_mean_ ? Needs::CountOfAll : Needs::Nothing; }

  void foresee(double* totals, double* coefficient) override {
    const double divisor = divisor_of(Batch(totals, groups_));
    for (int64_t g = 0; g < groups_; ++g)
      coefficient[g] = (weights_.data ? weights_[g] : 1) / divisor;
  }

  double apply(double* totals, double* coefficient) override {
    const Batch batch(totals, groups_);
    foresee(totals, coefficient);
    if (!weights_.data) return batch.sum[0] / divisor_of(batch);
    batch.refuse_strays(weights_);
    return batch.total([&](int64_t g) { return batch.sum.at(g) * weights_.at(g); }) /
           divisor_of(batch);
  }

 private:
  double divisor_of(const Batch& batch) const {
    return !is_mean_ ? 1 : groups_ == 1 ? batch.count[0] : batch.total_of(batch.count);
  }

  const int64_t groups_;
  const bool is_mean_;
  const PerGroup weights_;
};

class ShareHead : public Head {
 public:
  ShareHead(Object head, int64_t groups)
      : coefficient_(per_group(head, 0, "coefficient", groups)),
        constant_per_row_(per_group(head, 1, "constant_per_row", 1)[0]),
        recorded_(per_group<true>(head, 2, "totals", groups, 2)) {}

  Needs needs() const override { return Needs::Nothing; }

  // The step's own coefficients are the ones that the backward pass is given.
  void foresee(double*, double*) override {}

  double apply(double* totals, double*) override {
    const Batch batch(totals, coefficient_.groups);
    for (int64_t i = 0; recorded_.data && i < 2 * batch.groups; ++i) recorded_[i] += totals[i];
    return batch.total([&](int64_t g) { return batch.sum.at(g) * coefficient_.at(g); }) +
           batch.total_of(batch.count) * constant_per_row_;
  }

 private:
  const PerGroup coefficient_;
  const double constant_per_row_;
  const PerGroup recorded_;
};

// What Group DRO and CVaR share: weights that the losses move, before or after they are used.
class WeighingHead : public Head {
 public:
  // `settings` is the place of the field `is_training`.
  WeighingHead(Object head, int64_t groups, int settings)
      : groups_(groups),
        training_count_(per_group(head, 0, "constants", groups, 3)),
        adjustment_(training_count_.row(1)),
        is_training_(field(head, settings).cast<bool>()),
        is_lagged_(field(head, settings + 1).cast<bool>()),
        gradient_scale_(field(head, settings + 2).cast<double>()) {}

  Needs needs() const override { return is_lagged_ || !is_training_ ? Needs::Counts : Needs::Sums; }

  void foresee(double* totals, double* coefficient) override {
    weigh(Batch(totals, groups_), {coefficient, groups_});
  }

  double apply(double* totals, double* coefficient) override {
    const Batch batch(totals, groups_);
    if (is_training_) batch.refuse_strays(training_count_);
    // A step whose loss is not finite, or that has no rows, must leave the state alone.
    const double plain_loss = batch.total_of(batch.sum);
    const bool is_usable = std::isfinite(plain_loss) && batch.total_of(batch.count) > 0;
    const bool moves = is_training_ && is_usable;
    if (moves && !is_lagged_) move(batch, {coefficient, groups_});
    const double loss = weigh(batch, {coefficient, groups_});
    if (moves && is_lagged_) move(batch, {std::vector<double>(groups_).data(), groups_});
    if (moves) count_step(batch);
    return is_usable ? loss : plain_loss;
  }

 protected:
  virtual void write_weights(const Batch& batch, PerGroup weights) const = 0;
  virtual void move(const Batch& batch, PerGroup scratch) = 0;
  // Moves the state that both of those read as it was before the step.
  virtual void count_step(const Batch&) {}
  // How much of the adjustment the loss includes.
  virtual double adjustment_in_loss() const { return 0; }

  ALWAYS_INLINE V if_trained(int64_t g, V value) const {
    return training_count_.at(g) > 0.0 ? value : V{};
  }

  const int64_t groups_;
  const PerGroup training_count_, adjustment_;
  const bool is_training_;

 private:
  // Leaves each row's share of its group's weight in `coefficient`, and returns the loss.
  double weigh(const Batch& batch, PerGroup coefficient) const {
    write_weights(batch, coefficient);
    const double unit = adjustment_in_loss();
    return batch.total([&](int64_t g) {
      const V weight = coefficient.at(g);
      coefficient.set(g, batch.per_row(g, gradient_scale_ * weight));
      return weight * (batch.mean(g) + unit * adjustment_.at(g));
    });
  }

  const bool is_lagged_;
  const double gradient_scale_;
};

class DroHead : public WeighingHead {
 public:
  DroHead(Object head, int64_t groups)
      : WeighingHead(head, groups, 5),
        log_weights_(per_group(head, 1, "log_weights", groups)),
        level_(per_group(head, 2, "level", 2)),
        absence_(per_group<true>(head, 3, "absence", groups)),
        scale_(per_group<true>(head, 4, "scale", 1)),
        step_size_(field(head, 8).cast<double>()),
        smoothing_(field(head, 9).cast<double>()),
        normalizes_(field(head, 10).cast<bool>()),
        absent_at_level_(field(head, 11).cast<bool>()) {}

 private:
  ALWAYS_INLINE V next_absence(const Batch& batch, int64_t g) const {
    return kAbsenceMemory * absence_.at(g) +
           (batch.count.at(g) > 0.0 ? V{} : splat(1 - kAbsenceMemory));
  }

  void write_weights(const Batch& batch, PerGroup weights) const override {
    const bool compensates = absence_.data && is_training_;
    batch.for_each([&](int64_t g) {
      const V weight = if_trained(g, exp_nonpositive(log_weights_.at(g)));
      weights.set(
          g, compensates ? batch.if_present(g, weight / (1 - next_absence(batch, g))) : weight);
    });
  }

  double adjustment_in_loss() const override {
    return scale_.data ? ratio(scale_[0], level_[1]) : 1;
  }

  void count_step(const Batch& batch) override {
    if (absence_.data) batch.for_each([&](int64_t g) { absence_.set(g, next_absence(batch, g)); });
  }

  // What each group present adds to the running level. Returns their sum.
  double write_shares(const Batch& batch, PerGroup shares) const {
    if (absence_.data) return write_weights(batch, shares), batch.total_of(shares);
    const double top = batch.largest(batch.count, [&](int64_t g) { return log_weights_.at(g); });
    batch.for_each([&](int64_t g) {
      shares.set(g, batch.if_present(g, exp_nonpositive(log_weights_.at(g) - top)));
    });
    const double mass = batch.total_of(shares);
    batch.for_each([&](int64_t g) { shares.set(g, shares.at(g) / mass); });
    return 1;
  }

  void write_scores(const Batch& batch, PerGroup score) {
    const bool has_level = absent_at_level_ || scale_.data;
    const PerGroup& shares = score;
    if (has_level) level_[1] = kMemory * level_[1] + write_shares(batch, shares);
    if (scale_.data) {
      scale_[0] = kMemory * scale_[0] + batch.total([&](int64_t g) {
        return shares.at(g) * -negative_magnitude(batch.mean(g));
      });
    }
    const double unit = adjustment_in_loss();
    const PerGroup reference = training_count_.row(2);
    const double weighted = batch.total([&](int64_t g) {
      const V share = has_level ? shares.at(g) : V{};
      const V own = batch.mean(g) + unit * adjustment_.at(g) - reference.at(g);
      score.set(g, own);
      return share * own;
    });
    if (has_level) level_[0] = kMemory * level_[0] + weighted;
    if (!absent_at_level_) return;
    const V baseline = splat(ratio(level_[0], level_[1]));
    batch.for_each(
        [&](int64_t g) { score.set(g, batch.count.at(g) > 0.0 ? score.at(g) : baseline); });
  }

  void move(const Batch& batch, PerGroup score) override {
    write_scores(batch, score);
    const auto magnitude = [&](int64_t g) {
      return if_trained(g, -negative_magnitude(score.at(g)));
    };
    const double rate =
        ratio(step_size_, normalizes_ ? batch.total(magnitude) : adjustment_in_loss());
    batch.for_each([&](int64_t g) { score.set(g, log_weights_.at(g) + rate * score.at(g)); });
    const double top = batch.largest(training_count_, [&](int64_t g) { return score.at(g); });
    const double log_sum = std::log(
        batch.total([&](int64_t g) { return if_trained(g, exp_nonpositive(score.at(g) - top)); }));
    batch.for_each([&](int64_t g) { log_weights_.set(g, (score.at(g) - top) - log_sum); });
    if (smoothing_ == 0) return;
    const double floor =
        smoothing_ / batch.total([&](int64_t g) { return if_trained(g, splat(1.0)); });
    batch.for_each([&](int64_t g) {
      const V mixed = (1 - smoothing_) * exp_nonpositive(log_weights_.at(g)) + floor;
      log_weights_.set(g, log_nonnegative(if_trained(g, mixed)));
    });
  }

  const PerGroup log_weights_, level_, absence_, scale_;
  const double step_size_, smoothing_;
  const bool normalizes_, absent_at_level_;
};

class CvarHead : public WeighingHead {
 public:
  CvarHead(Object head, int64_t groups)
      : WeighingHead(head, groups, 3),
        running_loss_(per_group(head, 1, "running_loss", groups)),
        seen_(per_group(head, 2, "seen", groups)),
        alpha_(field(head, 6).cast<double>()) {}

 private:
  void move(const Batch& batch, PerGroup) override {
    batch.for_each([&](int64_t g) {
      const V before = running_loss_.at(g), now = batch.mean(g);
      const V after = seen_.at(g) > 0.0 ? kMemory * before + (1 - kMemory) * now : now;
      running_loss_.set(g, batch.count.at(g) > 0.0 ? after : before);
      seen_.set(g, batch.count.at(g) > 0.0 ? splat(1.0) : seen_.at(g));
    });
  }

  // Finds the groups that fill the share alpha by halving, in linear time, rather than by sorting.
  void write_weights(const Batch& batch, PerGroup weights) const override {
    std::vector<std::pair<double, int64_t>> order(batch.groups);
    for (int64_t g = 0; g < batch.groups; ++g) {
      const double score = running_loss_[g] + adjustment_[g];
      // A NaN from a damaged state would break the ordering that nth_element relies on.
      order[g] = {std::isnan(score) ? 0 : -score, g};
      weights[g] = 0;
    }
    const double budget = alpha_ * batch.total_of(training_count_);
    double left = budget;
    auto low = order.begin(), high = order.end();
    while (high - low > 1) {
      const auto middle = low + (high - low) / 2;
      std::nth_element(low, middle, high);
      const double mass = std::accumulate(low, middle, 0.0, [&](double sum, const auto& entry) {
        return sum + training_count_[entry.second];
      });
      if (mass > left) {
        high = middle;
        continue;
      }
      for (; low != middle; ++low) weights[low->second] = training_count_[low->second] / budget;
      left -= mass;
    }
    weights[low->second] = std::min(training_count_[low->second], left) / budget;
  }

  const PerGroup running_loss_, seen_;
  const double alpha_;
};

void apply_head(Object totals, Object head, int kind, Object loss, Object coefficient) {
  const TensorView given(totals, "totals", Origin::Fresh);
  const int64_t groups = given.size(2);
  double* const coefficients =
      TensorView(coefficient, "coefficient", Origin::Fresh).required<double>(groups);
  const double value = read_head(head, HeadKind(kind), groups)
                           ->apply(given.required<double>(2 * groups), coefficients);
  write_result(loss, 1, &value);
}

}  // namespace

std::unique_ptr<Head> read_head(Object head, HeadKind kind, int64_t groups) {
  switch (kind) {
    case HeadKind::Total:
      return std::make_unique<TotalHead>(head, groups);
    case HeadKind::Share:
      return std::make_unique<ShareHead>(head, groups);
    case HeadKind::Dro:
      return std::make_unique<DroHead>(head, groups);
    case HeadKind::Cvar:
      return std::make_unique<CvarHead>(head, groups);
    default:
      return nullptr;
  }
}

void write_result(Object tensor, int64_t size, const double* values) {
  TensorView(tensor, "result", Origin::Fresh).dense(size).write(0, size, values);
}

void summarise(const double* totals, int64_t groups, Object summary, double* coefficient) {
  const double* const count = totals + groups;
  auto* const whole_counts =
      TensorView(field(summary, 1), "counts", Origin::Fresh).required<int64_t>(groups);
  write_result(field(summary, 0), groups, totals);
  for (int64_t g = 0; g < groups; ++g) coefficient[g] = totals[g] / std::max(count[g], 1.0);
  write_result(field(summary, 2), groups, coefficient);
  for (int64_t g = 0; g < groups; ++g) {
    whole_counts[g] = int64_t(count[g]);
    coefficient[g] = 1 / std::max(count[g], 1.0);
  }
}

void bind_heads(pybind11::module_& module) { module.def("apply_head", apply_head); }

}  // namespace robustops
