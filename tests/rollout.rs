//! Workers, their experience, and the replay buffer.

#[path = "common/aim.rs"]
mod aim;
mod common;

use aim::Aim;
use common::*;
use steadygraph::rollout::{ActionSpace, Goal, Job, Networks, Sac, SacSettings, Spaces};
use steadygraph::rollout::{Agent, CartPole, Dqn, DqnSettings, Ppo, PpoSettings};
use steadygraph::rollout::{Batch, Column, Env, Exploration, Replay, Step, Worker, evaluate};
use steadygraph::{Binding, Graph, nn};
use steadygraph::{DType, ErrorKind, GraphBuilder, Model, Options, Result, State, Tensor, shape};

/// Observes its own step, earns its action, and ends after `length` steps.
struct Counter {
    length: u32,
    steps: u32,
}

impl Env for Counter {
    type Observation = f32;
    type Action = i64;

    fn observation_shape(&self) -> &[usize] {
        &[1]
    }

    fn reset(&mut self, _: u64, observation: &mut [f32]) -> Result<()> {
        (self.steps, observation[0]) = (0, 0.0);
        Ok(())
    }

    fn step(&mut self, action: &[i64], observation: &mut [f32]) -> Result<Step> {
        self.steps += 1;
        observation[0] = self.steps as f32;
        let ends = self.steps == self.length;
        Ok(Step::new(action[0] as f32, ends && self.length == 2, ends && self.length != 2))
    }
}

fn counters<const N: usize>(lengths: [u32; N]) -> Vec<Counter> {
    lengths.into_iter().map(|length| Counter { length, steps: 0 }).collect()
}

/// Its scores are the logarithms of these chances, whatever it sees.
fn policy(chances: [f32; 3]) -> Model {
    let mut g = GraphBuilder::new();
    let obs = g.input("obs", DType::F32, shape!["batch"]).unwrap();
    let scores = g.variable("scores", Tensor::new(&chances.map(f32::ln), &[3]).unwrap()).unwrap();
    let scores = g.broadcast(scores, shape!["batch", 3]).unwrap();
    g.entry("act", &[obs], &[("scores", scores)]).unwrap();
    Model::new(&g.seal().unwrap(), Options::default()).unwrap()
}

fn floats(observations: &[Column]) -> &[f32] {
    observations[0].as_slice().unwrap()
}

fn actions(batch: &Batch) -> Vec<i64> {
    batch.actions.as_slice().unwrap().to_vec()
}

fn empty() -> Batch {
    Batch::new(&counters([1])[0])
}

#[test]
fn experience_keeps_last_observations_and_is_tagged_with_its_version() {
    let (model, mut batch) = (policy([0.2, 0.7, 0.1]), empty());
    let mut worker = Worker::new(&model, counters([2, 3]), 0).unwrap();
    worker.collect(3, Exploration::Greedy, &mut batch).unwrap();
    assert_eq!(floats(&batch.observations), [0.0, 0.0, 1.0, 1.0, 0.0, 2.0]);
    assert_eq!(floats(&batch.next_observations), [1.0, 1.0, 2.0, 2.0, 1.0, 3.0]);
    assert_eq!(batch.terminated, [false, false, true, false, false, false]);
    assert_eq!(batch.truncated, [false, false, false, false, false, true]);
    assert_eq!(
        (&batch.episode_returns[..], &batch.versions[..], batch.envs),
        (&[2.0, 3.0][..], &[0; 6][..], 2)
    );

    model.assign([("scores", &Tensor::new(&[0f32, 0.0, 1.0], &[3]).unwrap())]).unwrap();
    assert_eq!(worker.collect(0, Exploration::Greedy, &mut batch).unwrap(), model.version());
    worker.collect(1, Exploration::Greedy, &mut batch).unwrap();
    assert_eq!(
        (actions(&batch), batch.versions, batch.episode_returns),
        (vec![2, 2], vec![1, 1], vec![3.0])
    );
    assert_eq!(evaluate(&model, &mut counters([1, 5, 2, 4]), 0).unwrap(), 6.0);
    assert_refused(
        Worker::new(&model, counters([]), 0),
        ErrorKind::InvalidArgument,
        &["environment"],
    );
}

