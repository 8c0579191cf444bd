// Reads the declarations of PTX as NVRTC lays it out. Its instructions are never run.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace standin {

struct Entry {
    std::vector<size_t> parameter_sizes;
    size_t most_threads = 0;
    size_t shared_bytes = 0;
    // It has the wait for the kernels before it, and no load that takes memory to be constant.
    bool may_start_early = false;
};

struct Ptx {
    // Both are 0 if the text is not PTX.
    size_t major_version = 0;
    size_t target = 0;
    // A target such as sm_90a runs on no later GPU.
    bool is_specific = false;
    std::map<std::string, Entry> entries;
};

Ptx parse_ptx(std::string_view text);

}  // namespace standin
