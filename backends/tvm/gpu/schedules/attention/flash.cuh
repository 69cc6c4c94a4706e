// One warp's share of flash attention: 16 queries, against 64 keys at a time. See flash.py.
//
// A tile in shared memory has a row of halves for each query or key, with 8 more so that rows lie in different banks.
// Scores and sums are float32, held as their bits: for each 8 columns, two of an upper row and then two of a lower one.

HELPER void load_transposed(uint (&into)[4], const char* source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])
               : "r"((uint)__cvta_generic_to_shared(source)) : "memory");
}

HELPER int share_halves(ushort* place, const uint* words) {
  *(uint4*)place = make_uint4(words[0], words[1], words[2], words[3]);
  return 0;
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

// What is taken off scores. While every key is hidden, taking off -inf would give NaN.
HELPER float shift_for(float greatest) { return greatest == __int_as_float(0xff800000) ? 0.0f : greatest; }

// Turns scores into weights. For each row, `greatest` is the greatest score so far, by whose exponential the weights and
// the sums are divided, and `totals` is this thread's part of the weights' sum.
template <int KEYS, int WIDTH, class Exp>
HELPER void weigh(float* weights, int* sums, float* greatest, float* totals, const int* scores, Exp power) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float top = greatest[row], total = 0;
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) top = fmaxf(top, __int_as_float(scores[i / 2 * 4 + row * 2 + i % 2]));
    top = fmaxf(top, exchange(top, 1));
    top = fmaxf(top, exchange(top, 2));
    const float shift = shift_for(top), factor = power(greatest[row] - shift);
    greatest[row] = top;
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) {
      int& sum = sums[i / 2 * 4 + row * 2 + i % 2];
      sum = __float_as_int(__int_as_float(sum) * factor);
    }
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      const int place = i / 2 * 4 + row * 2 + i % 2;
      total += weights[place] = power(__int_as_float(scores[place]) - shift);
    }
    totals[row] = fma(totals[row], factor, total);
  }
}

template <Type TYPE, int WIDTH>
HELPER void weigh_as_halves(uint* weights, int* sums, float* greatest, float* totals, const int* scores) {
  float wide[32];
  weigh<64, WIDTH>(wide, sums, greatest, totals, scores, [](float x) { return quick_exp2(x * 1.442695041f); });
#pragma unroll
  for (int i = 0; i < 16; ++i) weights[i] = pair_of_halves<TYPE>(wide[2 * i], wide[2 * i + 1]);
}

// Adds the values, weighted, to the sums.
template <Type TYPE, int WIDTH>
HELPER int attend(int* sums, float* greatest, float* totals, const int* scores, const ushort* tile) {
  uint weights[16];
  weigh_as_halves<TYPE, WIDTH>(weights, sums, greatest, totals, scores);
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

// For warp groups, a tile is panels of 64 columns, whose rows are shuffled as `chunk_at` says. It is named by its offset.
HELPER char* shared_at(uint offset) {
  extern __shared__ __align__(1024) char tiles[];
  return tiles + offset;
}

// With a panel's address go the distance from eight rows to the next, and the kind of shuffle. All count chunks.
HELPER uint64_t panel_at(uint offset) {
  return 1ull << 16 | 64ull << 32 | 1ull << 62 | (uint)__cvta_generic_to_shared(shared_at(offset)) / 16 % (1 << 14);
}

// With 0 bytes nothing is read, and the chunk is zeros.
HELPER int copy_chunk(uint panel, uint row, uint chunk, const void* source, int bytes) {
  const uint target = __cvta_generic_to_shared(shared_at(panel + chunk_at<128>(row, chunk)));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
  return 0;
}

HELPER int await_chunks() {
  asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  return 0;
}

template <int DEPTH, int ROWS, int TILE>
HELPER int take_copied_queries(uint* queries) {
  const uint row = threadIdx.x / 32 * 16 + threadIdx.x % 16;
#pragma unroll
  for (int k = 0; k < DEPTH / 16; ++k) {
    uint found[4];
    load_fragments(found, shared_at(TILE + k / 4 * ROWS * 128 + chunk_at<128>(row, k % 4 * 2 + threadIdx.x / 16 % 2)));
#pragma unroll
    for (int i = 0; i < 4; ++i) queries[k * 4 + i] = found[i];
  }
  return 0;
}

// A group waits for its products. Meanwhile the other groups of its multiprocessor work on their softmax.
template <int COUNT>
HELPER void await_products(int* sums) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  hold<COUNT>(sums);
}

