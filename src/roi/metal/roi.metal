// Entry points of the ROI operators. Not yet run on Apple hardware.
#include "runtime/metal/entry.h"

#include "roi/portable/backward.h"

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

// For: floats
template <class T>
kernel void run_roi_forward(device const T* input, device const roi::Box<float>* boxes, device T* output,
                            device int* winners, MP_LAUNCH(roi::Params)) {
  MP_RUN(roi::roi_forward, input, boxes, output, winners);
}

// For: floats
template <class T>
kernel void run_roi_backward(device const T* grad_output, device const int* winners,
                             device const roi::Box<float>* boxes, device const unsigned* order,
                             device const unsigned* starts, device const unsigned* masks, device T* grad_map,
                             MP_LAUNCH(roi::Params)) {
  MP_RUN(roi::roi_backward, grad_output, winners, boxes, order, starts, masks, grad_map);
}
