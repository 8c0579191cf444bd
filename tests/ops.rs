//! Formulas against candle, their errors, and the page that lists the ops.

mod common;

use candle_core::{Device, Tensor as Candle, Var};
use common::*;
use std::path::Path;
use steadygraph::{
    DType, ErrorKind, Expr, GraphBuilder, Model, Options, Result, Tensor, Value, shape,
};

/// tests/manual.rs checks that this is the program on the page.
#[rustfmt::skip]
mod page {
    use steadygraph::{DType, GraphBuilder, Options, Result, TensorView, Trainer, nn, shape};

    fn main() -> Result<()> {
        let mut g = GraphBuilder::new();
        let obs = g.input("obs", DType::F32, shape!["batch", 2])?;
        let action = g.input("action", DType::I64, shape!["batch", 1])?;
        let old_log_prob = g.input("old_log_prob", DType::F32, shape!["batch", 1])?;
        let advantage = g.input("advantage", DType::F32, shape!["batch", 1])?;
        let logits = nn::Linear::new(&mut g, "policy", 2, 3)?.forward(&mut g, obs)?;

        let log_prob = logits.log_softmax(1).gather_elements(action, 1);
        let ratio = g.expr((log_prob - old_log_prob).exp())?;
        let loss = g.expr(-(ratio * advantage).minimum(ratio.clamp(0.8, 1.2) * advantage).mean_all())?;

        let lr = g.expr(0.05)?;
        let step = nn::Optimizer::adam().minimize(&mut g, loss, lr)?;
        g.training_entry("train", &[obs, action, old_log_prob, advantage], &[("loss", loss)], step)?;

        let mut trainer = Trainer::new(&g.seal()?, Options::default())?;
        let batch = [
            TensorView::new(&[1f32, 0.0, 0.0, 1.0], &[2, 2])?,
            TensorView::new(&[0i64, 2], &[2, 1])?,
            TensorView::new(&[-1.1f32, -1.1], &[2, 1])?,
            TensorView::new(&[1f32, -1.0], &[2, 1])?,
        ];
        let mut loss = f32::NAN;
        for _ in 0..50 {
            loss = trainer.run("train", &batch)?.named("loss")?.as_slice()?[0];
        }
        // The ratios have left 0.8 to 1.2, so both terms are clipped: -(1.2 - 0.8) / 2.
        assert!((loss + 0.2).abs() < 1e-6);
        Ok(())
    }

    #[test]
    fn its_program_runs() {
        main().unwrap();
    }
}

const PAGE: &str = include_str!("../docs/ops.md");

#[test]
fn the_page_lists_every_public_method_of_the_builder() {
    let mut methods = Vec::new();
    for path in ["src/graph", "src/autodiff"].map(Path::new).into_iter().flat_map(files_in) {
        let source = std::fs::read_to_string(path).unwrap_or_default();
        for block in source.split("\nimpl GraphBuilder {").skip(1) {
            for line in block.split("\n}").next().unwrap().lines() {
                let function =
                    line.strip_prefix("    pub fn ").and_then(|rest| rest.split(['(', '<']).next());
                // The elementwise methods are rows of a macro's table: `exp => Exp,`.
                let row = line.trim().split_once(" => ").map(|(name, _)| name);
                let row = row.filter(|name| {
                    line.starts_with(&format!("        {name}")) && line.ends_with(',')
                });
                methods.extend(function.or(row).map(String::from));
            }
        }
    }
    assert!(
        ["exp", "add", "gradients", "scan"].iter().all(|name| methods.contains(&name.to_string()))
    );
    let tables = PAGE.lines().filter(|line| line.starts_with("| `"));
    // The second column is PyTorch's.
    let cells = tables.flat_map(|row| row.split('|').skip(1).step_by(2));
    let ours: String = cells.collect();
    methods.retain(|name| {
        !ours.contains(&format!(".{name}(")) && !ours.contains(&format!("::{name}("))
    });
    assert!(methods.is_empty(), "docs/ops.md lacks {methods:?}");
}

