//! ONNX files.

use crate::craft::onnx::*;
use crate::craft::{field, number, varint};
use crate::*;
use steadygraph::ErrorKind::*;
use steadygraph::onnx::load;

const GROWS: &str = "the graph grows too large: the limit for a file of its size is";

#[track_caller]
fn assert_file_unloaded(bytes: &[u8], refusal: Refusal) {
    let folder = Folder::new();
    let path = folder.file("model.onnx", bytes);
    assert_within(|| load(path), refusal);
}

#[track_caller]
fn assert_unloaded(graph: &[Vec<u8>], refusal: Refusal) {
    assert_file_unloaded(&model(21, &graph.concat()), refusal);
}

/// The heap's peak in MiB.
fn loaded(graph: &[Vec<u8>]) -> usize {
    let folder = Folder::new();
    let path = folder.file("model.onnx", model(21, &graph.concat()));
    heap::with_peak(|| load(path).unwrap()).1 / MIB
}

fn op(op: &str, inputs: &[&str], output: &str) -> Vec<u8> {
    node(op, inputs, &[output], &[])
}

fn ints(name: &str, values: &[i64]) -> Vec<u8> {
    initializer(name, INT64, &[values.len() as i64], &numbers(7, values))
}

fn zeros(name: &str, dtype: i64, dims: &[i64]) -> Vec<u8> {
    let length = dims.iter().product::<i64>() * if dtype == INT64 { 8 } else { 4 };
    initializer(name, dtype, dims, &field(9, vec![0; length as usize]))
}

fn x(dims: &[&str]) -> Vec<u8> {
    input("x", FLOAT, dims)
}

/// The same node many times, each with an output of its own.
fn repeated(count: usize, op: &str, inputs: &[&str], attributes: &[u8]) -> Vec<u8> {
    joined(count, |at| node(op, inputs, &[at.to_string()], attributes))
}

#[test]
fn a_model_is_a_file_of_less_than_two_gib() {
    let folder = Folder::new();
    let long = folder.long_file("model.onnx", [], 1 << 31);
    assert_within(|| load(long), (Unsupported, "the limit of an ONNX file is 2 GiB", 1));
    let pipe = folder.0.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    assert_within(|| load(&pipe), (InvalidArgument, "not a file", 1));
    let path = folder.file("model.onnx", model(21, &external("w", "pipe", 1)));
    assert_within(|| load(path), (InvalidGraph, "not a file in the model's folder", 1));
}

fn external(name: &str, location: &str, length: i64) -> Vec<u8> {
    let place = field(13, [field(1, "location"), field(2, location)].concat());
    initializer(name, FLOAT, &[length], &[place, number(14, 1)].concat())
}

#[test]
fn a_length_reserves_nothing_until_the_data_is_there() {
    let claim = [vec![7 << 3 | 2], varint(1 << 40)].concat();
    assert_file_unloaded(&claim, (InvalidGraph, "truncated", 1));
    let vast = initializer("w", FLOAT, &[1 << 40], &field(9, [0; 4]));
    assert_unloaded(&[vast], (InvalidGraph, "do not fill the shape", 1));

    let folder = Folder::new();
    folder.long_file("data", [], MIB as u64);
    let path = folder.file("model.onnx", model(21, &external("w", "data", 1 << 40)));
    assert_within(|| load(path), (InvalidGraph, "past the end", 1));
    let spelled = |at: usize| external(&at.to_string(), &("./".repeat(at) + "data"), 1 << 18);
    let path = folder.file("model.onnx", model(21, &joined(500, spelled)));
    assert_within(|| load(path), (Unsupported, "the limit is 16 MiB plus 16 times", 2));
}

#[test]
fn tiny_messages_are_counted_before_they_are_decoded() {
    let (empty, refusal) =
        (|tag| field(tag, []).repeat(500_000), (Unsupported, "lists too many things", 2));
    let attributes = field(1, empty(5));
    let in_a_branch = field(1, attribute("body", &field(6, &attributes)));
    for graph in [empty(1), empty(5), attributes, in_a_branch] {
        assert_unloaded(&[graph], refusal);
    }
    let nodes = field(1, field(6, "docs")).repeat(1_000_001);
    assert_unloaded(&[nodes], (Unsupported, "nodes: the limit is 1000000", 8));
}

#[test]
fn subgraphs_nest_thirty_deep() {
    let nested = |depth| {
        let leaf = [op("Relu", &["x"], "y"), output("y")].concat();
        let branch = |inner, _| {
            let branches = [("then_branch", inner), ("else_branch", leaf.clone())];
            let branches = branches.map(|(name, graph)| attribute(name, &field(6, graph)));
            [node("If", &["true"], &["y"], &branches.concat()), output("y")].concat()
        };
        [x(&["1"]), ints("true", &[1]), (0..depth).fold(leaf.clone(), branch)]
    };
    assert_eq!(loaded(&nested(30)), 0);
    for depth in [31, 1000] {
        assert_unloaded(&nested(depth), (Unsupported, "the limit is 30 levels", 1));
    }
    assert_file_unloaded(&[15 << 3 | 3; 100_000], (InvalidGraph, "recursion limit", 1));
}

