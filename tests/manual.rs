//! The README and the pages under `docs/`: every D example compiles, and every link leads somewhere.

mod common;

use std::fs;
use std::path::PathBuf;

use common::*;

fn pages() -> Vec<(PathBuf, String)> {
    let root = env!("CARGO_MANIFEST_DIR");
    let paths = ["*.md", "docs/*.md"].into_iter().flat_map(|pattern| glob::glob(&format!("{root}/{pattern}")).unwrap());
    paths.flatten().map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// The `d` fences, the quoted programs of `-n` and `-qn`, and the clauses typed on one line at the prompt.
fn examples(page: &str) -> Vec<&str> {
    let between = |open: &'static str, close: &'static str| {
        page.split(open).skip(1).map(move |rest| rest.split_once(close).expect("it is closed").0)
    };
    let typed = between("\nrdtrace> ", "\n").filter(|line| line.ends_with('}'));
    between("```d\n", "```").chain(between(" -n '", "'")).chain(between(" -qn '", "'")).chain(typed).collect()
}

#[test]
fn every_d_example_compiles() {
    let (pages, folder) = (pages(), scratch());
    let examples =
        Vec::from_iter(pages.iter().flat_map(|(path, page)| examples(page).into_iter().map(move |d| (path, d))));
    assert!(examples.len() > 25, "only {} examples were found", examples.len());

    // The probes of an example about the reader's own program are those of the page's provider file.
    let providers: String = examples.iter().map(|(_, d)| *d).filter(|d| d.contains("\nprovider ")).collect();
    fs::write(folder.path().join("providers.d"), providers).unwrap();
    for (path, example) in examples.into_iter().filter(|(_, d)| !d.contains("\nprovider ")) {
        let out = rdtrace(["-eZ", "-n", example, "-c", "true", "-L"]).arg(folder.path()).run();
        assert_eq!(out.code, 0, "in {}:\n{}", path.display(), out.stderr);
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches('#').trim().chars().filter(|&c| c.is_alphanumeric() || " -".contains(c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    for (path, page) in pages() {
        for link in
            page.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0).filter(|it| !it.contains("://"))
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            let leads = if heading.is_empty() { file.exists() } else { fs::read_to_string(file).is_ok_and(has) };
            assert!(leads, "{} links to {link}", path.display());
        }
    }
}
