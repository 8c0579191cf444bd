//! What the integration tests share. Each test file uses a part of it.
#![allow(dead_code, unreachable_pub)]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use steadygraph::{DType, Error, ErrorKind, Graph, GraphBuilder, Model, Options, Session, Tensor};
use steadygraph::{TensorView, checkpoint, shape};

pub type Tensors = BTreeMap<String, Tensor>;

pub const POLICY: &str = "examples/cartpole/policy.onnx";
pub const POLICY_INPUT: &str = "tests/fixtures/cartpole/input.safetensors";

/// The policy's checkpoints, from the least trained.
pub fn policy_checkpoints() -> Vec<PathBuf> {
    let entries = std::fs::read_dir("examples/cartpole/checkpoints").unwrap();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort_by_key(|path| (path.as_os_str().len(), path.clone()));
    paths
}

pub fn load(path: impl AsRef<Path>) -> Model {
    Model::new(&steadygraph::onnx::load(path).unwrap(), Options::default()).unwrap()
}

/// One of the two small language models, with its cache as state.
pub fn cached_language_graph(name: &str, capacity: usize) -> Graph {
    let graph = steadygraph::onnx::load(format!("tests/fixtures/models/{name}/sg.onnx")).unwrap();
    let caches = graph.entries()[0].inputs()[1..].iter().map(|input| input.name());
    let state = steadygraph::State::new().capacity("past", capacity);
    let state =
        caches.fold(state, |state, past| state.carry(past, &past.replace("past", "present")));
    graph.with_state(&state).unwrap()
}

pub fn cached_language_model(name: &str, capacity: usize) -> Model {
    Model::new(&cached_language_graph(name, capacity), Options::default()).unwrap()
}

pub fn read(path: impl AsRef<Path>) -> Tensors {
    checkpoint::read(path).unwrap()
}

pub fn run(model: &Model, inputs: &Tensors) -> Tensors {
    run_in(&mut model.session().unwrap(), inputs)
}

pub fn run_in(session: &mut Session, inputs: &Tensors) -> Tensors {
    let inputs: Vec<_> =
        session.entry().inputs().iter().map(|input| inputs[input.name()].view()).collect();
    let outputs = session.run(&inputs).unwrap();
    outputs.iter().map(|(name, output)| (name.into(), output.to_tensor().unwrap())).collect()
}

/// The largest difference between two sets of outputs. Any in a name, shape or integer is infinite.
pub fn distance(got: &Tensors, wanted: &Tensors) -> f32 {
    let between = |(name, wanted): (&String, &Tensor)| match got.get(name) {
        Some(got) if got == wanted => 0.0,
        Some(got) if got.shape() == wanted.shape() && got.dtype() == DType::F32 => {
            let pairs =
                got.as_slice::<f32>().unwrap().iter().zip(wanted.as_slice::<f32>().unwrap());
            let gaps = pairs.map(|(a, b)| if a == b { 0.0 } else { (a - b).abs() });
            gaps.map(|gap| if gap.is_nan() { f32::INFINITY } else { gap }).fold(0.0, f32::max)
        }
        _ => f32::INFINITY,
    };
    wanted.iter().map(between).reduce(f32::max).unwrap()
}

pub fn filled(value: f32, shape: &[usize]) -> Tensor {
    Tensor::new(&vec![value; shape.iter().product()], shape).unwrap()
}

pub const WIDTH: usize = 8;
const LAYERS: usize = 4;

/// Weights with every element `k`.
pub fn weights(k: f32) -> Tensors {
    let layer = |index| {
        [
            (format!("fc{index}.weight"), filled(k, &[WIDTH, WIDTH])),
            (format!("fc{index}.bias"), filled(k, &[WIDTH])),
        ]
    };
    (0..LAYERS).flat_map(layer).collect()
}

/// Each layer reads the input and has its own part of the output, so the output shows every weight.
pub fn graph() -> Graph {
    graph_with(weights(0.0))
}

pub fn graph_with(mut weights: Tensors) -> Graph {
    let mut builder = GraphBuilder::new();
    let x = builder.input("x", DType::F32, shape!["batch", WIDTH]).unwrap();
    let layers = (0..LAYERS).map(|index| {
        let [weight, bias] = ["weight", "bias"].map(|kind| {
            let (name, tensor) = weights.remove_entry(&format!("fc{index}.{kind}")).unwrap();
            builder.variable(&name, tensor).unwrap()
        });
        builder.linear(x, weight, Some(bias)).unwrap()
    });
    let layers: Vec<_> = layers.collect();
    let y = builder.concat(&layers, 1).unwrap();
    builder.entry("act", &[x], &[("y", y)]).unwrap();
    builder.seal().unwrap()
}