#[test]
fn names_lists_and_ranks_have_limits() {
    let many = vec!["x"; 65_537];
    let long_list = || zeros("list", INT64, &[65_537]);
    let nine = || ints("nine", &[1; 9]);
    for (graph, words) in [
        (op("Relu", &["x"], &"y".repeat(65_537)), "the limit is 65536 bytes"),
        (input("z", FLOAT, &["n".repeat(1025)]), "the limit is 1024 bytes"),
        (joined(10_000, |at| input(&at.to_string(), FLOAT, &["1"])), "inputs: the limit is 10000"),
        (op("Sum", &many, "y"), "inputs: the limit is 65536"),
        (node("Split", &["x"], &vec![""; 65_537], &[]), "outputs: the limit is 65536"),
        ([long_list(), op("Split", &["x", "list"], "y")].concat(), "list: the limit is 65536"),
        (op("SplitToSequence", &["x"], "y"), "parts: the limit is 65536"),
        (op("Einsum", &many[..101], "y"), "terms: the limit is 100"),
        (input(&"z".repeat(60_000), FLOAT, &vec![""; 10_000]), "over 8 axes"),
        (zeros("w", FLOAT, &[1; 9]), "over 8 axes"),
        ([nine(), op("Reshape", &["x", "nine"], "y")].concat(), "over 8 axes"),
    ] {
        assert_unloaded(&[x(&["65537"]), graph], (Unsupported, words, 8));
    }
    let slice = [
        x(&["n"]),
        zeros("list", INT64, &[9]),
        nine(),
        op("Slice", &["x", "list", "nine", "list"], "y"),
    ];
    assert_unloaded(&slice, (InvalidGraph, "it names 9 of 1 axes", 1));
    let note = [field(1, "steadygraph.manifest"), field(2, vec![b'['; 16 * MIB + 1])].concat();
    let file = [model(21, &[]), field(14, note)].concat();
    assert_file_unloaded(&file, (Unsupported, "manifest is too long: the limit is 16 MiB", 50));
}

#[test]
fn vast_constants_are_not_computed() {
    let scalar = |name, value| initializer(name, INT64, &[], &number(7, value));
    for maker in [
        op("ConstantOfShape", &["vast"], "y"),
        op("Expand", &["one", "vast"], "y"),
        op("Tile", &["one", "vast"], "y"),
        [scalar("step", 1), scalar("end", 1 << 40), op("Range", &["step", "end", "step"], "y")]
            .concat(),
    ] {
        let start = [x(&["1"]), ints("vast", &[1 << 40]), ints("one", &[1]), maker].concat();
        assert_eq!(loaded(&[start.clone(), output("y")]), 0);
        let shaped = op("Reshape", &["x", "y"], "z");
        assert_unloaded(&[start, shaped], (Unsupported, "must be known before", 1));
    }
}

#[test]
fn short_nodes_cannot_make_a_vast_graph() {
    let splits = repeated(1000, "SplitToSequence", &["x"], &[]);
    assert_unloaded(&[x(&["65536"]), splits], (Unsupported, GROWS, 160));
    let joins = repeated(1000, "ConcatFromSequence", &["parts"], &[]);
    let parts = op("SplitToSequence", &["x"], "parts");
    assert_unloaded(&[x(&["10000"]), parts.clone(), joins], (Unsupported, GROWS, 64));
    let copies = repeated(1000, "Identity", &["parts"], &[]);
    assert!(loaded(&[x(&["10000"]), parts, copies, output("x")]) < 16);

    let cubic =
        [attribute("mode", &field(4, "cubic")), attribute("antialias", &number(3, 1))].concat();
    let resized = |count, length| {
        [ints("size", &[length]), repeated(count, "Resize", &["x", "", "", "size"], &cubic)]
            .concat()
    };
    assert_unloaded(&[x(&["2"]), resized(100, 65_536)], (Unsupported, GROWS, 64));
    assert_unloaded(&[x(&["65536"]), resized(1, 1)], (Unsupported, "the limit is 1024 times", 1));
    let floats = |name, values: &[f32]| {
        initializer(name, FLOAT, &[values.len() as i64], &field(9, bytemuck::cast_slice(values)))
    };
    let crop = attribute("coordinate_transformation_mode", &field(4, "tf_crop_and_resize"));
    let wide = node("Resize", &["x", "region", "scale"], &["y"], &[cubic, crop].concat());
    let graph =
        [x(&["65536"]), floats("region", &[0.0, 1024.0]), floats("scale", &[1.0 / 1024.0]), wide];
    assert_unloaded(&graph, (Unsupported, GROWS, 2));
}

#[test]
fn arithmetic_on_constants_is_bounded_and_done_only_where_it_is_needed() {
    let start = [x(&["1"]), ints("0", &[1; 4096])].concat();
    let chain = joined(5000, |at| op("Max", &[&at.to_string(), "0"], &(at + 1).to_string()));
    let shaped = |by| {
        [op("ReduceMax", &[by], "size"), op("Expand", &["x", "size"], "y"), output("y")].concat()
    };
    assert!(loaded(&[start.clone(), chain, shaped("0")]) < 8);
    let wide = node("Max", &vec!["0"; 5000], &["all"], &[]);
    assert_unloaded(&[start, wide, shaped("all")], (Unsupported, GROWS, 100));
}

