// The sums of one block's tile of a convolution, on tensor cores. See tensor_cores.py.
//
// Bytes and halves lie alike in shared memory and in registers, so channels and depths are all counted in bytes here.
// The sums of halves are float32, held as their bits.

template <class Size> struct Sign { using Unsigned = uint64_t; };
template <> struct Sign<int> { using Unsigned = uint; };
template <class Size> using Unsigned = typename Sign<Size>::Unsigned;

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
#define MULTIPLY(types)                                                                            \
  asm("mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1])                             \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

template <Type TYPE>
HELPER void multiply(int* upper, int* lower, const uint* left, const uint* right) {
  if constexpr (TYPE == INT8) MULTIPLY("m16n8k32.row.col.s32.s8.s8.s32");
  if constexpr (TYPE == UINT8) MULTIPLY("m16n8k32.row.col.s32.u8.s8.s32");
  if constexpr (TYPE == FLOAT16) MULTIPLY("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (TYPE == BFLOAT16) MULTIPLY("m16n8k16.row.col.f32.bf16.bf16.f32");
}

template <Type TYPE>
HELPER uint pair_of_halves(float low, float high) {
  uint pair;
  if constexpr (TYPE == FLOAT16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A tile's row is chunks of 16 bytes. They are shuffled so that eight rows of one chunk lie in different banks.
template <int ROUND>
HELPER int chunk_at(int row, int chunk) { return row * ROUND + (chunk ^ (row * ROUND >> 7) % (ROUND / 16)) * 16; }

// Adds the product of two tiles to a warp's sums: 16 rows in every `16 * DOWN`, TILES times, by 64 columns.
template <Type TYPE, int ROUND, int TILES, int DOWN>
HELPER void multiply_as_warp(int* sums, const char* rows, const char* columns) {
  static_assert(ROUND == 64);
  const uint lane = threadIdx.x % 32;
  uint left[2][TILES][4], right[4];
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i)
    load_fragments(left[i % 2][i / 2], rows + chunk_at<ROUND>(i / 2 * DOWN * 16 + lane % 16, i % 2 * 2 + lane / 16));
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    load_fragments(right, columns + chunk_at<ROUND>(j * 8 + lane % 8, lane / 8));
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      int* upper = sums + i % TILES * 32 + j * 2;
      multiply<TYPE>(upper, upper + 16, left[i / TILES][i % TILES], right + i / TILES * 2);
    }
  }
}

// The same for a group of four warps and `64 * SPANS` columns. It reads the tiles in place, and is not waited for.
template <Type TYPE, int ROUND, int TILES, int DOWN, int SPANS>
HELPER void start_multiplying_as_group(int* sums, const char* rows, const char* columns) {
  // With a tile's address go the distance from eight rows to the next, and the kind of shuffle. All count chunks.
  constexpr uint64_t LAYOUT = 1ull << 16 | ROUND / 2ull << 32 | 128ull / ROUND << 62;
  const uint left = (uint)__cvta_generic_to_shared(rows) / 16, right = (uint)__cvta_generic_to_shared(columns) / 16;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int chunk = 0; chunk < ROUND / 16; chunk += 2) {
#pragma unroll
    for (int i = 0; i < TILES; ++i)
      group_instruction<TYPE, SPANS>(sums + i * 32 * SPANS, LAYOUT | left + chunk + i * DOWN * ROUND,
                                       LAYOUT | right + chunk);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving what touches the sums across this point, into the time when a group works on them.
template <int COUNT>
HELPER void hold(int* sums) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

// The sizes here and below are arguments, as they may be open. Fixed ones are folded when the kernel is compiled.
template <class Size, int WINDOW, int STRIDE, int DILATION, bool PADDED>
struct Axis {
  static constexpr int window = WINDOW, stride = STRIDE, dilation = DILATION;
  static constexpr bool padded = PADDED;
  Size size, result, padding;
  __device__ __forceinline__ bool holds(Size position) const { return !PADDED || (Unsigned<Size>)position < size; }
};

// Which bytes of a word are left when so many are taken off its top.
HELPER uint without_last(int bytes) { return __funnelshift_rc(~0u, 0, 8 * max(bytes, 0)); }

// The 16 bytes at any offset of an image of `size` bytes, which are at `position` in a row of `row` bytes. Those that
// are outside the row are the padding's.
template <class Size>
HELPER uint4 unaligned(const uint* image, Size size, Size offset, Size row, Size position, uint padding) {
  const bool whole = position >= 0 && position + 20 <= row;
  uint words[5];
  if (whole) {
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = (image + (offset >> 2))[i];
  } else {
#pragma unroll
    for (int i = 0; i < 5; ++i)
      words[i] = size ? image[min((Unsigned<Size>)((offset >> 2) + i), (Unsigned<Size>)(size - 1) / 4)] : 0;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], offset * 8);
  if (!whole) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int before = max(-position - 4 * i, (Size)0), after = max(position + 4 * i + 4 - row, (Size)0);
      const uint inside = __funnelshift_lc(0, ~0u, 8 * before) & without_last(after);
      words[i] = words[i] & inside | padding & ~inside;
    }
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// A block sums `16 * TILES * DOWN` rows of `64 * ACROSS` columns, through a depth of ROUND at a time. It has DOWN warps
// for each 64 columns, or, if they are GROUPED, for all. A filter is made of lines, each the weights of TAPS
// neighbouring taps and then zeros, LINE in all.
template <Type TYPE, int ZERO, class Size, class Y, class X, int CHANNELS, int FILTERS, int TAPS, int LINE,
          bool GROUPED, int ROUND, int STAGES, int TILES, int DOWN, int ACROSS>
HELPER int sum_tile(const void* image, const void* packed, int* sums, Size top, int side, Size last_row, Size bytes,
                    Size height, Size rows_down, Size above, Size width, Size rows_across, Size left) {
  constexpr int DEPTH = Y::window * X::window / TAPS * LINE, ROUNDS = (DEPTH + ROUND - 1) / ROUND;
  constexpr int SPANS = GROUPED ? ACROSS : 1, THREADS = 32 * DOWN * ACROSS / SPANS;
  constexpr int HEIGHT = 16 * TILES * DOWN, WIDTH = 64 * ACROSS, TILE = (HEIGHT + WIDTH) * ROUND;
  constexpr int CHUNKS = ROUND / 16, STEP = THREADS / CHUNKS, OWN = HEIGHT / STEP;
  constexpr int PIECE = (CHANNELS & -CHANNELS) < 16 ? CHANNELS & -CHANNELS : 16;
  constexpr int AHEAD = STAGES < ROUNDS ? STAGES - 1 : ROUNDS, UNROLLED = GROUPED && ROUNDS <= 36 ? ROUNDS : 1;
  constexpr bool POINTWISE = X::window * Y::window * X::stride * Y::stride == 1 && !X::padded && !Y::padded;
  constexpr bool FLOATS = TYPE == FLOAT16 || TYPE == BFLOAT16;
  constexpr uint PADDING = (ZERO & 255) * 0x01010101u;
  const Y ys{height, rows_down, above};
  const X xs{width, rows_across, left};
  const Size pitch = width * CHANNELS;
  extern __shared__ __align__(1024) char tiles[];
  const char* weights = (const char*)packed;
  const int* starts = (const int*)(weights + FILTERS * ROUNDS * ROUND);
  const uint thread = threadIdx.x, down = thread / 32 / (ACROSS / SPANS), across = thread / 32 % (ACROSS / SPANS);
  // A shuffle shows the compiler that the whole warp has one number.
  const uint group = GROUPED && DOWN > 4 ? __shfl_sync(~0u, down / 4, 0) : 0;

  // A thread brings the same chunk of a few rows. Rows past the last repeat it, and are never stored.
  Size first_y[OWN], first_x[OWN], corner[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const Unsigned<Size> row = min((Unsigned<Size>)top + thread / CHUNKS + i * STEP, (Unsigned<Size>)last_row);
    first_x[i] = row % xs.result * X::stride - xs.padding;
    first_y[i] = row / xs.result % ys.result * Y::stride - ys.padding;
    const Size line = (Size)(row / xs.result / ys.result) * ys.size + first_y[i];
    corner[i] = POINTWISE ? row * CHANNELS : line * pitch + first_x[i] * CHANNELS;
  }
  const auto fetch = [&](uint round) {
    char* tile = tiles + round % STAGES * TILE;
    const char* filters = weights + (round * FILTERS + side) * ROUND + thread * 16;
#pragma unroll
    for (int i = 0; i < WIDTH * ROUND; i += THREADS * 16)
      start_copy<16>(tile + HEIGHT * ROUND + thread * 16 + i, filters + i);
#pragma unroll
    for (int piece = 0; piece < 16; piece += PIECE < 4 ? 16 : PIECE) {
      // Past the depth the weights are zeros, so a tile of integers may hold anything. One of floats could hold NaN.
      const uint step = round * ROUND + thread % CHUNKS * 16 + piece;
      const bool is_past = DEPTH % ROUND && step >= DEPTH;
      if (is_past && !FLOATS) break;
      const uint line = DEPTH == LINE ? 0 : LINE % ROUND ? step / LINE : round * ROUND / LINE;
      const int y = line * TAPS / X::window * Y::dilation, x = line * TAPS % X::window * X::dilation;
      const uint within = step - line * LINE;
      const Unsigned<Size> offset = y * pitch + x * CHANNELS + within;
#pragma unroll
      for (int i = 0; i < OWN; ++i) {
        char* target = tile + chunk_at<ROUND>(thread / CHUNKS, thread % CHUNKS) + i * STEP * ROUND + piece;
        const bool has_row = !is_past && ys.holds(first_y[i] + y);
        if constexpr (PIECE < 4) {
          const Size position = has_row ? (first_x[i] + x) * CHANNELS + (int)within : pitch;
          uint4 read = unaligned<Size>((const uint*)image, bytes, corner[i] + offset, pitch, position, PADDING);
          if constexpr (FLOATS && TAPS * CHANNELS < LINE) {
            const int beyond = within - TAPS * CHANNELS;
            read.x &= without_last(beyond + 4), read.y &= without_last(beyond + 8);
            read.z &= without_last(beyond + 12), read.w &= without_last(beyond + 16);
          }
          *(uint4*)target = read;
        } else if (has_row && xs.holds(first_x[i] + x)) {
          start_copy<PIECE>(target, (const char*)image + corner[i] + offset);
        } else if constexpr (PIECE == 16) {
          *(uint4*)target = make_uint4(PADDING, PADDING, PADDING, PADDING);
        } else {
          for (int word = 0; word < PIECE / 4; ++word) ((uint*)target)[word] = PADDING;
        }
      }
    }
  };

#pragma unroll
  for (int round = 0; round < AHEAD; ++round) {
    fetch(round);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }
#pragma unroll
  for (int i = 0; i < 16 * SPANS; i += 4) {
    const int4 start = *(const int4*)(starts + side + (across + i / 16) * 64 + thread % 4 * 16 + i % 16);
#pragma unroll
    for (int* own = sums + i; own < sums + 32 * SPANS * TILES; own += 16 * SPANS)
      own[0] = start.x, own[1] = start.y, own[2] = start.z, own[3] = start.w;
  }
  if constexpr (GROUPED) hold<32 * SPANS * TILES>(sums);
#pragma unroll UNROLLED
  for (uint round = 0; round < ROUNDS; ++round) {
    asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
    if constexpr (GROUPED) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    const char *rows = tiles + round % STAGES * TILE, *columns = rows + HEIGHT * ROUND;
    if constexpr (GROUPED)
      start_multiplying_as_group<TYPE, ROUND, TILES, DOWN, SPANS>(sums, rows + group * 64 * ROUND, columns);
    if (round + AHEAD < ROUNDS) fetch(round + AHEAD);
    asm volatile("cp.async.commit_group;" ::: "memory");
    if constexpr (GROUPED)
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    else
      multiply_as_warp<TYPE, ROUND, TILES, DOWN>(sums, rows + down * 16 * ROUND, columns + across * 64 * ROUND);
  }
  if constexpr (GROUPED) hold<32 * SPANS * TILES>(sums);
  return 0;
}
