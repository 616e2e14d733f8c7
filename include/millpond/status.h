// The result of every public function.
#pragma once

#include <string>
#include <utility>

namespace millpond {

enum class StatusCode {
  kOk,
  kInvalidArgument,    ///< A shape, stride or parameter breaks a rule.
  kUnsupportedType,    ///< The operator, or the device, does not take this dtype.
  kIndexOutOfRange,    ///< An index value, or a box's image number, points outside its tensor.
  kWorkspaceTooSmall,  ///< Context::workspace gave no memory. The message has the size needed.
  kDeviceError,        ///< The device is absent from this build, or its runtime failed.
};

class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  [[nodiscard]] bool ok() const { return code_ == StatusCode::kOk; }
  [[nodiscard]] StatusCode code() const { return code_; }
  /// Names the operator, the argument, its value and the rule.
  [[nodiscard]] const std::string& message() const { return message_; }

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

}  // namespace millpond
