#include "core/error.h"

namespace millpond {

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.size(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

std::string describe(const Fault& fault) {
  std::ostringstream text;
  if (fault.is_box) {
    text << "the batch index of box " << fault.position << " is " << bit_cast<float>(static_cast<int>(fault.value));
  } else {
    text << "index " << fault.value << " at position " << fault.position << " is out of bounds";
  }
  text << (fault.is_box ? ", but" : ":") << " it must be at least 0 and less than " << fault.limit;
  return text.str();
}

}  // namespace millpond
