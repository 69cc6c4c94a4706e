// Adding one chunk of 32 steps to a warp's sums. See products.py.
//
// A thread has 8 steps of 2 rows in each tile of 16: four words of halves for a row, or eight floats. Its sums are
// float32, held as their bits, row after row.

// The weights of TILES times 8 columns, from a place that is counted in such tiles.
template <int TILES>
HELPER int fetch_weights(uint* into, const void* packed, int place) {
#pragma unroll
  for (int i = 0; i < TILES; ++i) {
    const uint4 found = ((const uint4*)packed + (place * 32 + threadIdx.x % 32))[i * 32];
    into[4 * i] = found.x, into[4 * i + 1] = found.y, into[4 * i + 2] = found.z, into[4 * i + 3] = found.w;
  }
  return 0;
}

// Asks the L2 cache for weights that are wanted soon.
template <int TILES>
HELPER int prefetch_weights(const void* packed, int place) {
  for (uint line = threadIdx.x % 32; line < 4 * TILES; line += 32)
    asm volatile("prefetch.global.L2 [%0];" ::"l"((const uint4*)packed + place * 32 + line * 8));
  return 0;
}

template <int COUNT>
HELPER int copy_words(uint* into, const uint* from) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) into[i] = from[i];
  return 0;
}

template <Type TYPE, int ROWS, int COLUMNS>
HELPER int add_halves(int* sums, const uint* left, const uint* right) {
#pragma unroll
  for (int step = 0; step < 4; step += 2) {
#pragma unroll
    for (int i = 0; i < ROWS / 16; ++i) {
      const uint* own = left + 8 * i + step;
      const uint fragment[4] = {own[0], own[4], own[1], own[5]};
#pragma unroll
      for (int j = 0; j < COLUMNS / 8; ++j) {
        int* upper = sums + i * COLUMNS / 2 + 2 * j;
        multiply<TYPE>(upper, upper + COLUMNS / 4, fragment, right + 4 * j + step);
      }
    }
  }
  return 0;
}

// A tile of float32 as three parts in bfloat16, greatest first, and what each row's sums are to be multiplied by.
struct Parts {
  uint words[3][8];
  float factors[2];
};

// Rows are scaled by a power of two: up, so that no part is subnormal, or down if their products could then overflow.
// Infinities and NaN go whole into the last part. That meets only the weights' first parts, which have their signs.
HELPER Parts split(const uint* left) {
  Parts parts;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float greatest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) greatest = fmaxf(greatest, fabsf(__int_as_float(left[8 * row + i])));
    const bool is_large = __ballot_sync(~0u, greatest > 0x1p56f) & 15u << (threadIdx.x & 28);
    const float scale = is_large ? 0x1p-48f : 0x1p24f;
    parts.factors[row] = is_large ? 0x1p24f : 0x1p-48f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float rest[2], finite[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        rest[j] = __int_as_float(left[8 * row + 2 * i + j]) * scale;
        finite[j] = fabsf(rest[j]) < 0x1p127f ? rest[j] : 0;
        rest[j] -= finite[j];
      }
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const uint pair = parts.words[part][2 * i + row] = pair_of_halves<BFLOAT16>(finite[0], finite[1]);
        finite[0] -= __int_as_float(pair << 16), finite[1] -= __int_as_float(pair & 0xffff0000);
      }
      parts.words[2][2 * i + row] = pair_of_halves<BFLOAT16>(rest[0] + finite[0], rest[1] + finite[1]);
    }
  }
  return parts;
}

// Calls `add(left part, right part, half of the chunk)`. The least products go first, while the sums are small.
template <class Add>
HELPER void for_each_product(Add add) {
#pragma unroll
  for (int order = 2; order >= 0; --order) {
#pragma unroll
    for (int i = 0; i < 2 * (order + 1); ++i) add(i / 2, order - i / 2, i % 2);
  }
}

// Partial sums are in the order of tensor cores: for each 8 columns, two of the upper row and two of the lower.
template <int COLUMNS>
HELPER void add_partial_sums(int* sums, const int* partial, const Parts& parts) {
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; ++i) {
    int& sum = sums[i / 2 % 2 * COLUMNS / 4 + i / 4 * 2 + i % 2];
    sum = __float_as_int(fma(__int_as_float(partial[i]), parts.factors[i / 2 % 2], __int_as_float(sum)));
  }
}