#[test]
fn exploring_takes_each_action_with_its_chance() {
    let ways =
        [(Exploration::Sample, [0.2, 0.7, 0.1]), (Exploration::Epsilon(0.3), [0.1, 0.8, 0.1])];
    for (exploration, chances) in ways {
        let (mut worker, mut batch) =
            (Worker::new(&policy([0.2, 0.7, 0.1]), counters([9; 10]), 1).unwrap(), empty());
        worker.collect(4000, exploration, &mut batch).unwrap();
        for (action, chance) in (0..).zip(chances) {
            let taken =
                actions(&batch).into_iter().zip(&batch.log_probs).filter(|pair| pair.0 == action);
            assert!((taken.clone().count() as f32 / 40_000.0 - chance).abs() < 0.01);
            let wanted = if exploration == Exploration::Sample { f32::ln(chance) } else { 0.0 };
            assert!({ taken }.all(|(_, log_chance)| (log_chance - wanted).abs() < 1e-6));
        }
    }
}

#[test]
fn a_recurrent_policy_forgets_each_episode() {
    let mut g = GraphBuilder::new();
    let obs = g.input("obs", DType::F32, shape!["batch", 1]).unwrap();
    let count = g.input("count", DType::I64, shape!["batch"]).unwrap();
    let one = g.scalar_like(count, 1.0).unwrap();
    let next = g.add(count, one).unwrap();
    g.entry("act", &[obs, count], &[("action", next), ("next", next)]).unwrap();
    let graph = g.seal().unwrap().with_state(&State::new().carry("count", "next")).unwrap();
    let (model, mut batch) = (Model::new(&graph, Options::default()).unwrap(), empty());
    Worker::new(&model, counters([2, 3]), 0)
        .unwrap()
        .collect(4, Exploration::Greedy, &mut batch)
        .unwrap();
    assert_eq!(actions(&batch), [1, 1, 2, 2, 1, 3, 2, 1]);
    assert_eq!(evaluate(&model, &mut counters([2, 3]), 0).unwrap(), 4.5);
}

#[test]
fn a_replay_buffer_keeps_the_newest_transitions_whole() {
    let (mut worker, mut batch, mut sample) =
        (Worker::new(&policy([1.0; 3]), counters([99]), 0).unwrap(), empty(), empty());
    let mut replay = Replay::new(&counters([1])[0], 5, 0).unwrap();
    replay.sample(9, &mut sample).unwrap();
    assert!(sample.is_empty());
    for (steps, held) in [(3, 0..3), (4, 2..7), (12, 14..19)] {
        worker.collect(steps, Exploration::Sample, &mut batch).unwrap();
        replay.add(&batch).unwrap();
        replay.sample(200, &mut sample).unwrap();
        let seen: std::collections::BTreeSet<u32> =
            floats(&sample.observations).iter().map(|&x| x as u32).collect();
        assert!(seen.into_iter().eq(held));
        for at in 0..200 {
            assert_eq!(
                (floats(&sample.next_observations)[at] - 1.0, sample.rewards[at]),
                (floats(&sample.observations)[at], actions(&sample)[at] as f32)
            );
        }
    }
    assert_refused(
        Replay::new(&counters([1])[0], usize::MAX, 0).map(drop),
        ErrorKind::OutOfMemory,
        &[],
    );
}

#[test]
fn scores_that_rank_no_action_are_refused_and_masks_are_not() {
    let collect = |chances, exploration| {
        let (mut g, mut batch) = (GraphBuilder::new(), empty());
        let obs = g.input("obs", DType::F32, shape!["batch"])?;
        let chances = g.constant(Tensor::new(chances, &[3])?)?;
        let scores = g.log(chances)?;
        let scores = g.broadcast(scores, shape!["batch", 3])?;
        g.entry("act", &[obs], &[("scores", scores)])?;
        let model = Model::new(&g.seal()?, Options::default().threads(1))?;
        Worker::new(&model, counters([2]), 0)?.collect(1, exploration, &mut batch)?;
        Ok(actions(&batch))
    };
    for exploration in [Exploration::Greedy, Exploration::Sample, Exploration::Epsilon(0.0)] {
        for bad in [&[f32::NAN; 3], &[1.0, 1.0, f32::NAN], &[1.0, f32::INFINITY, 1.0], &[0.0; 3]] {
            assert_refused(collect(bad, exploration), ErrorKind::NonFinite, &["scores"]);
        }
        assert_eq!(collect(&[0.0, 1.0, 0.0], exploration).unwrap(), [1]);
    }
}

