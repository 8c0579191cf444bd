//! Generating and scoring. `_language_model.py` checks the arguments, and the model's `Core` restores.

use crate::daemon::protected;
use crate::failure::Outcome;
use crate::fork::{resume_following, without_gil};
use crate::graph::Options;
use crate::model::Core;
use crate::{caller, records};
use pyo3::prelude::*;
use pyo3::types::PyList;
use std::collections::hash_map::{Entry, HashMap};
use std::path::PathBuf;
use std::time::Duration;
use steadygraph::__python;
use steadygraph::generate::{self, Chat, Completion, Generation, LanguageOptions, Sampling};

#[pyclass(frozen, module = "steadygraph._native")]
pub struct LanguageModel {
    model: generate::LanguageModel,
    is_in_place: bool,
}

#[derive(FromPyObject)]
enum Prompt {
    Text(String),
    /// The variables of a chat template, as JSON.
    Chat {
        #[pyo3(item)]
        chat: String,
    },
    Ids(Vec<u32>),
}

impl Prompt {
    fn converted(self) -> steadygraph::Result<generate::Prompt> {
        Ok(match self {
            Self::Text(text) => text.into(),
            Self::Chat { chat } => Chat::from_json(&chat)?.into(),
            Self::Ids(ids) => ids.into(),
        })
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    n: usize,
    max_tokens: usize,
    temperature: f32,
    top_p: f32,
    top_k: Option<usize>,
    top_logprobs: usize,
    stop: Vec<String>,
    stop_token_ids: Vec<u32>,
    ignore_eos: bool,
    seeds: Option<Vec<u64>>,
}

impl From<Settings> for Sampling {
    fn from(it: Settings) -> Self {
        let sampling = Self::new().n(it.n).max_tokens(it.max_tokens).temperature(it.temperature);
        let sampling = sampling.top_p(it.top_p).top_logprobs(it.top_logprobs).stop(it.stop);
        let sampling = sampling.stop_token_ids(it.stop_token_ids).ignore_eos(it.ignore_eos);
        let sampling = it.top_k.into_iter().fold(sampling, Self::top_k);
        it.seeds.into_iter().fold(sampling, Self::seeds)
    }
}

/// Waits for the end, and handles signals meanwhile. After one, the call's memory is free again.
fn wait(py: Python<'_>, generation: &mut Generation) -> Outcome<()> {
    const SLICE: Duration = Duration::from_millis(100);
    loop {
        if py.detach(|| generation.wait(SLICE))? {
            return Ok(());
        }
        if let Err(signal) = py.check_signals() {
            generation.cancel();
            py.detach(|| generation.wait(20 * SLICE)).ok();
            return Err(signal.into());
        }
    }
}

#[pymethods]
impl LanguageModel {
    /// `limits` are the most tokens in a step, the most sequences, and the most bytes of cache.
    #[new]
    fn new(
        py: Python<'_>,
        #[pyo3(from_py_with = protected)] source: PathBuf,
        runtime: &Options,
        dtype: Option<&str>,
        limits: [Option<usize>; 3],
    ) -> Outcome<Self> {
        let options = LanguageOptions::new().runtime(runtime.inner.clone());
        let options = dtype
            .map(__python::parse_dtype)
            .transpose()?
            .into_iter()
            .fold(options, LanguageOptions::dtype);
        let options = limits[0].into_iter().fold(options, LanguageOptions::max_step_tokens);
        let options = limits[1].into_iter().fold(options, LanguageOptions::max_sequences);
        let options = limits[2].into_iter().fold(options, LanguageOptions::cache_limit);
        let model = caller::make(py, || generate::LanguageModel::load(&source, options))?;
        Ok(Self { model, is_in_place: runtime.is_in_place })
    }

    fn core(&self) -> Core {
        Core { model: self.model.model().clone(), is_in_place: self.is_in_place }
    }

    fn context_length(&self) -> usize {
        self.model.context_length()
    }

    fn encode(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = protected)] prompt: Prompt,
    ) -> Outcome<Vec<u32>> {
        Ok(without_gil(py, || self.model.encode(&prompt.converted()?))?)
    }

    fn decode(&self, #[pyo3(from_py_with = protected)] ids: Vec<u32>) -> Outcome<String> {
        Ok(self.model.decode(&ids)?)
    }

    fn generate<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = protected)] prompts: Vec<Prompt>,
        settings: Settings,
    ) -> Outcome<Vec<Bound<'py, PyAny>>> {
        resume_following(py)?;
        let mut generation = without_gil(py, || {
            let prompts = prompts.into_iter().map(Prompt::converted);
            self.model.start(prompts.collect::<steadygraph::Result<Vec<_>>>()?, &settings.into())
        })?;
        wait(py, &mut generation)?;
        // The tokens of one version share one record of it.
        let mut known = HashMap::new();
        let mut record = |it: &Completion| {
            let versions = PyList::empty(py);
            for &version in &it.versions {
                if let Entry::Vacant(entry) = known.entry(version) {
                    entry.insert(records::version(py, version)?);
                }
                versions.append(&known[&version])?;
            }
            let reason = it.finish_reason.map(|reason| reason.to_string());
            let fields = (
                &it.text,
                &*it.prompt_ids,
                &it.token_ids,
                &it.logprobs,
                versions,
                reason,
                &it.top_logprobs,
            );
            records::make(py, "Completion", fields)
        };
        Ok(generation.completions().iter().map(&mut record).collect::<PyResult<_>>()?)
    }

    fn score(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = protected)] sequences: Vec<Vec<u32>>,
        temperature: f32,
    ) -> Outcome<Vec<Vec<f32>>> {
        resume_following(py)?;
        let mut generation = without_gil(py, || self.model.start_scoring(&sequences, temperature))?;
        wait(py, &mut generation)?;
        Ok(generation.finish()?.into_iter().map(|completion| completion.logprobs).collect())
    }
}
