// Streams put work off until it is waited for, so a missing wait always shows.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <thread>

#include "driver/memory.h"

namespace standin {

struct Work {
    Footprint footprint;
    std::function<void()> run;
    // Only a kernel that may start early has it.
    std::function<uint64_t()> rehearse;
};

struct Capture {
    std::thread::id thread;
    int mode;
    std::vector<Work> steps;
    bool invalidated = false;
};

struct Stream : Object {
    static constexpr const char* KIND = "stream";
    Stream() : Object(KIND) {}

    // Queues the work, or adds it to the capture.
    Status submit(Work work);
    // Runs the queue until `finished` reaches `count`.
    void run_until(uint64_t count);
    uint64_t submitted() const { return finished + queue.size(); }

    std::deque<Work> queue;
    uint64_t finished = 0;
    std::optional<Capture> capture;
};

std::shared_ptr<Stream> get_stream(Handle stream);

// Each checks its description, and copies what it needs of it.
Work kernel_work(const KernelNode& node);
Work copy_work(const CopyNode& node);

// For calls that wait, allocate or free.
void require_not_capturing();

// Invalidates the stream's capture, if it has one, and returns `failure`.
Status fail_on_stream(Handle stream, Status failure);

// The pause of "slow_microseconds", with the lock let go.
void linger();

}  // namespace standin

#define ENTER_STREAM(stream)            \
    const standin::Call call(__func__); \
    if (call.refusal) return standin::fail_on_stream(stream, call.refusal)