template <Type TYPE, int DEPTH>
HELPER int score_as_group(int* scores, const uint* queries, uint tile) {
  const uint64_t keys = panel_at(tile);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < DEPTH / 16; ++k)
    multiply_as_group<TYPE, 64, false>(scores, queries + k * 4, keys + k / 4 * 512 + k % 4 * 2, k == 0);
  await_products<32>(scores);
  return 0;
}

template <Type TYPE, int WIDTH>
HELPER int attend_as_group(int* sums, float* greatest, float* totals, const int* scores, uint tile) {
  const uint64_t values = panel_at(tile);
  uint weights[16];
  weigh_as_halves<TYPE, WIDTH>(weights, sums, greatest, totals, scores);
  hold<16>((int*)weights);
  hold<WIDTH / 2>(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    multiply_as_group<TYPE, WIDTH < 64 ? WIDTH : 64, true>(sums, weights + k * 4, values + k * 128, false);
    if constexpr (WIDTH > 64)
      multiply_as_group<TYPE, WIDTH - 64, true>(sums + 32, weights + k * 4, values + 512 + k * 128, false);
  }
  await_products<WIDTH / 2>(sums);
  return 0;
}

// The blocks of a cluster have the same queries, and each its own keys. Each ends up with the whole sums of some warps.
template <int WIDTH, int SPLITS, int TABLE>
HELPER int merge_splits(int* sums, float* greatest, float* totals) {
  constexpr int SEATS = 128 / SPLITS, VECTORS = WIDTH / 8;
  const uint split = blockIdx.x % SPLITS, owner = threadIdx.x / SEATS;
  float4* table = (float4*)shared_at(TABLE) + threadIdx.x % SEATS;
  float4* record = in_block(table + split * (VECTORS + 1) * SEATS, owner);
  record[0] = make_float4(greatest[0], greatest[1], totals[0], totals[1]);
#pragma unroll
  for (int i = 0; i < VECTORS; ++i)
    *(int4*)(record + (i + 1) * SEATS) = make_int4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
  await_cluster();
  if (owner != split) return 0;
  float merged[WIDTH / 2] = {};
#pragma unroll
  for (int part = 0; part < SPLITS; ++part) {
    const float4 found = table[part * (VECTORS + 1) * SEATS];
    greatest[0] = fmaxf(greatest[0], found.x), greatest[1] = fmaxf(greatest[1], found.y);
  }
  totals[0] = totals[1] = 0;
#pragma unroll
  for (int part = 0; part < SPLITS; ++part, table += (VECTORS + 1) * SEATS) {
    const float upper = exp(table->x - shift_for(greatest[0])), lower = exp(table->y - shift_for(greatest[1]));
    totals[0] = fma(table->z, upper, totals[0]), totals[1] = fma(table->w, lower, totals[1]);
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const float4 x = table[(i + 1) * SEATS];
      float* own = merged + 4 * i;
      own[0] = fma(x.x, upper, own[0]), own[1] = fma(x.y, upper, own[1]);
      own[2] = fma(x.z, lower, own[2]), own[3] = fma(x.w, lower, own[3]);
    }
  }
#pragma unroll
  for (int i = 0; i < WIDTH / 2; ++i) sums[i] = __float_as_int(merged[i]);
  return 0;
}

