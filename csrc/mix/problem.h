// A layer mix, as the kernels take it.
//
//   result_j = sum_i weights[i][j] * normalised(layer_i)
#pragma once

#include "core/view.h"

namespace recurra {

// The numbers are the places in NORMS of _mix/config.py.
enum class Norm {
  kNone,
  kBatch,  // one mean and variance for each layer, over the tokens that are not masked
  kToken,  // one for each layer and token
};

// Every tensor is (outer, rows, width). A token is one of its rows.
struct Mix {
  Dtype dtype = Dtype::kFloat32;  // the compute dtype, which all the tensors share
  Index outer = 0, rows = 0, width = 0;
  Index sources = 0, outputs = 0;
  const View* layers = nullptr;
  const void* weights = nullptr;  // (sources, outputs), contiguous in the compute dtype
  View mask;                      // one flag for each token; in a masked one, NaN and inf are zero
  Norm norm = Norm::kNone;
  double epsilon = 0;
  // The mean and the inverse deviation, contiguous in the compute dtype: (sources, 1, 2) for
  // kBatch and (sources, tokens, 2) for kToken, where a forward pass may do without.
  void* statistics = nullptr;

  Index tokens() const { return outer * rows; }
};

// Results and the layers' gradients are contiguous.
struct MixForward : Mix {
  const View* results = nullptr;
};

struct MixBackward : Mix {
  const View* incoming = nullptr;
  const View* grad_layers = nullptr;  // any may be absent
  void* grad_weights = nullptr;       // as `weights`, or null
};

}  // namespace recurra
