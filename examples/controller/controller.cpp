// Balances a simulated pole at a fixed rate, with the newest policy in a folder.
//
// The control thread only acts and sleeps. The follower's thread restores, and the main one prints.
#include <steadygraph.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cinttypes>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <string>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

std::atomic<bool> should_stop{false};
// The training step of the weights that chose the last action.
std::atomic<uint64_t> acting_step{UINT64_MAX};

// The cart and pole of Barto, Sutton and Anderson, with the constants of CartPole-v1.
struct CartPole {
  // Position, velocity, angle and angular velocity.
  std::array<float, 4> observation{0, 0, 0.03f, 0};

  // Advances by 20 ms, and says whether the pole is still up.
  bool push(bool right) {
    constexpr float gravity = 9.8f, pole_mass = 0.1f, mass = 1.1f, arm = 0.5f, dt = 0.02f;
    const auto [x, velocity, angle, spin] = observation;
    const float sine = std::sin(angle), cosine = std::cos(angle);
    const float drive = ((right ? 10 : -10) + pole_mass * arm * spin * spin * sine) / mass;
    const float tipping = (gravity * sine - cosine * drive) /
                          (arm * (4.0f / 3 - pole_mass * cosine * cosine / mass));
    const float acceleration = drive - pole_mass * arm * tipping * cosine / mass;
    observation = {x + dt * velocity, velocity + dt * acceleration, angle + dt * spin,
                   spin + dt * tipping};
    return std::abs(observation[0]) < 2.4f && std::abs(observation[2]) < 0.209f;
  }
};

struct Totals {
  uint64_t actions = 0, falls = 0, missed_periods = 0;
  Seconds worst_run{0}, worst_response{0};
};

Totals control(sg::Session session, Seconds period, Seconds duration) {
  CartPole plant;
  // The first run takes the session's memory, so that all those in the loop are warm.
  session.run({sg::view(plant.observation, {1, 4})});

  Totals totals;
  const auto start = Clock::now();
  for (uint64_t tick = 0; tick * period < duration && !should_stop; tick++) {
    const auto due = start + tick * period;
    if (Clock::now() > due + period) {
      totals.missed_periods++;
      continue;
    }
    std::this_thread::sleep_until(due);

    const auto woken = Clock::now();
    const sg::Outputs outputs = session.run({sg::view(plant.observation, {1, 4})});
    const sg::Span<float> logits = sg::as_span<float>(outputs.get(0));
    const auto decided = Clock::now();

    if (!plant.push(logits[1] > logits[0])) {
      plant = {};
      totals.falls++;
    }
    acting_step = outputs.version.step;
    totals.actions++;
    totals.worst_run = std::max<Seconds>(totals.worst_run, decided - woken);
    totals.worst_response = std::max<Seconds>(totals.worst_response, decided - due);
  }
  return totals;
}

// Prints each change of the weights, and each new reason why the follower is behind.
void report(const sg::Follower& follower, const std::future<Totals>& controller) {
  uint64_t shown_step = UINT64_MAX;
  std::string shown_error;
  do {
    if (const uint64_t step = acting_step; step != shown_step) {
      std::printf("acting on the weights of step %" PRIu64 "\n", shown_step = step);
    }
    const sg_follow_status status = follower.status();
    if (status.last_error_message != shown_error) {
      shown_error = status.last_error_message;
      if (status.last_error != SG_OK) std::printf("behind: %s\n", shown_error.c_str());
    }
    std::fflush(stdout);
  } while (controller.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready);
}

}  // namespace

int main(int argc, char** argv) try {
  const double hertz = argc > 3 ? std::atof(argv[3]) : 50;
  const double seconds = argc > 4 ? std::atof(argv[4]) : INFINITY;
  if (argc < 3 || argc > 5 || !(hertz >= 1 && hertz <= 1e5 && seconds > 0)) {
    std::fputs("usage: controller POLICY.onnx FOLDER [HERTZ, 1 to 100000 [SECONDS]]\n", stderr);
    return 2;
  }
  const sg::Model model = sg::Model::load(argv[1], sg::Options().threads(1));
  if (const auto outputs = model.outputs(); outputs[0].rank != 2 || outputs[0].shape[1] != 2) {
    throw sg::Error(SG_MISMATCH, "the policy's first output must have two logits");
  }
  sg_follow_options following{};
  // With this, the controller never acts on the file's untrained weights.
  following.wait_seconds = 30;
  const sg::Follower follower = model.follow(argv[2], following);

  std::signal(SIGINT, [](int) { should_stop = true; });
  auto controller = std::async(std::launch::async, control, model.session(), Seconds(1 / hertz),
                               Seconds(seconds));
  report(follower, controller);

  const Totals totals = controller.get();
  std::printf("%" PRIu64 " actions, %" PRIu64 " falls, %" PRIu64 " missed periods, %" PRIu64
              " restores\n",
              totals.actions, totals.falls, totals.missed_periods, follower.status().restores);
  std::printf("worst latency: %.1f us for a run, %.1f us from a period's start to its action\n",
              totals.worst_run.count() * 1e6, totals.worst_response.count() * 1e6);
} catch (const sg::Error& error) {
  std::fprintf(stderr, "error (%s): %s\n", sg_status_name(error.kind()), error.what());
  return 1;
}
