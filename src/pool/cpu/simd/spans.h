// Tables of where a block's windows lie, so that the loops over its pixels do no window arithmetic.
#pragma once

#include "pool/cpu/simd/block.h"

namespace millpond::pool::tuned {
inline namespace MILLPOND_ISA {

// For one axis. A maximum's position is the sum of a number from each.
template <class W>
struct Spans {
  Span* spans;
  W* weights;    // Of each gradient that is read, in an average.
  int* origins;  // Of its window, as a number, in a maximum.
  Range<Long> read{};
  Long stride = 0;           // Of the source.
  Long step = 0;             // Between taps.
  int number_step = 0;       // What a tap adds to the position.
  Long first = -1;           // The written coordinate that the table starts at.
  bool lists_inputs = true;  // Going backward. Otherwise only the outputs are listed.

  Spans(char*& scratch, Long written, Long gradients)
      : spans(simd::take<Span>(scratch, written)),
        weights(simd::take<W>(scratch, gradients)),
        origins(reinterpret_cast<int*>(weights)) {}

  // `unit` is what a tap, or for an index a coordinate, counts for in a position. Returns the length that is read.
  Long cover(const Problem& problem, Axis<Long> axis, Range<Long> written, Long source_stride, Long unit) {
    if (first != written.begin || stride != source_stride) {
      first = written.begin;
      stride = source_stride;
      step = stride * lesser(axis.dilation, axis.length);
      number_step =
          static_cast<int>(problem.params.recorded == kPlaces ? unit : unit * lesser(axis.dilation, axis.length));
      problem.writes_input_side() ? list_outputs(problem.params, axis, written, unit)
                                  : list_taps(problem.params, axis, written, unit);
    }
    return read.end - read.begin;
  }

  // Whether the table's input `at` lies in the same windows as the one before.
  [[nodiscard]] MP_FN bool repeats(Long at) const {
    return at > 0 && spans[at].first == spans[at - 1].first && spans[at].count == spans[at - 1].count;
  }

 private:
  static Long counted(const Params& p, Window<Long> window) {
    return p.divisor.fixed != 0 ? 1 : counted_taps(p.divisor, window);
  }

  void list_taps(const Params& p, Axis<Long> axis, Range<Long> outputs, Long unit) {
    const Long last = window_at(p.placement, axis, outputs.end - 1).origin + (axis.taps - 1) * axis.dilation;
    read.begin = clamped<Long>(window_at(p.placement, axis, outputs.begin).origin, 0, axis.length);
    read.end = clamped(last + 1, read.begin, axis.length);
    for (Long output = outputs.begin; output < outputs.end; ++output) {
      const Window<Long> window = window_at(p.placement, axis, output);
      const Long taps = greater<Long>(window.real.end - window.real.begin, 0);
      const Long from = taps > 0 ? window.origin + window.real.begin * axis.dilation : read.begin;
      spans[output - first] = {(from - read.begin) * stride, static_cast<int>(taps),
                               static_cast<int>((p.recorded == kPlaces ? window.real.begin : from) * unit),
                               static_cast<double>(counted(p, window))};
    }
  }

  void list_outputs(const Params& p, Axis<Long> axis, Range<Long> inputs, Long unit) {
    read.begin = lesser(outputs_near(p.placement, axis, inputs.begin).begin, axis.outputs);
    read.end = greater(outputs_near(p.placement, axis, inputs.end - 1).end, read.begin);
    // An input's span starts at the first window that ends after it, and stops at the first that begins after it.
    Long started = inputs.begin, stopped = inputs.begin;
    const auto pass_window = [&](Long output, Range<Long> held) {
      if (!lists_inputs) return;
      const int number = static_cast<int>(output - read.begin);
      for (; started < lesser(held.end, inputs.end); ++started)
        spans[started - first] = {number * stride, 0, number, 1};
      for (; stopped < lesser(held.begin, inputs.end); ++stopped)
        spans[stopped - first].count = number - spans[stopped - first].first;
    };
    for (Long output = read.begin; output < read.end; ++output) {
      const Window<Long> window = window_at(p.placement, axis, output);
      pass_window(output, {window.origin, window.origin + window.real.end});
      if (p.recorded == kPlaces) {
        origins[output - read.begin] = static_cast<int>((window.origin - first) * unit);
      } else {
        weights[output - read.begin] = 1 / static_cast<W>(counted(p, window));
      }
    }
    pass_window(read.end, {inputs.end, inputs.end});
  }
};

template <class W>
struct Tables {
  Spans<W> z, y, x;

  Tables(const Problem& problem, Five most_written, Five most_read, char*& scratch)
      : z(scratch, most_written.z, problem.writes_input_side() ? most_read.z : 0),
        y(scratch, most_written.y, problem.writes_input_side() ? most_read.y : 0),
        x(scratch, most_written.x, problem.writes_input_side() ? most_read.x : 0) {}

  // `stride_of(side, size that is read)` gives the source's strides. It may rely on the sides after its own.
  template <class StrideOf>
  Extents cover(const Problem& problem, const Blocks& blocks, Long task, StrideOf stride_of) {
    const Params& p = problem.params;
    const Long row_unit = p.recorded == kPlaces ? p.x.taps : p.recorded == kIndices ? p.x.length : 0;
    const Long slice_unit = row_unit * (p.recorded == kPlaces ? p.y.taps : p.y.length);
    const Five first = blocks.first_of(task);
    const Five size = blocks.size_from(first);
    Five read = size;
    read.x = x.cover(problem, p.x, {first.x, first.x + size.x}, stride_of(&Five::x, read), 1);
    if (reads_whole_rows(problem, size.x)) read.x = p.x.length;
    read.y = y.cover(problem, p.y, {first.y, first.y + size.y}, stride_of(&Five::y, read), row_unit);
    read.z = z.cover(problem, p.z, {first.z, first.z + size.z}, stride_of(&Five::z, read), slice_unit);
    return {first, size, {first.n, first.c, z.read.begin, y.read.begin, x.read.begin}, read};
  }
};

MP_FN bool is_narrow(const Problem& problem) {
  return problem.dtype == DType::kFloat16 || problem.dtype == DType::kBFloat16;
}

// Dividing a vector is slow, and the error of a reciprocal is lost in the rounding to 16 bits.
template <class V, class W>
MP_FN V divided(V sums, W divisor, bool is_narrow) {
  return is_narrow ? sums * (1 / divisor) : sums / divisor;
}

}  // namespace MILLPOND_ISA
}  // namespace millpond::pool::tuned