// float32 takes 32 keys at a time, and has a tile for each of three parts in bfloat16. Each part counts 1/256 of the one
// before, so that even a subnormal number is their exact sum. Infinities and NaN go whole into the last.
HELPER void split_pair(float x, float y, uint* parts, int step) {
  float low = fabsf(x) < 0x1p127f ? x : 0, high = fabsf(y) < 0x1p127f ? y : 0;
  x -= low, y -= high;
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const uint pair = parts[part * step] = pair_of_halves<BFLOAT16>(low, high);
    low = (low - __int_as_float(pair << 16)) * 256, high = (high - __int_as_float(pair & 0xffff0000)) * 256;
  }
  parts[2 * step] = pair_of_halves<BFLOAT16>(fma(x, 65536.0f, low), fma(y, 65536.0f, high));
}

// Stores eight neighbours to the three tiles, which have SIZE halves each.
template <int SIZE>
HELPER int share_parts(ushort* place, const uint* floats) {
  uint parts[12];
#pragma unroll
  for (int i = 0; i < 4; ++i) split_pair(__int_as_float(floats[2 * i]), __int_as_float(floats[2 * i + 1]), parts + i, 4);
#pragma unroll
  for (int i = 0; i < 3; ++i)
    *(uint4*)(place + i * SIZE) = make_uint4(parts[4 * i], parts[4 * i + 1], parts[4 * i + 2], parts[4 * i + 3]);
  return 0;
}

// Adds 16 columns of a product of parts to `sums`, over STEPS times 16 steps. `load(into, part, step)` gives the right
// operand. Tensor cores round towards zero, so products of like size are summed apart, and meet outside them.
template <int STEPS, class Load>
HELPER void add_product_of_parts(int* sums, const uint* left, Load load) {
  int orders[3][8] = {};
#pragma unroll
  for (int i = 0; i < 3 * STEPS; ++i) {
    uint right[4];
    load(right, i % 3, i / 3);
#pragma unroll
    for (int order = i % 3; order < 3; ++order) {
      const uint* fragment = left + ((order - i % 3) * STEPS + i / 3) * 4;
      multiply<BFLOAT16>(orders[order], orders[order] + 2, fragment, right);
      multiply<BFLOAT16>(orders[order] + 4, orders[order] + 6, fragment, right + 2);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float lesser = fma(__int_as_float(orders[2][i]), 0x1p-8f, __int_as_float(orders[1][i]));
    sums[i] = __float_as_int(fma(lesser, 0x1p-8f, __int_as_float(orders[0][i])) + __int_as_float(sums[i]));
  }
}

template <int DEPTH>
HELPER int score_floats(int* scores, const uint* queries, const ushort* tiles) {
  const uint lane = threadIdx.x % 32;
  const ushort* row = tiles + (lane / 16 * 8 + lane % 8) * (DEPTH + 8) + lane / 8 % 2 * 8;
#pragma unroll
  for (int i = 0; i < 16; ++i) scores[i] = 0;
#pragma unroll
  for (int j = 0; j < 2; ++j)
    add_product_of_parts<DEPTH / 16>(scores + j * 8, queries, [&](uint (&keys)[4], int part, int k) {
      load_fragments(keys, (const char*)(row + (part * 32 + j * 16) * (DEPTH + 8) + k * 16));
    });
  return 0;
}

template <int WIDTH>
HELPER int attend_floats(int* sums, float* greatest, float* totals, const int* scores, const ushort* tiles) {
  float wide[16];
  weigh<32, WIDTH>(wide, sums, greatest, totals, scores, [](float x) { return exp(x); });
  uint weights[24];
#pragma unroll
  for (int i = 0; i < 8; ++i) split_pair(wide[2 * i], wide[2 * i + 1], weights + i, 8);
  const ushort* row = tiles + threadIdx.x % 16 * (WIDTH + 8) + threadIdx.x / 16 % 2 * 8;
#pragma unroll
  for (int j = 0; j < WIDTH / 16; ++j)
    add_product_of_parts<2>(sums + j * 8, weights, [&](uint (&values)[4], int part, int k) {
      load_transposed(values, (const char*)(row + (part * 32 + k * 16) * (WIDTH + 8) + j * 16));
    });
  return 0;
}