fn evaluate(mut g: GraphBuilder, values: &[Value]) -> Result<Vec<Tensor>> {
    let names: Vec<String> = (0..values.len()).map(|index| format!("y{index}")).collect();
    let outputs: Vec<_> = names.iter().map(String::as_str).zip(values.iter().copied()).collect();
    g.entry("main", &[], &outputs)?;
    let mut session = Model::new(&g.seal()?, Options::default())?.session()?;
    session.run(&[])?.iter().map(|(_, output)| output.to_tensor()).collect()
}

/// Compares a formula of three `[6, 4]` matrices with candle's, and its gradient for each of them.
#[track_caller]
fn assert_as_candle(
    ours: impl Fn(&mut GraphBuilder, [Value; 3]) -> Result<Value>,
    theirs: impl Fn([&Candle; 3]) -> candle_core::Result<Candle>,
) {
    let (mut g, mut rng) = (GraphBuilder::new(), fastrand::Rng::with_seed(1));
    let data = [(); 3].map(|()| Vec::from_iter((0..24).map(|_| rng.f32() - 0.5)));
    let x = [0, 1, 2]
        .map(|i| g.variable(&format!("x{i}"), Tensor::new(&data[i], &[6, 4]).unwrap()).unwrap());
    let mut results = vec![ours(&mut g, x).unwrap()];
    results.extend(g.gradients(results[0], &x).unwrap().into_iter().flatten());

    let x = data.map(|data| Var::from_vec(data, (6, 4), &Device::Cpu).unwrap().into_inner());
    let mut expected = vec![theirs(x.each_ref()).unwrap()];
    let gradients = expected[0].backward().unwrap();
    expected.extend(x.iter().filter_map(|x| gradients.get(x).cloned()));

    assert_eq!(results.len(), expected.len());
    for (got, expected) in evaluate(g, &results).unwrap().iter().zip(expected) {
        assert_eq!(got.shape(), expected.dims());
        let expected = expected.flatten_all().unwrap().to_vec1::<f32>().unwrap();
        assert!(expected.iter().any(|&x| x != 0.0));
        for (got, expected) in got.as_slice::<f32>().unwrap().iter().zip(expected) {
            assert!(
                (got - expected).abs() <= 1e-5 * expected.abs().max(0.1),
                "{got} is not {expected}"
            );
        }
    }
}

#[test]
fn the_ppo_loss_and_its_gradients_are_candles() {
    assert_as_candle(
        |g, [new, old, advantage]| {
            let ratio = g.expr((new - old).exp())?;
            g.expr(-(ratio * advantage).minimum(ratio.clamp(0.8, 1.2) * advantage).mean_all())
        },
        |[new, old, advantage]| {
            let ratio = (new - old)?.exp()?;
            let clipped = (ratio.clamp(0.8f32, 1.2f32)? * advantage)?;
            (ratio * advantage)?.minimum(&clipped)?.mean_all()?.neg()
        },
    );
}

#[test]
fn numbers_on_either_side_keep_their_side() {
    let (narrow, wide) = (0.25f32, 1.5f64);
    assert_as_candle(
        |g, [a, b, c]| {
            let left = (1.0 - a).exp() + 3 / (b + 2) + narrow * -(2.0 + c);
            g.expr((left - (a - wide) / 4.0 * c.pow(2)).sum_all())
        },
        |[a, b, c]| {
            let left = ((1.0 - a)?.exp()? + (3.0 / (b + 2.0)?)?)? + (2.0 + c)? * -0.25;
            (left? - (((a - wide)? / 4.0)? * c.sqr()?)?)?.sum_all()
        },
    );
}

