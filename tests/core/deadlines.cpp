// A simulation: callers in a closed loop, each a 5 s question, 35 tokens and 125 frames, and a long prompt among them.
// Usage: deadlines CALLERS LONG_PROMPT_ROWS. The step costs below are assumed, not measured.
#include <cmath>
#include <string>

#include "simulator.h"

using namespace omni;

namespace {

double assumed_seconds(const Step& step) {
  const StepShape& shape = step.shape;
  if (shape.kind == StepKind::Encode) return shape.thinker_rows > 100 ? 0.015 : 0.003;
  if (shape.kind == StepKind::Talk) return 0.0017 + 0.00005 * shape.rows;
  if (shape.kind == StepKind::Vocode) return 0.0004 + 0.00002 * shape.rows * shape.frames;
  if (!shape.prefills()) return 0.0014 + 0.0215 * (1 - std::pow(15.0 / 16, shape.rows));  // by experts touched
  double seconds = shape.thinker_rows ? 0.023 + 10e-6 * shape.thinker_rows : 0.003 + 2e-6 * shape.talker_rows;
  for (const PrefillChunk& run : step.thinker_chunks) seconds += 2e-9 * run.rows * run.start;
  for (const PrefillChunk& run : step.talker_chunks) seconds += 0.4e-9 * run.rows * run.start;
  return seconds;
}

}  // namespace

int main(int, char** argv) {
  const int callers = std::atoi(argv[1]), long_rows = std::atoi(argv[2]);
  EngineLimits limits;
  limits.slots = callers + 1;
  limits.table_width = limits.thinker_pages = limits.talker_pages = 4096;
  limits.shared_chunk = 1024;
  limits.lone_chunk = 4096;
  limits.packet_frames = 8;
  limits.vocode_frames = 128;
  limits.codebooks = 1;
  limits.frame_samples = 128;  // the real 80 ms, and the real share trimmed, in fewer samples
  limits.trimmed_samples = 37;
  limits.sample_rate = 1600;
  Simulator simulator(limits, assumed_seconds, 0.0005);

  uint64_t last_id = 0;
  auto ask = [&](int rows) {
    Caller caller = make_caller(++last_id, std::vector<int32_t>(rows, last_id + 1), rows, limits);
    caller.spec.media_begin = 4;
    caller.spec.media_end = rows - 6;
    caller.spec.thinker.min_tokens = caller.spec.thinker.max_tokens = 35;
    caller.spec.talker.min_tokens = caller.spec.talker.max_tokens = 125;
    CHECK(simulator.submit(std::move(caller)));
    return last_id;
  };
  const double start = simulator.now;
  uint64_t long_id = 0;
  auto long_is_live = [&] { return long_id && !simulator.callers.at(long_id).summary; };
  while (simulator.now < start + 15 || !simulator.idle()) {
    if (long_rows && !long_id && simulator.now > start + 3) long_id = ask(long_rows);
    const bool open = simulator.now < start + 15 || long_is_live();
    while (open && static_cast<int>(simulator.scheduler.request_pool.requests.size()) < callers + long_is_live())
      ask(75);
    simulator.tick();
  }

  double dry = 0, speech = 0;
  std::vector<double> waits;
  for (auto& [id, caller] : simulator.callers) {
    dry += caller.summary->dry_seconds;
    speech += static_cast<double>(caller.samples.size()) / limits.sample_rate;
    // The first callers all arrive at once.
    if (id != long_id && static_cast<int>(id) > callers)
      waits.push_back(*caller.summary->timestamps.first_audio - caller.arrival);
  }
  std::sort(waits.begin(), waits.end());
  std::string packets, opening;
  for (size_t size : simulator.callers.at(1).packet_sizes) packets += std::to_string((size + 127) / 128) + ",";
  for (int i = 0; i < 5; ++i) opening += std::to_string(static_cast<int>(simulator.launched[i].kind)) + ",";
  packets.pop_back();
  opening.pop_back();
  const Caller* long_caller = long_id ? &simulator.callers.at(long_id) : nullptr;
  std::printf(
      R"({"dry_seconds": %g, "speech_a_second": %g, "p50": %g, "p95": %g, "long_wait": %g, "packets": [%s], "opening": [%s]})",
      dry, speech / (simulator.now - start), waits[waits.size() / 2], waits[waits.size() * 95 / 100],
      long_caller ? *long_caller->summary->timestamps.first_audio - long_caller->arrival : 0, packets.c_str(),
      opening.c_str());
}
