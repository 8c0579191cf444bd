// Asynchronous copies and the tensor cores' instructions.
//
// tensor-cores.json has each lane's registers before and after an instruction, as 32-bit words. They
// were recorded on an H100 80GB with driver 580, where `ldmatrix` read a buffer whose element i is i.
#include <cmath>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "faults/harness.h"

namespace {

using Words = std::vector<unsigned>;

// The text of each recorded case of an instruction.
std::vector<std::string> recorded(const std::string& instruction) {
    const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
    std::string text;
    std::getline(std::ifstream(folder / "standin/faults/tensor-cores.json"), text, '\0');
    std::vector<std::string> cases;
    size_t at = text.find('"' + instruction + '"');
    EXPECT(at != text.npos);
    do {
        const size_t start = text.find('{', at), end = text.find('}', start);
        cases.push_back(text.substr(start, end - start));
        at = text.find_first_of(",]", end);
    } while (text[at] == ',');
    return cases;
}

// The numbers under some keys, one after the other.
Words words_of(const std::string& text, std::initializer_list<std::string> keys) {
    Words words;
    for (const std::string& key : keys) {
        const size_t start = text.find('[', text.find('"' + key + '"'));
        std::string list = text.substr(start, text.find('"', start) - start);
        for (char& letter : list) letter = std::isdigit(letter) ? letter : ' ';
        std::istringstream numbers(list);
        for (unsigned word; numbers >> word;) words.push_back(word);
    }
    return words;
}

// Runs one warp on these words, and gives the last 128 of them afterwards.
Words run_warp(const char* kernel, const Words& words, int n) {
    const Address data = zeros(words.size());
    OK(cuMemcpyHtoD_v2(data, words.data(), words.size() * 4));
    OK(cuStreamSynchronize(0));
    run(kernel, {data, n}, {32, 1, 1, 1, 512});
    Words last(128);
    OK(cuMemcpyDtoH_v2(last.data(), data + (words.size() - last.size()) * 4, last.size() * 4));
    return last;
}

enum Omitted { NONE, PROXY_FENCE, BARRIER, BEGIN, WAIT, LAST_BARRIER };

std::vector<float> ones_by_wgmma(Omitted step) {
    const Address data = zeros(256);
    run("ones_by_wgmma", {data, step}, {128, 1, 1, 1, 8192});
    return peek(data, 256);
}

}  // namespace

SOUND(mma_gives_the_bits_that_an_h100_gave) {
    const std::string shapes[] = {"m16n8k8.row.col.f32.tf32.tf32", "m16n8k16.row.col.f32.bf16.bf16"};
    for (int type : {0, 1}) {
        const auto cases = recorded("mma.sync.aligned." + shapes[type] + ".f32");
        EXPECT(cases.size() == 4);
        for (int backward : {0, 1}) {
            standin_set("backward", backward);
            for (const std::string& each : cases) {
                const Words before = words_of(each, {"a", "b", "c"});
                EXPECT(run_warp("recorded_mma", before, type) == words_of(each, {"d"}));
            }
        }
    }
}

SOUND(ldmatrix_gives_what_an_h100_gave) {
    const std::string only = recorded("ldmatrix.sync.aligned.m8n8.x4.shared.b16").at(0);
    Words words = words_of(only, {"first_element"});
    words.resize(32 + 128);
    EXPECT(run_warp("recorded_ldmatrix", words, 0) == words_of(only, {"d"}));
}

SOUND(a_copy_lands_only_at_its_wait) {
    const Address data = zeros(5);
    run("touch", {data, 0});
    run("copy_late", {data, 0}, {1, 1, 1, 1, 8});
    const auto seen = peek(data, 5);
    EXPECT(std::isnan(seen[1]) && seen[2] == 1 && std::isnan(seen[3]) && seen[4] == 0);
}

CASE(copy_without_its_wait, "waiting for its copies") {
    run("copy_late", {zeros(5), 1}, {1, 1, 1, 1, 8});
}
CASE(copy_past_shared_memory, "outside the block's") {
    run("copy_late", {zeros(5), 0}, {1, 1, 1, 1, 4});
}
CASE(half_a_warp_multiplies, "whole warps") { run("recorded_mma", {zeros(320), 0}, {16}); }

SOUND(the_sums_of_wgmma_land_only_at_its_wait) {
    const auto sums = ones_by_wgmma(NONE);
    for (int i = 0; i < 128; i++) EXPECT(std::isnan(sums[i]) && sums[128 + i] == 8);
}

CASE(wgmma_without_a_proxy_fence, "no proxy fence and barrier") { ones_by_wgmma(PROXY_FENCE); }
CASE(wgmma_without_a_barrier, "no proxy fence and barrier") { ones_by_wgmma(BARRIER); }
CASE(wgmma_without_its_fence, "no wgmma.fence") { ones_by_wgmma(BEGIN); }
CASE(wgmma_without_its_wait, "waiting for its wgmmas") { ones_by_wgmma(WAIT); }
CASE(wgmma_on_overwritten_operands, "while a wgmma was reading") { ones_by_wgmma(LAST_BARRIER); }

SOUND(ptx_for_hopper_loads_on_nothing_later) {
    standin_set("compute_capability", 120);
    Handle loaded;
    EXPECT(cuModuleLoadData(&loaded, ".version 8.0\n.target sm_90a\n") == CUDA_ERROR_INVALID_PTX);
    load("", "sm_80");
}
