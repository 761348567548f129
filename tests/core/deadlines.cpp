// A simulation of callers in a closed loop. Each turn is a 5 s question, and a reply of 35 tokens and 125 frames on
// average, varied by half. The step costs below are assumed, not measured.
//
// Usage: deadlines [NAME=VALUE]..., with the names and defaults of `settings`.
#include <random>
#include <string>

#include "simulator.h"

using namespace omni;

namespace {

std::map<std::string, int> settings = {
    {"callers", 64},   {"listen", 0},  // 1: callers hear a reply out before they ask again
    {"turns", 1},                      // of a conversation, each of which sends its history again
    {"opening", 0},                    // rows of history that a conversation starts with
    {"requests", 12},                  // of each caller, on average
    {"pages", 4096},                   // on the device
    {"host_pages", 0},                 // in the host tier
    {"long_rows", 0},                  // of one long prompt among them
    {"offline", 0},                    // requests that are kept in the engine throughout
    {"seed", 1},
};

constexpr int kQuestionRows = 75, kSlots = 64;
constexpr double kPageSeconds = 1.6e6 / 50e9;  // one of the Thinker's, over PCIe 5

// Straight lines through (size, milliseconds).
double seconds_at(int size, std::initializer_list<std::pair<double, double>> points) {
  auto high = points.begin() + 1;
  while (high + 1 != points.end() && high->first < size) ++high;
  const auto low = high - 1;
  return 1e-3 * (low->second + (high->second - low->second) * (size - low->first) / (high->first - low->first));
}

int padded(int rows) { return rows <= 1 ? 1 : 2 * padded((rows + 1) / 2); }

double assumed_seconds(const Step& step) {
  const StepShape& shape = step.shape;
  if (shape.kind == StepKind::Encode) return shape.thinker_rows > 200 ? 0.015 : 0.0019;
  if (shape.kind == StepKind::Talk)
    return seconds_at(shape.rows, {{1, 2.2}, {2, 2.9}, {8, 3.7}, {16, 4.3}, {32, 5.1}, {64, 6.1}});
  if (shape.kind == StepKind::Vocode)
    return seconds_at(padded(shape.rows) * padded(shape.frames), {{1, 0.42}, {8, 0.65}, {64, 1.9}, {128, 3.3}});
  if (!shape.prefills())
    return seconds_at(shape.rows, {{1, 3.2}, {2, 5.1}, {4, 8.1}, {8, 10.5}, {16, 15.3}, {32, 20.2}, {64, 22.8}});
  double seconds = 0.0022;  // the Talker's
  if (shape.thinker_rows)
    seconds += seconds_at(shape.thinker_rows + shape.rows, {{75, 22.5}, {160, 23.9}, {1024, 30.3}, {4096, 89}});
  for (const PrefillChunk& run : step.thinker_chunks) seconds += 2e-9 * run.rows * run.start;
  for (const PrefillChunk& run : step.talker_chunks) seconds += 0.4e-9 * run.rows * run.start;
  return seconds;
}

EngineLimits engine_limits() {
  EngineLimits limits;
  limits.slots = kSlots + (settings["long_rows"] > 0);
  limits.waiting = 256;
  limits.table_width = limits.thinker_pages = limits.talker_pages = settings["pages"];
  limits.shared_chunk = 1024;
  limits.lone_chunk = 4096;
  limits.packet_frames = 8;
  limits.vocode_frames = 128;
  limits.codebooks = 1;
  limits.frame_samples = 128;  // the real 80 ms, and the real share trimmed, in fewer samples
  limits.trimmed_samples = 37;
  limits.sample_rate = 1600;
  return limits;
}

struct Seat {
  uint64_t id = 0;  // of its request, while that is live
  double next = 0;
  int asked = 0;
  std::vector<int32_t> history;
};

template <class Values, class Number>
std::string json_list(const Values& values, size_t most, Number number) {
  std::string text;
  for (size_t i = 0; i < std::min(most, values.size()); ++i) text += (i ? "," : "") + std::to_string(number(values[i]));
  return "[" + text + "]";
}

}  // namespace

