// A block's columns of rms_norm(x) @ weight.T. The warps split the depth, and their sums are added in a fixed order.
//
// Lane 4g + t holds 8 neighbouring values, the t-th of each run of 32, of rows g and g + 8 of x and of column g of the
// weights. That is not the order of depth that the matrix instruction names, but both sides agree on it. The lane gets
// the sums of those two rows for columns 2t and 2t + 1.

constexpr int kHalves = ceil_div(kRows, 8);

DEVICE void multiply(float (&sums)[4], const Pack (&x)[kHalves], Pack weights) {
  if constexpr (kBfloat) {
    const Pack low = x[0], high = kHalves > 1 ? x[kHalves - 1] : Pack{};
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      mma(sums, {low.words[i], high.words[i], low.words[i + 1], high.words[i + 1]},
          {weights.words[i], weights.words[i + 1]});
    }
  } else {  // the matrix units would round float32
#pragma unroll 1
    for (int t = 0; t < 4; ++t) {
      const Floats even = widen(shuffle(weights, lane() % 4 * 8 + t));
      const Floats odd = widen(shuffle(weights, lane() % 4 * 8 + 4 + t));
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const Floats row = widen(shuffle(x[half], lane() / 4 * 4 + t));
        sums[2 * half] += dot(row, even);
        sums[2 * half + 1] += dot(row, odd);
      }
    }
  }
}

template <class M, bool kNormed>
class Product {
 public:
  // Moves the norm's gain and the first weights into registers, which needs nothing from other blocks.
  DEVICE explicit Product(Ring& ring, const Value* gain = nullptr) : ring_(ring) {
    if constexpr (kNormed) {
#pragma unroll
      for (int i = 0; i < M::kChunks * kSteps; ++i) {
        const int chunk = i / kSteps, step = i % kSteps;
        gains_[chunk][step] = inside(chunk, step) ? load(gain + chunk * kTileDepth + offset(step)) : Pack{};
      }
    }
    take(0);
  }

  // `row_at(row)` points to a row of x. `finish(row, column, parts)` gets each of the block's results.
  template <class RowAt, class Finish>
  DEVICE void operator()(int rows, RowAt row_at, Finish finish) {
    read(rows, row_at);
    accumulate(rows);
    __syncthreads();
    const Workspace& work = shared().work;
    constexpr int kOwnColumns = M::kOwned * 8;
#pragma unroll 1
    for (int i = 32 * warp_ + lane_; i < rows * kOwnColumns; i += kThreads) {
      const int row = i / kOwnColumns, own = i % kOwnColumns;
      float parts[M::kParts] = {}, squares = 0;
#pragma unroll
      for (int from = 0; from < kWarps; ++from) {
        if constexpr (kNormed) squares += work.squares[from][row];
#pragma unroll
        for (int part = 0; part < M::kParts; ++part) parts[part] += work.sums[from][row][part * kOwnColumns + own];
      }
      if constexpr (kNormed) {  // the row's scale commutes with the product
#pragma unroll
        for (float& part : parts) part *= rsqrtf(squares / M::kDepth + kEps);
      }
      if (M::first_column() + own < M::kColumns) finish(row, M::first_column() + own, parts);
    }
  }

 private:
  // Tiles in registers at once. They share 144 registers with x, which holds all of a block's tiles on an H100.
  static constexpr int kRoom = 144 * 4 / int(sizeof(Pack)) / kSteps - M::kChunks * kHalves;
  static constexpr int kHeld = smaller(smaller(M::kTiles, kSlots), larger(kRoom, 1));

  DEVICE int offset(int step) const { return (warp_ * kSteps + step) * 32 + lane_ % 4 * 8; }

  DEVICE bool inside(int chunk, int step) const {
    return M::kDepth % kTileDepth == 0 || chunk * kTileDepth + offset(step) < M::kDepth;
  }

  DEVICE void take(int first) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (first + held >= M::kTiles) continue;
      const Value* column = ring_.take().tile[lane_ / 4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        weights_[held][step] = inside((first + held) % M::kChunks, step) ? load(column + offset(step)) : Pack{};
      }
    }
  }

  template <class RowAt>
  DEVICE void read(int rows, RowAt row_at) {
    float squares[kHalves] = {};
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (half > 0 && rows <= 8) continue;
      // Lanes past the last row repeat it and their sums are dropped, so that no load waits behind a branch.
      const Value* row = row_at(smaller(8 * half + lane_ / 4, rows - 1));
#pragma unroll
      for (int i = 0; i < M::kChunks * kSteps; ++i) {
        const int chunk = i / kSteps, step = i % kSteps, k = chunk * kTileDepth + offset(step);
        Pack& x = x_[chunk][step][half] = inside(chunk, step) ? load(row + k) : Pack{};
        if constexpr (kNormed) {
          const Floats wide = widen(x), gains = widen(gains_[chunk][step]);
          squares[half] += dot(wide, wide);
          x = narrow(floats_of([&](int j) { return wide.at[j] * gains.at[j]; }));
        }
      }
    }
    if constexpr (kNormed) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int row = 8 * half + lane_ / 4;
        const float sum = lane_sum<1, 4>(squares[half]);
        if (row < rows && lane_ % 4 == 0) shared().work.squares[warp_][row] = sum;
      }
    }
  }

  DEVICE void accumulate(int rows) {
    float sums[M::kTiles][4] = {};  // one for each tile, so that their instructions overlap
#pragma unroll
    for (int tile = 0; tile < M::kTiles; ++tile) {
      if (tile > 0 && tile % kHeld == 0) {
        __syncthreads();
        ring_.refill();
        take(tile);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        multiply(sums[tile], x_[tile % M::kChunks][step], weights_[tile % kHeld][step]);
      }
    }
#pragma unroll
    for (int group = 0; group < M::kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) {
        float sum = sums[group * M::kChunks][i];
#pragma unroll
        for (int chunk = 1; chunk < M::kChunks; ++chunk) sum += sums[group * M::kChunks + chunk][i];
        const int row = i / 2 * 8 + lane_ / 4;
        if (row < rows) shared().work.sums[warp_][row][group * 8 + lane_ % 4 * 2 + i % 2] = sum;
      }
    }
  }

  Ring& ring_;
  const unsigned lane_ = lane(), warp_ = warp();
  Pack weights_[kHeld][kSteps], gains_[M::kChunks][kSteps], x_[M::kChunks][kSteps][kHalves] = {};
};