pub fn model() -> Model {
    Model::new(&graph(), Options::default().poll_interval(Duration::from_millis(1))).unwrap()
}

/// A classifier with batch norm and dropout. `train` takes pixels, labels and a rate.
pub fn trainable() -> Graph {
    use steadygraph::nn::{self, Mode};
    let build = || {
        let mut builder = GraphBuilder::with_seed(3);
        let g = &mut builder;
        let x = g.input("x", DType::F32, shape!["batch", 2, 5, 5])?;
        let conv = nn::Conv::without_bias(g, "conv", 2, 6, &[3, 3], Default::default())?;
        let (norm, head) = (nn::BatchNorm::new(g, "norm", 6)?, nn::Linear::new(g, "head", 54, 3)?);
        let mut forward = |mode| {
            let features = conv.forward(g, x)?;
            let features = norm.forward(g, features, mode)?;
            let features = g.relu(features)?;
            let flat = g.reshape(features, shape!["batch", 54])?;
            let flat = nn::dropout(g, flat, 0.3, mode)?;
            head.forward(g, flat)
        };
        let (served, trained) = (forward(Mode::Eval)?, forward(Mode::Train)?);
        g.entry("classify", &[x], &[("logits", served)])?;
        let labels = g.input("labels", DType::I64, shape!["batch"])?;
        let (loss, rate) =
            (nn::cross_entropy(g, trained, labels)?, g.input("rate", DType::F32, shape![])?);
        let step = nn::Optimizer::adam().clip_norm(1.0).minimize(g, loss, rate)?;
        g.training_entry("train", &[x, labels, rate], &[("loss", loss)], step)?;
        builder.seal()
    };
    build().unwrap()
}

/// The `k` of the weights that a run used, and their version. Fails if they were a mixture.
pub fn served_by(session: &mut Session) -> (f32, steadygraph::Version) {
    let outputs = session.run(&[TensorView::new(&[1f32; WIDTH], &[1, WIDTH]).unwrap()]).unwrap();
    let y: &[f32] = outputs.get(0).unwrap().as_slice().unwrap();
    assert!(y.iter().all(|value| *value == y[0]), "a mixed version: {y:?}");
    (y[0] / (WIDTH + 1) as f32, outputs.version())
}

pub fn served(model: &Model) -> f32 {
    served_by(&mut model.session().unwrap()).0
}

/// Three readers run, grow and trim, while a writer restores and trims until they have seen this
/// many changes of version.
pub fn assert_readers_see_one_version(options: Options, changes: usize) {
    let model = Model::new(&graph(), options).unwrap();
    let (seen, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let read = |reader: usize| {
        let (mut session, mut last) = (model.session().unwrap(), 0);
        for round in (reader..).take_while(|_| !done.load(Relaxed)) {
            let (k, version) = served_by(&mut session);
            assert!(k as u64 == version.sequence() && version.sequence() >= last);
            seen.fetch_add(usize::from(version.sequence() > last), Relaxed);
            last = version.sequence();
            match round % 16 {
                0 => session.trim(),
                8 => session.reserve(&[("batch", 1000 << reader)]).unwrap(),
                // With more threads than cores, this lets the writer have one.
                _ => std::thread::yield_now(),
            }
        }
    };
    std::thread::scope(|scope| {
        let readers = [0, 1, 2].map(|reader| scope.spawn(move || read(reader)));
        let goes_on = |_: &u32| {
            seen.load(Relaxed) < changes && !readers.iter().any(|reader| reader.is_finished())
        };
        let outcome = (1..).take_while(goes_on).try_for_each(|k| {
            if k % 8 == 0 {
                model.trim();
            }
            model.assign(&weights(k as f32)).map(drop)
        });
        done.store(true, Relaxed);
        outcome.unwrap();
    });
}

/// Only deriving weights shows that an index among them is out of range, when they are written.
pub fn assert_a_refused_index_changes_nothing(options: Options) {
    let values = |k: f32, index: i64| {
        let order = Tensor::new(&[0, index], &[2]).unwrap();
        Tensors::from([("order".into(), order), ("table".into(), filled(k, &[3]))])
    };
    let mut g = GraphBuilder::new();
    let x = g.input("x", DType::F32, shape![2]).unwrap();
    let [order, table] =
        ["order", "table"].map(|name| g.variable(name, values(0.0, 0)[name].clone()).unwrap());
    let picked = g.gather(table, order, 0).unwrap();
    let y = g.mul(x, picked).unwrap();
    g.entry("main", &[x], &[("y", y)]).unwrap();
    let model = Model::new(&g.seal().unwrap(), options).unwrap();
    let inputs = Tensors::from([("x".into(), filled(1.0, &[2]))]);
    for (sequence, k) in [(1, 1.0), (2, 2.0)] {
        model.assign(&values(k, 2)).unwrap();
        assert_refused(model.assign(&values(9.0, 3)), ErrorKind::InvalidInput, &["index 3"]);
        assert!(model.weights().unwrap() == values(k, 2) && model.version().sequence() == sequence);
        assert!(run(&model, &inputs)["y"] == filled(k, &[2]));
    }
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(
    outcome: Result<T, Error>,
    kind: ErrorKind,
    words: &[&str],
) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "`{word}` is not in: {error}");
    }
}

