// Scatter reductions: our own operators, and those of aten.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <c10/core/InferenceMode.h>

#include "adapter/derivative.h"
#include "adapter/request.h"

namespace millpond::adapter::scatter {

using operators::ScatterOptions;

inline void set_alpha(ScatterOptions& options, const c10::IValue& alpha) {
  expect(alpha.isInt() || alpha.isDouble() || alpha.isBool());
  options.alpha = alpha.toScalar().toDouble();
  if (!alpha.isDouble()) options.exact_alpha = alpha.toScalar().toLong();
}

inline ScatterOptions read_options(Request& request) {
  ScatterOptions options;
  options.name = request.text().c_str();
  options.dim = operators::saturated(request.integer());
  options.reduce = request.one_of<Reduce>(operators::kReduceNames);
  options.include_self = request.flag();
  set_alpha(options, request.any());
  return options;
}

// The index in the shape of `view`. A hook may hand it back dense, so then it is saved without the axes along which it
// is expanded, on which the record's layout depends.
inline Tensor index_to_save(const Tensor& index, const ConstTensorView& view, int dim) {
  Dims shape = view.shape;
  if (at::SavedTensorDefaultHooks::get_hooks()) {
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (axis != dim && view.strides[axis] == 0 && shape[axis] > 1) shape[axis] = 1;
    }
  }
  return index.sizes() == array_of(shape) ? index : index.as_strided(array_of(shape), array_of(view.strides));
}

// A scatter with its index in the rank of `src`, as the core takes it.
struct Scatter {
  Call call;
  Tensor self, index, src, plan;
  ConstTensorView index_view;
  ScatterOptions options;

  Scatter(const Tensor& self, const Tensor& index, const Tensor& src)
      : call(self), self(self), index(index), src(src), index_view(call.view(index)) {}

  // Into a new tensor, unless `out` is defined.
  Tensor compute(const Tensor& out, bool keep) {
    const auto target = out.defined() ? std::optional(call.writable_view(out)) : std::nullopt;
    host.core->scatter_reduce(call, call.view(self), index_view, call.view(src), call.view_if_defined(plan), target,
                              keep, options);
    return out.defined() ? out : call.output();
  }

  [[nodiscard]] Step gradient_step(bool of_self) const {
    static const auto operation = own_operator("scatter_backward");
    const c10::IValue alpha = options.exact_alpha ? c10::IValue(*options.exact_alpha) : c10::IValue(options.alpha);
    return {&operation,
            stack_of(src.sizes(), of_self, options.name, options.dim,
                     operators::kReduceNames[static_cast<int>(options.reduce)].data(), options.include_self, alpha),
            0};
  }
};

// Follows a write that stock's own kernels above the device's key will not see.
template <class Write>
void as_new_version(const Tensor& out, Write&& write) {
  TORCH_CHECK(!out.is_inference() || c10::InferenceMode::is_enabled(),
              "Inplace update to inference tensor outside InferenceMode is not allowed. You can make a clone to get a "
              "normal tensor before doing inplace update.");
  write();
  torch::autograd::impl::bump_version(out);
}

inline Step gather_step(at::IntArrayRef src_shape, int dim) {
  static const auto operation = own_operator("gather");
  return {&operation, stack_of(src_shape, dim), 0};
}

// Saves what the general path does, in its order: for a plain sum (index, plan), and otherwise (index, src, self,
// plan, record, out). Inputs come first, so that one which cannot be saved is refused before `self` is changed.
inline Tensor train(Scatter& scatter, bool in_place) {
  const ScatterOptions& options = scatter.options;
  const Tensor& self = scatter.self;
  if (in_place) torch::autograd::check_inplace(self, true);
  const bool self_passes = options.reduce == Reduce::kSum && options.include_self;
  const bool src_gathers = self_passes && options.alpha == 1;
  const bool saves = !self_passes || scatter.src.requires_grad();
  const bool reads_values = options.reduce > Reduce::kMean && !operators::takes_first(options.reduce);

  History history("MillpondScatterBackward", self, scatter.src);
  history.add(self_passes ? Step{} : scatter.gradient_step(true));
  history.add(src_gathers ? gather_step(scatter.src.sizes(), options.dim) : scatter.gradient_step(false));
  if (saves) history.save(index_to_save(scatter.index, scatter.index_view, options.dim));
  if (saves && !src_gathers) {
    history.save(reads_values ? scatter.src : Tensor());
    history.save(!reads_values || !options.include_self ? Tensor() : in_place ? self.clone() : self);
  }

  Tensor out = self;
  if (in_place) {
    as_new_version(self, [&] { scatter.compute(self, saves); });
    history.changed(self);
  } else {
    out = scatter.compute({}, saves);
    history.made(out);
  }

  if (saves) history.save(scatter.plan.defined() ? scatter.plan : scatter.call.plan);
  if (saves && !src_gathers) {
    history.save(scatter.call.record);
    reads_values&& options.reduce != Reduce::kProd ? history.save_result(out) : history.save({});
  }
  history.announce();
  return out;
}