#[test]
fn symbolic_lengths_cannot_multiply_without_end() {
    // Each axis of `x` gets a sum of twenty named sizes.
    let sum = |axis: usize| {
        let names: Vec<_> = (0..20).map(|at| format!("s{axis}_{at}")).collect();
        let inputs = joined(20, |at| input(&names[at], FLOAT, &[&names[at]]));
        let (sum, length) = (format!("sum{axis}"), format!("length{axis}"));
        [inputs, node("Concat", &names, &[&sum], &[]), op("Shape", &[&sum], &length)].concat()
    };
    let lengths: Vec<_> = (0..7).map(|axis| format!("length{axis}")).collect();
    let start = [x(&["1"]), joined(7, sum), node("Concat", &lengths, &["shape"], &[])].concat();
    let refusal = (Unsupported, "the limit is 1000 terms", 4);
    for last in ["Reshape", "Expand", "Tile"] {
        let seven = [ints("ones", &[1; 7]), op("Reshape", &["x", "ones"], "seven")].concat();
        assert_unloaded(&[start.clone(), seven, op(last, &["seven", "shape"], "y")], refusal);
    }
    let names: Vec<_> = (0..5000).map(|at| format!("s{at}")).collect();
    let inputs = joined(5000, |at| input(&names[at], FLOAT, &[&names[at]]));
    assert_unloaded(
        &[inputs, node("Concat", &names, &["y"], &[])],
        (Unsupported, "1000 terms", 16),
    );
    let inputs = joined(900, |at| input(&names[at], FLOAT, &[&names[at]]));
    let long = node("Concat", &names[..900], &["long"], &[]);
    let sum = op("Sum", &[vec!["long"], vec!["x"; 60_000]].concat(), "y");
    assert_unloaded(&[x(&["1"]), inputs, long, sum], (Unsupported, GROWS, 16));
}

#[test]
fn symbolic_division_gives_up_early_and_is_counted() {
    let names: Vec<_> = (10..40).map(|at| format!("s{at}")).collect();
    let start = [
        joined(names.len(), |at| input(&names[at], FLOAT, &[&names[at]])),
        node("Concat", &names, &["all"], &[]),
        op("Shape", &["all"], "sum"),
        op("Shape", &["s39"], "0"),
        joined(6, |at| node("Mul", &vec![at.to_string(); 2], &[(at + 1).to_string()], &[])),
    ]
    .concat();
    let shaped = [op("ConstantOfShape", &["quotient"], "y"), output("y")].concat();
    assert_eq!(loaded(&[start.clone(), op("Div", &["6", "sum"], "quotient"), shaped.clone()]), 0);
    for (divide, fmod) in [("Div", Vec::new()), ("Mod", attribute("fmod", &number(3, 1)))] {
        let wide = [ints("width", &[256]), op("Expand", &["6", "width"], "wide")].concat();
        let often = node(divide, &["wide", "sum"], &["quotient"], &fmod);
        assert_unloaded(&[start.clone(), wide, often, shaped.clone()], (Unsupported, GROWS, 1));
    }
}

#[test]
fn a_larger_file_gets_no_more_time_for_symbolic_arithmetic() {
    let quotients: Vec<_> = (0..200).map(|at| format!("q{at}")).collect();
    let graph = [
        ["s", "t"].map(|name| input(name, FLOAT, &[name])).concat(),
        node("Concat", &["s", "t"], &["all"], &[]),
        op("Shape", &["all"], "sum"),
        op("Shape", &["t"], "0"),
        joined(6, |at| node("Mul", &vec![at.to_string(); 2], &[(at + 1).to_string()], &[])),
        [ints("width", &[256]), op("Expand", &["6", "width"], "wide")].concat(),
        joined(quotients.len(), |at| op("Div", &["wide", "sum"], &quotients[at])),
        node("Concat", &quotients, &["shape"], &[]),
        [op("ConstantOfShape", &["shape"], "y"), output("y")].concat(),
        zeros("padding", FLOAT, &[1 << 20]),
    ];
    assert_unloaded(&graph, (Unsupported, "the limit is 20 million steps", 24));
}

#[test]
fn a_model_of_a_hundred_thousand_nodes_and_as_many_weights_loads() {
    const COUNT: usize = 100_000;
    let layer = |at: usize| {
        let (weight, from) = (format!("w{at}"), at.to_string());
        let sum = op("Add", &[&from, &weight], &(at + 1).to_string());
        [zeros(&weight, FLOAT, &[1]), input(&weight, FLOAT, &["1"]), sum].concat()
    };
    let graph = [input("0", FLOAT, &["n"]), joined(COUNT, layer), output(&COUNT.to_string())];
    let (folder, file) =
        (Folder::new(), [field(2, "pytorch"), model(21, &graph.concat())].concat());
    assert_eq!(load(folder.file("model.onnx", file)).unwrap().variables().len(), COUNT);
}
