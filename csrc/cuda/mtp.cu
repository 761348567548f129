// All of a frame's MTP passes in one cooperative launch. docs/persistent-mtp.md has the design and its arithmetic.
//
// A phase ends by arriving at the grid barrier. The next one takes its weights, and only then waits there. Which
// barriers a thread passes depends on the sizes alone, so no input can hang the GPU.

class Frame {
 public:
  DEVICE explicit Frame(const Arguments& arguments) : arguments_(arguments), ring_(arguments), work_(shared().work) {
    if (const int stream = thread(); stream < kStreams) {
      const float* settings = arguments.settings + arguments.slots[stream] * kSettings;
      work_.settings[stream] = {settings[0], settings[1], settings[2], unsigned(arguments.keys[stream])};
      work_.codes[0][stream] = arguments.codes[stream * kBooks];
    }
    __syncthreads();
    ring_.refill();
  }

  DEVICE void run() {
#pragma unroll 1
    for (pass_ = 0; pass_ < kPasses; ++pass_) {
#pragma unroll 1
      for (layer_ = 0; layer_ < kLayers; ++layer_) {
        project_qkv();
        attend_and_project();
        expand();
        contract();
      }
      score_codes();
      draw_codes();
    }
    sum_embeddings();
  }

 private:
  DEVICE int rows() const { return pass_ == 0 ? kRows : kStreams; }
  DEVICE const Layer& layer() const { return arguments_.layers[layer_]; }

  DEVICE const Value* embedding(int book, int stream) const {
    return arguments_.books[book] + work_.codes[book][stream] * kWidth;
  }

  DEVICE const Value* layer_input(int row) const {
    if (layer_ > 0) return arguments_.x + row * kWidth;
    return row < kStreams ? embedding(pass_, row) : arguments_.state + (row - kStreams) * kWidth;
  }

  static DEVICE auto rows_of(const Value* first, int width) {
    return [=](int row) { return first + row * width; };
  }

  // A thread finishes the same elements of the residual stream in every phase, so it keeps them at hand.
  DEVICE float& residual(int row, int column) { return work_.residual[row][column - Output::first_column()]; }

  DEVICE void set_residual(int row, int column, float sum) {
    const Value rounded = narrow(sum);
    arguments_.x[row * kWidth + column] = rounded;
    residual(row, column) = widen(rounded);
  }

  DEVICE void end_phase() {
    grid_.arrive();
    ring_.refill();
  }

  DEVICE void project_qkv() {
    Product<Qkv, true> product(ring_, layer().attention_gain);
    if (layer_ > 0) grid_.wait();
    product(
        rows(), [&](int row) { return layer_input(row); },
        [&](int row, int column, const float* sum) { arguments_.qkv[row * kPacked + column] = narrow(*sum); });
    end_phase();
  }

  DEVICE void attend_and_project() {
    Value* attended = kRepeatAttention ? work_.attended : arguments_.attended;
    constexpr int kAtOnce = kRepeatAttention ? kWarps : kWarps * kBlocks;
    const int own = kRepeatAttention ? warp_ : warp_ * kBlocks + blockIdx.x;
#pragma unroll 1
    for (int first = 0; first < Attention::kCount; first += kAtOnce) {
      Attention attention(arguments_, pass_, layer_, first + own);
      attention.recall();
      if (first == 0) grid_.wait();
      attention.attend(attended, !kRepeatAttention || blockIdx.x == 0);
    }
    if constexpr (!kRepeatAttention) grid_.arrive();
    Product<Output, false> product(ring_);
    if constexpr (kRepeatAttention) {
      __syncthreads();
    } else {
      grid_.wait();
    }
    product(rows(), rows_of(attended, kAttended), [&](int row, int column, const float* sum) {
      set_residual(row, column, *sum + (layer_ == 0 ? widen(layer_input(row)[column]) : residual(row, column)));
    });
    end_phase();
  }

  DEVICE void expand() {
    Product<GateUp, true> product(ring_, layer().mlp_gain);
    grid_.wait();
    product(rows(), rows_of(arguments_.x, kWidth), [&](int row, int column, const float* parts) {
      const float gate = parts[0], up = parts[1];
      arguments_.hidden[row * kMlpWidth + column] = narrow(__fdividef(gate, 1 + exp2f(-gate * kLog2E)) * up);
    });
    end_phase();
  }

  DEVICE void contract() {
    Product<Down, false> product(ring_);
    grid_.wait();
    product(rows(), rows_of(arguments_.hidden, kMlpWidth),
            [&](int row, int column, const float* sum) { set_residual(row, column, *sum + residual(row, column)); });
    end_phase();
  }

  DEVICE void score_codes() {
    Product<Head, true> product(ring_, arguments_.final_gain);
    grid_.wait();
    product(kStreams, rows_of(arguments_.x, kWidth), [&](int stream, int id, const float* sum) {
      arguments_.logits[(pass_ * kStreams + stream) * kVocab + id] = *sum;
      score(arguments_.scores + stream * 2 * kVocab, id, *sum, work_.settings[stream], pass_ + 1);
    });
    end_phase();
  }

  // Every block samples the same codes, which saves the barrier that would hand them round.
  DEVICE void draw_codes() {
    grid_.wait();
#pragma unroll 1
    for (int stream = warp_; stream < kStreams; stream += kWarps) {
      const int code = Sampler(arguments_.scores + stream * 2 * kVocab)(work_.settings[stream]);
      if (lane() > 0) continue;
      work_.codes[pass_ + 1][stream] = code;
      if (blockIdx.x == 0) arguments_.codes[stream * kBooks + pass_ + 1] = code;
    }
    __syncthreads();
  }

  DEVICE void sum_embeddings() {
    for (int i = blockIdx.x * kThreads + thread(); i < kStreams * kWidth; i += kBlocks * kThreads) {
      const int stream = i / kWidth, column = i % kWidth;
      float sum = 0;
#pragma unroll
      for (int book = 0; book < kBooks; ++book) sum += widen(embedding(book, stream)[column]);
      arguments_.sums[arguments_.slots[stream] * kWidth + column] = narrow(sum);
    }
  }

  const Arguments& arguments_;
  Ring ring_;
  Workspace& work_;
  GridBarrier grid_;
  const int warp_ = uniform_warp();
  int pass_ = 0, layer_ = 0;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) persistent_mtp(const __grid_constant__ Arguments arguments) {
  Frame(arguments).run();
}
