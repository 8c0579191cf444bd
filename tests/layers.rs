//! Imports point one way, from the command line towards tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// A module may use those on earlier lines.
const LAYERS: [&[&str]; 15] = [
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
    &["rundir"],
    &["candle", "data", "generate", "rollout", "monitor"],
    &["fit"],
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// A file without its comments, its macros' own paths and its inline tests.
fn code_of(path: &Path) -> String {
    let text = std::fs::read_to_string(path).unwrap();
    let lines = text.split("\n#[cfg(test)]\nmod tests {").next().unwrap().lines();
    let is_code = |line: &&str| !line.trim_start().starts_with("//") && !line.contains("$crate");
    lines.filter(is_code).collect::<Vec<_>>().join("\n")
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
        let code = code_of(&path);
        for rest in code.lines().flat_map(|line| line.split("crate::").skip(1)) {
            let used: String = rest.chars().take_while(|c| c.is_alphanumeric()).collect();
            // The crate's root re-exports every layer, so a path through it counts as a fault.
            let allowed = used == module || layer(&used).is_some_and(|other| other < own);
            assert!(allowed, "{} uses crate::{rest}", path.display());
            checked += 1;
        }
    }
    assert!(checked > 100);
}

/// The path of a module from the crate's root, such as `["backend", "cpu"]`.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

/// Every path in the code, with `a::{b, c::d}` spelled out as `a::b` and `a::c::d`.
fn paths_in(code: &str) -> Vec<Vec<&str>> {
    let (mut paths, mut path, mut prefixes) = (Vec::new(), Vec::new(), Vec::new());
    let mut rest = code;
    while let Some(next) = rest.chars().next() {
        let length = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
        let (word, after) = rest.split_at(length);
        if word.is_empty() {
            prefixes.truncate(prefixes.len().saturating_sub(usize::from(next == '}')));
            path = prefixes.last().cloned().unwrap_or_default();
            rest = &rest[next.len_utf8()..];
            continue;
        }
        path.push(word);
        if after.starts_with("::{") {
            prefixes.push(path.clone());
        }
        rest = after.strip_prefix("::{").or(after.strip_prefix("::")).unwrap_or_else(|| {
            paths.extend((path.len() > 1).then(|| path.clone()));
            after
        });
    }
    paths
}

/// For each file of a folder, the other files of it that its paths name. Modules that only tests
/// compile are left out.
fn imports_within(folder: &str) -> Imports {
    let module_of = |path: &Path| -> Module {
        let names = path.iter().skip(1).map(|name| name.to_str().unwrap().trim_end_matches(".rs"));
        names.filter(|&name| name != "mod").map(String::from).collect()
    };
    let all = BTreeMap::from_iter(
        sources(Path::new(folder)).iter().map(|path| (module_of(path), code_of(path))),
    );
    let is_for_tests = |module: &Module| {
        let (name, parent) = module.split_last().unwrap();
        let declaration = format!("#[cfg(test)]\nmod {name};");
        name == "tests" || all.get(parent).is_some_and(|code| code.contains(&declaration))
    };
    let resolve = |from: &Module, path: Vec<&str>| {
        let mut module = from.clone();
        for name in path {
            match name {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                _ => module.push(name.into()),
            }
        }
        let mut prefixes = (1..=module.len()).rev().map(|length| module[..length].to_vec());
        prefixes.find(|prefix| all.contains_key(prefix)).filter(|found| found != from)
    };
    let imports = all.iter().filter(|(module, _)| !is_for_tests(module)).map(|(module, code)| {
        let used = paths_in(code).into_iter().filter_map(|path| resolve(module, path));
        (module.clone(), used.filter(|used| !is_for_tests(used)).collect())
    });
    imports.collect()
}

/// The files that lie on an import cycle, or between two.
fn files_in_cycles(mut imports: Imports) -> Vec<String> {
    loop {
        let before = imports.clone();
        imports.retain(|module, used| {
            used.iter().any(|used| before.contains_key(used))
                && before.values().any(|used| used.contains(module))
        });
        if imports.len() == before.len() {
            return imports.keys().map(|module| module.join("::")).collect();
        }
    }
}

#[test]
fn the_compiler_and_the_cpu_back_end_have_no_import_cycle() {
    for folder in ["src/compile", "src/backend/cpu"] {
        let imports = imports_within(folder);
        assert_eq!(files_in_cycles(imports.clone()), [""; 0], "{folder}");
        // Any import, once it is also made the other way round, has to be found.
        assert!(imports.values().flatten().count() > 50);
        let (user, used) = imports.iter().find_map(|(a, b)| Some((a, b.first()?))).unwrap();
        let mut broken = imports.clone();
        broken.get_mut(used).unwrap().insert(user.clone());
        assert!(files_in_cycles(broken).contains(&user.join("::")));
    }
}

#[test]
fn the_core_is_the_same_with_and_without_the_command_line() {
    for folder in ["src/memory", "src/compile", "src/backend", "src/runtime"] {
        for path in sources(Path::new(folder)) {
            let text = std::fs::read_to_string(&path).unwrap().replace(' ', "");
            assert!(!text.contains(r#"feature="cli""#), "{} mentions the feature", path.display());
        }
    }
}
