// Max unpooling and its gradient, a step for each pooled element.
// Owner:      a task owns a few channels of one image, or a band of its pixels.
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

// Channels-last images are larger than the cache. But the indices of a pooling whose windows do not overlap fall in
// bands, which can be cleared and filled one at a time. Returns false, having written nothing, for any others.
template <class T>
bool unpool_in_bands(const Context& context, const Problem& problem) {
  constexpr Long kMostBands = 256;
  const Params& p = problem.params;
  const Long layers = p.z.outputs > 1 ? p.z.outputs : p.y.outputs;
  const Long bands = lesser(lesser(kMostBands / p.batch, layers), input_plane(&p) * p.channels / kGrain);
  const Five pooled = problem.output_shape();
  if (bands < 2 || p.channels == 1 || !is_dense(problem.input_shape(), p.input, true) ||
      !is_dense(pooled, p.output, true) || !is_dense(pooled, p.positions, true))
    return false;
  const Long channels = p.channels, plane = input_plane(&p), per_layer = output_plane(&p) / layers * channels;
  const auto first_of = [&](Long band) {
    return (band / bands * layers + layers * (band % bands) / bands) * per_layer;
  };
  const Long* indices = problem.indices();

  std::array<Range<Long>, kMostBands> reached{};
  cpu::parallel_for(context, p.batch * bands, 1, [&](Long begin, Long end) {
    for (Long band = begin; band < end; ++band) {
      Long least = plane, most = -1;
      for (Long at = first_of(band), past = first_of(band + 1); at < past; ++at)
        least = lesser(least, indices[at]), most = greater(most, indices[at]);
      reached[band] = {least, lesser(most, plane) + 1};
    }
  });
  for (Long band = 0; band < p.batch * bands; ++band) {
    if (reached[band].begin < (band % bands > 0 ? reached[band - 1].end : 0) || reached[band].end > plane) return false;
  }

  cpu::parallel_for(context, p.batch * bands, 1, [&](Long begin, Long end) {
    const T* source = static_cast<const T*>(problem.source);
    for (Long band = begin; band < end; ++band) {
      T* image = static_cast<T*>(problem.result) + band / bands * plane * channels;
      const Long last = (band + 1) % bands > 0 ? reached[band + 1].begin : plane;
      std::fill(image + (band % bands > 0 ? reached[band].begin : 0) * channels, image + last * channels, T{0});
      for (Long at = first_of(band), past = first_of(band + 1), width = channels; at < past; at += width) {
        for (Long c = 0; c < width; ++c) image[indices[at + c] * width + c] = source[at + c];
      }
    }
  });
  return true;
}

// T only has the element's size.
template <class T>
void run_as(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  if (problem.operation == Operation::kUnpool) {
    if (problem.outputs() > 0 && unpool_in_bands<T>(context, problem)) return;
    refuse_bad_indices(context, problem);
  }
  const Long plane = input_plane(&p), pixel = pixel_stride(p).value_or(0), channel = p.input.c;
  const T* source = static_cast<const T*>(problem.source);
  T* result = static_cast<T*>(problem.result);
  for_each_task(context, problem, [=, &problem](Five first, Long channels) {
    const Long origin = offset_of(first, problem.params.input);
    if (problem.operation == Operation::kMaxSelect) {
      return for_each_pooled(problem, first, channels, [=](Long c, Long at, Long index) {
        result[at] = index >= 0 && index < plane ? source[origin + c * channel + index * pixel] : T{0};
      });
    }
    if (pixel == channels && (channels == 1 || channel == 1)) {
      std::fill_n(result + origin, plane * channels, T{0});
    } else {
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
  with_type_of_size(size_of(problem.dtype), [&](auto element) { run_as<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kPushIndices = {"push_indices", applies, run};

}  // namespace millpond::pool::tuned
