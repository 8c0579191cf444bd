//! A CartPole policy from PyTorch acts while the checkpoints of its training are published one
//! after another. The return rises; the node count and the memory do not.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use steadygraph::memory::ProcessUsage;
use steadygraph::rollout::{Batch, CartPole, Exploration, Worker};
use steadygraph::{FollowUpdate, Model, Options, Publisher, checkpoint, onnx};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ENVS: usize = 64;
const TIME_PER_VERSION: Duration = Duration::from_millis(600);

fn main() -> Result<()> {
    let assets = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/cartpole");
    let folder = tempfile::tempdir()?;

    // The worker: it follows the folder from a background thread.
    let model = Model::new(&onnx::load(assets.join("policy.onnx"))?, Options::default())?;
    let follower = model.follow(&folder)?;

    // The trainer's part, played back from a real run.
    let mut publisher = Publisher::new(&folder)?;
    let mut recorded = recorded_checkpoints(&assets.join("checkpoints"))?.into_iter();

    println!(
        "{:<16} {:>6} {:20} {:>9} {:>6} {:>9}",
        "version", "return", "", "steps/s", "nodes", "resident"
    );
    loop {
        let (version, started) = (model.version(), Instant::now());
        let (mean_return, steps) = act(&model)?;
        let rate = steps as f64 / started.elapsed().as_secs_f64() / 1e6;
        let bar = "#".repeat((mean_return / 25.0).ceil() as usize);
        let resident = ProcessUsage::now().map_or(f64::NAN, |now| now.rss_bytes as f64 / 1048576.0);
        let nodes = model.node_count();
        println!(
            "{version:<16} {mean_return:>6.1} {bar:<20} {rate:>7.1} M {nodes:>6} {resident:>5.2} MiB"
        );

        let Some((step, path)) = recorded.next() else { return Ok(publisher.finish()?) };
        publisher.publish(&checkpoint::read(path)?, step)?;
        if follower.wait_newer(version, Duration::from_secs(30)) == FollowUpdate::Pending {
            return Err(format!("the follower is stuck: {:?}", follower.status()).into());
        }
    }
}

/// Acts greedily for a while, and gives the mean return and the number of steps.
fn act(model: &Model) -> Result<(f32, usize)> {
    let mut worker = Worker::new(model, vec![CartPole::default(); ENVS], 0)?;
    let mut batch = Batch::new(&CartPole::default());
    let (started, mut total, mut episodes, mut steps) = (Instant::now(), 0.0, 0, 0);
    while started.elapsed() < TIME_PER_VERSION || episodes < ENVS {
        worker.collect(10, Exploration::Greedy, &mut batch)?;
        total += batch.episode_returns.iter().sum::<f32>();
        episodes += batch.episode_returns.len();
        steps += batch.len();
    }
    Ok((total / episodes as f32, steps))
}

/// The files `step-N.safetensors`, in order of `N`.
fn recorded_checkpoints(folder: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let step = |path: &Path| path.file_stem()?.to_str()?.strip_prefix("step-")?.parse().ok();
    let mut checkpoints = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        checkpoints.extend(step(&path).map(|step| (step, path)));
    }
    checkpoints.sort();
    Ok(checkpoints)
}