template <int ROWS, int COLUMNS>
HELPER int add_floats(int* sums, const uint* left, const uint* right) {
#pragma unroll
  for (int i = 0; i < ROWS / 16; ++i) {
    const Parts parts = split(left + 16 * i);
    int partial[COLUMNS / 2] = {};
    for_each_product([&](int x, int w, int half) {
#pragma unroll
      for (int j = 0; j < COLUMNS / 2; j += 4)
        multiply<BFLOAT16>(partial + j, partial + j + 2, parts.words[x] + 4 * half, right + w * COLUMNS / 2 + j + 2 * half);
    });
    add_partial_sums<COLUMNS>(sums + i * COLUMNS / 2, partial, parts);
  }
  return 0;
}

// For warp groups, the copy engine keeps a ring of STAGES chunks of weights in shared memory. A barrier for each, which
// lies after the ring, tells when it has arrived.
template <int COLUMNS, int STAGES>
struct Ring {
  static constexpr int BYTES = 3 * COLUMNS * 64;

  HELPER uint stage(uint round) {
    extern __shared__ __align__(1024) char tiles[];
    return (uint)__cvta_generic_to_shared(tiles) + round % STAGES * BYTES;
  }

  HELPER uint barrier(uint round) { return stage(0) + STAGES * BYTES + round % STAGES * 8; }

  HELPER void fill(uint round, const char* weights) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(round)), "n"(BYTES) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(stage(round)), "l"(weights + round * BYTES), "n"(BYTES), "r"(barrier(round)) : "memory");
  }

  HELPER void wait(uint round) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(barrier(round)), "r"(round / STAGES % 2) : "memory");
  }
};

// Two groups take turns at the tensor cores, so that one splits and adds while the other multiplies.
template <int GROUPS>
HELPER void pass_turn(uint group) {
  if (GROUPS == 2 && group) asm volatile("bar.arrive 1, 256;" ::: "memory");
  if (GROUPS == 2 && !group) asm volatile("bar.arrive 2, 256;" ::: "memory");
}

template <int GROUPS>
HELPER void await_turn(uint group) {
  if (GROUPS == 2 && group) asm volatile("bar.sync 2, 256;" ::: "memory");
  else asm volatile("bar.sync 1, %0;" ::"n"(128 * GROUPS) : "memory");
}

template <int COLUMNS, int STAGES, int ROUNDS, int GROUPS>
HELPER int start_groups(const void* packed, int place) {
  using Weights = Ring<COLUMNS, STAGES>;
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; ++i)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(Weights::barrier(i)) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    for (int i = 0; i < STAGES; ++i) Weights::fill(i, (const char*)((const uint4*)packed + place * 32));
  }
  __syncthreads();
  if (threadIdx.x >= 128) pass_turn<GROUPS>(1);
  return 0;
}

template <int COLUMNS, int STAGES, int ROUNDS, int GROUPS>
HELPER int add_floats_as_group(int* sums, const uint* left, const void* packed, int place, uint round) {
  using Weights = Ring<COLUMNS, STAGES>;
  // With a tile's address go the distance from eight columns to the next, and the kind of shuffle.
  constexpr uint64_t LAYOUT = 1ull << 16 | 32ull << 32 | 2ull << 62;
  // A shuffle shows the compiler that the whole warp has one number.
  const uint group = GROUPS == 2 ? __shfl_sync(~0u, threadIdx.x / 128, 0) : 0;
  Parts parts = split(left);
  hold<24>((int*)parts.words);
  Weights::wait(round);
  await_turn<GROUPS>(group);
  // Once the first group has its turn, all are done with the round that is GROUPS before.
  if (threadIdx.x == 0 && round >= GROUPS && round - GROUPS + STAGES < ROUNDS)
    Weights::fill(round - GROUPS + STAGES, (const char*)((const uint4*)packed + place * 32));
  __syncwarp();
  int partial[COLUMNS / 2];
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  for_each_product([&](int x, int w, int half) {
    const uint64_t tile = LAYOUT | Weights::stage(round) / 16 % (1 << 14) + w * COLUMNS * 4 + 2 * half;
    multiply_as_group<BFLOAT16, COLUMNS, false>(partial, parts.words[x] + 4 * half, tile, w == 2 && half == 0);
  });
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  if (group == 0 || round + 1 < ROUNDS) pass_turn<GROUPS>(group);
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  hold<COLUMNS / 2>(partial);
  add_partial_sums<COLUMNS>(sums, partial, parts);
  return 0;
}
