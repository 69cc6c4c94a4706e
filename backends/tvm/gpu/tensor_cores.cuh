// The int32 sums of one block's tile of a convolution of bytes, on tensor cores. See tensor_cores.py.

template <int BYTES>
HELPER void start_copy(char* target, const char* source) {
  const uint address = __cvta_generic_to_shared(target);
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(source), "n"(BYTES) : "memory");
}

HELPER void load_fragments(uint (&into)[4], const char* source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])
               : "r"((uint)__cvta_generic_to_shared(source)) : "memory");
}

// 16 rows times 8 columns over a depth of 32. A thread holds two columns of an upper row, and of a lower one.
#define MULTIPLY_BYTES(type)                                                                                 \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                    \
      : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1])                                       \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

template <bool SIGNED>
HELPER void multiply_bytes(int* upper, int* lower, const uint* left, const uint* right) {
  if constexpr (SIGNED) MULTIPLY_BYTES("s8"); else MULTIPLY_BYTES("u8");
}

// A tile's row has four chunks of 16 bytes. They are shuffled so that eight rows of one chunk lie in different banks.
HELPER int chunk_at(int row, int chunk) { return row * 64 + (chunk ^ (row >> 1 & 3)) * 16; }

template <int SIZE, int RESULT, int WINDOW, int STRIDE, int PADDING, int DILATION>
struct Axis {
  static constexpr int size = SIZE, result = RESULT, window = WINDOW, stride = STRIDE, padding = PADDING,
                       dilation = DILATION;
  static constexpr bool padded = PADDING || (RESULT - 1) * STRIDE + (WINDOW - 1) * DILATION >= SIZE;
  HELPER bool holds(int position) { return !padded || (uint)position < SIZE; }
};

// The 16 bytes at any offset of an image of SIZE bytes, which are at `position` in a row of ROW bytes. Those that are
// outside the row are the padding's.
template <int SIZE, int ROW>
HELPER uint4 unaligned(const uint* image, int offset, int position, uint padding) {
  uint words[5];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = image[min((uint)((offset >> 2) + i), (SIZE - 1u) / 4)];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], offset * 8);
  if (position < 0 || position + 16 > ROW) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int before = max(-position - 4 * i, 0), after = max(position + 4 * i + 4 - ROW, 0);
      const uint inside = __funnelshift_lc(0, ~0u, 8 * before) & __funnelshift_rc(~0u, 0, 8 * after);
      words[i] = words[i] & inside | padding & ~inside;
    }
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// A block has DOWN * ACROSS warps, each with 16 * TILES rows of 64 columns. A filter is made of lines, each the weights
// of TAPS neighbouring taps and then zeros, LINE in all.
template <bool SIGNED, int ZERO, int ROWS, class Y, class X, int CHANNELS, int FILTERS, int TAPS, int LINE, int TILES,
          int DOWN, int ACROSS>