/// The deadline only keeps a broken build from hanging.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A file of `scripts/fixtures/write_checkpoints.py`.
pub fn format_fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/formats").join(name)
}

/// A folder of `scripts/fixtures/write_tensorflow.py`.
pub fn tensorflow_fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/tensorflow").join(name)
}

/// Reads a safetensors file with that library alone.
pub fn read_plainly(path: impl AsRef<Path>) -> Tensors {
    use safetensors::Dtype as Theirs;
    let bytes = std::fs::read(path).unwrap();
    let convert = |(name, view): (String, safetensors::tensor::TensorView)| {
        let dtype = match view.dtype() {
            Theirs::BOOL => DType::Bool,
            Theirs::U8 => DType::U8,
            Theirs::I32 => DType::I32,
            Theirs::I64 => DType::I64,
            Theirs::F16 => DType::F16,
            Theirs::BF16 => DType::BF16,
            Theirs::F64 => DType::F64,
            _ => DType::F32,
        };
        (name, Tensor::from_bytes(dtype, view.data(), view.shape()).unwrap())
    };
    safetensors::SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensors()
        .into_iter()
        .map(convert)
        .collect()
}

/// What the library that wrote a fixture reads from it.
pub fn expected(name: &str) -> Tensors {
    read_plainly(format_fixture(&format!("{name}.expected")))
}

/// The tensors under a prefix, without it.
pub fn under(prefix: &str, tensors: &Tensors) -> Tensors {
    let part = tensors
        .iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.into(), tensor.clone())));
    part.collect()
}

/// A model that only has variables: of these names and shapes, and zero.
pub fn holder(tensors: &Tensors, options: Options) -> Model {
    let mut builder = GraphBuilder::new();
    for (name, tensor) in tensors {
        let zeros = match tensor.dtype() {
            DType::F16 | DType::BF16 | DType::F64 => filled(0.0, tensor.shape()),
            dtype => {
                let length = tensor.view().as_bytes().unwrap().len();
                Tensor::from_bytes(dtype, &vec![0; length], tensor.shape()).unwrap()
            }
        };
        builder.variable(name, zeros).unwrap();
    }
    let x = builder.input("x", DType::F32, shape![1]).unwrap();
    let y = builder.relu(x).unwrap();
    builder.entry("main", &[x], &[("y", y)]).unwrap();
    Model::new(&builder.seal().unwrap(), options).unwrap()
}

/// Copies a file, or the files of a folder with any index last, and gives the copy's path.
pub fn copy_into(folder: &Path, source: &Path) -> PathBuf {
    let copy = folder.join(source.file_name().unwrap());
    if source.is_dir() {
        std::fs::create_dir_all(&copy).unwrap();
        files_in(source).iter().for_each(|file| _ = copy_into(&copy, file));
    } else {
        std::fs::copy(source, &copy).unwrap();
    }
    copy
}

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

