// One warp's share of flash attention: 16 queries, against 64 keys at a time. See attention.py.
//
// A tile in shared memory has a row of halves for each query or key, with 8 more so that rows lie in different banks.
// Scores and sums are float32, held as their bits: for each 8 columns, two of an upper row and then two of a lower one.

HELPER void load_transposed(uint (&into)[4], const char* source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])
               : "r"((uint)__cvta_generic_to_shared(source)) : "memory");
}

template <Type TYPE>
HELPER uint pair_of_halves(float low, float high) {
  uint pair;
  if constexpr (TYPE == FLOAT16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <int DEPTH>
HELPER int take_queries(uint* queries, const ushort* tile) {
  const ushort* row = tile + (threadIdx.x / 32 * 16 + threadIdx.x % 16) * (DEPTH + 8) + threadIdx.x / 16 % 2 * 8;
#pragma unroll
  for (int k = 0; k < DEPTH / 16; ++k) {
    uint found[4];
    load_fragments(found, (const char*)(row + k * 16));
#pragma unroll
    for (int i = 0; i < 4; ++i) queries[k * 4 + i] = found[i];
  }
  return 0;
}

template <Type TYPE, int DEPTH>
HELPER int score(int* scores, const uint* queries, const ushort* tile) {
  const uint lane = threadIdx.x % 32;
  const ushort* row = tile + (lane / 16 * 8 + lane % 8) * (DEPTH + 8) + lane / 8 % 2 * 8;
#pragma unroll
  for (int i = 0; i < 32; ++i) scores[i] = 0;
#pragma unroll
  for (int k = 0; k < DEPTH / 16; ++k) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint keys[4];
      load_fragments(keys, (const char*)(row + j * 16 * (DEPTH + 8) + k * 16));
      multiply<TYPE>(scores + j * 8, scores + j * 8 + 2, queries + k * 4, keys);
      multiply<TYPE>(scores + j * 8 + 4, scores + j * 8 + 6, queries + k * 4, keys + 2);
    }
  }
  return 0;
}

// Adds the values, weighted, to the sums. For each row, `greatest` is the greatest score so far, by whose exponential
// the sums are divided, and `totals` is this thread's part of the weights' sum.
template <Type TYPE, int WIDTH>
HELPER int attend(int* sums, float* greatest, float* totals, const int* scores, const ushort* tile) {
  uint weights[16];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float top = greatest[row];
#pragma unroll
    for (int i = 0; i < 16; ++i) top = fmaxf(top, __int_as_float(scores[i / 2 * 4 + row * 2 + i % 2]));
    top = fmaxf(top, exchange(top, 1));
    top = fmaxf(top, exchange(top, 2));
    // While every key is hidden, taking off -inf would give NaN.
    const float shift = top == __int_as_float(0xff800000) ? 0.0f : top, factor = __expf(greatest[row] - shift);
    greatest[row] = top;
    totals[row] *= factor;
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) {
      int& sum = sums[i / 2 * 4 + row * 2 + i % 2];
      sum = __float_as_int(__int_as_float(sum) * factor);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float first = __expf(__int_as_float(scores[j * 4 + row * 2]) - shift);
      const float second = __expf(__int_as_float(scores[j * 4 + row * 2 + 1]) - shift);
      totals[row] += first + second;
      weights[j * 2 + row] = pair_of_halves<TYPE>(first, second);
    }
  }
  const ushort* row = tile + threadIdx.x % 16 * (WIDTH + 8) + threadIdx.x / 16 % 2 * 8;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int j = 0; j < WIDTH / 16; ++j) {
      uint values[4];
      load_transposed(values, (const char*)(row + k * 16 * (WIDTH + 8) + j * 16));
      multiply<TYPE>(sums + j * 8, sums + j * 8 + 2, weights + k * 4, values);
      multiply<TYPE>(sums + j * 8 + 4, sums + j * 8 + 6, weights + k * 4, values + 2);
    }
  }
  return 0;
}
