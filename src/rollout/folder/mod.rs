//! The folder of one of Python's agents: checkpoints by timestep, `policy.onnx`, the metrics and the
//! replay buffer.

mod replay_files;

use super::Replay;
use super::agent::PREDICT;
use super::pool::POLICY_FILE;
use crate::error::{Result, ensure, error};
use crate::onnx::metadata::ModelTemplate;
use crate::rundir::{RunFolder, RunWriter};
use crate::runtime::Trainer;
use crate::stored;
use crate::tensor::Tensor;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

const RECORD: &str = "agent";
const REPLAY_FOLDER: &str = "replay";
const RULE: &str = "each agent needs a folder of its own";

/// What a checkpoint holds besides the trainer's state.
#[derive(Default, Deserialize, Serialize)]
struct Record {
    /// What a resumed agent must have in common with this one, and the weights' shapes do not tell.
    identity: BTreeMap<String, String>,
    timesteps: u64,
    /// The numbers of the transitions in the replay buffer.
    replay: Range<usize>,
}

/// It holds the folder's lock only from [`lock`](Self::lock) to [`unlock`](Self::unlock).
pub struct AgentFolder {
    path: PathBuf,
    /// The record of the checkpoint that was last read or written.
    record: Record,
    newest_checkpoint: Option<PathBuf>,
    writer: Option<RunWriter>,
    /// The timesteps of the writer's last checkpoint.
    published: Option<u64>,
}

impl AgentFolder {
    /// Resumes from the newest good checkpoint, if there is one, and writes nothing. It also gives
    /// notes on what it got past.
    pub fn open(
        path: &Path,
        identity: BTreeMap<String, String>,
        trainer: &mut Trainer,
        replay: Option<&mut Replay>,
    ) -> Result<(Self, Vec<String>)> {
        let folder = RunFolder::inspect(path, POLICY_FILE)?;
        let mut record = Record { identity, ..Record::default() };
        let resumed = folder.resume_trainer(trainer, RULE, |trainer, path| {
            record =
                read_record(trainer, &record.identity).map_err(|it| it.context(path.display()))?;
            Ok(record.timesteps)
        })?;
        let mut notes = Vec::from_iter(resumed.and_then(|resumed| resumed.note));
        if let Some(replay) = replay {
            let files = folder.path.join(REPLAY_FOLDER);
            notes.extend(replay_files::read(&files, replay, record.replay.clone())?);
        }
        let RunFolder { path, newest_checkpoint, .. } = folder;
        Ok((Self { path, record, newest_checkpoint, writer: None, published: None }, notes))
    }

    pub fn timesteps(&self) -> u64 {
        self.record.timesteps
    }

    /// Returns the generation that its checkpoints will have.
    pub fn lock(&mut self, trainer: &Trainer) -> Result<u64> {
        let mut folder = RunFolder::inspect(&self.path, POLICY_FILE)?;
        // The lock is then refused if another run has saved since this one did.
        folder.newest_checkpoint.clone_from(&self.newest_checkpoint);
        let model = ModelTemplate::of(&trainer.graph()?, PREDICT)?;
        self.unlock();
        Ok(self.writer.insert(folder.lock(self.record.timesteps, model)?).generation())
    }

    pub fn unlock(&mut self) {
        (self.writer, self.published) = (None, None);
    }

    fn writer(&mut self) -> Result<&mut RunWriter> {
        self.writer.as_mut().ok_or_else(|| error!(InvalidArgument, "the folder is not locked"))
    }

    /// The replay buffer is written first, so that no checkpoint lacks its transitions.
    pub fn save(
        &mut self,
        trainer: &mut Trainer,
        replay: Option<&Replay>,
        timesteps: u64,
    ) -> Result<()> {
        if self.published == Some(timesteps) {
            return Ok(());
        }
        let (files, held) = (self.path.join(REPLAY_FOLDER), replay.map_or(0..0, Replay::held));
        self.writer()?;
        if let Some(replay) = replay {
            replay_files::write(&files, replay, self.record.replay.end)?;
        }
        let record = Record { identity: self.record.identity.clone(), timesteps, replay: held };
        let json = stored::AGENT.to_json(&record).to_string();
        trainer.set_record(RECORD, Tensor::new(json.as_bytes(), &[json.len()])?);
        self.newest_checkpoint = Some(self.writer()?.save_checkpoint_as(trainer, timesteps)?);
        (self.record, self.published) = (record, Some(timesteps));
        self.writer()?.save_model(trainer)?;
        replay_files::remove(&files, |numbers| numbers.end <= self.record.replay.start)
    }

    /// Adds a line to `metrics.jsonl`.
    pub fn log(&mut self, timesteps: u64, metrics: &[(String, f64)]) -> Result<()> {
        let mut line = stored::to_json(&BTreeMap::from_iter(metrics.iter().cloned()));
        line["step"] = timesteps.into();
        let log = &mut self.writer()?.metrics;
        log.append(&line).and_then(|()| log.flush())
    }
}

fn read_record(trainer: &Trainer, identity: &BTreeMap<String, String>) -> Result<Record> {
    let json =
        trainer.record(RECORD).ok_or_else(|| error!(Mismatch, "it is no agent's; {RULE}"))?;
    let mut record: Record = stored::AGENT.parse_json(json.as_slice()?)?;
    for (key, own) in identity {
        let theirs = record.identity.entry(key.clone()).or_insert_with(|| own.clone());
        ensure!(
            theirs == own,
            Mismatch,
            "its {key} is {theirs}, and this agent's is {own}; {RULE}"
        );
    }
    Ok(record)
}