/// A policy and a value for CartPole.
fn network(seed: u64) -> Result<Graph> {
    let mut g = GraphBuilder::with_seed(seed);
    let obs = g.input("obs", DType::F32, shape!["batch", 4])?;
    let scores = nn::Linear::new(&mut g, "scores", 4, 2)?.forward(&mut g, obs)?;
    let value = nn::Linear::new(&mut g, "value", 4, 1)?.forward(&mut g, obs)?;
    g.entry("main", &[obs], &[("scores", scores), ("value", value)])?;
    g.seal()
}

/// Only its shape is of use.
struct Wide([usize; 1]);

impl Env for Wide {
    type Observation = f32;
    type Action = i64;

    fn observation_shape(&self) -> &[usize] {
        &self.0
    }

    fn reset(&mut self, _: u64, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn step(&mut self, _: &[i64], _: &mut [f32]) -> Result<Step> {
        Ok(Step::default())
    }
}

#[test]
fn a_batch_that_does_not_fit_is_refused_wherever_it_is_passed() -> Result<()> {
    use ErrorKind::{InvalidArgument, OutOfMemory};
    let (env, graph, options) = (Wide([4]), network(0)?, Options::default().threads(1));
    let model = Model::new(&graph, options.clone())?;
    let mut worker = Worker::new(&model, vec![Wide([4]), Wide([4])], 0)?;
    let mut replay = Replay::new(&env, 9, 0)?;
    let mut dqn = Dqn::new(&env, &graph, DqnSettings::default(), options.clone())?;
    let mut ppo = Ppo::new(&env, &graph, PpoSettings::default(), options)?;
    type Spoil = fn(&mut Batch);
    let faults: [(Spoil, &str); 9] = [
        (|batch| *batch = Batch::new(&Wide([2])), "observations [2]"),
        (|batch| batch.observations[0].extend(&[0f32; 4]).unwrap(), "`observations`"),
        (|batch| batch.actions.extend(&[0i64]).unwrap(), "`actions`"),
        (|batch| batch.log_probs.clear(), "`log_probs`"),
        (|batch| batch.next_observations[0].extend(&[0f32; 4]).unwrap(), "`next_observations`"),
        (|batch| batch.valid.clear(), "`valid`"),
        (|batch| batch.terminated.clear(), "`terminated`"),
        (|batch| batch.truncated.clear(), "`truncated`"),
        (|batch| batch.versions.clear(), "`versions`"),
    ];
    for (spoil, words) in faults {
        let mut bad = [Batch::new(&env)];
        worker.collect(2, Exploration::Sample, &mut bad[0])?;
        spoil(&mut bad[0]);
        let outcomes = [
            replay.add(&bad[0]),
            Batch::new(&env).append(&bad[0]),
            Batch::new(&env).select(&bad[0], 0..1),
            dqn.learn(&bad).map(drop),
            ppo.learn(&bad).map(drop),
        ];
        outcomes.into_iter().for_each(|outcome| assert_refused(outcome, InvalidArgument, &[words]));
    }

    let (mut batch, mut narrow) = (Batch::new(&env), Batch::new(&Wide([2])));
    worker.collect(2, Exploration::Sample, &mut batch)?;
    replay.add(&batch)?;
    assert_refused(worker.collect(1, Exploration::Greedy, &mut narrow), InvalidArgument, &["[2]"]);
    assert_refused(replay.sample(1, &mut narrow), InvalidArgument, &["[2]"]);
    assert_refused(Batch::new(&env).select(&batch, 4..5), InvalidArgument, &["transition 4"]);
    assert_refused(Worker::new(&model, vec![Wide([4]), Wide([2])], 0), InvalidArgument, &["shape"]);
    let outcome = worker.collect(1, Exploration::Epsilon(f32::NAN), &mut batch);
    assert_refused(outcome, InvalidArgument, &["`epsilon`"]);
    for huge in [1 << 42, usize::MAX] {
        assert_refused(worker.collect(huge, Exploration::Greedy, &mut batch), OutOfMemory, &[]);
        assert_refused(replay.sample(huge, &mut batch), OutOfMemory, &[]);
    }
    batch.envs = 0;
    assert_refused(ppo.learn(&[batch]), InvalidArgument, &["`envs`"]);
    Ok(())
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let (env, graph) = (CartPole::default(), network(0).unwrap());
    macro_rules! refuses {
        ($agent:ident, $settings:ident: $($field:ident = $value:expr),*) => {$(
            let mut settings = $settings::default();
            settings.$field = $value;
            let outcome = $agent::new(&env, &graph, settings, Options::default()).map(drop);
            assert_refused(outcome, ErrorKind::InvalidArgument, &[stringify!($field)]);
        )*};
    }
    refuses!(Ppo, PpoSettings: clip = -1.0, discount = 99.0, lambda = -3.0, lr = [0.1, -0.1]);
    refuses!(Ppo, PpoSettings: value_weight = f32::NAN, entropy_weight = -1.0, clip_norm = -1.0);
    refuses!(Ppo, PpoSettings: transitions = 0, epochs = 0, batch = 0);
    refuses!(Dqn, DqnSettings: lr = -1.0, discount = f32::NAN, epsilon = [2.0, 0.1]);
    refuses!(Dqn, DqnSettings: transitions = 0, steps = 0, batch = 0);
}

#[test]
fn dqn_starts_from_pretrained_weights_in_both_networks() -> Result<()> {
    let (file, options) = (tempfile::NamedTempFile::new().unwrap(), Options::default().threads(1));
    let pretrained = Model::new(&network(1)?, options.clone())?.weights()?;
    steadygraph::checkpoint::write(file.path(), &pretrained)?;
    let mut dqn = Dqn::new(&CartPole::default(), &network(0)?, DqnSettings::default(), options)?;
    dqn.trainer().restore_with(file.path(), &Binding::new().keep("target"))?;
    dqn.trainer().run("sync_target", &[])?;
    for (name, weight) in dqn.trainer().weights()? {
        assert_eq!(weight, pretrained[name.trim_start_matches("target.")]);
    }
    Ok(())
}

#[test]
fn jobs_learn_continuous_actions_and_leave_a_greedy_policy() -> Result<()> {
    fn solves<A: Agent>(make_agent: impl FnOnce() -> Result<A>) -> Result<bool> {
        let (folder, goal) =
            (tempfile::tempdir().unwrap(), Goal::new(vec![Aim::default(); 50], -0.02));
        let job = Job::new(&folder, Aim::default).workers(0).goal(goal).max_steps(8000);
        let end = job.run(make_agent, |_| {})?;
        let policy = load(folder.path().join("policy.onnx"));
        let scores = [(); 2].map(|()| evaluate(&policy, &mut vec![Aim::default(); 50], 5).unwrap());
        Ok(end.solved && end.step > 0 && scores[0] == scores[1] && scores[0] > -0.04)
    }
    let (env, options) = (Aim::default(), Options::default().threads(1));
    let (networks, mut ppo, mut sac) =
        (Networks::new(&env), PpoSettings::default(), SacSettings::default());
    (ppo.lr, ppo.normalization.rewards) = ([3e-3; 2], Some(10.0));
    (sac.lr, sac.capacity, sac.batch, sac.transitions, sac.steps) = (3e-3, 1000, 32, 48, 100);
    assert!(solves(|| Ppo::new(
        &env,
        &networks.actor_critic(1, &[16], &[16])?,
        ppo,
        options.clone()
    ))?);
    let (actor, critic) = (networks.squashed_actor(&[16])?, networks.critics(2, &[32, 32])?);
    assert!(solves(|| Sac::new(&env, [&actor, &critic], sac, options))?);
    Ok(())
}

#[test]
fn an_agent_refuses_a_space_or_a_network_that_does_not_fit() -> Result<()> {
    use ErrorKind::{InvalidArgument, Unsupported};
    let (aim, options) = (Aim::default(), Options::default);
    let networks = Networks::new(&aim);
    let (actor, critic) = (networks.squashed_actor(&[])?, networks.critics(1, &[])?);
    let sac =
        |spaces: Spaces, pair| Sac::new(spaces, pair, SacSettings::default(), options()).map(drop);
    assert_refused(
        sac((&CartPole::default()).into(), [&actor, &critic]),
        Unsupported,
        &["finite bounds"],
    );
    assert_refused(sac((&aim).into(), [&actor, &actor]), InvalidArgument, &["then the actions"]);
    assert_refused(
        Dqn::new(&aim, &actor, DqnSettings::default(), options()),
        Unsupported,
        &["`Discrete`"],
    );
    let wide = networks.actor_critic(2, &[], &[])?;
    assert_refused(
        Ppo::new(&aim, &wide, PpoSettings::default(), options()),
        InvalidArgument,
        &["1 element"],
    );
    let mut reversed = Spaces::from(&aim);
    reversed.action = ActionSpace::Box { low: vec![1.0], high: vec![0.0] };
    assert_refused(sac(reversed, [&actor, &critic]), InvalidArgument, &["no action lies between"]);
    Ok(())
}

#[test]
fn a_batch_with_a_nan_changes_nothing() -> Result<()> {
    let (env, graph, options) = (CartPole::default(), network(0)?, Options::default().threads(1));
    let mut worker = Worker::new(&Model::new(&graph, options.clone())?, vec![env.clone(); 2], 0)?;
    let mut settings = DqnSettings::default();
    (settings.warmup, settings.normalization.observations) = (4, Some(5.0));
    let mut dqn = Dqn::new(&env, &graph, settings, options)?;
    let before = dqn.trainer().weights()?;
    type Spoil = fn(&mut Batch) -> &mut f32;
    let spoils: [Spoil; 3] = [
        |batch| &mut batch.rewards[3],
        |batch| &mut batch.observations[0].as_mut_slice().unwrap()[5],
        |batch| &mut batch.next_observations[0].as_mut_slice().unwrap()[15],
    ];
    for (spoil, bad) in spoils.into_iter().zip([f32::NAN, 1e20, f32::NEG_INFINITY]) {
        let mut batches = [Batch::new(&env), Batch::new(&env)];
        batches
            .iter_mut()
            .try_for_each(|it| worker.collect(2, Exploration::Uniform, it).map(drop))?;
        *spoil(&mut batches[1]) = bad;
        assert_refused(dqn.learn(&batches), ErrorKind::NonFinite, &["nothing was learned"]);
    }
    assert!(dqn.learn(&[])?.is_none() && dqn.trainer().weights()? == before);
    Ok(())
}

#[test]
fn a_masked_choice_is_never_drawn_and_adds_no_entropy() -> Result<()> {
    use nn::Distribution;
    let mut g = GraphBuilder::new();
    let logits = g.input("logits", DType::F32, shape!["batch", 3])?;
    let choice = nn::Categorical::new(&mut g, logits)?;
    let (drawn, entropy) = (choice.sample(&mut g)?, choice.entropy(&mut g)?);
    let total = g.sum_all(entropy)?;
    let slope = g.gradients(total, &[logits])?[0].unwrap();
    g.entry("main", &[logits], &[("drawn", drawn), ("entropy", entropy), ("slope", slope)])?;
    let mut session = Model::new(&g.seal()?, Options::default())?.session()?;
    let logits = Tensor::new(&[0.0, f32::NEG_INFINITY, 0.0].repeat(100), &[100, 3])?;
    let outputs = session.run(&[logits.view()])?;
    let drawn = outputs.get(0)?.as_slice::<i64>()?;
    assert!(drawn.contains(&0) && drawn.contains(&2) && !drawn.contains(&1));
    assert!((outputs.get(1)?.as_slice::<f32>()?[0] - std::f32::consts::LN_2).abs() < 1e-6);
    assert!(outputs.get(2)?.as_slice::<f32>()?.iter().all(|slope| slope.abs() < 1e-6));
    Ok(())
}
