#include "driver/ptx.h"

#include <charconv>

namespace standin {
namespace {

using Text = std::string_view;

// Empty if the mark is absent.
Text after(Text text, Text mark) {
    const size_t at = text.find(mark);
    return at == Text::npos ? Text() : text.substr(at + mark.size());
}

Text before(Text text, Text mark) { return text.substr(0, text.find(mark)); }

size_t number_after(Text text, Text mark) {
    const Text rest = after(text, mark);
    size_t number = 0;
    std::from_chars(rest.data(), rest.data() + rest.size(), number);
    return number;
}

struct Variable {
    Text name;
    size_t size;
};

// Those of one state space, each written like `.param .align 8 .b8 name[16]` or `.shared .f32 x;`.
std::vector<Variable> variables(Text text, Text space) {
    std::vector<Variable> found;
    while (!(text = after(text, space)).empty()) {
        const Text line = before(text, "\n");
        const Text typed_name = line.substr(line.rfind('.') + 1);
        const Text name = after(typed_name, " ");
        const size_t bits = number_after(typed_name, typed_name.substr(0, 1));
        const size_t count = name.find('[') == Text::npos ? 1 : number_after(name, "[");
        found.push_back({name.substr(0, name.find_first_of("[;,")), bits / 8 * count});
    }
    return found;
}

}  // namespace

Ptx parse_ptx(Text text) {
    Ptx ptx = {number_after(text, ".version "), number_after(text, ".target sm_"),
               before(after(text, ".target sm_"), "\n").find('a') != Text::npos, {}};
    // Shared variables that several kernels use are declared ahead of all of them.
    const std::vector<Variable> common = variables(before(text, ".entry "), "\n.shared ");
    while (!(text = after(text, ".entry ")).empty()) {
        const Text whole = before(text, "\n}\n"), head = before(whole, "{");
        Entry& entry = ptx.entries[std::string(before(head, "("))];
        for (const Variable& parameter : variables(head, ".param ")) {
            entry.parameter_sizes.push_back(parameter.size);
        }
        entry.most_threads = number_after(head, ".maxntid ");
        entry.may_start_early = whole.find("\tgriddepcontrol.wait;") != Text::npos &&
                                whole.find("ld.global.nc") == Text::npos;
        for (const Variable& own : variables(whole, "\t.shared ")) entry.shared_bytes += own.size;
        for (const Variable& variable : common) {
            if (whole.find(variable.name) != Text::npos) entry.shared_bytes += variable.size;
        }
    }
    return ptx;
}

}  // namespace standin
