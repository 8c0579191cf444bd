//! What a model keeps of the last header saves work, and never moves the heap.

use std::path::Path;
use steadygraph::memory::{CountingAllocator, HeapUsage};
use steadygraph::{Binding, DType, GraphBuilder, Model, Options, Tensor, checkpoint, shape};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

const WEIGHTS: usize = 20;

fn scalar(value: f32) -> Tensor {
    Tensor::new(&[value], &[]).unwrap()
}

/// Adds up its weights.
fn model() -> Model {
    let mut g = GraphBuilder::new();
    let x = g.input("x", DType::F32, shape![]).unwrap();
    let y = (0..WEIGHTS).fold(x, |sum, index| {
        let weight = g.variable(&format!("w{index}"), scalar(0.0)).unwrap();
        g.add(sum, weight).unwrap()
    });
    g.entry("main", &[x], &[("y", y)]).unwrap();
    Model::new(&g.seal().unwrap(), Options::default().threads(1)).unwrap()
}

fn write(path: &Path, value: f32, extras: usize) {
    let names = (0..WEIGHTS).map(|index| format!("w{index}"));
    let (extras, value) = ((0..extras).map(|index| format!("extra.{index}")), scalar(value));
    checkpoint::write(path, names.chain(extras).map(|name| (name, &value))).unwrap();
}

#[test]
fn a_repeated_header_takes_fewer_allocations_and_no_order_of_layouts_moves_the_heap() {
    let folder = tempfile::tempdir().unwrap();
    // The last two are too large to be kept, and refused.
    let files = [(1.0, 0), (2.0, 0), (3.0, 1), (4.0, 40), (5.0, 500), (f32::NAN, 7)];
    let paths = files.map(|(value, extras)| {
        let path = folder.path().join(format!("{value}.safetensors"));
        write(&path, value, extras);
        path
    });
    let (model, binding) = (model(), Binding::new().ignore("extra"));
    let restore = |file: usize| {
        let before = HeapUsage::now().allocations;
        assert_eq!(model.restore_with(&paths[file], &binding).is_ok(), file != 5);
        let allocations = HeapUsage::now().allocations - before;
        assert!(file == 5 || model.weights().unwrap()["w7"] == scalar(files[file].0));
        allocations
    };
    restore(0);
    let heap = HeapUsage::now().live_bytes;
    for file in [2, 0, 2, 0, 3, 3, 3, 1, 1, 4, 4, 0, 5, 5, 2] {
        restore(file);
        assert_eq!(HeapUsage::now().live_bytes, heap, "after file {file}");
    }
    let (parsed, repeated) = (restore(0), restore(1));
    assert!(repeated + WEIGHTS as u64 <= parsed, "{repeated} and {parsed}");

    model.trim();
    assert!(HeapUsage::now().live_bytes < heap);
}
