//! The order of the modules, as `docs/architecture.md` gives it. Test code may import anything.

use std::{fs, path::Path};

use proc_macro2::{TokenStream, TokenTree};

const MODULES: &str = "util net policy classify resend guard upstream telemetry store \
                       proxy durable fleet server admin demo cli";
const POLICY_STAGES: &str = "problem model yaml preset raw resolve load";

type ModulePath = Vec<String>;

/// Each file below `src` as its module's path, with the paths that it names.
fn sources(folder: &Path, module: &[String]) -> Vec<(ModulePath, Vec<ModulePath>)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let mut own = module.to_vec();
        own.extend((name != "mod").then(|| name.clone()));
        if name == "tests" || own == ["lib"] || own == ["main"] {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&path, &own));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            found.push((own.clone(), paths_in(code.parse().unwrap(), &own, None)));
        }
    }
    found
}

/// The paths that start at `crate` or `super`, made absolute. `prefix` is that of a `use` group.
fn paths_in(code: TokenStream, module: &[String], prefix: Option<&ModulePath>) -> Vec<ModulePath> {
    let (mut paths, mut path) = (Vec::new(), prefix.cloned());
    for token in code {
        match token {
            TokenTree::Ident(name) if name == "crate" => path = Some(Vec::new()),
            TokenTree::Ident(name) if name == "super" => {
                path.get_or_insert_with(|| module.to_vec()).pop();
            }
            TokenTree::Ident(name) => path.iter_mut().for_each(|path| path.push(name.to_string())),
            TokenTree::Punct(mark) if mark.as_char() == ':' => {}
            TokenTree::Group(group) => {
                paths.extend(paths_in(group.stream(), module, path.take().as_ref()));
            }
            _ => paths.extend(std::mem::replace(&mut path, prefix.cloned())),
        }
    }
    paths.extend(path);
    paths
}

/// The imports, among the children of `parent`, that go against `order`.
fn imports_against(order: &str, parent: &[&str]) -> Vec<String> {
    let child = |path: &ModulePath| {
        path.get(parent.len()).filter(|_| path[..parent.len()] == *parent).cloned()
    };
    let rank = |name: &str| order.split_whitespace().position(|listed| listed == name);
    let mut wrong = Vec::new();
    for (module, paths) in sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]) {
        let Some(from) = child(&module) else { continue };
        let own = rank(&from).unwrap_or_else(|| panic!("{from} has no place in the order"));
        // A name that the parent exports could come from any of its children.
        let is_later = |name: String| rank(&name).is_none_or(|rank| rank > own);
        let later = paths.iter().filter(|path| child(path).is_some_and(is_later));
        wrong.extend(later.map(|path| format!("{} uses {}", module.join("::"), path.join("::"))));
    }
    wrong
}

#[test]
fn each_module_imports_only_from_those_before_it() {
    assert_eq!(imports_against(MODULES, &[]), [""; 0]);
    assert_eq!(imports_against(POLICY_STAGES, &["policy"]), [""; 0]);
}

#[test]
fn an_import_against_the_order_is_found() {
    let swapped = MODULES.replace("proxy durable", "durable proxy");
    let wrong = imports_against(&swapped, &[]);
    assert!(wrong.iter().any(|import| import == "durable uses proxy::Call"), "{wrong:#?}");
}