/// A file as Python's library writes it: no checksums.
pub fn serialized(tensors: &Tensors) -> Vec<u8> {
    let views = tensors.iter().map(|(name, tensor)| {
        let (shape, bytes) = (tensor.shape().to_vec(), tensor.view().as_bytes().unwrap());
        (name, safetensors::tensor::TensorView::new(safetensors::Dtype::F32, shape, bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// Runs until `is_done`, checks that no output is mixed or older than the one before, and gives
/// the number of versions that it saw.
pub fn watch_rising(model: &Model, mut is_done: impl FnMut(f32) -> bool) -> usize {
    let (mut session, mut last, mut seen) = (model.session().unwrap(), 0.0, 0);
    eventually(|| {
        let k = served_by(&mut session).0;
        assert!(k >= last, "it went back from {last} to {k}");
        (seen, last) = (seen + usize::from(k > last), k);
        is_done(k)
    });
    seen
}

/// Starts this test again, alone, unless this is that second start.
pub fn has_its_own_process() -> bool {
    if std::env::var_os("STEADYGRAPH_TEST_ALONE").is_some() {
        // The harness allocates as it starts to wait for the test.
        std::thread::sleep(Duration::from_millis(100));
        return true;
    }
    let name = std::thread::current().name().unwrap().to_string();
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let output = command
        .args(["--exact", &name, "--test-threads=1"])
        .env("STEADYGRAPH_TEST_ALONE", "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    false
}

/// A residual network with all that recomputation must leave as it is: draws, statistics, a pool's
/// ties, a scan and a gather. Its entry `train` takes `[batch, 3, side, side]`.
pub fn deep_trainable(blocks: usize, side: usize) -> Graph {
    use steadygraph::Window;
    use steadygraph::nn::{self, BatchNorm, Conv, Mode, Recurrent};
    let build = |g: &mut GraphBuilder| {
        let pixels = g.input("x", DType::F32, shape!["batch", 3, side, side])?;
        let layer = |g: &mut GraphBuilder, x, name: String, inputs| {
            let conv = Conv::new(g, &name, inputs, 16, &[3, 3], Window::new().padding(&[1]))?;
            let sums = conv.forward(g, x)?;
            BatchNorm::new(g, &format!("{name}.norm"), 16)?.forward(g, sums, Mode::Train)
        };
        let mut x = layer(g, pixels, "stem".into(), 3)?;
        for block in 0..blocks {
            let inner = layer(g, x, format!("{block}.a"), 16)?;
            let inner = g.relu(inner)?;
            let inner = nn::dropout(g, inner, 0.2, Mode::Train)?;
            let branch = layer(g, inner, format!("{block}.b"), 16)?;
            let sum = g.add(branch, x)?;
            x = g.relu(sum)?;
        }
        let pooled = g.max_pool(x, &[3], &Window::new().stride(&[2]))?;
        let rows = g.mean(pooled, &[3])?;
        let rows = g.transpose(rows, &[0, 2, 1])?;
        let (states, _) =
            Recurrent::gru(g, "gru", nn::RecurrentShape::new(16, 4))?.forward(g, rows, &[])?;
        let (logits, labels) = (g.mean(states, &[1])?, g.mean(pixels, &[1, 2, 3])?);
        let labels = g.cast(labels, DType::I64)?;
        let (loss, rate) = (nn::cross_entropy(g, logits, labels)?, g.scalar_like(x, 0.01)?);
        let step = nn::Optimizer::adam().clip_norm(0.5).minimize(g, loss, rate)?;
        g.training_entry("train", &[pixels], &[("loss", loss)], step)
    };
    let mut g = GraphBuilder::with_seed(5);
    build(&mut g).unwrap();
    g.seal().unwrap()
}

/// The losses of two steps and the checkpoint after them, and the ledger's peak.
pub fn two_steps(
    graph: &Graph,
    options: Options,
    shape: &[usize],
) -> Result<(Tensors, usize), Error> {
    let (mut trainer, mut rng) =
        (steadygraph::Trainer::new(graph, options)?, fastrand::Rng::with_seed(1));
    let mut losses = Tensors::new();
    for step in 0..2 {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.f32()).collect();
        let x = Tensor::new(&values, shape)?;
        losses.insert(
            format!("loss {step}"),
            trainer.run("train", &[x.view()])?.get(0)?.to_tensor()?,
        );
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    trainer.save(file.path())?;
    losses.extend(read(file.path()));
    Ok((losses, trainer.memory().peak_bytes))
}

/// As `fs::write`, for loops: ext4 makes a file that was emptied and written again wait for the disk.
pub fn overwrite(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    use std::os::unix::fs::FileExt;
    let file =
        std::fs::File::options().write(true).create(true).truncate(false).open(path).unwrap();
    file.write_all_at(bytes.as_ref(), 0).unwrap();
    file.set_len(bytes.as_ref().len() as u64).unwrap();
}
