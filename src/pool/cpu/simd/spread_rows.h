// The gradient of an average along one row, with vectors along that row.
//
// The inputs from one window's origin to the next one's are a segment. All of them lie in the same `depth` windows, and
// its first few, the head, in one more. So two sums over adjacent windows give a whole segment.
#pragma once

#include "pool/cpu/simd/spans.h"
#include "runtime/cpu/simd/shuffle.h"

namespace millpond::pool::tuned {
inline namespace MILLPOND_ISA {

template <class W>
class RowSpreader {
 public:
  // Takes the rest of the scratch memory: two ints for each input, and spread_cells.
  RowSpreader(const Params& p, Long most_written, char* scratch)
      : axis_(p.x),
        placement_(p.placement),
        depth_(segment_depth(p)),
        head_ends_(simd::take<int>(scratch, most_written)),
        ends_(simd::take<int>(scratch, most_written)),
        shares_(reinterpret_cast<W*>(scratch)) {}

  // For rows that write `inputs` from the gradients that `x` reads.
  void cover(const Spans<W>& x, Range<Long> inputs) {
    if (first_input_ == inputs.begin) return;
    first_input_ = inputs.begin;
    length_ = inputs.end - inputs.begin;
    const Long first = segment_of(inputs.begin);
    segments_ = segment_of(inputs.end - 1) + 1 - first;
    weights_ = x.weights;
    read_ = x.read.end - x.read.begin;
    margin_ = read_ > 0 ? x.read.begin - (first - depth_) : 0;
    __builtin_memset(shares_, 0, (depth_ + segments_ + 2 * N) * sizeof(W));
    if (is_strided_by(1) || is_strided_by(2)) return;
    const auto within = [&](Long input) { return static_cast<int>(clamped<Long>(input - inputs.begin, 0, length_)); };
    for (Long at = 0; at < segments_; ++at) {
      head_ends_[at] = within(head_end(first + at));
      ends_[at] = within(window_at(placement_, axis_, first + at + 1).origin);
    }
  }

  // Reads and writes up to a vector past each row.
  MP_FN void spread(const W* gradients, W scale, W* row) const {
    for (Long at = 0; at < read_; at += N) {
      const V share = simd::load<N>(gradients + at) * simd::load<N>(weights_ + at) * scale;
      simd::store_bits(shares_ + margin_ + at, lanes_before(read_ - at) ? share : V{});
    }
    if (is_strided_by(1)) {
      for (Long at = 0; at < length_; at += N) simd::store_bits(row + at, sum_back(at, depth_));
    } else {
      is_strided_by(2) ? interleave_pairs(row) : fill_segments(row);
    }
  }

 private:
  static constexpr int N = simd::kLanes<W>;
  using V = simd::Vec<W, N>;

  [[nodiscard]] MP_FN bool is_strided_by(Long stride) const { return placement_ == kSliding && axis_.stride == stride; }

  // The last windows may be past the outputs. They have no share.
  [[nodiscard]] Long segment_of(Long input) const {
    return placement_ == kSliding ? (input + axis_.before) / axis_.stride
                                  : outputs_near(placement_, axis_, input).end - 1;
  }

  [[nodiscard]] Long head_end(Long segment) const {
    if (placement_ == kSliding) return sliding_window(axis_, segment - depth_).origin + axis_.taps;
    if (segment == 0) return 0;
    const Window<Long> previous = window_at(placement_, axis_, segment - 1);
    return previous.origin + previous.padded;
  }

  static MP_FN auto lanes_before(Long end) { return simd::lane_numbers<Rank<W>, N>() < static_cast<Rank<W>>(end); }

  // For each of N segments, the shares of its own window and the `count - 1` before it.
  [[nodiscard]] MP_FN V sum_back(Long segment, Long count) const {
    V sum{};
    for (Long back = 0; back < count; ++back) sum += simd::load<N>(shares_ + depth_ + segment - back);
    return sum;
  }

  MP_FN void interleave_pairs(W* row) const {
    const Long odd_start = (first_input_ + axis_.before) % 2, head_depth = axis_.taps - depth_;
    for (Long at = 0; at < length_; at += 2 * N) {
      const V heads = sum_back(at / 2 + odd_start, head_depth), tails = sum_back(at / 2, depth_);
      const V even = odd_start != 0 ? tails : heads, odd = odd_start != 0 ? heads : tails;
      simd::store_bits(row + at, simd::interleave<0>(even, odd));
      if (at + N < length_) simd::store_bits(row + at + N, simd::interleave<1>(even, odd));
    }
  }

  // What a segment writes past its end, the next one overwrites.
  MP_FN void fill_segments(W* row) const {
    Long begin = 0;
    for (Long first = 0; first < segments_; first += N) {
      const V tails = sum_back(first, depth_), heads = tails + simd::load<N>(shares_ + first);
      for (int lane = 0, count = static_cast<int>(lesser<Long>(segments_ - first, N)); lane < count; ++lane) {
        const V head = simd::splat<N>(simd::lane_of<W>(heads, lane));
        const V tail = simd::splat<N>(simd::lane_of<W>(tails, lane));
        const Long head_end = head_ends_[first + lane], end = ends_[first + lane];
        for (Long at = begin; at < end; at += N) simd::store_bits(row + at, lanes_before(head_end - at) ? head : tail);
        begin = end;
      }
    }
  }

  Axis<Long> axis_;
  int placement_;
  Long depth_;
  int *head_ends_, *ends_;
  W* shares_;  // Of the windows from `depth_` before the first segment, with zeros for those that are not read.
  const W* weights_ = nullptr;
  Long first_input_ = -1, length_ = 0, segments_ = 0, read_ = 0, margin_ = 0;
};

}  // namespace MILLPOND_ISA
}  // namespace millpond::pool::tuned