int main(int argc, char** argv) {
  for (const std::string& pair : std::vector<std::string>(argv + 1, argv + argc))
    settings.at(pair.substr(0, pair.find('='))) = std::stoi(pair.substr(pair.find('=') + 1));
  const EngineLimits limits = engine_limits();
  Simulator simulator(limits, assumed_seconds, 0.0008, kPageSeconds);
  simulator.add_host_pages(settings["host_pages"]);
  RequestPool& pool = simulator.scheduler.request_pool;
  std::mt19937 random(settings["seed"]);
  auto about_one = [&] { return 0.5 + random() / 4294967296.0; };
  auto seconds_of = [&](const Caller& caller) {
    return static_cast<double>(caller.samples.size()) / limits.sample_rate;
  };
  auto wait_of = [](const Caller& caller) { return *caller.summary->timestamps.first_audio - caller.arrival; };

  uint64_t last_id = 0;
  auto ask = [&](std::vector<int32_t>& history, int rows, Priority priority = Priority::Realtime) {
    history.insert(history.end(), rows, ++last_id);
    Caller caller = make_caller(last_id, history, history.size(), limits);
    const double length = about_one();
    caller.spec.priority = priority;
    caller.spec.media_begin = 4;
    caller.spec.media_end = history.size() - 6;
    caller.spec.thinker.min_tokens = caller.spec.thinker.max_tokens = 35 * length;
    caller.spec.talker.min_tokens = caller.spec.talker.max_tokens = 125 * length;
    history.insert(history.end(), caller.spec.thinker.max_tokens, -1);
    CHECK(simulator.submit(std::move(caller)));
    return last_id;
  };

  const double start = simulator.now;
  std::vector<Seat> seats(settings["callers"]);
  for (Seat& seat : seats) seat.next = start + (settings["listen"] ? 10 * (about_one() - 0.5) : 0);
  std::vector<uint64_t> timed;  // all but the first of each seat, as those may arrive at once
  uint64_t long_id = 0;
  int left = settings["requests"] * settings["callers"];
  while (left > 0 || !simulator.idle()) {
    if (std::vector<int32_t> none; settings["long_rows"] && !long_id && simulator.now > start + 3)
      long_id = ask(none, settings["long_rows"]);
    if (std::vector<int32_t> none; left > 0 && pool.count([](auto& r) { return !r.hurried(); }) < settings["offline"])
      ask(none, kQuestionRows, Priority::Offline);
    for (Seat& seat : seats) {
      if (seat.id && simulator.callers.at(seat.id).summary) {
        const Caller& done = simulator.callers.at(std::exchange(seat.id, 0));
        seat.next = settings["listen"] ? *done.summary->timestamps.first_audio + seconds_of(done) : 0;
      }
      if (seat.id || simulator.now < seat.next || left == 0) continue;
      const bool opens = seat.asked % settings["turns"] == 0;
      if (opens) seat.history.clear();
      seat.id = ask(seat.history, kQuestionRows + (opens ? settings["opening"] : 0));
      if (seat.asked++ > 0) timed.push_back(seat.id);
      --left;
    }
    simulator.tick();
  }

  double dry = 0, speech = 0;
  for (auto& [id, caller] : simulator.callers) {
    if (caller.spec.priority == Priority::Realtime) dry += caller.summary->dry_seconds;
    speech += seconds_of(caller);
  }
  std::vector<double> waits;
  for (uint64_t id : timed) waits.push_back(wait_of(simulator.callers.at(id)));
  std::sort(waits.begin(), waits.end());
  const auto packets =
      json_list(simulator.callers.at(1).packet_sizes, 8, [](size_t size) { return (size + 127) / 128; });
  const auto opening =
      json_list(simulator.launched, 5, [](const StepShape& shape) { return static_cast<int>(shape.kind); });
  std::printf(R"({"dry_seconds": %g, "speech_a_second": %g, "p50": %g, "p95": %g, "long_wait": %g, )", dry,
              speech / (simulator.now - start), waits[waits.size() / 2], waits[waits.size() * 95 / 100],
              long_id ? wait_of(simulator.callers.at(long_id)) : 0);
  std::printf(R"("host_hit_tokens": %ld, "packets": %s, "opening": %s})"
              "\n",
              pool.stats().host_hit_tokens, packets.c_str(), opening.c_str());
}
