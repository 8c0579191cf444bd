use super::Cli;
use super::report::Report;
use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

#[derive(clap::Args)]
pub(super) struct CompletionsCommand {
    /// The shell; in bash, `source <(steadygraph completions bash)` turns them on
    shell: Shell,
}

impl CompletionsCommand {
    pub(super) fn execute(self) -> Report {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "steadygraph", &mut script);
        let script = String::from_utf8_lossy(&script).into_owned();
        Report::new(script.clone(), json!({"script": script}))
    }
}
