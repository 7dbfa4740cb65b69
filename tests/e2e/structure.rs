//! Rules for the source that the compiler does not enforce.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

fn crates() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let entries = fs::read_dir(folder).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// The file itself, or each file under the folder, with its text.
fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![(path.into(), fs::read_to_string(path).unwrap())],
    }
}

fn first_word(text: &str) -> &str {
    let is_end = |letter: char| !letter.is_alphanumeric() && letter != '_';
    text.split(is_end).next().unwrap()
}

/// The modules under `src` that `text` names by a path. Each is given with its parents.
fn modules_named(own: &[&str], text: &str) -> BTreeSet<Vec<String>> {
    let code = text.split("#[cfg(test)]").next().unwrap();
    let mut named = BTreeSet::new();
    for (prefix, base) in [("crate::", &[][..]), ("super::", &own[..own.len() - 1])] {
        for rest in code.split(prefix).skip(1) {
            let heads = match rest.strip_prefix('{') {
                Some(list) => list.split(';').next().unwrap().split(',').collect(),
                None => vec![rest],
            };
            for head in heads {
                let name = first_word(head.trim_start());
                named.insert(
                    base.iter()
                        .chain([&name])
                        .map(|&each| each.into())
                        .collect(),
                );
            }
        }
    }
    named
}

#[test]
fn no_modules_depend_on_each_other_in_a_cycle() {
    for folder in crates() {
        let root = folder.join("src");
        // Among modules with the same parent. Each stands for all that is under it.
        let mut needs = BTreeMap::<String, BTreeSet<String>>::new();
        for (path, text) in sources(&root) {
            let path = path.strip_prefix(&root).unwrap().with_extension("");
            let own: Vec<_> = path.to_str().unwrap().split('/').collect();
            for other in modules_named(&own, &text) {
                let from = own[..other.len()].join("/");
                if from != other.join("/") {
                    needs.entry(from).or_default().insert(other.join("/"));
                }
            }
        }
        // Whatever is left, once each module that needs none of the rest is gone, leads to a cycle.
        while let Some(free) = (needs.iter())
            .find(|(_, needed)| needed.iter().all(|each| !needs.contains_key(each)))
            .map(|(module, _)| module.clone())
        {
            needs.remove(&free);
        }
        assert!(needs.is_empty(), "in {}: {needs:#?}", root.display());
    }
}

/// It runs on macOS and Windows too, and the node's binary must not pay for it.
#[test]
fn the_plugin_has_nothing_of_linuxs_and_the_node_nothing_of_the_plugins() {
    let portable = ["kubectl-lifeline", "policy", "problem", "terminal"];
    for folder in crates() {
        let manifest = fs::read_to_string(folder.join("Cargo.toml")).unwrap();
        let section = manifest.split("[dependencies]").nth(1).unwrap();
        let lines = section.split("\n[").next().unwrap().lines();
        let needs = Vec::from_iter(lines.filter_map(|line| line.split(['.', ' ']).next()));
        let is_plugin = folder.ends_with(portable[0]);
        assert_eq!(needs.contains(&"kube"), is_plugin, "{folder:?}");
        if portable.iter().any(|name| folder.ends_with(name)) {
            let mut own = needs
                .iter()
                .filter_map(|name| name.strip_prefix("lifeline-"));
            assert!(own.all(|name| portable.contains(&name)), "{folder:?}");
            assert!(
                !needs.contains(&"libc") && !needs.contains(&"rustix"),
                "{folder:?}"
            );
            for (path, text) in sources(&folder.join("src")) {
                assert!(!text.contains("std::os::"), "{path:?}");
            }
        }
    }
}

#[test]
fn no_two_public_types_share_a_name() {
    let mut places = BTreeMap::<String, Vec<PathBuf>>::new();
    for (path, text) in crates().iter().flat_map(|each| sources(&each.join("src"))) {
        for line in text.lines().filter(|line| line.starts_with("pub")) {
            let words: Vec<_> = line.split(' ').collect();
            if let [_, "struct" | "enum" | "trait" | "type", name, ..] = words[..] {
                let name = first_word(name).into();
                places.entry(name).or_default().push(path.clone());
            }
        }
    }
    assert!(places.len() > 100);
    places.retain(|_, paths| paths.len() > 1);
    assert!(places.is_empty(), "{places:#?}");
}
