// Gathers of rows, and scatters under other names. These operators run all over every program, so each declines at once
// what it has nothing to add to. They are taken on the device's key alone.
#pragma once

#include "adapter/scatter.h"

namespace millpond::adapter::gather {

inline bool holds_numbers(const c10::IValue& index) {
  return index.isTensor() && index.toTensor().defined() &&
         (index.toTensor().scalar_type() == at::kLong || index.toTensor().scalar_type() == at::kInt);
}

// If its indices stand side by side, on the device of `self`, and none is a mask.
inline std::optional<operators::Subscript> subscript_of(const Call& call, const Tensor& self,
                                                        at::ArrayRef<c10::IValue> indices) {
  operators::Subscript subscript;
  if (static_cast<std::int64_t>(indices.size()) > self.dim()) return std::nullopt;
  for (int axis = 0; axis < static_cast<int>(indices.size()); ++axis) {
    if (indices[axis].isNone() || !indices[axis].toTensor().defined()) continue;
    if (subscript.indices.empty()) subscript.first_axis = axis;
    const Tensor& index = indices[axis].toTensor();
    const bool is_next = axis == subscript.first_axis + static_cast<int>(subscript.indices.size());
    if (!is_next || !holds_numbers(indices[axis]) || index.device() != self.device() || index.dim() > kMaxRank)
      return std::nullopt;
    subscript.indices.push_back(call.view(index));
  }
  return subscript;
}

// A shorter gather takes no longer than its launch, whoever makes that.
inline bool is_worth_taking(const Tensor& self, const c10::IValue& index) {
  constexpr std::int64_t kLeastEntries = 1024;
  return holds_numbers(index) && index.toTensor().numel() >= kLeastEntries && self.dim() <= kMaxRank;
}

inline void index_select(Request& request) {
  const Tensor& self = request.tensor();
  const std::int64_t dim = request.integer();
  const c10::IValue& index = request.any();
  if (!is_worth_taking(self, index) || index.toTensor().dim() != 1 || index.toTensor().device() != self.device() ||
      dim < -self.dim() || dim >= self.dim()) {
    return request.decline();
  }
  Call call(self);
  const operators::Subscript subscript{static_cast<int>(dim < 0 ? dim + self.dim() : dim),
                                       {call.view(index.toTensor())}};
  host.core->gather_rows(call, call.view(self), subscript, true) ? request.reply(call.output()) : request.decline();
}

inline void index(Request& request) {
  const Tensor& self = request.tensor();
  const at::ArrayRef<c10::IValue> indices = request.any().toListRef();
  if (std::none_of(indices.begin(), indices.end(),
                   [&](const c10::IValue& each) { return is_worth_taking(self, each); }))
    return request.decline();
  Call call(self);
  const std::optional<operators::Subscript> subscript = subscript_of(call, self, indices);
  const bool fits = subscript && host.core->gather_rows(call, call.view(self), *subscript, false);
  fits ? request.reply(call.output()) : request.decline();
}

inline void index_put(Request& request) {
  const Tensor& self = request.tensor();
  const at::ArrayRef<c10::IValue> indices = request.any().toListRef();
  const Tensor& values = request.tensor();
  // Masks alone pick no element twice.
  if (!request.flag() || std::none_of(indices.begin(), indices.end(), holds_numbers)) return request.decline();
  Call call(self);
  const std::optional<operators::Subscript> subscript = subscript_of(call, self, indices);
  expect(subscript && host.core->accumulate_at(call, call.writable_view(self), *subscript, call.view(values)));
  request.reply(self);
}

inline void embedding_backward(Request& request) {
  const Tensor& grad = request.tensor();
  const Tensor& indices = request.tensor();
  const std::int64_t rows = request.integer();
  const std::int64_t padding = request.integer();
  if (grad.dim() == 0 || grad.numel() == 0 || !grad.is_floating_point() || padding >= rows) return request.decline();
  const std::int64_t width = grad.size(-1);
  expect(grad.numel() == indices.numel() * width && rows > 0);
  scatter::Scatter scatter(grad.new_zeros({}).expand({rows, width}), indices.reshape({-1, 1}),
                           grad.reshape({-1, width}));
  const bool takes_mean = request.flag();
  scatter.options = {"embedding", 0, takes_mean ? Reduce::kMean : Reduce::kSum, !takes_mean};
  const Tensor result = scatter.compute({}, false);
  if (padding >= 0) result.select(0, padding).zero_();
  request.reply(result);
}

// The general path makes an index of these, and calls our operators.
inline void bincount(Request& request) {
  request.skip(1);
  expect(!request.tensor_if_given().defined());
  request.decline();
}

inline void segment_reduce(Request& /*request*/) { throw Unfit{}; }

inline void add_routes(std::vector<Route>& routes) {
  const std::initializer_list<std::pair<const char*, Serve>> all = {
      {"aten::index_select", index_select},
      {"aten::index.Tensor", index},
      {"aten::_index_put_impl_", index_put},
      {"aten::embedding_dense_backward", embedding_backward},
      {"aten::bincount", bincount},
      {"aten::segment_reduce", segment_reduce},
      {"aten::_segment_reduce_backward", segment_reduce}};
  for (const auto& [name, serve] : all) routes.push_back({name, serve, nullptr, true});
}

}  // namespace millpond::adapter::gather