inline Tensor reduce(const Request& request, Scatter& scatter) {
  if (request.trains(scatter.self) || request.trains(scatter.src)) return train(scatter, false);
  return scatter.compute({}, operators::takes_first(scatter.options.reduce));
}

inline void update(const Request& request, Scatter& scatter) {
  if (request.trains(scatter.self) || request.trains(scatter.src)) {
    train(scatter, true);
  } else {
    as_new_version(scatter.self, [&] { scatter.compute(scatter.self, false); });
  }
}

// A hook may hand a tensor back with other strides, or at any address.
inline Tensor dense(const Tensor& vector) {
  const bool is_usable = !vector.defined() || (vector.is_contiguous() &&
                                               reinterpret_cast<std::uintptr_t>(vector.const_data_ptr()) % 16 == 0);
  return is_usable ? vector : vector.clone(at::MemoryFormat::Contiguous);
}

namespace own {

inline Scatter read_tensors(Request& request) { return {request.tensor(), request.tensor(), request.tensor()}; }

inline void scatter_reduce(Request& request) {
  Scatter scatter = read_tensors(request);
  scatter.plan = request.tensor_if_given();
  scatter.options = read_options(request);
  const bool has_winners = operators::takes_first(scatter.options.reduce);
  expect(!has_winners || scatter.self.numel() > 0);
  const Tensor out = reduce(request, scatter);
  request.reply(out, or_absent(has_winners ? scatter.call.record.view(out.sizes()) : Tensor(), out));
}

inline void scatter_into(Request& request) {
  const Tensor& out = request.tensor();
  const bool in_place = request.flag();
  Scatter scatter = read_tensors(request);
  scatter.plan = request.tensor_if_given();
  scatter.options = read_options(request);
  if (in_place) return update(request, scatter);
  expect(out.sizes() == scatter.self.sizes() && !request.trains(out) && !request.trains(scatter.self) &&
         !request.trains(scatter.src));
  as_new_version(out, [&] { scatter.compute(out, false); });
}

inline void scatter_backward(Request& request) {
  const Tensor& grad = request.tensor();
  const Tensor& index = request.tensor();
  const Tensor src = request.tensor_if_given();
  const Tensor self = request.tensor_if_given();
  const Tensor plan = dense(request.tensor_if_given());
  const Tensor record = dense(request.tensor_if_given());
  const Tensor out = request.tensor_if_given();
  const Dims src_shape = request.integers();
  const bool of_self = request.flag();
  const ScatterOptions options = read_options(request);
  expect(!request.trains(grad) && !request.trains(src) && !request.trains(self) && !request.trains(out));
  expect(record.defined() || (options.reduce == Reduce::kSum && options.include_self));
  Call call(grad);
  const ScatterSaved saved{call.view_if_defined(record), call.view_if_defined(src), call.view_if_defined(out),
                           call.view_if_defined(self)};
  host.core->scatter_backward(call, call.view(grad), call.view(index), call.view_if_defined(plan), saved, src_shape,
                              of_self, options);
  request.reply(call.output());
}

inline ScatterOptions gather_options(Request& request) { return {"gather", operators::saturated(request.integer())}; }

inline void gather(Request& request) {
  const Tensor& input = request.tensor();
  const Tensor& index = request.tensor();
  const Tensor plan = dense(request.tensor_if_given());
  const Dims shape = request.integers();
  const ScatterOptions options = gather_options(request);
  Call call(input);
  host.core->scatter_backward(call, call.view(input), call.view(index), call.view_if_defined(plan), {}, shape, false,
                              options);
  if (request.trains(input)) {
    static const auto operation = own_operator("gather_backward");
    const History history("MillpondGatherBackward", input);
    history.add({&operation, stack_of(input.sizes(), options.dim), 0});
    history.made(call.output());
    history.save(index_to_save(index, call.view(index), options.dim));
    history.save(plan);
    history.announce();
  }
  request.reply(call.output());
}

inline void gather_backward(Request& request) {
  const Tensor& grad = request.tensor();
  const Tensor& index = request.tensor();
  const Tensor plan = dense(request.tensor_if_given());
  Scatter scatter(grad.new_zeros({}).expand(array_of(request.integers())), index, grad);
  scatter.plan = plan;
  scatter.options = gather_options(request);
  request.reply(reduce(request, scatter));
}

}  // namespace own

