//! The bridge to candle.

mod common;

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Linear, VarBuilder, VarMap};
use common::*;
use steadygraph::ErrorKind::*;
use steadygraph::{Binding, FollowUpdate, Publisher, candle, checkpoint};

/// The network of [`graph`].
struct Network(Vec<Linear>);

impl Network {
    fn new(builder: VarBuilder) -> Self {
        Self(
            (0..4)
                .map(|index| {
                    candle_nn::linear(WIDTH, WIDTH, builder.pp(format!("fc{index}"))).unwrap()
                })
                .collect(),
        )
    }

    fn fresh(dtype: DType) -> (Self, VarMap) {
        let vars = VarMap::new();
        (Self::new(VarBuilder::from_varmap(&vars, dtype, &Device::Cpu)), vars)
    }

    #[track_caller]
    fn assert_equals(&self, model: &steadygraph::Model) {
        let x = Tensor::randn(0f32, 1.0, (WIDTH, 3), &Device::Cpu).unwrap().t().unwrap();
        let theirs: Vec<_> = self.0.iter().map(|layer| layer.forward(&x).unwrap()).collect();
        let (ours, version) = candle::run(&mut model.session().unwrap(), &[&x]).unwrap();
        let gap = (Tensor::cat(&theirs, 1).unwrap() - &ours[0])
            .unwrap()
            .abs()
            .unwrap()
            .max_all()
            .unwrap();
        assert!(gap.to_scalar::<f32>().unwrap() < 1e-5 && version == model.version());
    }
}

fn values(vars: &VarMap) -> Tensors {
    let copy = |(name, tensor): (String, Tensor)| {
        (name, candle::lend(&tensor).unwrap().view().to_tensor().unwrap())
    };
    candle::weights(vars).into_iter().map(copy).collect()
}

#[test]
fn tensors_pass_both_ways_in_any_layout_and_type() {
    let whole = Tensor::arange(0f32, 24.0, &Device::Cpu).unwrap().reshape((4, 6)).unwrap();
    let address =
        |tensor: &Tensor| candle::lend(tensor).unwrap().view().as_bytes().unwrap().as_ptr().addr();
    assert_eq!(address(&whole.narrow(0, 1, 2).unwrap()), address(&whole) + 24, "it was copied");
    for dtype in
        [DType::U8, DType::U32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64]
    {
        let whole = whole.to_dtype(dtype).unwrap();
        let row = whole.narrow(0, 3, 1).unwrap();
        for part in
            [whole.t(), whole.narrow(0, 1, 2), whole.narrow(1, 2, 3), row.broadcast_as((3, 6))]
        {
            let part = part.unwrap();
            let back =
                candle::to_tensor(&candle::lend(&part).unwrap().view(), &Device::Cpu).unwrap();
            let numbers =
                |tensor: &Tensor| tensor.to_dtype(DType::F64).unwrap().to_vec2::<f64>().unwrap();
            assert_eq!(numbers(&back), numbers(&part));
            assert_eq!(back.dtype(), if dtype == DType::U32 { DType::I64 } else { dtype });
        }
    }
    assert_refused(candle::run(&mut model().session().unwrap(), &[&whole]), InvalidInput, &["`x`"]);
}

#[test]
fn a_var_map_is_assigned_and_published() {
    let ((network, vars), folder) = (Network::fresh(DType::F32), tempfile::tempdir().unwrap());
    let (assigned, restored) = (model(), model());
    candle::assign(&assigned, &candle::weights(&vars), &Binding::new()).unwrap();
    let path =
        candle::publish(&mut Publisher::new(&folder).unwrap(), &candle::weights(&vars), 1).unwrap();
    restored.restore(&folder).unwrap();
    [assigned, restored].iter().for_each(|model| network.assert_equals(model));
    let mut other = Network::fresh(DType::F32).1;
    other.load(path).unwrap();
    assert!(values(&other) == values(&vars));
}

#[test]
fn any_checkpoint_builds_a_model_or_sets_its_variables() {
    let tensorflow = Binding::new()
        .rename("*/kernel", "*.weight")
        .rename("*/bias", "*.bias")
        .transpose("*.weight");
    let plain = ["wrapped.pt", "lightning.ckpt", "plain_z.npz", "sharded", "tied.safetensors"];
    let cases = plain.map(|name| (format_fixture(name), Binding::new())).into_iter().chain([
        (format_fixture("ema.pt"), Binding::new().select("ema")),
        (tensorflow_fixture("keras"), tensorflow.select("net")),
    ]);
    for (path, binding) in cases {
        let (model, (network, vars)) = (model(), Network::fresh(DType::F32));
        model.restore_with(&path, &binding).unwrap();
        Network::new(candle::var_builder(&path, &binding, DType::F32, &Device::Cpu).unwrap())
            .assert_equals(&model);
        assert_eq!(candle::restore(&vars, &path, &binding).unwrap().bound().count(), 8);
        network.assert_equals(&model);
    }
}

#[test]
fn a_refused_checkpoint_sets_no_variable() {
    let (folder, vars) = (tempfile::tempdir().unwrap(), Network::fresh(DType::F16).1);
    let (path, before) = (folder.path().join("bad"), values(&vars));
    for (last, kind, words) in [
        (filled(f32::NAN, &[WIDTH, WIDTH]), NonFinite, "NaN"),
        (filled(70_000.0, &[WIDTH, WIDTH]), NonFinite, "overflows f16"),
        (filled(1.0, &[WIDTH]), Mismatch, "f32[8]"),
    ] {
        let mut tensors = weights(1.0);
        tensors.insert("fc3.weight".into(), last);
        checkpoint::write(&path, &tensors).unwrap();
        assert_refused(
            candle::restore(&vars, &path, &Binding::new()),
            kind,
            &["`fc3.weight`", words],
        );
        assert!(values(&vars) == before);
    }
    assert_refused(
        candle::restore(&VarMap::new(), &path, &Binding::new()),
        InvalidArgument,
        &["no variables"],
    );
}

#[test]
fn a_followed_var_map_changes_only_when_it_is_updated() {
    let (folder, vars) = (tempfile::tempdir().unwrap(), Network::fresh(DType::F32).1);
    let mut publisher = Publisher::new(&folder).unwrap().allow_infinite("fc3");
    publisher.publish(&weights(1.0), 1).unwrap();
    let mut follower = candle::follow(&vars, &folder, &Binding::new()).unwrap();
    assert!(values(&vars) == weights(1.0) && follower.update().unwrap().is_none());

    for step in [2, 3] {
        publisher.publish(&weights(step as f32), step).unwrap();
        eventually(|| follower.status().version.step() == Some(step));
    }
    assert!(values(&vars) == weights(1.0) && follower.version().step() == Some(1));
    assert_eq!(follower.update().unwrap().unwrap().version().step(), Some(3));

    let mut bad = weights(4.0);
    bad.insert("fc3.weight".into(), filled(f32::INFINITY, &[WIDTH, WIDTH]));
    publisher.publish(&bad, 4).unwrap();
    eventually(|| follower.status().refused == 1);
    assert!(follower.update().unwrap().is_none() && values(&vars) == weights(3.0));

    publisher.publish(&weights(5.0), 5).unwrap();
    publisher.finish().unwrap();
    assert!(
        matches!(follower.wait_update(PATIENCE).unwrap(), FollowUpdate::Newer(_))
            && values(&vars) == weights(5.0)
    );
    assert_eq!(follower.wait_update(PATIENCE).unwrap(), FollowUpdate::Finished);
}
