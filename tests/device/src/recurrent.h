// One layer of LSTM or GRU in one direction, with cuDNN's layout of weights. That is all that Keras asks for.
#pragma once

#include <vector>

using Floats = std::vector<float>;

struct Recurrent {
  bool lstm, time_major;
  int steps, batch, width, units;
  std::vector<int> lengths;
  Floats input, h, c, params;

  struct Outputs { Floats sequence, h, c; };
  struct Gradients { Floats input, h, c, params; };

  Outputs Forward() const;
  Gradients Backward(const Outputs& upstream) const;
};
