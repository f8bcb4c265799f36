//! The rules of `docs/architecture.md`.

const LAYERS: [&[&str]; 5] = [
    &["cli"],
    &["recover", "provision"],
    &["runner", "launch"],
    &["checkpoint", "session", "harness", "config"],
    &["git", "tmux", "host"],
];

/// Words that may appear only in one module.
const DOORS: [(&str, &str); 8] = [
    ("git2::", "git"),
    ("Command::new(\"git\")", "git"),
    ("which(\"tmux\")", "tmux"),
    ("\"/proc", "host"),
    ("target_os", "host"),
    ("anstream::", "cli"),
    ("claude", "harness"),
    ("codex", "harness"),
];

#[test]
fn modules_import_only_downward_and_use_the_doors() {
    let source = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for (depth, module) in LAYERS
        .iter()
        .enumerate()
        .flat_map(|(depth, layer)| layer.iter().map(move |module| (depth, module)))
    {
        let above = LAYERS[..depth]
            .concat()
            .into_iter()
            .flat_map(|name| [format!("crate::{name}::"), format!("use crate::{name};")]);
        let elsewhere =
            DOORS.iter().filter(|(_, owner)| owner != module).map(|(words, _)| words.to_string());
        let forbidden: Vec<String> =
            above.chain(elsewhere).chain(["println!".to_owned()]).collect();
        for file in walkdir::WalkDir::new(source.join(module))
            .into_iter()
            .map(Result::unwrap)
            .filter(|file| file.path().is_file())
        {
            let text = std::fs::read_to_string(file.path()).unwrap();
            assert_eq!(
                forbidden.iter().find(|words| text.contains(*words)),
                None,
                "in {}",
                file.path().display()
            );
        }
    }
}
