//! The models. Each is a function that calls `explore`, and its file lists it to make it a test.

type Model = (&'static str, fn());

/// Lists the models of one file.
macro_rules! models {
    ($($name:ident),* $(,)?) => {
        pub(super) const MODELS: (&str, &[super::Model]) =
            (module_path!(), &[$((stringify!($name), $name)),*]);
    };
}

mod budgets;
mod device;
mod heap;
mod layers;
mod locked;
mod records;
mod shards;
mod waiting;

/// Every model, by its name.
pub fn all() -> Vec<(String, fn())> {
    let files = [
        budgets::MODELS,
        device::MODELS,
        heap::MODELS,
        layers::MODELS,
        locked::MODELS,
        records::MODELS,
        shards::MODELS,
        waiting::MODELS,
    ];
    let named = |(path, models): (&'static str, &'static [Model])| {
        let file = path.rsplit("::").next().unwrap_or(path);
        models.iter().map(move |&(name, model)| (format!("{file}::{name}"), model))
    };
    files.into_iter().flat_map(named).collect()
}

/// Checks the model of this name.
pub fn run(name: &str) {
    let found = all().into_iter().find(|(known, _)| known == name);
    found.unwrap_or_else(|| panic!("no model is named {name}")).1();
}
