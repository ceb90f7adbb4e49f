// CUDA's fused operators that have no version for the CPU, put together from plain operators.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <map>
#include <string>

namespace stand_in {

using c10::Stack;

// Arguments: input, p, train.
inline Stack dropout(const Stack& given) {
  const at::Tensor& input = given[0].toTensor();
  double keep = given[2].isNone() || given[2].toBool() ? 1 - given[1].toDouble() : 1;
  at::Tensor mask = at::empty_like(input).bernoulli_(keep);
  return {input.mul(mask).mul_(keep ? 1 / keep : 0), mask.to(at::kBool)};
}

// The softmax of the scaled and masked scores, which forward and backward both need.
struct Attention {
  at::Tensor query, key, value, weights;
  double scale;

  Attention(const c10::IValue* query_key_value_bias, double dropout, bool is_causal,
            const c10::IValue& given_scale)
      : query(query_key_value_bias[0].toTensor()),
        key(query_key_value_bias[1].toTensor()),
        value(query_key_value_bias[2].toTensor()),
        scale(given_scale.isNone() ? 1 / std::sqrt(query.size(-1)) : given_scale.toDouble()) {
    TORCH_CHECK(dropout == 0, "the stand-in's attention has no dropout");
    at::Tensor scores = query.matmul(key.mT()).mul_(scale);
    const c10::IValue& bias = query_key_value_bias[3];
    if (bias.isTensor() && bias.toTensor().defined()) scores.add_(bias.toTensor());
    if (is_causal) {
      at::Tensor all = at::ones({query.size(-2), key.size(-2)}, query.options().dtype(at::kBool));
      scores.masked_fill_(all.triu(1), -INFINITY);
    }
    weights = scores.softmax(-1);
  }
};

// The real kernels lay their results out as batch, position, head and feature.
inline at::Tensor position_major(const at::Tensor& tensor) {
  return tensor.transpose(1, 2).contiguous().transpose(1, 2);
}

// Arguments: query, key, value, bias, compute_log_sumexp, dropout_p, is_causal, scale. Only the
// real backward reads the last three results.
inline Stack attention(const Stack& given) {
  Attention found(&given[0], given[5].toDouble(), given[6].toBool(), given[7]);
  const at::Tensor& query = found.query;
  long padded_length = given[4].toBool() ? (query.size(2) + 31) / 32 * 32 : 0;
  return {position_major(found.weights.matmul(found.value)),
          at::zeros({query.size(0), query.size(1), padded_length}, query.options().dtype(at::kFloat)),
          at::zeros({}, at::kLong), at::zeros({}, at::kLong)};
}

// Arguments: the output's gradient, query, key, value, bias, the four results of forward,
// dropout_p, which gradients are wanted, is_causal, scale.
inline Stack attention_backward(const Stack& given) {
  Attention found(&given[1], given[9].toDouble(), given[11].toBool(), given[12]);
  const at::Tensor &of_output = given[0].toTensor(), &weights = found.weights;
  at::Tensor of_weights = of_output.matmul(found.value.mT());
  at::Tensor of_scores = weights.mul(of_weights.sub(of_weights.mul(weights).sum(-1, true)));
  return {position_major(of_scores.matmul(found.key).mul_(found.scale)),
          position_major(of_scores.mT().matmul(found.query).mul_(found.scale)),
          position_major(weights.mT().matmul(of_output)),
          given[10].toBoolList().get(3) ? of_scores : at::Tensor()};
}

inline const std::map<std::string, Stack (*)(const Stack&)> kFusedOperators = {
    {"aten::native_dropout", dropout},
    {"aten::_scaled_dot_product_efficient_attention", attention},
    {"aten::_scaled_dot_product_efficient_attention_backward", attention_backward},
};

}  // namespace stand_in
