//! Budgets: charges, admission and waiting.

models![];
