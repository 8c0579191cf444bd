// Each case runs in a process of its own, with device 0's context current.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "api.h"

// Registers a case. It must abort with `violation` in its message or, if that is null, succeed.
struct Case {
    Case(const char* name, const char* violation, void (*run)());
};

#define CASE(name, violation)                              \
    static void name();                                    \
    static const Case name##_case(#name, violation, name); \
    static void name()
#define SOUND(name) CASE(name, nullptr)

void expect(bool holds, const char* what, int line);
#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define OK(call) EXPECT((call) == CUDA_SUCCESS)

// Skips the rest of the case on a host without them.
void need_protection_keys();

struct Toy {
    Address data;
    int n;
};

struct Shape {
    unsigned threads = 1, x = 1, y = 1, z = 1, shared_bytes = 0;
};

// Made before each case.
extern Handle stream, module;

constexpr AllocationProperties ON_DEVICE_0 = {
    ALLOCATION_PINNED, 0, {LOCATION_DEVICE, 0}, nullptr, 0};

inline int64_t count(const char* what) { return standin_count(what, -1); }

void push_device(int device);
Handle new_stream();
Handle load(const std::string& entries, const std::string& target = "sm_61");
std::string entry(const std::string& name, int parameter_bytes = sizeof(Toy), int threads = 256,
                  const std::string& body = "");

Address zeros(size_t floats);
float* pinned(size_t floats);
Address reserve(size_t granules);
// Leaves the mapping as the only owner of the memory.
void map(Address address, size_t granules);
void grant(Address address, size_t granules);
Address mapped(size_t granules);

Status launch(const char* kernel, Toy argument, Shape shape = {});
void run(const char* kernel, Toy argument, Shape shape = {});
// Does not wait for the stream.
std::vector<float> peek(Address address, size_t floats);

void begin_capture(int mode = CAPTURE_THREAD_LOCAL);
Handle capture(const std::function<void()>& steps);
