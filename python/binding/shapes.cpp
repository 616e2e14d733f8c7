// The shapes of results for tensors without data, by the core's own formulas over Python's integers or a tracer's
// symbols. Nothing is checked here: a call on outlines does that.
#include "call.h"
#include "operators/roi_shape.h"
#include "pool/problem.h"
#include "pool/window_counts.h"

namespace millpond::binding {
namespace {

class Size {
 public:
  explicit Size(int value) : value_(nb::int_(value)) {}
  explicit Size(nb::object value) : value_(std::move(value)) {}

  [[nodiscard]] const nb::object& value() const { return value_; }

  Size operator+(const Size& other) const { return Size(value_ + other.value_); }
  Size operator-(const Size& other) const { return Size(value_ - other.value_); }
  Size operator*(const Size& other) const { return Size(value_ * other.value_); }
  Size operator/(const Size& other) const { return Size(value_.floor_div(other.value_)); }
  Size operator%(const Size& other) const {
    return Size(nb::module_::import_("operator").attr("mod")(value_, other.value_));
  }
  bool operator<(const Size& other) const { return value_ < other.value_; }
  bool operator==(const Size& other) const { return value_.equal(other.value_); }

 private:
  nb::object value_;
};

// One pooled axis of Python's Windows.
class Axis {
 public:
  Axis(nb::handle shape, nb::handle windows, int number)
      : windows_(windows),
        number_(number),
        rule_(enumerator<WindowRule>(operators::kRuleNames, "rule", windows.attr("rule"))),
        length_(shape[nb::len(shape) - nb::cast<int>(windows.attr("rank")) + number]) {}

  [[nodiscard]] Size taps() const {
    return rule_ == WindowRule::kAdaptive ? pool::longest_adaptive_window(length_, of("output_size", 1))
                                          : of("kernel_size", 1);
  }

  [[nodiscard]] Size outputs() const {
    if (rule_ >= WindowRule::kAdaptive) return of("output_size", 1);
    const Size stride = nb::len(nb::object(windows_.attr("stride"))) > 0 ? of("stride", 1) : taps();
    if (rule_ == WindowRule::kSame) return pool::count_same_windows(length_, stride);
    const bool has_pairs = rule_ == WindowRule::kPadded;
    return pool::count_windows(length_, pool::window_extent(taps(), of("dilation", 1)), stride,
                               at("padding", has_pairs ? 2 * number_ : number_, 0),
                               at("padding", has_pairs ? 2 * number_ + 1 : number_, 0),
                               nb::cast<bool>(windows_.attr("ceil_mode")));
  }

  [[nodiscard]] bool is_fractional() const { return rule_ == WindowRule::kFractional; }

 private:
  [[nodiscard]] Size at(const char* list, int position, int if_empty) const {
    const nb::object values = windows_.attr(list);
    return nb::len(values) == 0 ? Size(if_empty) : Size(values[nb::len(values) == 1 ? 0 : position]);
  }
  [[nodiscard]] Size of(const char* list, int if_empty) const { return at(list, number_, if_empty); }

  nb::handle windows_;
  int number_;
  WindowRule rule_;
  Size length_;
};

nb::list pooled_shape(nb::handle shape, nb::handle windows) {
  const int rank = nb::cast<int>(windows.attr("rank"));
  nb::list result(shape);
  for (int number = 0; number < rank; ++number)
    result[nb::len(shape) - rank + number] = Axis(shape, windows, number).outputs().value();
  return result;
}

bool winners_fit_a_byte(nb::handle shape, nb::handle windows) {
  Size places(1);
  for (int number = 0; number < nb::cast<int>(windows.attr("rank")); ++number) {
    const Axis axis(shape, windows, number);
    if (axis.is_fractional()) return false;
    places = places * axis.taps();
  }
  return places < Size(pool::kPlacesInByte + 1);
}

nb::object roi_output_channels(nb::object channels, nb::handle output_size, nb::handle options) {
  std::vector<Size> bins;
  for (const nb::handle each : output_size) bins.emplace_back(nb::borrow(each));
  const auto method = enumerator<RoiMethod>(operators::kMethodNames, "method", options.attr("method"));
  return operators::roi_output_channels(Size(std::move(channels)), bins, method).value();
}

}  // namespace

void bind_shapes(nb::module_& module) {
  module.def("pooled_shape", pooled_shape);
  module.def("winners_fit_a_byte", winners_fit_a_byte);
  module.def("roi_output_channels", roi_output_channels);
}

}  // namespace millpond::binding