namespace aten {

inline int wrapped(std::int64_t dim, const Tensor& self) {
  expect(self.dim() <= kMaxRank && dim >= -self.dim() && dim < self.dim());
  return static_cast<int>(dim < 0 ? dim + self.dim() : dim);
}

// Reduces the elements of `src` that `index` covers.
inline Scatter by_element(const Tensor& self, int dim, const Tensor& index, const c10::IValue& values) {
  Tensor src = values.isTensor() ? values.toTensor() : self.new_full({}, values.toScalar()).expand(index.sizes());
  expect(index.dim() == self.dim() && src.dim() == self.dim());
  for (int axis = 0; axis < self.dim(); ++axis) {
    expect(index.size(axis) <= src.size(axis) && (axis == dim || index.size(axis) <= self.size(axis)));
    if (index.size(axis) < src.size(axis)) src = src.narrow(axis, 0, index.size(axis));
  }
  expect(index.numel() > 0 || index.scalar_type() == at::kLong);
  return {self, index, src};
}

// Reduces whole slices of `source`, with one index value each.
inline Scatter by_slice(const Tensor& self, int dim, const Tensor& index, const c10::IValue& values) {
  const Tensor& source = values.toTensor();
  expect(index.dim() <= 1 && source.dim() == self.dim());
  for (int axis = 0; axis < self.dim(); ++axis)
    expect(source.size(axis) == (axis == dim ? index.numel() : self.size(axis)));
  Scatter scatter(self, index, source);
  scatter.index_view.shape = scatter.index_view.strides = {};
  for (int axis = 0; axis < self.dim(); ++axis) {
    scatter.index_view.shape.push_back(axis == dim ? index.numel() : 1);
    scatter.index_view.strides.push_back(axis == dim && index.dim() > 0 ? index.stride(0) : 1);
  }
  return scatter;
}

inline Reduce read_reduction(Request& request) {
  const std::string& name = request.text();
  const std::optional<Reduce> reduce = name == "max"   ? Reduce::kMax
                                       : name == "min" ? Reduce::kMin
                                                       : operators::named<Reduce>(operators::kReduceNames, name);
  expect(reduce && *reduce <= Reduce::kMin);
  return *reduce;
}

// Each of these reads the arguments that follow `src`.
inline ScatterOptions scatter_add(Request& /*request*/) { return {"scatter_add"}; }

inline ScatterOptions index_add(Request& request) {
  ScatterOptions options{"index_add"};
  set_alpha(options, request.any());
  return options;
}

inline ScatterOptions scatter_reduce(Request& request) {
  return {"scatter_reduce", 0, read_reduction(request), request.flag()};
}

inline ScatterOptions index_reduce(Request& request) {
  const Reduce reduce = read_reduction(request);
  expect(reduce != Reduce::kSum);
  return {"index_reduce", 0, reduce, request.flag()};
}

inline ScatterOptions legacy_scatter(Request& request) {
  const std::string& name = request.text();
  expect(name == "add" || name == "multiply");
  return {"scatter", 0, name == "add" ? Reduce::kSum : Reduce::kProd};
}

template <decltype(&by_element) kGroup, decltype(&scatter_add) kReadOptions>
struct Overloads {
  static Scatter read(Request& request) {
    const Tensor& self = request.tensor();
    const int dim = wrapped(request.integer(), self);
    const Tensor& index = request.tensor();
    Scatter scatter = kGroup(self, dim, index, request.any());
    scatter.options = kReadOptions(request);
    scatter.options.dim = dim;
    return scatter;
  }

  static void functional(Request& request) {
    Scatter scatter = read(request);
    request.reply(reduce(request, scatter));
  }

  static void in_place(Request& request) {
    Scatter scatter = read(request);
    request.is_on_autograd_key ? update(request, scatter) : void(scatter.compute(scatter.self, false));
    request.reply(scatter.self);
  }

  static void out(Request& request) {
    Scatter scatter = read(request);
    const Tensor& out = request.tensor();
    expect(out.sizes() == scatter.self.sizes());
    request.reply(scatter.compute(out, false));
  }

  static void add_routes(std::vector<Route>& routes, const std::string& name, const std::string& overload = "") {
    const std::string suffix = overload.empty() ? "" : "." + overload;
    routes.push_back({"aten::" + name + suffix, functional});
    routes.push_back({"aten::" + name + "_" + suffix, in_place});
    routes.push_back({"aten::" + name + (overload.empty() ? ".out" : suffix + "_out"), out});
  }
};

}  // namespace aten

inline void add_routes(std::vector<Route>& routes) {
  using namespace aten;
  routes.insert(routes.end(), {{"millpond::scatter_reduce", own::scatter_reduce},
                               {"millpond::scatter_into", own::scatter_into},
                               {"millpond::scatter_backward", own::scatter_backward},
                               {"millpond::gather", own::gather},
                               {"millpond::gather_backward", own::gather_backward}});
  Overloads<by_element, scatter_add>::add_routes(routes, "scatter_add");
  Overloads<by_element, scatter_reduce>::add_routes(routes, "scatter_reduce", "two");
  Overloads<by_element, legacy_scatter>::add_routes(routes, "scatter", "reduce");
  Overloads<by_element, legacy_scatter>::add_routes(routes, "scatter", "value_reduce");
  Overloads<by_slice, index_add>::add_routes(routes, "index_add");
  Overloads<by_slice, index_reduce>::add_routes(routes, "index_reduce");
}

}  // namespace millpond::adapter::scatter
