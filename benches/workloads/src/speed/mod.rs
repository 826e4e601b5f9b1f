//! The twelve workloads behind the headline figures.
//!
//! `syn` parses the text of the two files beside this one, so any edit to them changes its work.

mod patterns;
mod programs;

pub const WORKLOADS: &[crate::Workload] = &[
    ("json", programs::json),
    ("syn", programs::syn),
    ("regex", programs::regex),
    ("index", programs::index),
    ("tokio", programs::tokio),
    ("trees", programs::trees),
    ("churn", patterns::churn),
    ("larson", patterns::larson),
    ("pipeline", patterns::pipeline),
    ("vec-growth", patterns::vec_growth),
    ("buffers", patterns::buffers),
    ("threads", patterns::threads),
];
