// Entry points of the ROI operators. Not yet run on Apple hardware.
#include "runtime/metal/entry.h"

#include "roi/portable/backward.h"
#include "roi/portable/forward.h"
#include "roi/portable/tabled_backward.h"

// For: floats
template <class T>
kernel void run_roi_read_boxes(device const T* rows, device roi::Box<float>* boxes, device Long* faults,
                               MP_LAUNCH(roi::Params)) {
  MP_RUN(roi::roi_read_boxes, rows, boxes, faults);
}

// For: floats
template <class T>
kernel void run_roi_key_boxes(device const T* rows, device roi::Box<float>* boxes, device unsigned* keys,
                              device unsigned* numbers, device Long* faults, MP_LAUNCH(roi::Params)) {
  MP_RUN(roi::roi_key_boxes, rows, boxes, keys, numbers, faults);
}

// For: int32
template <class T>
kernel void run_roi_image_starts(device const unsigned* sorted_keys, device unsigned* starts, MP_LAUNCH(roi::Params)) {
  MP_RUN(roi::roi_image_starts, sorted_keys, starts);
}

// For: float32
template <class T>
kernel void run_roi_mask_tiles(device const roi::Box<float>* boxes, device const unsigned* order,
                               device unsigned* masks, MP_LAUNCH(roi::Params)) {
  MP_RUN(roi::roi_mask_tiles, boxes, order, masks);
}

// A buffer for the map of each level, and all of them as one array.
#define MP_MAP_BUFFERS(Pointer) \
  Pointer map0, Pointer map1, Pointer map2, Pointer map3, Pointer map4, Pointer map5, Pointer map6, Pointer map7
#define MP_MAPS(Pointer) \
  const Array<Pointer, roi::kMostLevels> maps = {{map0, map1, map2, map3, map4, map5, map6, map7}}
static_assert(roi::kMostLevels == 8, "each level needs a buffer");

#define MP_FORWARD_BUFFERS                                                                                    \
  MP_MAP_BUFFERS(device const T*), device const roi::Box<float>*boxes, device T *output, device int *winners, \
      device roi::Winner<float>*parts
#define MP_RUN_FORWARD(function) \
  MP_MAPS(device const T*);      \
  MP_RUN_GROUP(function, Meeting<roi::Winner<float>>, maps, boxes, output, winners, parts)

// For: floats
template <class T>
kernel void run_roi_gather_upright(MP_FORWARD_BUFFERS, MP_LAUNCH(WithSharing<roi::Params>)) {
  MP_RUN_FORWARD(roi::roi_gather_upright);
}

// For: floats
template <class T>
kernel void run_roi_gather_pixels(MP_FORWARD_BUFFERS, MP_LAUNCH(WithSharing<roi::Params>)) {
  MP_RUN_FORWARD(roi::roi_gather_pixels);
}

// For: floats
template <class T>
kernel void run_roi_gather_any(MP_FORWARD_BUFFERS, MP_LAUNCH(WithSharing<roi::Params>)) {
  MP_RUN_FORWARD(roi::roi_gather_any);
}

#define MP_BACKWARD_BUFFERS                                                                      \
  device const T *grad_output, device const int *winners, device const roi::Box<float>*boxes,    \
      device const unsigned *order, device const unsigned *starts, device const unsigned *masks, \
      MP_MAP_BUFFERS(device T*), device float *parts
#define MP_RUN_BACKWARD(function, Shared) \
  MP_MAPS(device T*);                     \
  MP_RUN_GROUP(function, Shared, grad_output, winners, boxes, order, starts, masks, maps, parts)

// For: floats
template <class T>
kernel void run_roi_backward_means(MP_BACKWARD_BUFFERS, MP_LAUNCH(WithSharing<roi::Params>)) {
  MP_RUN_BACKWARD(roi::roi_backward_means, roi::TileTables<float>);
}

// For: floats
template <class T>
kernel void run_roi_backward_maxima(MP_BACKWARD_BUFFERS, MP_LAUNCH(WithSharing<roi::Params>)) {
  MP_RUN_BACKWARD(roi::roi_backward_maxima, roi::TileTables<float>);
}

// For: floats
template <class T>
kernel void run_roi_backward_any(MP_BACKWARD_BUFFERS, MP_LAUNCH(WithSharing<roi::Params>)) {
  MP_RUN_BACKWARD(roi::roi_backward_any, Meeting<float>);
}