#[test]
fn chains_select_index_and_reduce_as_candle_does() {
    assert_as_candle(
        |g, [a, b, c]| {
            let picked = a.log_softmax(1).gather_elements(b.argmax(1).unsqueeze(1), 1).squeeze(1);
            let masked = b.greater(0.1).select(b.square(), -1).matmul(c.transpose(&[1, 0]));
            let bounded =
                c.clamp(a - 0.2, 0.3).gather(2, 1) * a.greater_equal(b).select(2.0, 1).max(&[1]);
            g.expr((picked * masked.tanh().mean(&[0]) + bounded).sum(&[0]))
        },
        |[a, b, c]| {
            let picked =
                candle_nn::ops::log_softmax(a, 1)?.gather(&b.argmax_keepdim(1)?, 1)?.squeeze(1)?;
            let masked =
                b.gt(0.1f32)?.where_cond(&b.sqr()?, &b.ones_like()?.neg()?)?.matmul(&c.t()?)?;
            let factors = (a.ge(b)?.to_dtype(a.dtype())?.detach() + 1.0)?.max(1)?;
            let bounded = c.clamp(&(a - 0.2)?, 0.3f32)?.get_on_dim(1, 2)? * factors;
            ((picked * masked.tanh()?.mean(0)?)? + bounded)?.sum(0)
        },
    );
}

#[test]
fn an_integer_stays_exact_or_is_refused() -> Result<()> {
    let mut g = GraphBuilder::new();
    let (counts, large) = (g.iota(2)?, (1i64 << 60) + 1);
    let bytes = g.cast(counts, DType::U8)?;
    assert_refused(g.expr(counts * 0.5), ErrorKind::InvalidGraph, &["0.5", "i64", "cast"]);
    assert_refused(g.expr(counts / 2.0), ErrorKind::InvalidGraph, &["2.0", "i64"]);
    assert_refused(g.clamp(bytes, 0, 256), ErrorKind::InvalidGraph, &["256", "u8"]);
    let values = [g.expr(large - counts)?, g.expr(bytes + 254)?, g.expr(7)?, g.expr(0.5)?];
    let expected = [
        Tensor::new(&[large, large - 1], &[2])?,
        Tensor::new(&[254u8, 255], &[2])?,
        Tensor::new(&[7i64], &[])?,
        Tensor::new(&[0.5f32], &[])?,
    ];
    assert_eq!(evaluate(g, &values)?, expected);
    Ok(())
}

#[test]
fn an_error_names_the_line_of_its_operator() -> Result<()> {
    let mut g = GraphBuilder::new();
    let (a, b) = (g.input("a", DType::F32, shape![3])?, g.input("b", DType::F32, shape![2])?);
    let foreign = GraphBuilder::new().input("a", DType::F32, shape![3])?;
    let at = |line: u32| format!("tests/ops.rs:{line}: ");
    let faults = [
        (a.exp() + b, line!(), "[3] and [2] do not broadcast"),
        (a.sum(&[4]), line!(), "axis 4"),
        (a.clamp(0.0, b), line!(), "do not broadcast"),
        (2.0 * foreign, line!(), "another builder"),
        (foreign.select(a, 0.0), line!(), "another builder"),
    ];
    for (formula, line, cause) in faults {
        assert_refused(g.expr(formula.tanh() * 2.0), ErrorKind::InvalidGraph, &[&at(line), cause]);
    }
    assert_refused(g.expr(foreign), ErrorKind::InvalidGraph, &[&at(line!()), "another builder"]);
    assert_refused(g.clamp(a, b, 1.0), ErrorKind::InvalidGraph, &[&at(line!())]);
    // A refusal does not leave its line behind for later nodes.
    let (later, line) = (g.exp(a)?, line!());
    g.entry("main", &[a], &[("y", later)])?;
    assert_eq!(g.seal()?.entries()[0].outputs()[0].made_at().line(), line);
    Ok(())
}

#[test]
fn a_long_formula_needs_no_deep_stack() -> Result<()> {
    let mut g = GraphBuilder::new();
    let x = g.input("x", DType::F32, shape![2])?;
    let sum = (0..50_000).fold(Expr::from(x), |sum, _| sum + x);
    drop(sum.clone());
    let sum = g.expr(sum)?;
    assert_eq!(g.shape(sum)?, shape![2]);
    Ok(())
}
