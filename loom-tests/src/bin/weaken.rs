//! Weakens each Acquire, Release and fence of millpond's source in turn, and looks for a model
//! that then fails. An argument picks the sites whose name has it.

use loom_tests::weakening;
use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, ExitCode, Output};
use std::time::{Duration, Instant};
use std::{env, fs, io};

const SITE: &str = "site ";
const WORDS: [&str; 6] = ["Acquire", "Release", "AcqRel", "SeqCst", "light_fence", "heavy_fence"];

/// The models that reach each site, with the time that they take.
type Sites = BTreeMap<String, Vec<(Duration, &'static str)>>;

fn run_in_child(model: &str, weakened: Option<&str>) -> io::Result<Output> {
    Command::new(env::current_exe()?).args(["--model", model]).args(weakened).output()
}

fn find_sites() -> io::Result<Sites> {
    let mut sites = Sites::new();
    for (model, _) in loom_tests::all() {
        let model: &str = model.leak();
        let (start, output) = (Instant::now(), run_in_child(model, None)?);
        if !output.status.success() {
            return Err(io::Error::other(format!("{model} fails with nothing weakened")));
        }
        let text = String::from_utf8_lossy(&output.stdout);
        for site in text.lines().filter_map(|line| line.strip_prefix(SITE)) {
            sites.entry(site.into()).or_default().push((start.elapsed(), model));
        }
    }
    // The models' own files are under another folder.
    sites.retain(|site, _| site.starts_with("src/"));
    sites.values_mut().for_each(|models| models.sort());
    Ok(sites)
}

/// Adds the lines under `path` that have an ordering, and that no model reaches.
fn find_unreached(
    root: &Path,
    path: &str,
    sites: &Sites,
    lines: &mut Vec<String>,
) -> io::Result<()> {
    if root.join(path).is_dir() {
        // `sys` is what the models replace.
        for entry in fs::read_dir(root.join(path))?.filter(|_| path != "src/sys") {
            find_unreached(
                root,
                &format!("{path}/{}", entry?.file_name().display()),
                sites,
                lines,
            )?;
        }
    } else if path.ends_with(".rs") {
        for (number, line) in (1..).zip(fs::read_to_string(root.join(path))?.lines()) {
            let code = line.split("//").next().unwrap_or("");
            let mut words = code.split(|it: char| !it.is_alphanumeric() && it != '_');
            let is_call = code.contains('(');
            let place = format!("{path}:{number}:");
            if words.any(|word| WORDS.contains(&word))
                && is_call
                && !sites.keys().any(|site| site.starts_with(&place))
            {
                lines.push(place);
            }
        }
    }
    Ok(())
}

fn weaken_each(filter: &str) -> io::Result<bool> {
    let (sites, mut unreached, mut survivors) = (find_sites()?, Vec::new(), 0);
    find_unreached(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join(".."),
        "src",
        &sites,
        &mut unreached,
    )?;
    unreached.iter().for_each(|line| println!("{line} NO MODEL REACHES IT"));
    let chosen: Vec<_> = sites.iter().filter(|(site, _)| site.contains(filter)).collect();
    for &(site, models) in &chosen {
        let catches = |&&(_, model): &&(Duration, &str)| {
            run_in_child(model, Some(site))
                .is_ok_and(|it| it.status.code() == Some(weakening::CAUGHT))
        };
        let catcher = models.iter().find(catches).map(|(_, model)| *model);
        println!("{site:<56}{}", catcher.unwrap_or("NO MODEL FAILS"));
        survivors += usize::from(catcher.is_none());
    }
    println!("{} weakened, {survivors} unnoticed, {} unreached", chosen.len(), unreached.len());
    Ok(survivors == 0 && unreached.is_empty() && !chosen.is_empty())
}

fn main() -> io::Result<ExitCode> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [flag, model, weakened @ ..] = &arguments[..] else {
        let is_clean = weaken_each(arguments.first().map_or("", String::as_str))?;
        return Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    };
    if flag != "--model" {
        return Err(io::Error::other("usage: weaken [PART OF A SITE'S NAME]"));
    }
    weakened.iter().for_each(|site| weakening::weaken(site.clone()));
    loom_tests::run(model);
    weakening::reached().iter().for_each(|site| println!("{SITE}{site}"));
    Ok(ExitCode::SUCCESS)
}
