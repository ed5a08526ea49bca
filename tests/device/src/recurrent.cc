#include "recurrent.h"

#include <algorithm>
#include <cmath>

namespace {

float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// A matrix and its bias, by their offsets in `params`.
struct Affine {
  int rows, columns, matrix, bias;

  Floats Apply(const Floats& params, const float* x) const {
    Floats y(&params[bias], &params[bias] + rows);
    for (int i = 0; i < rows; ++i)
      for (int j = 0; j < columns; ++j) y[i] += params[matrix + i * columns + j] * x[j];
    return y;
  }
  void AddGradients(const Floats& params, const float* x, const Floats& dy, Floats& dparams, float* dx) const {
    for (int i = 0; i < rows; ++i) {
      dparams[bias + i] += dy[i];
      for (int j = 0; j < columns; ++j) {
        dparams[matrix + i * columns + j] += dy[i] * x[j];
        dx[j] += dy[i] * params[matrix + i * columns + j];
      }
    }
  }
};

// The state before a time step, and the gates that the step computed from it.
struct Moment { Floats h, c, gates, from_state; };

// One row of the batch, run to its length.
struct Row {
  Row(const Recurrent& layer, int row) : layer(layer), row(row), n(layer.units) {
    const int rows = (layer.lstm ? 4 : 3) * n, biases = rows * (layer.width + n);
    of_input = {rows, layer.width, 0, biases};
    of_state = {rows, n, rows * layer.width, biases + rows};
    moments.push_back({Slice(layer.h), Slice(layer.c)});
    for (int t = 0; t < layer.lengths[row]; ++t) moments.push_back(Advance(moments.back(), t));
  }

  int At(int t) const { return layer.time_major ? t * layer.batch + row : row * layer.steps + t; }
  Floats Slice(const Floats& state) const {
    return state.size() < size_t(layer.batch * n) ? Floats(n) : Floats(&state[row * n], &state[row * n] + n);
  }

  Moment Advance(Moment& now, int t) const {
    Floats& g = now.gates = of_input.Apply(layer.params, &layer.input[At(t) * layer.width]);
    const Floats& s = now.from_state = of_state.Apply(layer.params, now.h.data());
    Moment next{Floats(n), Floats(n)};
    for (int a = 0, b = n, c = 2 * n, d = 3 * n; a < n; ++a, ++b, ++c, ++d) {
      g[a] = Sigmoid(g[a] + s[a]);
      g[b] = Sigmoid(g[b] + s[b]);
      if (layer.lstm) {  // input, forget, candidate, output
        g[c] = std::tanh(g[c] + s[c]);
        g[d] = Sigmoid(g[d] + s[d]);
        next.c[a] = g[b] * now.c[a] + g[a] * g[c];
        next.h[a] = g[d] * std::tanh(next.c[a]);
      } else {  // update, reset, candidate: Keras swaps the first two only for a CUDA build
        g[c] = std::tanh(g[c] + g[b] * s[c]);
        next.h[a] = g[a] * now.h[a] + (1 - g[a]) * g[c];
      }
    }
    return next;
  }

  // Takes `dh` and `dc` from after step `t` to before it.
  void Retreat(int t, Floats& dh, Floats& dc, Recurrent::Gradients& total) const {
    const Moment& now = moments[t];
    const Floats& g = now.gates;
    Floats dx(g.size()), ds(g.size());
    for (int a = 0, b = n, c = 2 * n, d = 3 * n; a < n; ++a, ++b, ++c, ++d) {
      if (layer.lstm) {
        const float squashed = std::tanh(moments[t + 1].c[a]);
        const float cell = dc[a] + dh[a] * g[d] * (1 - squashed * squashed);
        ds[a] = dx[a] = cell * g[c] * g[a] * (1 - g[a]);
        ds[b] = dx[b] = cell * now.c[a] * g[b] * (1 - g[b]);
        ds[c] = dx[c] = cell * g[a] * (1 - g[c] * g[c]);
        ds[d] = dx[d] = dh[a] * squashed * g[d] * (1 - g[d]);
        dc[a] = cell * g[b];
        dh[a] = 0;
      } else {
        dx[c] = dh[a] * (1 - g[a]) * (1 - g[c] * g[c]);
        ds[c] = dx[c] * g[b];
        ds[b] = dx[b] = dx[c] * now.from_state[c] * g[b] * (1 - g[b]);
        ds[a] = dx[a] = dh[a] * (now.h[a] - g[c]) * g[a] * (1 - g[a]);
        dh[a] *= g[a];
      }
    }
    const int at = At(t) * layer.width;
    of_input.AddGradients(layer.params, &layer.input[at], dx, total.params, &total.input[at]);
    of_state.AddGradients(layer.params, now.h.data(), ds, total.params, dh.data());
  }

  const Recurrent& layer;
  const int row, n;
  Affine of_input, of_state;
  std::vector<Moment> moments;
};

void Put(const Floats& values, Floats& into, int index) {
  std::copy(values.begin(), values.end(), into.begin() + index * values.size());
}

}  // namespace

Recurrent::Outputs Recurrent::Forward() const {
  Outputs out{Floats(steps * batch * units), Floats(h.size()), Floats(c.size())};
  for (int index = 0; index < batch; ++index) {
    Row row(*this, index);
    for (int t = 0; t < lengths[index]; ++t) Put(row.moments[t + 1].h, out.sequence, row.At(t));
    Put(row.moments.back().h, out.h, index);
    if (lstm) Put(row.moments.back().c, out.c, index);
  }
  return out;
}

Recurrent::Gradients Recurrent::Backward(const Outputs& upstream) const {
  Gradients total{Floats(input.size()), Floats(h.size()), Floats(c.size()), Floats(params.size())};
  for (int index = 0; index < batch; ++index) {
    Row row(*this, index);
    Floats dh = row.Slice(upstream.h), dc = row.Slice(upstream.c);
    for (int t = lengths[index] - 1; t >= 0; --t) {
      for (int i = 0; i < units; ++i) dh[i] += upstream.sequence[row.At(t) * units + i];
      row.Retreat(t, dh, dc, total);
    }
    Put(dh, total.h, index);
    if (lstm) Put(dc, total.c, index);
  }
  return total;
}
