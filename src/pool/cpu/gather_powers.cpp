// Lp pooling as an average of powers, so that the average's tuned kernels do the windows.
// Owner:      that of the average. The passes before and after it are element by element.
// Repeatable: as the average is.
// Cost:       the powers and their averages pass through workspace, but each power is taken once, not once per window.
#include <cmath>

#include "core/dtype.h"
#include "core/lent_workspace.h"
#include "pool/cpu/planning.h"
#include "pool/portable/sums.h"

namespace millpond::pool::tuned {
namespace {

// Calls `visit(raise)`. The usual exponents have functions of their own, whose loops become vectors.
template <class W, class Visit>
void with_power(W exponent, Visit visit) {
  if (exponent == 1) return visit([](W base) { return base; });
  if (exponent == 2) return visit([](W base) { return base * base; });
  if (exponent == 3) return visit([](W base) { return base * base * base; });
  if (exponent == W{0.5}) return visit([](W base) { return std::sqrt(base); });
  if (exponent == W{-0.5})
    return visit([](W base) { return 1 / std::sqrt(base == -W(INFINITY) ? -base : base + 0); });  // As pow.
  visit([exponent](W base) { return std::pow(base, exponent); });
}

// A dense tensor in workspace, laid out like the result.
template <class W>
struct Plane {
  Five shape;
  bool channels_last;
  W* values = nullptr;

  [[nodiscard]] Five strides() const { return dense_strides(shape, channels_last); }

  // Calls `update(own, theirs)` for each element of this and of another tensor of its shape.
  template <class T, class Update>
  void beside(const Context& context, T* other, Five other_strides, Update update) const {
    constexpr Long kGrain = 1 << 13;
    const bool is_alike = is_dense(shape, other_strides, channels_last);
    const Long row = channels_last ? shape.c : shape.x;
    const Long step = is_alike ? 1 : channels_last ? other_strides.c : other_strides.x;
    cpu::parallel_for(context, Problem::volume(shape) / row, ceil_div(kGrain, row), [&](Long begin, Long end) {
      const Long count = is_alike ? (end - begin) * row : row;
      for (Long first = begin * row; first < end * row; first += count) {
        W* mine = values + first;
        T* theirs = other + offset_of(element_at(shape, channels_last, first), other_strides);
        for (Long at = 0; at < count; ++at) update(mine[at], theirs[at * step]);
      }
    });
  }
};

template <class T>
void run_as(const Context& context, const Problem& problem) {
  using W = Wide<T>;
  const Params& p = problem.params;
  const bool is_forward = problem.operation == Operation::kLp;
  const W norm = as_wide(p.norm, W{0});
  const W volume = pool::kernel_volume<W>(&p);
  Plane<W> inputs{problem.input_shape(), p.channels_last != 0};
  Plane<W> outputs{problem.output_shape(), p.channels_last != 0};
  Problem average{Operation::kAverage, wide_dtype(problem.dtype), p};
  average.params.input = inputs.strides();
  average.params.output = outputs.strides();

  const auto run_average = [&](const Context& where, Operation operation, const W* source, W* result) {
    average.operation = operation;
    average.source = source;
    average.result = result;
    run_on(OnCpu{}, where, average);
  };
  const auto both_averages = [&](const Context& where) {
    run_average(where, Operation::kAverage, nullptr, nullptr);
    if (!is_forward) run_average(where, Operation::kAverageBackward, nullptr, nullptr);
  };
  const Context inner = carve_and_lend(context, both_averages, [&](Carver& carver) {
    inputs.values = carver.take<W>(problem.inputs());
    outputs.values = carver.take<W>(problem.outputs());
  });

  const T* x = static_cast<const T*>(is_forward ? problem.source : problem.extra);
  const Five x_strides = is_forward ? p.input : p.extra;
  with_power(norm, [&](auto raise) {
    inputs.beside(context, x, x_strides, [raise](W& power, T value) { power = raise(widen(value)); });
  });
  run_average(inner, Operation::kAverage, inputs.values, outputs.values);
  T* result = static_cast<T*>(problem.result);
  if (is_forward) {
    return with_power(1 / norm, [&](auto raise) {
      outputs.beside(context, result, p.output, [=](W mean, T& root) { root = narrow<T>(raise(mean * volume)); });
    });
  }

  with_power(1 / norm - 1, [&](auto raise) {
    outputs.beside(context, static_cast<const T*>(problem.source), p.output, [=](W& mean, T gradient) {
      const W slope = raise(mean * volume);
      mean = widen(gradient) * (mean == 0 ? 0 : slope) * volume;
    });
  });
  run_average(inner, Operation::kAverageBackward, outputs.values, inputs.values);
  with_power(norm - 1, [&](auto raise) {
    inputs.beside(context, x, x_strides, [raise](W& shared, T value) { shared *= raise(widen(value)); });
  });
  inputs.beside(context, result, p.input, [](W shared, T& gradient) { gradient = narrow<T>(shared); });
}

bool applies(const Problem& problem) { return problem.inputs() > 0 && problem.outputs() > 0; }

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { run_as<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kGatherPowers = {"gather_powers", applies, run};

}  // namespace millpond::pool::tuned
