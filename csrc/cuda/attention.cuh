// Head norms, RoPE, the cache and attention for one stream's key head and its queries, in one warp's registers.
//
// A head is spread over a team of lanes, 8 values each. The warp's teams take the positions in turn.

constexpr int kGroup = kHeads / kKvHeads;

class Attention {
 public:
  static constexpr int kCount = kStreams * kKvHeads;

  DEVICE Attention(const Arguments& arguments, int pass, int layer, int index)
      : arguments_(arguments), pass_(pass), layer_(layer), index_(index) {}

  // Loads what earlier passes cached, which needs nothing from this one.
  DEVICE void recall() {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const bool cached = index_ < kCount && position_of(turn) < first_new();
      keys_[turn] = cached ? load(kv_slot(position_of(turn))) : Pack{};
      values_[turn] = cached ? load(kv_slot(position_of(turn)) + kHeadSize) : Pack{};
    }
  }

  DEVICE void attend(Value* attended, bool writes_cache) {
    if (index_ >= kCount) return;
    const int stream = index_ / kKvHeads, head = index_ % kKvHeads;
    const Value* gains = arguments_.layers[layer_].head_gains + offset();
#pragma unroll 1
    for (int position = first_new(); position <= pass_ + 1; ++position) {
      const int row = position == 0 ? kStreams + stream : stream;
      const Value* packed = arguments_.qkv + row * kPacked + offset();
      // Every load comes before the first shuffle and store, which would hold up those after them.
      Pack queries[kGroup];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) queries[i] = load(packed + (head * kGroup + i) * kHeadSize);
      Pack key = load(packed + (kHeads + head) * kHeadSize);
      const Pack value = load(packed + (kHeads + kKvHeads + head) * kHeadSize);
      const Pack query_gain = load(gains), key_gain = load(gains + kHeadSize);
      const Floats cos = load_floats(arguments_.cos + position * kHeadSize + offset());
      const Floats sin = load_floats(arguments_.sin + position * kHeadSize + offset());

      key = narrow(rotated(key, key_gain, cos, sin));
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (position_of(turn) == position) keys_[turn] = key, values_[turn] = value;
      }
      Floats heads[kGroup];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) heads[i] = rotated(queries[i], query_gain, cos, sin);
      mix(heads, position);

      if (lane_ >= kTeam) continue;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        store(attended + row * kAttended + (head * kGroup + i) * kHeadSize + offset(), narrow(heads[i]));
      }
      if (writes_cache) store(kv_slot(position), key), store(kv_slot(position) + kHeadSize, value);
    }
  }

 private:
  static_assert(kHeadSize >= 16 && 256 % kHeadSize == 0, "the head size must be a power of two from 16 to 256");
  static constexpr int kTeam = kHeadSize / 8, kTeams = 32 / kTeam, kTurns = ceil_div(kBooks, kTeams);

  DEVICE int offset() const { return lane_ % kTeam * 8; }
  DEVICE int position_of(int turn) const { return turn * kTeams + lane_ / kTeam; }
  DEVICE int first_new() const { return pass_ == 0 ? 0 : pass_ + 1; }

  DEVICE Value* kv_slot(int position) const {
    return arguments_.cache + ((layer_ * kCount + index_) * kBooks + position) * 2 * kHeadSize + offset();
  }

  // As kernels/rope.py: the sines of a head's first half carry the minus sign.
  static DEVICE Floats rotated(Pack head, Pack gain, Floats cos, Floats sin) {
    const Floats x = widen(head), gains = widen(gain);
    const Floats own = floats_of([&](int i) { return x.at[i] * gains.at[i]; });
    const Floats partner = shuffle_xor(own, kTeam / 2);
    const float scale = rsqrtf(lane_sum<1, kTeam>(dot(x, x)) / kHeadSize + kEps);
    return floats_of([&](int i) { return scale * (own.at[i] * cos.at[i] + partner.at[i] * sin.at[i]); });
  }

  // Replaces each query with its result. Turns are the outer loop, so that a key or value is widened once and dropped.
  DEVICE void mix(Floats (&heads)[kGroup], int newest) const {
    float scores[kGroup][kTurns], peaks[kGroup], masses[kGroup] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const float score = lane_sum<1, kTeam>(dot(heads[i], widen(keys_[turn]))) * (kLog2E * kAttentionScale);
        scores[i][turn] = position_of(turn) <= newest ? score : kLowest;
        peaks[i] = turn == 0 ? scores[i][turn] : fmaxf(peaks[i], scores[i][turn]);
      }
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) peaks[i] = lane_max<kTeam>(peaks[i]), heads[i] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Floats value = widen(values_[turn]);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const float weight = exp2f(scores[i][turn] - peaks[i]);
        masses[i] += weight;
        heads[i] = floats_of([&](int j) { return heads[i].at[j] + weight * value.at[j]; });
      }
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const Floats sum = across_lanes<kTeam, 32>(
          heads[i], [](Floats a, Floats b) { return floats_of([&](int j) { return a.at[j] + b.at[j]; }); });
      const float share = __fdividef(1, lane_sum<kTeam>(masses[i]));
      heads[i] = floats_of([&](int j) { return sum.at[j] * share; });
    }
  }

  const Arguments& arguments_;
  const int pass_, layer_, index_, lane_ = lane();
  Pack keys_[kTurns], values_[kTurns];
};
