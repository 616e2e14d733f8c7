// Max unpooling and its gradient, a step for each pooled element.
// Owner:      a task owns a few channels of one image.
// Repeatable: it goes through the pooled elements in row-major order, so the last of two duplicates stays.
// Cost:       unpooling reads its indices twice, as a bad one must be refused before anything is written.
#include "core/dtype.h"
#include "pool/cpu/planning.h"
#include "pool/portable/unpool.h"
#include "runtime/copy.h"
#include "runtime/cpu/launcher.h"

namespace millpond::pool::tuned {
namespace {

constexpr Long kGrain = 1 << 14;

// From one flat index of the unpooled tensor to the next, if that is always the same.
std::optional<Long> pixel_stride(const Params& p) {
  const Dims strides{p.input.z, p.input.y, p.input.x};
  const Walk walk = walk_over({p.z.length, p.y.length, p.x.length}, strides, strides, 0, 3);
  return walk.rank > 1 ? std::nullopt : std::optional(walk.from[0]);
}

Long channels_per_task(const Params& p) {
  constexpr Long kLeastAdjacent = 16;
  return p.channels_last != 0
             ? greater(ceil_div(p.channels, ceil_div<Long>(cpu::most_threads(), p.batch)), kLeastAdjacent)
             : 1;
}

// Calls `visit(first, channels)` for each task.
template <class Visit>
void for_each_task(const Context& context, const Problem& problem, Visit visit) {
  const Params& p = problem.params;
  const Long width = channels_per_task(p);
  const Long groups = ceil_div(p.channels, width);
  cpu::parallel_for(context, p.batch * groups, ceil_div(kGrain, width * input_plane(&p)), [&](Long begin, Long end) {
    for (Long task = begin; task < end; ++task) {
      const Long first = task % groups * width;
      visit(Five{task / groups, first, 0, 0, 0}, lesser(width, p.channels - first));
    }
  });
}

// Calls `visit(channel, offset in the pooled tensor, index)`, with the channels counted from `at`.
template <class Visit>
void for_each_pooled(const Problem& problem, Five at, Long channels, Visit visit) {
  const Params p = problem.params;  // A copy, which no store can alias.
  for (at.z = 0; at.z < p.z.outputs; ++at.z) {
    for (at.y = 0; at.y < p.y.outputs; ++at.y) {
      const Long* indices = problem.indices() + offset_of(at, p.positions);
      const Long row = offset_of(at, p.output);
      const auto step = [&](Long x, Long c) {
        visit(c, row + x * p.output.x + c * p.output.c, indices[x * p.positions.x + c * p.positions.c]);
      };
      for (Long x = 0; channels == 1 && x < p.x.outputs; ++x) step(x, 0);
      for (Long x = 0; channels > 1 && x < p.x.outputs; ++x) {
        for (Long c = 0; c < channels; ++c) step(x, c);
      }
    }
  }
}

void refuse_bad_indices(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const auto highest = static_cast<unsigned long>(input_plane(&p) - 1);
  const auto signs_of = [highest](unsigned long index) { return index | (highest - index); };
  std::atomic<unsigned long> all_signs{0};
  if (is_dense(problem.output_shape(), p.positions, false) || is_dense(problem.output_shape(), p.positions, true)) {
    cpu::parallel_for(context, problem.outputs(), 4 * kGrain, [&, indices = problem.indices()](Long begin, Long end) {
      unsigned long signs = 0;
      for (Long at = begin; at < end; ++at) signs |= signs_of(indices[at]);
      all_signs |= signs;
    });
  } else {
    for_each_task(context, problem, [&](Five first, Long channels) {
      unsigned long signs = 0;
      for_each_pooled(problem, first, channels, [&](Long /*c*/, Long /*at*/, Long index) { signs |= signs_of(index); });
      all_signs |= signs;
    });
  }
  if (static_cast<Long>(all_signs) >= 0) return;
  cpu::Launcher launcher(context);
  Long number = 0;
  while (unpool_target(problem.indices(), launcher.faults(), &problem.params, number) >= 0) ++number;
  launcher.raise_faults();
}

// T only has the element's size.
template <class T>
void run_as(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const Long plane = input_plane(&p), pixel = pixel_stride(p).value_or(0), channel = p.input.c;
  const T* source = static_cast<const T*>(problem.source);
  T* result = static_cast<T*>(problem.result);
  // Tasks that share an image's pixels would each clear it in pieces.
  const bool is_cleared = problem.operation == Operation::kUnpool && channels_per_task(p) < p.channels &&
                          is_dense(problem.input_shape(), p.input, true);
  cpu::parallel_for(context, is_cleared ? problem.inputs() : 0, 4 * kGrain,
                    [=](Long begin, Long end) { std::fill(result + begin, result + end, T{0}); });
  for_each_task(context, problem, [=, &problem](Five first, Long channels) {
    const Long origin = offset_of(first, problem.params.input);
    if (problem.operation == Operation::kMaxSelect) {
      return for_each_pooled(problem, first, channels, [=](Long c, Long at, Long index) {
        result[at] = index >= 0 && index < plane ? source[origin + c * channel + index * pixel] : T{0};
      });
    }
    if (pixel == channels && (channels == 1 || channel == 1)) {
      std::fill_n(result + origin, plane * channels, T{0});
    } else if (!is_cleared) {
      for (Long index = 0; index < plane; ++index) {
        for (Long c = 0; c < channels; ++c) result[origin + c * channel + index * pixel] = 0;
      }
    }
    for_each_pooled(problem, first, channels,
                    [=](Long c, Long at, Long index) { result[origin + c * channel + index * pixel] = source[at]; });
  });
}

bool applies(const Problem& problem) {
  return problem.params.recorded == kIndices && problem.inputs() > 0 && pixel_stride(problem.params);
}

void run(const Context& context, const Problem& problem) {
  if (problem.operation == Operation::kUnpool) refuse_bad_indices(context, problem);
  with_type_of_size(size_of(problem.dtype), [&](auto element) { run_as<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kPushIndices = {"push_indices", applies, run};

}  // namespace millpond::pool::tuned
