// The arithmetic of NCCL's reductions. Ranks are combined in the order of their numbers.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace stand_in {

// The upper half of a float, rounded to the nearest even.
struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) {
    uint32_t whole;
    memcpy(&whole, &value, sizeof whole);
    bits = (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
  }

  explicit operator float() const {
    uint32_t whole = uint32_t{bits} << 16;
    float value;
    memcpy(&value, &whole, sizeof value);
    return value;
  }
};

inline size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclFloat16: case ncclBfloat16: return 2;
    default: return 1;
  }
}

template <class Stored, class Computed = Stored>
void reduce_as(void* output, const std::vector<std::string>& inputs, size_t first, size_t count,
               ncclRedOp_t op) {
  for (size_t index = 0; index < count; index++) {
    auto element = [&](size_t rank) {
      return Computed(reinterpret_cast<const Stored*>(inputs[rank].data())[first + index]);
    };
    Computed result = element(0);
    for (size_t rank = 1; rank < inputs.size(); rank++) {
      switch (op) {
        case ncclProd: result *= element(rank); break;
        case ncclMax: result = std::max(result, element(rank)); break;
        case ncclMin: result = std::min(result, element(rank)); break;
        default: result += element(rank);
      }
    }
    if (op == ncclAvg) result /= Computed(inputs.size());
    static_cast<Stored*>(output)[index] = Stored(result);
  }
}

// Reduces `count` elements of each input, from element `first` on.
inline void reduce(void* output, const std::vector<std::string>& inputs, size_t first, size_t count,
                   ncclDataType_t type, ncclRedOp_t op) {
  switch (type) {
    case ncclInt8: return reduce_as<int8_t>(output, inputs, first, count, op);
    case ncclUint8: return reduce_as<uint8_t>(output, inputs, first, count, op);
    case ncclInt32: return reduce_as<int32_t>(output, inputs, first, count, op);
    case ncclUint32: return reduce_as<uint32_t>(output, inputs, first, count, op);
    case ncclInt64: return reduce_as<int64_t>(output, inputs, first, count, op);
    case ncclUint64: return reduce_as<uint64_t>(output, inputs, first, count, op);
    case ncclFloat16: return reduce_as<_Float16, float>(output, inputs, first, count, op);
    case ncclBfloat16: return reduce_as<BFloat16, float>(output, inputs, first, count, op);
    case ncclFloat32: return reduce_as<float>(output, inputs, first, count, op);
    case ncclFloat64: return reduce_as<double>(output, inputs, first, count, op);
    default:
      fprintf(stderr, "stand-in: NCCL's type %d cannot be reduced\n", type);
      abort();
  }
}

}  // namespace stand_in