HELPER int sum_bytes(const void* image, const void* packed, int* sums, int top, int side) {
  constexpr int DEPTH = Y::window * X::window / TAPS * LINE, ROUNDS = (DEPTH + 63) / 64, ROW = X::size * CHANNELS;
  constexpr int HEIGHT = 16 * TILES * DOWN, WIDTH = 64 * ACROSS, STEP = 8 * DOWN * ACROSS, OWN = HEIGHT / STEP;
  constexpr int PIECE = (CHANNELS & -CHANNELS) < 16 ? CHANNELS & -CHANNELS : 16, TILE = (HEIGHT + WIDTH) * 64;
  constexpr int ROOM = 48 * 1024 / TILE < 6 ? 48 * 1024 / TILE : 6, STAGES = ROOM <= ROUNDS ? ROOM : ROUNDS + 1;
  constexpr uint PADDING = (ZERO & 255) * 0x01010101u;
  __shared__ __align__(128) char tiles[STAGES < ROUNDS ? STAGES : ROUNDS][TILE];
  const char* weights = (const char*)packed;
  const int* starts = (const int*)(weights + FILTERS * ROUNDS * 64);
  const uint thread = threadIdx.x, lane = thread % 32, down = thread / 32 / ACROSS, across = thread / 32 % ACROSS;

  // A thread brings the same chunk of a few rows. Rows past the last repeat it, and are never stored.
  int first_y[OWN], first_x[OWN], corner[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const uint row = min(top + thread / 4 + i * STEP, ROWS - 1u);
    first_x[i] = row % X::result * X::stride - X::padding;
    first_y[i] = row / X::result % Y::result * Y::stride - Y::padding;
    corner[i] = ((int)(row / X::result / Y::result) * Y::size + first_y[i]) * ROW + first_x[i] * CHANNELS;
  }
  const auto fetch = [&](uint round) {
    char* tile = tiles[round % STAGES];
#pragma unroll
    for (int piece = 0; piece < 16; piece += PIECE < 4 ? 16 : PIECE) {
      const uint step = round * 64 + thread % 4 * 16 + piece, tap = step / LINE * TAPS;
      const int y = tap / X::window * Y::dilation, x = tap % X::window * X::dilation, within = step % LINE;
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        char* target = tile + chunk_at(thread / 4 + i * STEP, thread % 4) + piece;
        const int offset = corner[i] + y * ROW + x * CHANNELS + within;
        if constexpr (PIECE < 4) {
          const int position = Y::holds(first_y[i] + y) ? (first_x[i] + x) * CHANNELS + within : ROW;
          constexpr int SIZE = ROWS / X::result / Y::result * Y::size * ROW;
          *(uint4*)target = unaligned<SIZE, ROW>((const uint*)image, offset, position, PADDING);
        } else if ((DEPTH % 64 == 0 || step < DEPTH) && Y::holds(first_y[i] + y) && X::holds(first_x[i] + x)) {
          start_copy<PIECE>(target, (const char*)image + offset);
        } else if constexpr (PIECE == 16) {
          *(uint4*)target = make_uint4(PADDING, PADDING, PADDING, PADDING);
        } else {
          for (int word = 0; word < PIECE / 4; ++word) ((uint*)target)[word] = PADDING;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < WIDTH / STEP; ++i) {
      // In this order of filters, the sums that a thread ends up with are those of 16 neighbours.
      const uint row = thread / 4 + i * STEP, filter = row / 64 * 64 + row % 8 / 2 * 16 + row % 64 / 8 * 2 + row % 2;
      const char* source = weights + ((side + filter) * ROUNDS + round) * 64 + thread % 4 * 16;
      start_copy<16>(tile + chunk_at(HEIGHT + row, thread % 4), source);
    }
  };

#pragma unroll
  for (int round = 0; round < STAGES - 1; ++round) {
    fetch(round);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    const int4 start = *(const int4*)(starts + side + across * 64 + lane % 4 * 16 + i);
#pragma unroll
    for (int* own = sums + i; own < sums + 32 * TILES; own += 16)
      own[0] = start.x, own[1] = start.y, own[2] = start.z, own[3] = start.w;
  }
#pragma unroll 1
  for (uint round = 0; round < ROUNDS; ++round) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    if (round + STAGES - 1 < ROUNDS) fetch(round + STAGES - 1);
    asm volatile("cp.async.commit_group;" ::: "memory");
    const char* tile = tiles[round % STAGES];
    uint left[2][TILES][4], right[4];
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i)
      load_fragments(left[i % 2][i / 2],
                     tile + chunk_at((down * TILES + i / 2) * 16 + lane % 16, i % 2 * 2 + lane / 16));
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      load_fragments(right, tile + chunk_at(HEIGHT + across * 64 + j * 8 + lane % 8, lane / 8));
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) {
        int* upper = sums + i % TILES * 32 + j * 2;
        multiply_bytes<SIGNED>(upper, upper + 16, left[i / TILES][i % TILES], right + i / TILES * 2);
      }
    }
  }
  return 0;
}
