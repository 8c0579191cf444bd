//! Imports point one way, from the command line towards tensors.

use std::path::{Path, PathBuf};

/// A module may use those on earlier lines.
const LAYERS: [&[&str]; 14] = [
    &["dot", "error", "fork", "seed"],
    &["interrupt"],
    &["sync"],
    &["device", "files", "stored"],
    &["memory"],
    &["tensor"],
    &["graph", "shape"],
    &["autodiff", "nn", "onnx"],
    &["compile"],
    &["backend"],
    &["checkpoint"],
    &["runtime"],
    &["candle", "data", "rollout", "monitor"],
    &["fit"],
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

#[test]
fn no_module_uses_a_later_one() {
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    let mut checked = 0;
    for path in sources(Path::new("src")) {
        let module = path.iter().nth(1).unwrap().to_str().unwrap().trim_end_matches(".rs");
        let is_test = path.ends_with("tests.rs") || path.starts_with("src/backend/cases");
        if is_test || ["cli", "lib", "main", "python"].contains(&module) {
            continue;
        }
        let own = layer(module).unwrap_or_else(|| panic!("`{module}` has no layer"));
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text.split("\n#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code =
            code.filter(|line| !line.trim_start().starts_with("//") && !line.contains("$crate"));
        for rest in code.flat_map(|line| line.split("crate::").skip(1)) {
            let used: String = rest.chars().take_while(|c| c.is_alphanumeric()).collect();
            // The crate's root re-exports every layer, so a path through it counts as a fault.
            let allowed = used == module || layer(&used).is_some_and(|other| other < own);
            assert!(allowed, "{} uses crate::{rest}", path.display());
            checked += 1;
        }
    }
    assert!(checked > 100);
}
